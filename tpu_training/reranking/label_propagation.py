"""The label term of `auto`: how likely a query and an index image are to carry one label of the labelled set."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, diags_array
from scipy.special import expit

from tpu_training.evaluation.metrics import RETRIEVAL_DEPTH
from tpu_training.evaluation.retrieval import GroundTruth
from tpu_training.reranking.diffusion import Diffusion
from tpu_training.reranking.sparse import SparseRow, build_sparse_matrix, iterate_sparse_products, prune_entries
from tpu_training.reranking.task import SearchTask
from tpu_training.search.index import build_index
from tpu_training.search.ranking import Ranking, drop_self_matches

PROBE_COUNT, LABELLED_NEIGHBOUR_COUNT, PROPAGATION_ITERATIONS = 1500, 10, 10
MIN_VOTE_FRACTION, MIN_LABEL_PROBABILITY = 0.003, 0.01
MIN_LABEL_WEIGHT, GAP_WEIGHT_SCALE, GAP_STEEPNESS = 0.1, 0.6, 3
"""The term's weight grows with the gap between top-1 accuracy and mAP@100 in the labelled set."""
COVERAGE_SMOOTHING, SELF_LOOP_WEIGHT = 0.9, 0.05
"""The neighbours' weight in an image's coverage features, and the weight of its self-loop."""
PROXIMITY_MIDPOINT, PROXIMITY_STEEPNESS = 0.1, 6
LABELLED_FRACTION_MIDPOINT, REFERENCE_PERCENTILE, LABELLED_FRACTION_STEEPNESS = 0.6, 80, 10
"""Coverage is 0.5 where the labelled fraction is 0.6 of its 80th percentile over the index."""


class LabelledSetStatistics(NamedTuple):
    """The results of a leave-one-out search of the labelled set."""

    accuracy: float
    """The top-1 accuracy."""
    map_at_100: float
    known_cosine: float
    """The median cosine to the nearest labelled image."""
    unknown_cosine: float
    """The same, with the image's own class excluded."""

    @property
    def label_weight(self) -> float:
        """High accuracy with low mAP means that classes span dissimilar views, which only labels can link."""
        gap = max(0, self.accuracy - self.map_at_100)
        return float(MIN_LABEL_WEIGHT + GAP_WEIGHT_SCALE * np.expm1(GAP_STEEPNESS * gap))


def compute_label_terms(task: SearchTask, diffusion: Diffusion) -> Iterator[SparseRow]:
    assert task.labelled_vectors is not None
    view = diffusion.graph.make_whitened_view
    whitened = replace(
        task, queries=view(task.queries), index=view(task.index), labelled_vectors=view(task.labelled_vectors)
    )
    statistics = _measure_labelled_set(whitened)
    query_probabilities, index_probabilities, mean_coverage = _propagate_labels(whitened, diffusion, statistics)
    task.remarks.append(
        f"Added a label term of weight {statistics.label_weight:.1f}: the labelled set seems to cover "
        f"{mean_coverage:.0%} of the index; within it, the nearest label is right for {statistics.accuracy:.0%} "
        f"and plain kNN scores {statistics.map_at_100:.2f}."
    )
    return iterate_sparse_products(statistics.label_weight * query_probabilities, index_probabilities)


def _measure_labelled_set(task: SearchTask) -> LabelledSetStatistics:
    labelled, labels = task.labelled_vectors, task.labels
    assert labelled is not None and labels is not None
    probes = np.sort(np.random.default_rng(0).permutation(len(labels))[:PROBE_COUNT])
    cosines, rows = drop_self_matches(
        build_index(labelled, task.knn_backend).search(labelled[probes], RETRIEVAL_DEPTH + 1), probes
    )
    is_same_label = labels[rows] == labels[probes, None]
    precisions = (
        GroundTruth(labels[probes], labels, probes, np.arange(len(labels))).evaluate_rankings(rows).average_precisions
    )
    unknown_cosine = float(np.median(np.where(is_same_label, cosines[:, -1:], cosines).max(axis=1)))
    has_positive = ~np.isnan(precisions)
    if not has_positive.any():
        return LabelledSetStatistics(0.0, 0.0, 1.0, unknown_cosine)
    return LabelledSetStatistics(
        float(is_same_label[has_positive, 0].mean()),
        float(precisions[has_positive].mean()),
        float(np.median(cosines[has_positive, 0])),
        unknown_cosine,
    )


