"""Each label's nearest image, at a cost that does not depend on how many images the labels have."""

import numpy as np

from tpu_training.data.vectors import l2_normalize
from tpu_training.formats.rows import BLOCK_VALUES, make_block_slices
from tpu_training.search.index import CandidateFilter
from tpu_training.search.ranking import Ranking

MAX_QUERIES_PER_BATCH, PAIRS_PER_BLOCK = 512, 2**20


def find_nearest_labels(
    queries: np.ndarray, index: np.ndarray, labels: np.ndarray, count: int, candidate_filter: CandidateFilter | None
) -> Ranking:
    """Returns the nearest allowed image of each of a query's `count` nearest labels, padded with row −1.

    `queries` is (Q, width), `index` (N, width) and `labels` (N,) codes, of which −1 is no label. Ties are in row order.
    """
    rows_by_label = np.argsort(labels, kind="stable")[np.count_nonzero(labels < 0) :]
    label_count = int(labels.max()) + 1
    batch_size = int(np.clip(BLOCK_VALUES // label_count, 1, MAX_QUERIES_PER_BATCH))
    blocks = make_block_slices(index, index.shape[1] * PAIRS_PER_BLOCK // batch_size)
    rankings = []
    for start in range(0, len(queries), batch_size):
        query_indices = np.arange(start, min(start + batch_size, len(queries)))
        vectors, shape = l2_normalize(queries[query_indices]), (len(query_indices), label_count)
        best = Ranking(np.full(shape, -np.inf, np.float32), np.full(shape, -1))
        for rows in filter(len, (rows_by_label[block] for block in blocks)):
            cosines = vectors @ l2_normalize(index[rows]).T
            if candidate_filter:
                cosines[~candidate_filter(query_indices, np.broadcast_to(rows, cosines.shape))] = -np.inf
            _update_best_images(best, cosines, rows, labels[rows])
        order = np.lexsort((best.rows, -best.scores))[:, :count]
        nearest = Ranking(*(np.take_along_axis(values, order, axis=1) for values in best))
        rankings.append(nearest.filter_candidates(nearest.rows >= 0, count))
    return Ranking(*map(np.concatenate, zip(*rankings, strict=True)))


def _update_best_images(best: Ranking, cosines: np.ndarray, rows: np.ndarray, sorted_labels: np.ndarray) -> None:
    """`best` is (queries, labels), and `cosines` is (queries, rows)."""
    labels, starts, sizes = np.unique(sorted_labels, return_index=True, return_counts=True)
    maxima = np.maximum.reduceat(cosines, starts, axis=1)
    is_maximum = cosines == np.repeat(maxima, sizes, axis=1)
    first_rows = np.minimum.reduceat(np.where(is_maximum, rows.astype(np.int32), np.int32(2**31 - 1)), starts, axis=1)
    is_better = maxima > best.scores[:, labels]
    best.rows[:, labels] = np.where(is_better, first_rows, best.rows[:, labels])
    best.scores[:, labels] = np.maximum(maxima, best.scores[:, labels])
