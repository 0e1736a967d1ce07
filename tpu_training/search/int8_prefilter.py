"""The int8 prefilter, which excludes (query, index row) pairs by their quantized products.

With q̂ and x̂ the quantized forms of two vectors, |q·x − q̂·x̂| ≤ |q − q̂| |x| + |q̂| |x − x̂|. Both errors are
measured, so an excluded pair cannot be a neighbour.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from tfrecords_tools.common.parallel import get_core_count, map_in_threads
from tpu_training.data.vectors import l2_normalize
from tpu_training.formats.rows import CPU_CACHE_VALUES, make_block_slices
from tpu_training.search.int8_matmul import matmul_int8

# AVX2 adds two products of an unsigned and a signed byte in 16 bits: 2 × (2 × 90) × 91 just fits.
INDEX_QUANTIZATION_LEVELS, QUERY_QUANTIZATION_LEVELS = 90, 91
ROW_GROUP_SIZE, PARTITION_VALUES = 16, 2**23
MIN_RESIDUAL_NORM = 0.01
SUPPORTED_WIDTHS = range(32, 2**16)
"""Narrower vectors gain nothing, and wider ones could overflow 32 bits."""

CandidatePairs = tuple[np.ndarray, np.ndarray]
"""Each pair's row in the index tile, and its query index."""


class QuantizedVectors(NamedTuple):
    """`scale`, `error_norm` and `norm` have one value for each query, or one for an entire index tile."""

    codes: np.ndarray
    scale: np.ndarray
    error_norm: np.ndarray
    """The distance between a dequantized vector and the original."""
    norm: np.ndarray


class CentringTransform:
    """Shrinks the queries' mean direction, so that all 8 bits encode the differences between vectors.

    Along that direction, queries are multiplied by the residual norm, and index vectors are centred on the queries'
    mean and divided by it. All of a query's products therefore decrease by the same offset.
    """

    def __init__(self, queries: np.ndarray) -> None:
        mean = queries.mean(axis=0)
        self._direction, self._mean_norm = l2_normalize(mean), np.linalg.norm(mean)
        self._residual_norm = np.sqrt(np.maximum(1 - self._mean_norm**2, np.float32(MIN_RESIDUAL_NORM**2)))

    def transform_queries(self, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the transformed queries, and the offset by which each one's products decrease."""
        projections = queries @ self._direction
        return queries + np.outer(
            projections * self._residual_norm - projections, self._direction
        ), projections * self._mean_norm

    def transform_index(self, vectors: np.ndarray) -> np.ndarray:
        projections = vectors @ self._direction
        centred = np.outer((projections - self._mean_norm) / self._residual_norm - projections, self._direction)
        return np.add(centred, vectors, out=centred)


def quantize_queries(queries: np.ndarray) -> QuantizedVectors:
    scales = np.abs(queries).max(axis=1).clip(1e-6) / np.float32(QUERY_QUANTIZATION_LEVELS)
    levels, errors = _round_with_error_norms(queries * (1 / scales[:, None]))
    return QuantizedVectors(
        np.ascontiguousarray(levels.astype(np.int8).T), scales, errors * scales, _compute_row_norms(queries)
    )


def quantize_index_tile(tile: np.ndarray) -> QuantizedVectors:
    scale = np.float32(max(tile.max(), -tile.min(), 1e-6) / INDEX_QUANTIZATION_LEVELS)
    codes, error = np.empty(tile.shape, np.uint8), np.float32(0)
    for rows in make_block_slices(tile, CPU_CACHE_VALUES):
        levels, errors = _round_with_error_norms(tile[rows] * (1 / scale))
        np.add(levels, INDEX_QUANTIZATION_LEVELS, out=codes[rows], casting="unsafe")
        error = max(error, errors.max())
    return QuantizedVectors(codes, np.asarray(scale), np.asarray(error * scale), _compute_row_norms(tile).max())


def find_candidate_pairs(
    queries: QuantizedVectors, tile: QuantizedVectors, min_scores: np.ndarray, max_pair_count: float
) -> CandidatePairs | None:
    """Returns the pairs whose product may reach the query's `min_scores`, or None if over `max_pair_count` do."""
    lower_bounds = min_scores.astype(np.float64) - _compute_error_bound(queries.error_norm, queries.norm, tile)
    thresholds = np.floor(lower_bounds / queries.scale / tile.scale).clip(-(2**31), 2**31 - 1).astype(np.int32)
    products = matmul_int8(tile.codes, queries.codes, INDEX_QUANTIZATION_LEVELS)
    # Few pairs pass, so the maximum over a group of rows rejects most of them together.
    row_groups = products.reshape(math.gcd(len(products), ROW_GROUP_SIZE), -1)
    group_indices = np.flatnonzero(row_groups.max(axis=0).reshape(-1, len(thresholds)) >= thresholds)
    is_candidate = row_groups.take(group_indices, axis=1) >= thresholds[group_indices % len(thresholds)]
    if np.count_nonzero(is_candidate) > max_pair_count:
        return None
    group_rows, hits = np.divmod(np.flatnonzero(is_candidate), len(group_indices))
    return np.divmod(group_rows * row_groups.shape[1] + group_indices[hits], len(thresholds))


class QuantizedIndex:
    """An int8 copy of an index, for one query at a time. The search time is dominated by memory reads."""

    def __init__(self, vectors: np.ndarray) -> None:
        # ONNX Runtime has a kernel for one unsigned row times signed columns, so the two sides swap their forms.
        partitions = list(
            map_in_threads(
                lambda rows: quantize_queries(l2_normalize(vectors[rows])), make_block_slices(vectors, PARTITION_VALUES)
            )
        )
        self._codes = [partition.codes for partition in partitions]
        self._scales = np.concatenate([partition.scale for partition in partitions])
        self._error_norms = np.concatenate([partition.error_norm for partition in partitions])
        self._code_sums = np.concatenate([codes.sum(axis=0, dtype=np.int32) for codes in self._codes])

    def find_candidates(self, query: np.ndarray, k: int) -> np.ndarray:
        """Returns the rows, ascending, that may be among the `k` nearest of `query`, which is shaped (1, width)."""
        quantized_query = quantize_index_tile(l2_normalize(query))

        def compute_products(codes: np.ndarray) -> np.ndarray:
            return matmul_int8(quantized_query.codes, codes, 0)[0]

        with ThreadPoolExecutor(get_core_count()) as pool:
            shifted = np.concatenate(list(pool.map(compute_products, self._codes)))
        cosines = (
            (shifted - INDEX_QUANTIZATION_LEVELS * self._code_sums).astype(np.float32)
            * self._scales
            * quantized_query.scale
        )
        errors = _compute_error_bound(self._error_norms, 1, quantized_query)
        kth_lower_bound = np.partition(cosines - errors, -k)[-k]
        return np.flatnonzero(cosines + errors >= kth_lower_bound)


def _compute_error_bound(errors: np.ndarray, norms: np.ndarray | int, tile: QuantizedVectors) -> np.ndarray:
    """Bounds the error of products with `tile`, from both sides' quantization errors and float32 rounding."""
    float32_error = math.sqrt(tile.codes.shape[1]) * 2.0**-22 * (1 + tile.norm)
    return errors * (tile.norm + tile.error_norm) + (norms * tile.error_norm + float32_error)


def _round_with_error_norms(scaled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    levels = np.rint(scaled)
    scaled -= levels
    return levels, _compute_row_norms(scaled)


def _compute_row_norms(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("nd,nd->n", vectors, vectors))
