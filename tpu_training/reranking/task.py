"""The inputs of a re-ranking stage: vectors, and the labelled set's labels, but never query or index labels."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from tpu_training.evaluation.encounters import COPY_COSINE, find_bursts
from tpu_training.formats.embeddings import Embeddings, has_compatible_local_features
from tpu_training.formats.rows import select_rows_lazily
from tpu_training.reranking.fusion import FusionWeights, MatchScores
from tpu_training.search.exact import search_with_growing_k
from tpu_training.search.graph import NeighbourGraph
from tpu_training.search.index import CandidateFilter, Index, build_index
from tpu_training.search.local_index import LocalIndex
from tpu_training.search.ranking import Ranking
from tpu_training.search.stored_indexes import load_approximate_index, load_neighbour_graph


def build_local_index(index: Embeddings, group: str | None = None, knn_backend: str = "auto") -> LocalIndex | None:
    """`group` names the column of encounters."""
    if index.local_features is None:
        return None
    return LocalIndex(
        index.local_features, lambda: find_bursts(index, group), knn_backend, index.manifest.validation_score
    )


@dataclass
class SearchTask:
    queries: np.ndarray
    index: np.ndarray
    labelled_vectors: np.ndarray | None = None
    labels: np.ndarray | None = None
    """A code from 0 for each labelled vector."""
    knn_backend: str = "auto"
    index_copy_rows: np.ndarray | None = None
    """For each index image, the labelled row that is known to be the same image, or −1."""
    candidate_filter: CandidateFilter | None = None
    query_local_features: np.ndarray | None = None
    local_index: LocalIndex | None = None
    """Set only if both sides have local features, from one model."""
    fusion_weights: FusionWeights | None = None
    """Set where labels have chosen them."""
    graph: NeighbourGraph | None = None
    """The index's neighbour graph, if it is stored or has been built."""
    approximate_index: Index | None = None
    """If set, `search_knn` uses it instead of an exact index."""
    remarks: list[str] = field(default_factory=list)
    """Messages for the user on what the stages chose, and why."""
    match_scores: MatchScores | None = field(default=None, init=False)
    """Each matcher's scores, once local matching has run."""
    _knn_ranking: Ranking | None = field(default=None, init=False)

    @classmethod
    def from_embeddings(cls, queries: Embeddings, index: Embeddings, knn_backend: str = "auto") -> "SearchTask":
        """Includes the local features, if both sides are compatible, and any stored graph or approximate index."""
        task = cls(
            queries.vectors,
            index.vectors,
            knn_backend=knn_backend,
            graph=load_neighbour_graph(index),
            approximate_index=load_approximate_index(index),
        )
        if has_compatible_local_features(queries, index):
            task.query_local_features, task.local_index = (
                queries.local_features,
                build_local_index(index, None, knn_backend),
            )
        elif queries.local_features is not None or index.local_features is not None:
            task.remarks.append("No local matching: both sides need `embed --local`, with one model.")
        return task

    def search_knn(self, k: int) -> Ranking:
        """Returns each query's `k` nearest allowed rows. The result is cached, as the stages share it."""
        if self._knn_ranking is None or self._knn_ranking.rows.shape[1] < min(k, len(self.index)):
            self._knn_ranking = (self.approximate_index or build_index(self.index, self.knn_backend)).search(
                self.queries, k, self.candidate_filter
            )
        return self._knn_ranking.truncate(k)

    def select_queries(self, query_indices: np.ndarray) -> "SearchTask":
        candidate_filter = self.candidate_filter
        return replace(
            self,
            queries=select_rows_lazily(self.queries, query_indices),
            query_local_features=None
            if self.query_local_features is None
            else select_rows_lazily(self.query_local_features, query_indices),
            candidate_filter=candidate_filter
            and (lambda queries, rows: candidate_filter(query_indices[queries], rows)),
            remarks=[],
        )

    def select_top_k(self, candidates: Iterable[tuple[np.ndarray, ...]], k: int) -> Ranking:
        """Returns each query's best `k` allowed candidates, padded with row −1.

        `candidates` yields (index rows, scores, *tie-breaking scores) for each query. Remaining ties are in row order.
        """
        ranking = Ranking(np.full((len(self.queries), k), -np.inf, np.float32), np.full((len(self.queries), k), -1))
        for query, (rows, *scores) in enumerate(candidates):
            indices = np.arange(len(rows))
            if self.candidate_filter:
                indices = indices[self.candidate_filter(np.array([query]), rows[None])[0]]
            if len(indices) > k:
                indices = indices[scores[0][indices] >= np.partition(scores[0][indices], -k)[-k]]
            indices = indices[np.lexsort((rows[indices], *(-each[indices] for each in reversed(scores))))[:k]]
            ranking.scores[query, : len(indices)], ranking.rows[query, : len(indices)] = (
                scores[0][indices],
                rows[indices],
            )
        return ranking

    def find_labelled_neighbours(self, source: str, count: int) -> Ranking:
        """Returns the nearest labelled rows of `source`, "queries" or "index", excluding each image and its copies."""
        assert self.labelled_vectors is not None
        vectors, labelled, count = getattr(self, source), self.labelled_vectors, min(count, len(self.labelled_vectors))
        copy_rows = (
            self.index_copy_rows
            if source == "index" and self.index_copy_rows is not None
            else np.full(len(vectors), -1)
        )

        def search_batch(query_indices: np.ndarray, search_k: int) -> np.ndarray:
            unfiltered = build_index(labelled, self.knn_backend).search(
                select_rows_lazily(vectors, query_indices), search_k
            )
            cosines, rows = unfiltered.filter_candidates(
                (unfiltered.scores < COPY_COSINE) & (unfiltered.rows != copy_rows[query_indices, None]), count
            )
            neighbours.scores[query_indices], neighbours.rows[query_indices] = np.where(rows < 0, 0, cosines), rows
            return rows[:, -1] >= 0

        neighbours = Ranking.allocate_empty(len(vectors), count)
        search_with_growing_k(len(vectors), count + 1, len(labelled), search_batch)
        return neighbours
