"""The `Index` protocol, its exact implementations, and the selection among them.

`approximate.ApproximateIndex` is the faiss implementation.
"""

import functools
from abc import abstractmethod
from collections.abc import Callable
from typing import Protocol

import numpy as np

from tfrecords_tools.common.errors import InputError, make_unknown_name_error
from tfrecords_tools.common.progress import ProgressCallback
from tpu_training.engines import host
from tpu_training.formats.rows import select_rows_lazily
from tpu_training.search import exact, int8_prefilter, knn_cpu
from tpu_training.search.knn_engine import DeviceIndex
from tpu_training.search.ranking import Ranking

KNN_BACKENDS = ("auto", "engine", "numpy")
MIN_MULTIPLICATIONS_FOR_ACCELERATOR = 10**12
"""Below this, a CPU finishes the search before an accelerator has started."""
MIN_QUERIES_FOR_PREFILTER, MIN_MULTIPLICATIONS_FOR_PREFILTER = 400, 2 * 10**10
"""Below these, quantizing the index or loading ONNX Runtime costs more than the int8 prefilter saves."""
QUANTIZED_SIZE_RANGE = range(2**21, 2**32)
"""In array elements. A smaller index is fast in float32, and the int8 copy of a larger one would exceed 4 GB."""

CandidateFilter = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps query indices (n,) and their candidate index rows (n, k) to a boolean mask (n, k) of the allowed matches."""


class Index(Protocol):
    """Cosine kNN over `vectors`, shaped (rows, width). A subclass implements `find_nearest` and inherits `search`."""

    vectors: np.ndarray

    def __len__(self) -> int:
        return len(self.vectors)

    @abstractmethod
    def find_nearest(self, queries: np.ndarray, k: int) -> Ranking:
        """Returns each query's min(k, len(self)) nearest rows. Neither queries nor vectors need be normalised."""

    def search(
        self, queries: np.ndarray, k: int, candidate_filter: CandidateFilter | None = None, extra_k: int = 1
    ) -> Ranking:
        """Returns the nearest rows that `candidate_filter` allows, padded with −1.

        The first pass retrieves `k + extra_k` rows. Queries with fewer than `k` allowed rows are searched again.
        """
        if candidate_filter is None:
            return self.find_nearest(queries, k)
        k = min(k, len(self))
        result = Ranking.allocate_empty(len(queries), k)

        def search_batch(query_indices: np.ndarray, search_k: int) -> np.ndarray:
            candidates = self.find_nearest(exact.select_query_rows(queries, query_indices), search_k)
            is_allowed = candidate_filter(query_indices, candidates.rows) & (candidates.rows >= 0)
            allowed = candidates.filter_candidates(is_allowed, k)
            result.scores[query_indices], result.rows[query_indices] = allowed
            return allowed.rows[:, -1] >= 0

        exact.search_with_growing_k(len(queries), k + extra_k, len(self), search_batch)
        return result


def build_index(vectors: np.ndarray, knn_backend: str = "auto") -> Index:
    """Returns an exact index of `vectors`, which are not copied and must not change after the first search.

    `knn_backend` is "engine" (TensorFlow or JAX, on all devices), "numpy" (faster on a CPU, with no start-up time),
    or "auto", which uses the engine for large searches on an accelerator.
    """
    if knn_backend not in KNN_BACKENDS:
        raise make_unknown_name_error("kNN backend", knn_backend, KNN_BACKENDS)
    if knn_backend != "engine":
        return AdaptiveIndex(vectors, can_use_engine=knn_backend == "auto")
    if host.count_hosts() > 1:
        raise InputError("--knn engine would wait for this job's other hosts. Omit the option.")
    return EngineIndex(vectors)


class ExactIndex(Index):
    """Adds batching and tie-breaking to a subclass's `search_chunk`."""

    def __init__(self, vectors: np.ndarray) -> None:
        self.vectors = vectors

    def find_nearest(self, queries: np.ndarray, k: int) -> Ranking:
        return exact.find_exact_neighbours(queries, self.vectors, k, self._select_search)

    @abstractmethod
    def search_chunk(self, queries: np.ndarray, k: int, advance: ProgressCallback) -> Ranking:
        """See `exact.ChunkSearch`."""

    def _select_search(self, query_count: int) -> exact.ChunkSearch:
        return self.search_chunk


class FlatIndex(ExactIndex):
    """Scores all pairs in float32, on the CPU."""

    def search_chunk(self, queries: np.ndarray, k: int, advance: ProgressCallback) -> Ranking:
        return knn_cpu.search_chunk(queries, self.vectors, k, advance, use_prefilter=False)


