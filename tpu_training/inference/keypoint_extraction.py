"""SIFT keypoints on an image's foreground, decoded from the image itself and not from the network's input."""

import math

import cv2
import numpy as np

from tfrecords_tools.records.reader import EncodedImage
from tpu_training.data.pixels import decode_region, read_region
from tpu_training.inference.foreground import measure_foreground
from tpu_training.search.keypoints import KEYPOINTS_PER_IMAGE, Keypoints, pack_sift_descriptors

MIN_FOREGROUND_SCORE = 0.2
"""Above 0, because descriptors on the outline mostly describe the background."""
SUBJECT_PIXELS, MAX_BOX_PIXELS, MAX_UPSCALING = 50_000, 200_000, 3.0
"""The image is scaled until its foreground has `SUBJECT_PIXELS`, so that sizes compare. SIFT doubles it again."""
SIFT_SETTINGS = {"contrastThreshold": 0.002, "edgeThreshold": 30, "sigma": 1.4}
"""Markings are faint, and stripes are elongated, so OpenCV's defaults would reject them."""
DESCRIPTOR_WINDOW_FACTOR = 1.3


def extract_keypoints(image: EncodedImage, foreground_scores: np.ndarray) -> Keypoints:
    """`foreground_scores` is a grid over the image's box, from `compute_foreground_scores`."""
    region = np.array(read_region(*image))
    sides = region[2:] - region[:2]
    fractions, area_fraction = measure_foreground(foreground_scores, MIN_FOREGROUND_SCORE)
    corners = np.reshape(fractions, (2, 2)) * sides
    start, end = np.floor(corners[0]).astype(int), np.ceil(corners[1]).astype(int)
    subject_side = math.sqrt(area_fraction * sides.prod())
    scale = min(SUBJECT_PIXELS**0.5 / subject_side, math.sqrt(MAX_BOX_PIXELS / (end - start).prod()), MAX_UPSCALING)
    size = np.ceil((end - start) * scale).astype(int)

    box = np.concatenate([region[:2] + start, region[:2] + end])
    pixels = decode_region(image[0], tuple(box.tolist()), size[1], size[0])
    grey = pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    grey = cv2.resize(grey, tuple(size), interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)
    # From a pixel of `grey`, as (x, y), to a fraction of the image's box.
    step = (end - start) / size / sides
    origin = start / sides + step / 2
    grid_sides = np.array(foreground_scores.shape[::-1])
    to_grid = np.column_stack([np.diag(step * grid_sides), origin * grid_sides - 0.5])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    scores = cv2.warpAffine(foreground_scores, to_grid, tuple(size), flags=flags, borderMode=cv2.BORDER_REPLICATE)

    points, descriptors = _detect_and_describe(grey, (scores > MIN_FOREGROUND_SCORE).astype(np.uint8))
    positions = origin + step * np.reshape([point.pt for point in points], (-1, 2))
    diameters = np.array([point.size for point in points]) * SUBJECT_PIXELS**0.5 / (scale * subject_side)
    return Keypoints(
        sides[::-1] / subject_side, positions[:, ::-1], np.log(diameters), pack_sift_descriptors(descriptors)
    )


def _detect_and_describe(grey: np.ndarray, mask: np.ndarray) -> tuple[list[cv2.KeyPoint], np.ndarray]:
    sift = cv2.SIFT.create(**SIFT_SETTINGS)  # type: ignore[call-overload]
    # SIFT repeats a point for each of its orientations. Larger points recur more reliably in another image.
    distinct = {point.pt: point for point in sift.detect(grey, mask)}.values()
    points = sorted(distinct, key=lambda point: -point.response * point.size)[:KEYPOINTS_PER_IMAGE]
    if not points:
        return [], np.zeros((0, sift.descriptorSize()), np.float32)
    for point in points:
        point.angle, point.size = 0, point.size * DESCRIPTOR_WINDOW_FACTOR
    return sift.compute(grey, points)
