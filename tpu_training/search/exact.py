"""Query batching and tie-breaking for all exact kNN paths, in memory that does not grow with the index."""

from collections.abc import Callable, Iterator

import numpy as np

from tfrecords_tools.common.parallel import get_core_count, map_in_threads
from tfrecords_tools.common.progress import ProgressCallback, track_progress
from tpu_training.data.vectors import compute_exact_cosine_matrix, compute_exact_cosines, l2_normalize
from tpu_training.formats.rows import make_block_slices, select_rows_lazily
from tpu_training.search.ranking import Ranking

QUERY_CHUNK_VALUES = 2**25
TIE_TOLERANCE = 2e-6
"""The largest difference between float32 cosines of identical vectors at different positions in a matrix product."""
EXTRA_K, EXTRA_K_FRACTION, K_GROWTH_FACTOR = 2, 0.15, 8
"""A search returns extra neighbours to detect a tie at rank k, and multiplies k by the factor if there is one."""
MAX_PAIRS_PER_BATCH = 2**24
MIN_PAIRS_PER_THREAD = 2048
MATRIX_PRODUCT_SPEEDUP = 8
"""A cosine in a matrix product costs at most this fraction of a separate one."""

ChunkSearch = Callable[[np.ndarray, int, ProgressCallback], Ranking]
"""Maps (unit queries, k, progress callback) to their k nearest rows. Near-equal cosines may be in any order."""
BatchSearch = Callable[[np.ndarray, int], np.ndarray]


def find_exact_neighbours(
    queries: np.ndarray, index: np.ndarray, k: int, select_search: Callable[[int], ChunkSearch]
) -> Ranking:
    """Returns each query's min(k, len(index)) nearest rows, with ties in row order.

    `select_search(query_count)` returns the function that computes the cosines for a batch of that size.
    """
    k = min(k, len(index))
    result = Ranking.allocate_empty(len(queries), k)

    def search_batch(query_indices: np.ndarray, search_k: int) -> np.ndarray:
        batch = select_query_rows(queries, query_indices)
        neighbours = _search_in_chunks(batch, len(index), search_k, select_search(len(batch)))
        is_past_ties = neighbours.scores[:, k - 1] - neighbours.scores[:, -1] > TIE_TOLERANCE
        is_zero = ~neighbours.scores.any(axis=1)
        _break_ties(neighbours, queries, query_indices, index, k)
        result.scores[query_indices], result.rows[query_indices] = neighbours.truncate(k)
        return is_past_ties | is_zero

    search_with_growing_k(len(queries), k + EXTRA_K + int(EXTRA_K_FRACTION * k), len(index), search_batch)
    return result


def search_with_growing_k(query_count: int, initial_k: int, max_k: int, search_batch: BatchSearch) -> None:
    """Repeats a search with a larger k until every query is complete or k reaches `max_k`.

    `search_batch(query_indices, k)` stores its results and returns a boolean array of shape (len(query_indices),)
    that is True for complete queries. The others are searched again with k multiplied by `K_GROWTH_FACTOR`.
    """
    pending, k = np.arange(query_count), initial_k
    while len(pending):
        k = min(k, max_k)
        is_complete = np.concatenate([search_batch(batch, k) for batch in split_query_batches(pending, k)])
        pending = pending[~is_complete & (k < max_k)]
        k *= K_GROWTH_FACTOR


def split_query_batches(queries: np.ndarray, k: int) -> Iterator[np.ndarray]:
    """Splits query indices into batches of about `MAX_PAIRS_PER_BATCH` (query, neighbour) pairs at most."""
    batch_count = -(-len(queries) * k // MAX_PAIRS_PER_BATCH)
    yield from np.array_split(queries, max(1, min(batch_count, len(queries))))


def select_query_rows(queries: np.ndarray, query_indices: np.ndarray) -> np.ndarray:
    return queries if len(query_indices) == len(queries) else select_rows_lazily(queries, query_indices)


def _break_ties(neighbours: Ranking, queries: np.ndarray, query_indices: np.ndarray, index: np.ndarray, k: int) -> None:
    """Recomputes near-equal cosines in float64, in place, so that identical vectors tie and are in row order."""
    is_near_next = neighbours.scores[:, :-1] - neighbours.scores[:, 1:] <= TIE_TOLERANCE
    is_near_tie = np.pad(is_near_next, [(0, 0), (0, 1)]) | np.pad(is_near_next, [(0, 0), (1, 0)])
    can_reach_top_k = neighbours.scores >= neighbours.scores[:, k - 1 : k] - TIE_TOLERANCE
    batch_rows, ranks = np.nonzero(is_near_tie & can_reach_top_k)
    if not len(batch_rows):
        return
    rows = neighbours.rows[batch_rows, ranks]
    tied_rows = np.unique(rows)
    if (
        len(rows) * MATRIX_PRODUCT_SPEEDUP > len(query_indices) * len(tied_rows)
        and len(tied_rows) * index.shape[1] <= QUERY_CHUNK_VALUES
    ):
        # Many queries tie on the same rows, as among copies of one image.
        cosines = compute_exact_cosine_matrix(queries[query_indices], index[tied_rows])[
            batch_rows, np.searchsorted(tied_rows, rows)
        ]
    else:
        cosines = _compute_exact_cosines_in_threads(queries, query_indices[batch_rows], index, rows)
    order = np.lexsort((rows, -cosines, batch_rows))
    neighbours.scores[batch_rows, ranks], neighbours.rows[batch_rows, ranks] = cosines[order], rows[order]


def _compute_exact_cosines_in_threads(
    queries: np.ndarray, query_rows: np.ndarray, index: np.ndarray, index_rows: np.ndarray
) -> np.ndarray:
    """Uses all cores: on one, this takes longer than an accelerator's entire search."""
    thread_count = min(get_core_count(), len(index_rows) // MIN_PAIRS_PER_THREAD)
    if thread_count < 2:
        return compute_exact_cosines(queries, query_rows, index, index_rows)
    parts = np.array_split(np.arange(len(index_rows)), thread_count)
    cosines = map_in_threads(
        lambda part: compute_exact_cosines(queries, query_rows[part], index, index_rows[part]), parts
    )
    return np.concatenate(list(cosines))


def _search_in_chunks(queries: np.ndarray, index_row_count: int, k: int, search_chunk: ChunkSearch) -> Ranking:
    neighbours = Ranking.allocate_empty(len(queries), k)
    chunk_count = max(1, len(make_block_slices(queries, QUERY_CHUNK_VALUES)))
    chunk_rows = -(-len(queries) // chunk_count)  # Equal chunks keep the progress estimate accurate.
    chunks = make_block_slices(queries, chunk_rows * queries.shape[1])
    with track_progress("search", len(chunks) * index_row_count) as advance:
        for chunk in chunks:
            neighbours.scores[chunk], neighbours.rows[chunk] = search_chunk(l2_normalize(queries[chunk]), k, advance)
    return neighbours
