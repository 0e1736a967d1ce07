"""The host's part of local features: from a patch map and its image to the row of bytes that is stored."""

from typing import NamedTuple

import numpy as np

from tfrecords_tools.records.reader import EncodedImage
from tpu_training.data.pixels import read_region
from tpu_training.inference.foreground import compute_foreground_scores
from tpu_training.inference.keypoint_extraction import extract_keypoints
from tpu_training.models.preprocessing import Preprocessing
from tpu_training.search.patches import MAX_PATCH_COORDINATE, PATCH_BYTES, PATCHES_PER_IMAGE, SIGN_BYTES

MIN_FOREGROUND_SCORE = -0.2
"""Below 0, so that the patches on the subject's outline are kept."""
CENTRE_BIAS = 4.0
"""How much a patch's distance from the subject's centre counts against it, beside being common in its image."""


class PatchMap(NamedTuple):
    signs: np.ndarray
    """uint8 (rows, columns, SIGN_BYTES)."""
    cosines: np.ndarray
    """(rows, columns, rows, columns), of deeper features than `signs`."""

    def crop_padding(self, image: EncodedImage, preprocessing: Preprocessing) -> "PatchMap":
        """Keeps the patches that show the image, and not the border that `fit=pad` adds."""
        if preprocessing.fit != "pad":
            return self
        left, top, right, bottom = read_region(*image)
        filled = np.array([(bottom - top) / preprocessing.height, (right - left) / preprocessing.width])
        sides = np.array(self.signs.shape[:2])
        margins = np.minimum(np.rint(sides * (1 - filled / filled.max()) / 2).astype(int), (sides - 1) // 2)
        kept = tuple(map(slice, margins, sides - margins))
        return PatchMap(self.signs[kept], self.cosines[kept + kept])


def split_patch_maps(outputs: np.ndarray) -> tuple[np.ndarray, list[PatchMap]]:
    """Splits rows that end with the output of `compute_patch_map` into their vectors and their maps."""
    grid = tuple(outputs[0, -2:].round().astype(int))
    count = grid[0] * grid[1]
    vectors, signs, cosines = np.hsplit(outputs[:, :-2], [-count * (SIGN_BYTES + count), -count * count])
    signs = signs.round().astype(np.uint8).reshape(-1, *grid, SIGN_BYTES)
    return vectors, list(map(PatchMap, signs, cosines.reshape(-1, *grid, *grid)))


def extract_local_features(patch_map: PatchMap, image: EncodedImage, preprocessing: Preprocessing) -> np.ndarray:
    """Returns uint8 (LOCAL_FEATURE_BYTES,)."""
    patch_map = patch_map.crop_padding(image, preprocessing)
    foreground_scores = compute_foreground_scores(patch_map.cosines)
    keypoints = extract_keypoints(image, foreground_scores)
    return np.concatenate([_select_patches(patch_map, foreground_scores), keypoints.to_bytes()])


def _select_patches(patch_map: PatchMap, foreground_scores: np.ndarray) -> np.ndarray:
    """The foreground's most distinctive and central patches, in the layout of `search/patches.py`."""
    is_foreground = foreground_scores > MIN_FOREGROUND_SCORE
    coordinates = (np.argwhere(is_foreground) + 0.5) / is_foreground.shape
    centred_cosines = patch_map.cosines[is_foreground] - patch_map.cosines.mean()
    similar_counts = np.square(np.square(centred_cosines.clip(0) / centred_cosines.max(initial=1e-6))).sum(axis=(1, 2))
    distances = np.linalg.norm(coordinates - coordinates.mean(axis=0), axis=1)
    kept = np.argsort(np.log1p(similar_counts) + CENTRE_BIAS * distances, kind="stable")[:PATCHES_PER_IMAGE]
    patches = np.zeros((PATCHES_PER_IMAGE, PATCH_BYTES), np.uint8)
    patches[: len(kept), :SIGN_BYTES] = patch_map.signs[is_foreground][kept]
    patches[: len(kept), SIGN_BYTES:] = np.ceil(coordinates[kept] * MAX_PATCH_COORDINATE)
    return patches.ravel()
