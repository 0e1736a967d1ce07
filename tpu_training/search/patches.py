"""The stored form of patches, and the similarity of two images' patches.

An image has up to `PATCHES_PER_IMAGE` patches. Each is `BITS_PER_PATCH` sign bits, packed eight to a byte, then its
y and x coordinates, one byte each, from 1 to 255. An unused patch has the coordinates (0, 0).
"""

from types import ModuleType
from typing import Any

import numpy as np

from tpu_training.search.int8_matmul import matmul_int8
from tpu_training.search.verification import Tolerances, count_supporting_matches

PATCHES_PER_IMAGE, BITS_PER_PATCH = 160, 384
SIGN_BYTES = BITS_PER_PATCH // 8
PATCH_BYTES = SIGN_BYTES + 2
PATCH_FEATURE_BYTES = PATCHES_PER_IMAGE * PATCH_BYTES
MAX_PATCH_COORDINATE, MARGIN_RANK = 255, 11
PATCH_TOLERANCES = Tolerances(max_distance=0.21, absolute=0.04, relative=0.2)
"""In fractions of the image's sides."""
SIGN_LOOKUP_TABLE = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).astype(np.float32) * 2 - 1


def compute_sign_products_float32(ops: ModuleType, queries: Any, others: Any) -> Any:
    """Returns equal minus unequal sign counts, (..., query patches, other patches). The leading axes must broadcast."""

    def unpack_signs(features: Any) -> Any:
        patches = ops.reshape(features, (*features.shape[:-1], PATCHES_PER_IMAGE, PATCH_BYTES))
        unpacked = ops.take(SIGN_LOOKUP_TABLE, patches[..., :SIGN_BYTES], axis=0)
        return ops.reshape(unpacked, (*features.shape[:-1], PATCHES_PER_IMAGE, BITS_PER_PATCH))

    return ops.matmul(unpack_signs(queries), ops.swapaxes(unpack_signs(others), -1, -2))


def compute_sign_products_int8(query: np.ndarray, others: np.ndarray) -> np.ndarray:
    """As `compute_sign_products_float32`, for one query, in half the time on a CPU."""

    def unpack_doubled_bits(features: np.ndarray) -> np.ndarray:
        bits = np.unpackbits(features.reshape(-1, PATCH_BYTES)[:, :SIGN_BYTES], axis=1)
        return np.add(bits, bits, out=bits)

    signs = np.ascontiguousarray(unpack_doubled_bits(query).view(np.int8).T) - np.int8(1)
    return (
        matmul_int8(unpack_doubled_bits(others), signs, zero_point=1)
        .reshape(-1, PATCHES_PER_IMAGE, PATCHES_PER_IMAGE)
        .swapaxes(1, 2)
    )


def match_patches(ops: ModuleType, queries: Any, sign_products: Any) -> tuple[Any, Any]:
    """For each query patch: its best cosine in the other image, and that patch's index if the match is mutual, or −1.

    `ops` is `numpy` or `keras.ops`. An unused patch has no mutual match.
    """
    best, partners = ops.max(sign_products, axis=-1), ops.argmax(sign_products, axis=-1)
    is_mutual = best >= ops.take_along_axis(ops.max(sign_products, axis=-2), partners, axis=-1)
    is_used = queries[..., PATCH_BYTES - 1 :: PATCH_BYTES] > 0
    # Two vectors' signs differ in proportion to the angle between them.
    cosines = ops.sin(ops.maximum(best, 0) * (np.pi / 2 / BITS_PER_PATCH))
    return cosines, ops.where(is_mutual & is_used, partners, -1)


def compute_patch_scores(
    query: np.ndarray, candidates: np.ndarray, cosines: np.ndarray, partners: np.ndarray
) -> np.ndarray:
    """From one query's `match_patches`, (candidates, patches), to one score for each candidate.

    As for keypoints, a match earns its margin over the patch's typical match, times the matches that support it.
    """
    margins = cosines - np.sort(cosines, axis=0)[::-1][min(MARGIN_RANK, len(cosines) // 2)]
    (sources,), scores = _get_geometry(query), np.zeros(len(candidates), np.float32)
    for index, targets in enumerate(_get_geometry(candidates)):
        matched = np.flatnonzero((margins[index] > 0) & (partners[index] >= 0))
        support = count_supporting_matches(
            sources[matched], targets[partners[index, matched].astype(int)], PATCH_TOLERANCES
        )
        scores[index] = margins[index, matched] @ support
    return scores


def find_matched_coordinates(query: np.ndarray, other: np.ndarray, count: int) -> np.ndarray:
    """Returns up to `count` best matches as rows of (query y, query x, other y, other x), in fractions of a side."""
    (cosines,), (partners,) = match_patches(np, query, compute_sign_products_int8(query, other))
    best = np.argsort(-cosines, kind="stable")
    best = best[(partners[best] >= 0) & (cosines[best] > 0)][:count]
    return np.hstack([_get_geometry(query)[0, best, :2], _get_geometry(other)[0, partners[best], :2]])


def _get_geometry(features: np.ndarray) -> np.ndarray:
    """float32 (images, patches, 3): y and x as fractions of a side, and one size for all."""
    coordinates = features.reshape(-1, PATCHES_PER_IMAGE, PATCH_BYTES)[..., SIGN_BYTES:]
    return np.pad(coordinates / np.float32(MAX_PATCH_COORDINATE), [(0, 0), (0, 0), (0, 1)])
