"""Choosing the fusion's weights by searching an index with some of its own images, with or without labels."""

import numpy as np

from tpu_training.data.vectors import MIN_COSINE_DISTANCE
from tpu_training.evaluation.encounters import find_encounters
from tpu_training.evaluation.retrieval import GroundTruth
from tpu_training.formats.embeddings import Embeddings
from tpu_training.formats.label_codes import encode_labels
from tpu_training.formats.rows import select_rows_lazily
from tpu_training.reranking.fusion import (
    GLOBAL_BACKGROUND_RANK,
    LOCAL_BACKGROUND_RANK,
    MIN_LABELLED_PROBE_COUNT,
    FusionWeights,
    MatchScores,
)
from tpu_training.reranking.match_scores import collect_match_scores
from tpu_training.reranking.task import SearchTask
from tpu_training.search.index import make_group_exclusion_filter
from tpu_training.search.local_index import SHORTLIST_SIZE, LocalIndex
from tpu_training.search.ranking import Ranking

LABELLED_PROBE_COUNT, UNLABELLED_PROBE_COUNT = 200, 100
CLUSTER_TIGHTNESS_RANGE = 0.3, 0.45
"""The logarithm of the distance of an index image's 51st neighbour over its 11th's, at full and at zero weight."""
VALIDATION_SCORE_RANGE = 0.8, 0.95
"""Likewise. It also shows a good model where the index has too few images a class to form clusters."""
MIN_DECISIVE_EVIDENCE, MIN_DECISIVE_PROBE_COUNT = 2.5, 25
VECTOR_AGREEMENT_RANGE, PATCH_AGREEMENT_RANGE = (0.35, 0.55), (0.45, 0.7)
"""A matcher's mean reciprocal rank of the decisive keypoint matches, at which it has least and full weight."""
MAX_KEYPOINT_WEIGHT = 1.0


def fit_fusion_weights(labelled: Embeddings, local_index: LocalIndex, group: str | None = None) -> FusionWeights | None:
    """Searches `labelled` across encounters with images that its model never saw. None if there are too few."""
    (encounters,), (labels,) = find_encounters([labelled], group).codes, encode_labels(labelled.labels)
    has_other_encounter = GroundTruth(labels, labels, encounters, encounters).relevant_counts > 0
    eligible = np.flatnonzero(has_other_encounter & ~np.isin(encounters, encounters[labelled.trained]))
    if len(eligible) < MIN_LABELLED_PROBE_COUNT:
        return None
    rows = np.sort(np.random.default_rng(0).permutation(eligible)[:LABELLED_PROBE_COUNT])
    task = _make_probe_task(labelled.vectors, local_index, rows, encounters)
    scores = collect_match_scores(task, task.search_knn(SHORTLIST_SIZE))
    return scores.fit_weights(labels[scores.rows] == labels[rows, None])


def select_unlabelled_weights(vectors: np.ndarray, local_index: LocalIndex) -> FusionWeights:
    """Decisive keypoint matches within the index stand in for labels, and show how far to trust the other matchers.

    The weights fall to 0 if the vectors form large, tight clusters, or validated well. Such a model knows its classes,
    and local matches then mostly link whatever else two images share.
    """
    rows = np.unique(np.linspace(0, len(vectors) - 1, UNLABELLED_PROBE_COUNT).astype(int))
    task = _make_probe_task(vectors, local_index, rows, local_index.bursts)
    neighbours = task.search_knn(SHORTLIST_SIZE)
    factor = float(np.interp(_measure_cluster_tightness(neighbours), CLUSTER_TIGHTNESS_RANGE, (1, 0)))
    factor *= float(np.interp(local_index.validation_score or 0, VALIDATION_SCORE_RANGE, (1, 0)))
    weights = FusionWeights()
    if factor and len(rows) >= MIN_DECISIVE_PROBE_COUNT and local_index.keypoint_features is not None:
        weights = select_weights_by_agreement(collect_match_scores(task, neighbours))
    return FusionWeights(*(factor * weight for weight in weights))


def select_weights_by_agreement(scores: MatchScores) -> FusionWeights:
    """The defaults, unless the vectors or the patches often miss the decisive keypoint matches."""
    evidence, default = scores.compute_keypoint_evidence(), FusionWeights()
    is_decisive, best_columns = evidence.max(axis=1) > MIN_DECISIVE_EVIDENCE, evidence.argmax(axis=1)[:, None]
    if is_decisive.sum() < MIN_DECISIVE_PROBE_COUNT:
        return default

    def measure_agreement(values: np.ndarray) -> float:
        is_ahead = (values >= np.take_along_axis(values, best_columns, axis=1)) & (scores.rows >= 0)
        return float(np.mean(1 / is_ahead.sum(axis=1)[is_decisive]))

    keypoint_weight = np.interp(
        measure_agreement(scores.global_scores), VECTOR_AGREEMENT_RANGE, (MAX_KEYPOINT_WEIGHT, default.keypoints)
    )
    patch_factor = np.interp(measure_agreement(scores.patch_scores), PATCH_AGREEMENT_RANGE, (0, 1))
    return FusionWeights(
        float(keypoint_weight), float(patch_factor * keypoint_weight * default.patches / default.keypoints)
    )


def _make_probe_task(vectors: np.ndarray, local_index: LocalIndex, rows: np.ndarray, groups: np.ndarray) -> SearchTask:
    return SearchTask(
        select_rows_lazily(vectors, rows),
        vectors,
        candidate_filter=make_group_exclusion_filter(groups[rows], groups),
        query_local_features=select_rows_lazily(local_index.local_features, rows),
        local_index=local_index,
    )


def _measure_cluster_tightness(neighbours: Ranking) -> float:
    """0 for an index that is too small to tell."""
    is_complete = (neighbours.rows >= 0).sum(axis=1) > GLOBAL_BACKGROUND_RANK
    if not is_complete.any():
        return 0.0
    distances = (1 - neighbours.scores[is_complete]).clip(MIN_COSINE_DISTANCE)
    return float(np.median(np.log(distances[:, GLOBAL_BACKGROUND_RANK] / distances[:, LOCAL_BACKGROUND_RANK])))
