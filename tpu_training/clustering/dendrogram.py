"""Agglomerative clustering of images by individual, without labels. docs/clustering.md explains the method."""

from dataclasses import dataclass

import numpy as np
from scipy.cluster import hierarchy
from scipy.sparse import csgraph, csr_array, diags_array, eye_array, vstack
from scipy.spatial.distance import squareform

from tpu_training.data.components import find_connected_components
from tpu_training.formats.label_codes import group_indices
from tpu_training.reranking.sparse import build_sparse_matrix, prune_entries
from tpu_training.search.ranking import Ranking

MIN_NEIGHBOUR_WEIGHT, MIN_SIMILARITY = 0.01, 0.05
CUT_THRESHOLDS = np.linspace(0.2, 0.85, 14)
"""The candidate values of the minimum mean similarity at which clusters are merged."""
MAX_PARTITION_SIZE, ROW_BATCH_SIZE = 3000, 2000
CANNOT_LINK_DISTANCE = 1e9
"""One such pair keeps the mean distance of any two clusters above every cut."""


@dataclass
class Dendrogram:
    """Average linkage. A leaf is a set of images that are known to show one individual."""

    shared_neighbour_similarity: csr_array
    """The cosine of two leaves' neighbour weights, from 0 to 1, (leaves, leaves)."""
    merges: np.ndarray
    """One leaf from each of the two merged clusters, (merges, 2)."""
    merge_distances: np.ndarray
    """1 − the two clusters' mean similarity, (merges,)."""

    @classmethod
    def from_ranking(
        cls, neighbours: Ranking, exponent: float, leaf_indices: np.ndarray, frames: np.ndarray
    ) -> "Dendrogram":
        """`neighbours` holds each image's nearest others. Images that share one of `frames` are never merged."""
        similarities = _compute_shared_neighbour_similarity(neighbours, exponent, leaf_indices)
        frames_by_leaf = csr_array((np.ones(len(frames), np.float32), (leaf_indices, frames)))
        merges, distances = [], []
        for members in group_indices(_partition_graph(similarities)):
            if len(members) == 1:
                continue
            pair_distances = 1 - similarities[members][:, members].toarray()
            pair_distances[(frames_by_leaf[members] @ frames_by_leaf[members].T).nonzero()] = CANNOT_LINK_DISTANCE
            condensed_distances = squareform(pair_distances, checks=False)
            leaf_by_cluster = members.tolist()  # SciPy gives each merged cluster the next index.
            for first, second, distance, _ in hierarchy.linkage(condensed_distances.clip(0), "average").tolist():
                merges.append((leaf_by_cluster[int(first)], leaf_by_cluster[int(second)]))
                distances.append(distance)
                leaf_by_cluster.append(leaf_by_cluster[int(first)])
        return cls(similarities, np.array(merges, int).reshape(-1, 2), np.array(distances))

    def cut_at_similarity(self, min_similarity: float) -> np.ndarray:
        """Returns each leaf's cluster, numbered from 0."""
        firsts, seconds = self.merges[self.merge_distances <= 1 - min_similarity].T
        return find_connected_components(self.shared_neighbour_similarity.shape[0], [(firsts, seconds)])

    def compute_cluster_similarities(self, clusters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each leaf's mean similarity to the rest of its cluster, and to the nearest other cluster."""
        sizes = np.bincount(clusters)
        sums = (
            self.shared_neighbour_similarity
            @ build_sparse_matrix(np.ones(len(clusters)), clusters[:, None], len(sizes))
        ).tocoo()
        is_own = sums.col == clusters[sums.row]
        own, other = np.zeros(len(clusters)), np.zeros(len(clusters))
        own[sums.row[is_own]] = sums.data[is_own] / (sizes[sums.col[is_own]] - 1)
        np.maximum.at(other, sums.row[~is_own], sums.data[~is_own] / sizes[sums.col[~is_own]])
        return own, other

    def compute_silhouette(self, min_similarity: float) -> float:
        """The mean over the leaves at that cut. A leaf that is alone counts as 0."""
        own, other = self.compute_cluster_similarities(self.cut_at_similarity(min_similarity))
        # A cluster that holds nearly every leaf has no other to be compared with, and would always score best.
        other = np.maximum(other, self.shared_neighbour_similarity.sum(axis=1) / max(1, len(own) - 1))
        return float(np.mean((own > 0) * (own - other) / (1 - np.minimum(own, other)).clip(1e-6)))


def _compute_shared_neighbour_similarity(neighbours: Ranking, exponent: float, leaf_indices: np.ndarray) -> csr_array:
    count, is_valid = len(leaf_indices), neighbours.rows >= 0
    min_scores = np.where(is_valid, neighbours.scores, np.inf).min(axis=1, keepdims=True)
    proximities = (np.where(is_valid, neighbours.scores, min_scores) - min_scores) / (
        neighbours.scores[:, :1] - min_scores
    ).clip(1e-6)
    weights = prune_entries(
        build_sparse_matrix(proximities**exponent, neighbours.rows.clip(0), count), MIN_NEIGHBOUR_WEIGHT
    ) + eye_array(count)
    pooled = (build_sparse_matrix(np.ones(count), leaf_indices[:, None], leaf_indices.max() + 1).T @ weights).tocsr()
    normalized = (diags_array(pooled.power(2).sum(axis=1) ** -0.5) @ pooled).astype(np.float32)
    columns, starts = normalized.T.tocsr(), range(0, normalized.shape[0], ROW_BATCH_SIZE)
    similarities = vstack(
        [prune_entries(normalized[n : n + ROW_BATCH_SIZE] @ columns, MIN_SIMILARITY) for n in starts], "csr"
    )
    similarities.setdiag(0)
    return prune_entries(similarities, MIN_SIMILARITY)


def _partition_graph(similarities: csr_array) -> np.ndarray:
    """Returns each leaf's partition. Linkage needs quadratic memory, so the weakest edges are cut to bound the size."""
    edges = csgraph.minimum_spanning_tree(-prune_entries(similarities.copy(), CUT_THRESHOLDS[0])).tocoo()
    partitions = hierarchy.DisjointSet(range(similarities.shape[0]))
    order = np.argsort(edges.data, kind="stable")
    for first, second in zip(edges.row[order].tolist(), edges.col[order].tolist(), strict=True):
        if partitions.subset_size(first) + partitions.subset_size(second) <= MAX_PARTITION_SIZE:
            partitions.merge(first, second)
    return np.array([partitions[leaf] for leaf in range(similarities.shape[0])])
