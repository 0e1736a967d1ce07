"""Grouping embeddings by individual. docs/clustering.md explains the method."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tfrecords_tools.common.columns import normalize_column_name
from tfrecords_tools.common.parallel import map_in_threads
from tpu_training.clustering.dendrogram import CUT_THRESHOLDS, Dendrogram
from tpu_training.clustering.large_classes import find_large_classes
from tpu_training.data.components import EdgeList, find_connected_components
from tpu_training.evaluation.encounters import find_frames, find_near_duplicates, read_encounter_edges
from tpu_training.evaluation.metrics import compute_adjusted_rand_index
from tpu_training.formats.embeddings import Embeddings
from tpu_training.formats.label_codes import encode_labels
from tpu_training.reranking.fusion import MatchScores
from tpu_training.reranking.local import rerank_local_adaptive
from tpu_training.reranking.stages import MIN_RERANK_CANDIDATES
from tpu_training.reranking.task import SearchTask, build_local_index
from tpu_training.search.index import make_group_exclusion_filter
from tpu_training.search.ranking import Ranking

CLUSTERING_NEIGHBOUR_COUNT, WEIGHT_EXPONENTS = 50, (1, 2, 4)
"""A higher exponent puts the weight on fewer neighbours, which suits smaller classes."""
MIN_NEIGHBOUR_COUNT, MAX_NEIGHBOUR_FRACTION = 20, 0.25
"""In a small set, longer lists would all hold the same images."""
MIN_UNTRAINED_IMAGE_COUNT, MIN_MATCH_PROBABILITY = 100, 0.2

MatchProbabilityEstimator = Callable[[Ranking, MatchScores | None, np.ndarray], np.ndarray]
"""Maps each image's neighbours and cluster to the probability that its best match in that cluster is correct."""


@dataclass
class Grouping:
    clusters: np.ndarray
    """(N,) each image's cluster, numbered from 0."""
    cohesion: np.ndarray
    """(N,) each image's similarity to the rest of its cluster."""
    duplicate_rows: EdgeList
    """The pairs of near-duplicates."""
    description: str
    """How the cut was chosen."""


@dataclass
class NeighbourLists:
    ranking: Ranking
    """Each image's nearest others, by the fused score where there are local features."""
    best_cosines: np.ndarray
    """(N, 1)"""
    match_scores: MatchScores | None
    leaves: np.ndarray
    """(N,) one code for near-duplicates."""
    frames: np.ndarray
    """(N,) one code for the boxes in one image."""

    @classmethod
    def from_task(cls, task: SearchTask, images: Embeddings, group: str | None) -> "NeighbourLists":
        ranking = task.search_knn(MIN_RERANK_CANDIDATES)
        frames, duplicates = find_frames(images), find_near_duplicates(images, ranking.rows[:, 0])
        leaves = _split_clusters_by_frame(find_connected_components(len(images), [duplicates]), frames)
        task.query_local_features, task.local_index = images.local_features, build_local_index(images, group)
        return cls(rerank_local_adaptive(task, ranking), ranking.scores[:, :1], task.match_scores, leaves, frames)

    def build_dendrogram(self, exponent: float) -> Dendrogram:
        # Uncapped, a burst frame's fused score would outweigh all the image's other matches.
        capped = Ranking(np.minimum(self.ranking.scores, self.best_cosines), self.ranking.rows)
        count = min(
            CLUSTERING_NEIGHBOUR_COUNT, max(MIN_NEIGHBOUR_COUNT, int(MAX_NEIGHBOUR_FRACTION * len(self.leaves)))
        )
        return Dendrogram.from_ranking(capped.truncate(count), exponent, self.leaves, self.frames)

    def select_cut(self, score_cut: Callable[[Dendrogram, float], float]) -> tuple[float, float]:
        """Returns the weight exponent and the threshold with the highest score."""

        def find_best_cut(exponent: float) -> tuple[float, float, float]:
            tree = self.build_dendrogram(exponent)
            return max((score_cut(tree, threshold), exponent, threshold) for threshold in CUT_THRESHOLDS)

        return max(map_in_threads(find_best_cut, WEIGHT_EXPONENTS))[1:]


