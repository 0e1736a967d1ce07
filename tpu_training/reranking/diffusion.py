"""Diffusion of query similarities over the index's neighbour graph."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array, diags_array

from tfrecords_tools.common.parallel import map_in_threads
from tpu_training.reranking.sparse import SparseRow, build_sparse_matrix, iterate_sparse_rows, prune_entries
from tpu_training.reranking.task import SearchTask
from tpu_training.search.graph import GRAPH_NEIGHBOUR_COUNT, NeighbourGraph
from tpu_training.search.ranking import Ranking, pad_ranking

LOCAL_MEAN_NEIGHBOUR_COUNT = 3
"""An image's local mean similarity is its mean cosine to this many neighbours."""
RELATIVE_TEMPERATURE = 0.25
"""As a fraction of the median distance to a nearest neighbour."""
MAX_COPY_DISTANCE = 1e-4
NON_MUTUAL_EDGE_WEIGHT, DEGREE_OFFSET = 0.2, 0.1
ALPHA, DIFFUSION_ITERATIONS = 0.9, 15
PRUNE_THRESHOLD = 3e-4
QUERY_BATCH_SIZE, SEED_CANDIDATE_COUNT = 64, 100
MIN_DIFFUSION_INDEX_SIZE = 2 * (GRAPH_NEIGHBOUR_COUNT + 1)


class Diffusion:
    """Edge weights are relative to both ends' local mean similarity, so dense and sparse regions are comparable."""

    def __init__(self, task: SearchTask, ranking: Ranking) -> None:
        task.graph = self.graph = task.graph or NeighbourGraph.from_vectors(task.index, task.knn_backend)
        row_count, neighbours = len(task.index), self.graph.neighbours
        distances = 1 - neighbours.scores[:, 0]
        distinct_distances = distances[distances > MAX_COPY_DISTANCE]  # Duplicates would bias the scale.
        self.temperature = RELATIVE_TEMPERATURE * (
            float(np.median(distinct_distances)) if len(distinct_distances) else 1.0
        )
        self.index_local_mean_similarity = neighbours.scores[:, :LOCAL_MEAN_NEIGHBOUR_COUNT].mean(axis=1)
        directed = build_sparse_matrix(
            self._compute_edge_weights(neighbours, self.index_local_mean_similarity), neighbours.rows, row_count
        )
        mutual, symmetric = directed.minimum(directed.T), directed.maximum(directed.T)
        self.edges = (1 - NON_MUTUAL_EDGE_WEIGHT) * mutual + NON_MUTUAL_EDGE_WEIGHT * symmetric

        whitened_scores = self._compute_whitened_scores(task, ranking.truncate(SEED_CANDIDATE_COUNT))
        seeds = Ranking.ordered(whitened_scores, ranking.rows[:, :SEED_CANDIDATE_COUNT]).truncate(GRAPH_NEIGHBOUR_COUNT)
        self.query_local_mean_similarity = seeds.scores[:, :LOCAL_MEAN_NEIGHBOUR_COUNT].clip(-1).mean(axis=1)
        is_mutual = seeds.scores >= neighbours.scores[seeds.rows, -1]
        weights = self._compute_edge_weights(seeds, self.query_local_mean_similarity) * np.where(
            is_mutual, 1, NON_MUTUAL_EDGE_WEIGHT
        )
        self.seeds = build_sparse_matrix(weights, seeds.rows.clip(0), row_count)

    def compute_affinities(self, cosines: np.ndarray, local_means: np.ndarray) -> np.ndarray:
        """Float64 edge weights shaped like `cosines`. A weight is 1 where the cosine equals the local mean."""
        return np.exp(np.clip((cosines.astype(np.float64) - local_means) / self.temperature, -200, 20))

    def diffuse_seeds(self) -> Iterator[SparseRow]:
        """Yields Σ (ALPHA·S)^n applied to each query's seeds, scaled to a maximum of 1. S is the normalised graph."""
        scaling = diags_array((self.edges.sum(axis=1) + DEGREE_OFFSET) ** -0.5)
        transition = (ALPHA * (scaling @ self.edges @ scaling)).tocsr().astype(np.float32)

        def diffuse_batch(start: int) -> csr_array:
            seeds = self.seeds[start : start + QUERY_BATCH_SIZE]
            total = current_scores = (diags_array(1 / seeds.max(axis=1).toarray().ravel()) @ seeds).astype(np.float32)
            for _ in range(DIFFUSION_ITERATIONS):
                current_scores = prune_entries(current_scores @ transition, PRUNE_THRESHOLD)
                total = total + current_scores
            return total

        for total in map_in_threads(diffuse_batch, range(0, self.seeds.shape[0], QUERY_BATCH_SIZE)):
            yield from ((rows, scores / scores.max()) for rows, scores in iterate_sparse_rows(total))

    def _compute_edge_weights(self, ranking: Ranking, local_means: np.ndarray) -> np.ndarray:
        return self.compute_affinities(
            ranking.scores, (local_means[:, None] + self.index_local_mean_similarity[ranking.rows]) / 2
        )

    def _compute_whitened_scores(self, task: SearchTask, ranking: Ranking) -> np.ndarray:
        """Returns each candidate's whitened cosine, plus the offset that earlier stages added to its raw cosine."""

        def rescore_batch(start: int) -> np.ndarray:
            block = slice(start, start + QUERY_BATCH_SIZE)
            raw_cosines, whitened = self.graph.compute_raw_and_whitened_cosines(
                task.queries[block], task.index, ranking.rows[block].clip(0)
            )
            score_offsets = np.where(ranking.rows[block] < 0, 0, ranking.scores[block] - raw_cosines)
            return whitened + score_offsets - score_offsets[:, :LOCAL_MEAN_NEIGHBOUR_COUNT].mean(axis=1, keepdims=True)

        return np.concatenate(list(map_in_threads(rescore_batch, range(0, len(ranking.rows), QUERY_BATCH_SIZE))))


def rerank_diffusion(task: SearchTask, ranking: Ranking) -> Ranking:
    if len(task.index) < MIN_DIFFUSION_INDEX_SIZE:
        return ranking
    return pad_ranking(task.select_top_k(Diffusion(task, ranking).diffuse_seeds(), ranking.rows.shape[1]), ranking.rows)
