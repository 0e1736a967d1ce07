"""The one type for each query's ordered candidates, from an index or from a re-ranking stage."""

from typing import NamedTuple

import numpy as np


class Ranking(NamedTuple):
    """Each query's candidates, best first, with the scores that put them in that order. Row −1 is no candidate."""

    scores: np.ndarray
    """float32, (queries, k). From an index they are cosines, and equal ones are in index order."""
    rows: np.ndarray
    """Integer index rows, (queries, k)."""

    @classmethod
    def ordered(cls, scores: np.ndarray, rows: np.ndarray) -> "Ranking":
        """Sorts each row by descending score. Equal scores keep their order.

        Both arrays are (queries, candidates).
        """
        scores = np.where(rows < 0, -np.inf, scores).astype(np.float32)
        order = np.argsort(-scores, axis=1, kind="stable")
        return cls(np.take_along_axis(scores, order, axis=1), np.take_along_axis(rows, order, axis=1))

    @classmethod
    def allocate_empty(cls, query_count: int, k: int) -> "Ranking":
        """Returns uninitialised arrays for the caller to fill."""
        return cls(np.empty((query_count, k), np.float32), np.empty((query_count, k), np.int32))

    def filter_candidates(self, is_kept: np.ndarray, k: int) -> "Ranking":
        """Returns each query's first `k` kept candidates, padded with row −1 and score −∞."""
        return Ranking(compact_rows(self.scores, is_kept, k, -np.inf), compact_rows(self.rows, is_kept, k, -1))

    def truncate(self, k: int) -> "Ranking":
        return Ranking(self.scores[:, :k], self.rows[:, :k])


def mark_first_occurrences(codes: np.ndarray) -> np.ndarray:
    """True where a code is the first of its value in its row of (N, columns) `codes`, unless it is −1."""
    sort_indices = np.argsort(codes, axis=1, kind="stable")
    is_group_start = np.diff(np.take_along_axis(codes, sort_indices, axis=1), axis=1, prepend=-1) != 0
    is_first = np.empty(codes.shape, bool)
    np.put_along_axis(is_first, sort_indices, is_group_start, axis=1)
    return is_first


def compact_rows(values: np.ndarray, is_kept: np.ndarray, k: int, fill_value: float) -> np.ndarray:
    """Returns the first `k` kept values of each row, padded with `fill_value`.

    From (N, columns) values and a boolean mask of that shape to (N, k).
    """
    kept_counts = is_kept.cumsum(axis=1, dtype=np.int32)
    kept = np.full((len(values), k), fill_value, values.dtype)
    kept[np.arange(k) < kept_counts[:, -1:]] = values[is_kept & (kept_counts <= k)]
    return kept


def drop_self_matches(ranking: Ranking, self_rows: np.ndarray) -> Ranking:
    """Removes one column: each query's own row if it is listed, and otherwise its last neighbour."""
    return ranking.filter_candidates(ranking.rows != self_rows[:, None], ranking.rows.shape[1] - 1)


def pad_ranking(ranking: Ranking, fallback_rows: np.ndarray) -> Ranking:
    """Replaces each list's trailing −1s with the rows of `fallback_rows` that it does not hold yet. Those score 0."""
    rows = ranking.rows.copy()
    for query in np.flatnonzero(rows[:, -1] < 0):
        listed = [row for row in dict.fromkeys([*rows[query].tolist(), *fallback_rows[query].tolist()]) if row >= 0]
        rows[query, : len(listed)] = listed[: rows.shape[1]]
    return Ranking(np.where((ranking.rows < 0) & (rows >= 0), 0, ranking.scores), rows)