class Int8PrefilterIndex(ExactIndex):
    """Excludes most pairs by their int8 products, and scores the rest in float32, on the CPU."""

    def search_chunk(self, queries: np.ndarray, k: int, advance: ProgressCallback) -> Ranking:
        return knn_cpu.search_chunk(queries, self.vectors, k, advance, use_prefilter=True)


class EngineIndex(ExactIndex):
    """Searches on the engine's devices, where the vectors stay between searches if they fit."""

    def __init__(self, vectors: np.ndarray) -> None:
        super().__init__(vectors)
        self._device_index = DeviceIndex(vectors)

    def search_chunk(self, queries: np.ndarray, k: int, advance: ProgressCallback) -> Ranking:
        return self._device_index.search_chunk(queries, k, advance)


class AdaptiveIndex(ExactIndex):
    """Selects the fastest path by the size of the search: the engine for each batch, or else a CPU path by chunk."""

    def __init__(self, vectors: np.ndarray, can_use_engine: bool) -> None:
        super().__init__(vectors)
        self._engine_index = EngineIndex(vectors) if can_use_engine else None

    def _select_search(self, query_count: int) -> exact.ChunkSearch:
        is_large = query_count * self.vectors.size >= MIN_MULTIPLICATIONS_FOR_ACCELERATOR
        if self._engine_index is not None and is_large and host.is_single_accelerator_host():
            return self._engine_index.search_chunk
        return self.search_chunk

    def search_chunk(self, queries: np.ndarray, k: int, advance: ProgressCallback) -> Ranking:
        use_prefilter = (
            len(queries) >= MIN_QUERIES_FOR_PREFILTER
            and len(queries) * self.vectors.size >= MIN_MULTIPLICATIONS_FOR_PREFILTER
            and self.vectors.shape[1] in int8_prefilter.SUPPORTED_WIDTHS
            and len(self) >= 2 * knn_cpu.compute_prefilter_start_row(k)
        )
        return (Int8PrefilterIndex if use_prefilter else FlatIndex)(self.vectors).search_chunk(queries, k, advance)


class SingleQueryIndex(Index):
    """An exact index for repeated one-query searches. The first search of a large index makes an int8 copy of it."""

    def __init__(self, vectors: np.ndarray) -> None:
        self.vectors = vectors

    @functools.cached_property
    def _quantized_index(self) -> int8_prefilter.QuantizedIndex:
        return int8_prefilter.QuantizedIndex(self.vectors)

    def find_nearest(self, queries: np.ndarray, k: int) -> Ranking:
        can_quantize = (
            self.vectors.size in QUANTIZED_SIZE_RANGE and self.vectors.shape[1] in int8_prefilter.SUPPORTED_WIDTHS
        )
        if not can_quantize or len(queries) > 1 or k >= len(self):
            return build_index(self.vectors, "numpy").find_nearest(queries, k)
        rows = self._quantized_index.find_candidates(queries[:1], k)
        neighbours = FlatIndex(select_rows_lazily(self.vectors, rows)).find_nearest(queries, k)
        return Ranking(neighbours.scores, rows[neighbours.rows])


def search_excluding_groups(
    queries: np.ndarray,
    index: np.ndarray,
    k: int,
    query_groups: np.ndarray,
    index_groups: np.ndarray,
    knn_backend: str = "auto",
) -> Ranking:
    """Returns each query's nearest index rows outside its own group. Groups are non-negative integer codes.

    `queries` is (Q, width) and `index` (N, width), with one group code per row. The ranking is (Q, k).
    """
    group_sizes = np.bincount(index_groups, minlength=query_groups.max() + 1)[query_groups]
    extra_k = min(int(group_sizes.max()), max(k, exact.K_GROWTH_FACTOR))
    group_filter = make_group_exclusion_filter(query_groups, index_groups)
    return build_index(index, knn_backend).search(queries, k, group_filter, extra_k)


def make_group_exclusion_filter(query_groups: np.ndarray, index_groups: np.ndarray) -> CandidateFilter:
    return lambda queries, rows: index_groups[rows] != query_groups[queries, None]


def combine_filters(first: CandidateFilter | None, second: CandidateFilter | None) -> CandidateFilter | None:
    """Returns a filter that allows what both allow. None allows everything."""
    if first is None or second is None:
        return first or second
    return lambda queries, rows: first(queries, rows) & second(queries, rows)
