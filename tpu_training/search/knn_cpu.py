"""The kNN on a CPU. Each thread has its own queries, so top-k selection runs in parallel, like the products."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from tfrecords_tools.common.parallel import get_blas_controller, get_core_count
from tfrecords_tools.common.progress import ProgressCallback
from tpu_training.data.vectors import compute_inverse_norms, compute_paired_products, l2_normalize
from tpu_training.search import int8_prefilter
from tpu_training.search.ranking import Ranking
from tpu_training.search.top_k import TopKAccumulator

QUERY_TILE_ROWS, INDEX_TILE_ROWS, INDEX_BLOCK_VALUES = 1024, 4096, 2**23
MAX_CANDIDATE_FRACTION = 0.02
"""The fraction of a tile's pairs at which rescoring costs as much as the prefilter saves."""


class _IndexTile(NamedTuple):
    first_row: int
    vectors: np.ndarray
    quantized: int8_prefilter.QuantizedVectors | None = None
    inverse_norms: np.ndarray | None = None
    """Set if `vectors` are not normalised: with few queries, scaling the products is cheaper."""


def compute_prefilter_start_row(k: int) -> float:
    """Returns the n at which few enough pairs pass the prefilter. After n index rows, about 3 * k / n of them do."""
    return 3 * k / MAX_CANDIDATE_FRACTION


def search_chunk(
    queries: np.ndarray, index: np.ndarray, k: int, advance: ProgressCallback, use_prefilter: bool
) -> Ranking:
    """Returns the `k` nearest index rows of unit `queries`. `advance` is called with the index rows searched."""
    core_count = get_core_count()
    thread_count = max(1, min(core_count, len(queries) // 64))
    groups = np.array_split(queries, -(-len(queries) // (QUERY_TILE_ROWS * thread_count)) * thread_count)
    block_rows = max(1, INDEX_BLOCK_VALUES // index.shape[1])
    tile_rows = min(block_rows, max(INDEX_TILE_ROWS, 4 * k, QUERY_TILE_ROWS * INDEX_TILE_ROWS // 4 // len(groups[0])))
    tile_rows += -tile_rows % int8_prefilter.ROW_GROUP_SIZE
    prefilter_start_row = compute_prefilter_start_row(k)
    centring = int8_prefilter.CentringTransform(queries) if use_prefilter else None
    searches = [_PrefilteredSearch(group, k, centring) if centring else _Float32Search(group, k) for group in groups]

    def read_tile(first_row: int) -> _IndexTile:
        vectors = index[first_row : first_row + tile_rows]
        if (
            not use_prefilter
            and len(queries) < index.shape[1]
            and (inverse_norms := compute_inverse_norms(vectors)) is not None
        ):
            return _IndexTile(first_row, vectors, inverse_norms=inverse_norms)
        vectors = np.ascontiguousarray(l2_normalize(vectors))
        if centring and first_row >= prefilter_start_row:
            return _IndexTile(first_row, vectors, int8_prefilter.quantize_index_tile(centring.transform_index(vectors)))
        return _IndexTile(first_row, vectors)

    def search_tiles(search: _Float32Search, tiles: list[_IndexTile]) -> None:
        for tile in tiles:
            search.search_tile(tile)

    starts, tiles_per_block = range(0, len(index), tile_rows), max(thread_count, block_rows // tile_rows)
    with (
        ThreadPoolExecutor(thread_count) as pool,
        get_blas_controller().limit(limits=max(1, core_count // thread_count)),
    ):
        for first in range(0, len(starts), tiles_per_block):
            tiles = list(pool.map(read_tile, starts[first : first + tiles_per_block]))
            list(pool.map(functools.partial(search_tiles, tiles=tiles), searches))
            advance(sum(len(tile.vectors) for tile in tiles))
    cosines, rows = zip(*(search.top_k.to_ranking() for search in searches), strict=True)
    return Ranking(np.concatenate(cosines), np.concatenate(rows))


class _Float32Search:
    """Searches for one group of queries with dense float32 matrix products."""

    def __init__(self, queries: np.ndarray, k: int) -> None:
        self.queries, self.top_k = np.ascontiguousarray(queries), TopKAccumulator(len(queries), k)

    def search_tile(self, tile: _IndexTile) -> None:
        cosines = self.queries @ tile.vectors.T
        if tile.inverse_norms is not None:
            cosines *= tile.inverse_norms
        self.top_k.add_score_tile(cosines, tile.first_row)


class _PrefilteredSearch(_Float32Search):
    """Computes float32 cosines only for the pairs that pass the int8 prefilter."""

    def __init__(self, queries: np.ndarray, k: int, centring: int8_prefilter.CentringTransform) -> None:
        super().__init__(queries, k)
        centred, self.score_offsets = centring.transform_queries(queries)
        self.quantized_queries = int8_prefilter.quantize_queries(centred)
        self.failure_count = self.backoff_tile_count = 0

    def search_tile(self, tile: _IndexTile) -> None:
        pairs = self._find_tile_candidates(tile)
        if pairs is None:
            super().search_tile(tile)
            return
        rows, queries = pairs
        cosines = compute_paired_products(self.queries, queries, tile.vectors, rows)
        improving = np.flatnonzero(cosines > self.top_k.kth_best_scores[queries])
        improving = improving[np.argsort(queries[improving])]
        self.top_k.add_candidates(queries[improving], cosines[improving], tile.first_row + rows[improving])

    def _find_tile_candidates(self, tile: _IndexTile) -> int8_prefilter.CandidatePairs | None:
        self.backoff_tile_count -= 1
        if tile.quantized is None or self.backoff_tile_count >= 0:
            return None
        max_pair_count = MAX_CANDIDATE_FRACTION * len(self.queries) * len(tile.vectors)
        if pairs := int8_prefilter.find_candidate_pairs(
            self.quantized_queries, tile.quantized, self.top_k.kth_best_scores - self.score_offsets, max_pair_count
        ):
            self.failure_count = 0
            return pairs
        self.backoff_tile_count = 2**self.failure_count  # The next tiles are likely to fail too.
        self.failure_count += 1
        return None
