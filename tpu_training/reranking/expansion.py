"""Index augmentation with query expansion: each vector becomes a weighted sum of its neighbours."""

import numpy as np

from tpu_training.data.vectors import l2_normalize
from tpu_training.formats.rows import BLOCK_VALUES, allocate_mapped_array, make_block_slices
from tpu_training.reranking.task import SearchTask
from tpu_training.search.index import build_index
from tpu_training.search.ranking import Ranking

EXPANSION_NEIGHBOUR_COUNT, WEIGHT_EXPONENT = 10, 3


def rerank_expansion(task: SearchTask, ranking: Ranking) -> Ranking:
    augmented = build_index(allocate_mapped_array(task.index.shape, np.float32), task.knn_backend)
    _add_neighbours(
        augmented.vectors,
        build_index(task.index, task.knn_backend).search(task.index, EXPANSION_NEIGHBOUR_COUNT),
        task.index,
    )
    queries = l2_normalize(task.queries[:])
    _add_neighbours(
        queries, augmented.search(queries, EXPANSION_NEIGHBOUR_COUNT, task.candidate_filter), augmented.vectors
    )
    return augmented.search(queries, ranking.rows.shape[1], task.candidate_filter)


def _add_neighbours(sums: np.ndarray, ranking: Ranking, vectors: np.ndarray) -> None:
    for rows in make_block_slices(sums, BLOCK_VALUES // EXPANSION_NEIGHBOUR_COUNT):
        sums[rows] += np.einsum(
            "nk,nkd->nd", ranking.scores[rows].clip(0) ** WEIGHT_EXPONENT, l2_normalize(vectors[ranking.rows[rows]])
        )