def _propagate_labels(
    task: SearchTask, diffusion: Diffusion, statistics: LabelledSetStatistics
) -> tuple[csr_array, csr_array, float]:
    """Returns the queries' and the index's label probabilities, (rows, labels), and the index's mean coverage.

    The probabilities are multiplied by the coverage: the probability that an image's class is in the labelled set.
    """
    labels, index_neighbours = task.labels, task.find_labelled_neighbours("index", LABELLED_NEIGHBOUR_COUNT)
    assert labels is not None

    def compute_votes(neighbours: Ranking, local_means: np.ndarray) -> csr_array:
        return build_sparse_matrix(
            diffusion.compute_affinities(neighbours.scores, local_means[:, None]),
            labels[neighbours.rows],
            labels.max() + 1,
        )

    direct_votes, degrees = (
        compute_votes(index_neighbours, diffusion.index_local_mean_similarity),
        diffusion.edges.sum(axis=1),
    )
    normalizer = diags_array(1 / (degrees + direct_votes.sum(axis=1)))
    cosine_range = max(statistics.known_cosine - statistics.unknown_cosine, diffusion.temperature / 2)
    # Two coverage features: the proximity to the labelled set, relative to that of its own images, and the
    # fraction of an image's edge weight that goes to labelled images.
    proximity = (index_neighbours.scores[:, 0] - statistics.unknown_cosine) / cosine_range
    coverage_features = initial_features = np.stack([proximity, (normalizer @ direct_votes).sum(axis=1)], axis=1)
    propagated_votes = normalizer @ direct_votes
    for _ in range(PROPAGATION_ITERATIONS):
        propagated_votes = _prune_minor_labels(normalizer @ (diffusion.edges @ propagated_votes + direct_votes))
        neighbour_features = (diffusion.edges @ coverage_features + SELF_LOOP_WEIGHT * coverage_features) / (
            degrees[:, None] + SELF_LOOP_WEIGHT
        )
        coverage_features = COVERAGE_SMOOTHING * neighbour_features + (1 - COVERAGE_SMOOTHING) * initial_features
    midpoint_fraction = LABELLED_FRACTION_MIDPOINT * np.percentile(coverage_features[:, 1], REFERENCE_PERCENTILE)

    def compute_coverage(coverage_features: np.ndarray) -> np.ndarray:
        proximity_factor = expit(PROXIMITY_STEEPNESS * (coverage_features[:, 0] - PROXIMITY_MIDPOINT))
        return proximity_factor * expit(
            LABELLED_FRACTION_STEEPNESS * np.log(coverage_features[:, 1] / midpoint_fraction)
        )

    def compute_label_probabilities(scores: csr_array, coverage_features: np.ndarray) -> csr_array:
        return prune_entries(
            diags_array(compute_coverage(coverage_features))
            @ _normalize_row_sums(_normalize_row_sums(scores).power(2)),
            MIN_LABEL_PROBABILITY,
        )

    query_scores = diffusion.seeds @ propagated_votes + compute_votes(
        task.find_labelled_neighbours("queries", LABELLED_NEIGHBOUR_COUNT), diffusion.query_local_mean_similarity
    )
    return (
        compute_label_probabilities(query_scores, _normalize_row_sums(diffusion.seeds) @ coverage_features),
        compute_label_probabilities(propagated_votes, coverage_features),
        float(compute_coverage(coverage_features).mean()),
    )


def _normalize_row_sums(matrix: csr_array) -> csr_array:
    return diags_array(1 / matrix.sum(axis=1).clip(1e-300)) @ matrix


def _prune_minor_labels(matrix: csr_array) -> csr_array:
    """Drops entries below `MIN_VOTE_FRACTION` of their row sum, which bounds the label count of an image."""
    return prune_entries(matrix, MIN_VOTE_FRACTION * np.repeat(matrix.sum(axis=1), np.diff(matrix.indptr)))