def group_by_individual(
    images: Embeddings,
    labelled: Embeddings | None,
    group: str | None,
    estimate_probabilities: MatchProbabilityEstimator,
) -> Grouping:
    """Clusters `images`, whose own labels play no part. `labelled` images, if any, select the cut."""
    task, cohesion = make_self_search_task(images), np.ones(len(images))
    nearest = task.search_knn(MIN_RERANK_CANDIDATES)
    encounters = find_connected_components(len(images), [read_encounter_edges(images, group)[1]])
    clusters = find_large_classes(images.vectors, nearest, encounters)
    cut, description = (None, "Split where the groups are clearest") if labelled is None else _fit_cut(labelled, group)

    remaining = np.flatnonzero(clusters < 0)
    clusters[remaining] = len(images) + remaining
    if len(remaining) > 1:
        subset = images if len(remaining) == len(images) else images.select_rows(remaining)
        lists = NeighbourLists.from_task(task if subset is images else make_self_search_task(subset), subset, group)
        small_clusters, cohesion[remaining] = cluster_neighbour_lists(lists, cut, estimate_probabilities)
        clusters[remaining] = len(images) + small_clusters
    clusters = _split_clusters_by_frame(clusters, find_frames(images))
    return Grouping(clusters, cohesion, find_near_duplicates(images, nearest.rows[:, 0]), description)


def cluster_neighbour_lists(
    lists: NeighbourLists, cut: tuple[float, float] | None, estimate_probabilities: MatchProbabilityEstimator
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each image's cluster and its cohesion. `cut` is as from `select_cut`."""
    exponent, threshold = cut or lists.select_cut(Dendrogram.compute_silhouette)
    tree = lists.build_dendrogram(exponent)
    leaf_clusters = tree.cut_at_similarity(threshold)
    clusters, cohesion = leaf_clusters[lists.leaves], tree.compute_cluster_similarities(leaf_clusters)[0][lists.leaves]
    # Every image has a nearest neighbour, so one that shows an individual of its own can join a cluster by chance.
    is_supported = estimate_probabilities(lists.ranking, lists.match_scores, clusters) >= MIN_MATCH_PROBABILITY
    return np.where(is_supported, clusters, len(clusters) + lists.leaves), cohesion * is_supported


def score_clusters(clusters: np.ndarray, labels: list[str]) -> float | None:
    """The adjusted Rand index over the labelled rows; None with fewer than two."""
    (codes,) = encode_labels(labels)
    is_labelled = codes >= 0
    return compute_adjusted_rand_index(codes[is_labelled], clusters[is_labelled]) if is_labelled.sum() > 1 else None


def _fit_cut(labelled: Embeddings, group: str | None) -> tuple[tuple[float, float], str]:
    if np.sum(~labelled.trained) >= MIN_UNTRAINED_IMAGE_COUNT:  # A model groups its own training images too neatly.
        labelled = labelled.select_rows(np.flatnonzero(~labelled.trained))
    group = group if group and normalize_column_name(group) in labelled.columns else None
    lists, (labels,) = (
        NeighbourLists.from_task(make_self_search_task(labelled), labelled, group),
        encode_labels(labelled.labels),
    )
    cut = lists.select_cut(
        lambda tree, threshold: compute_adjusted_rand_index(labels, tree.cut_at_similarity(threshold)[lists.leaves])
    )
    return cut, f"Split as finely as suits {len(labelled):,} labelled images"


def make_self_search_task(images: Embeddings) -> SearchTask:
    rows = np.arange(len(images))
    return SearchTask(images.vectors, images.vectors, candidate_filter=make_group_exclusion_filter(rows, rows))


def _split_clusters_by_frame(clusters: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """Of a cluster's boxes in one image, all but the first get clusters of their own. The result is numbered from 0."""
    rows = np.arange(len(clusters))
    is_first = np.isin(rows, np.unique([clusters, frames], axis=1, return_index=True)[1])
    return np.unique(np.where(is_first, clusters, clusters.max() + 1 + rows), return_inverse=True)[1]
