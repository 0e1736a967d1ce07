"""Streaming top-k selection over tiles of scores."""

import numpy as np

from tpu_training.search.ranking import Ranking


class TopKAccumulator:
    """Each query's k best candidates. Cosine and row share one integer, so one sort orders both."""

    def __init__(self, query_count: int, k: int) -> None:
        self.k, self._empty_key = k, _pack_keys(np.array([-np.inf], np.float32), np.array([0]))[0]
        self.packed_keys = np.full((query_count, k), self._empty_key)
        self.kth_best_scores = np.full(query_count, -np.inf, np.float32)

    def add_score_tile(self, cosines: np.ndarray, first_row: int) -> None:
        """Adds cosines shaped (queries, tile rows). Most are below `kth_best_scores`, and cost one comparison."""
        is_candidate = cosines > self.kth_best_scores[:, None]
        if np.count_nonzero(is_candidate) > 4 * self.k * len(cosines):
            is_candidate &= cosines >= np.partition(cosines, -self.k, axis=1)[:, -self.k, None]
        flat_indices = np.flatnonzero(is_candidate)
        queries, columns = np.divmod(flat_indices, cosines.shape[1])
        self.add_candidates(queries, cosines.ravel()[flat_indices], columns + first_row)

    def add_candidates(self, queries: np.ndarray, cosines: np.ndarray, rows: np.ndarray) -> None:
        """Adds candidates from three parallel arrays, which must be sorted by `queries`."""
        if not len(queries):
            return
        query_starts = np.flatnonzero(np.diff(queries, prepend=-1))
        updated_queries, counts = queries[query_starts], np.diff(query_starts, append=len(queries))
        merged = np.full((len(updated_queries), self.k + counts.max()), self._empty_key)
        merged[:, : self.k] = self.packed_keys[updated_queries]
        slots = np.arange(len(queries)) - np.repeat(query_starts, counts)
        merged[np.repeat(np.arange(len(updated_queries)), counts), self.k + slots] = _pack_keys(cosines, rows)
        merged.partition(self.k - 1, axis=1)
        self.packed_keys[updated_queries] = merged[:, : self.k]
        self.kth_best_scores[updated_queries] = _unpack_keys(merged[:, self.k - 1]).scores

    def to_ranking(self) -> Ranking:
        return _unpack_keys(np.sort(self.packed_keys, axis=1))


def _convert_sortable_bits(bits: np.ndarray) -> np.ndarray:
    """Converts between a float32's bits and an integer with the same sort order. It is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def _pack_keys(cosines: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return (_convert_sortable_bits((0 - cosines).view(np.int32)).astype(np.int64) << 32) | rows


def _unpack_keys(keys: np.ndarray) -> Ranking:
    return Ranking(
        0 - _convert_sortable_bits((keys >> 32).astype(np.int32)).view(np.float32), (keys & 0xFFFFFFFF).astype(np.int32)
    )
