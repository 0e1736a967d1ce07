"""The one fusion of the global, patch and keypoint scores. docs/local-matching.md gives the formula and its reasons."""

import itertools
from typing import NamedTuple

import numpy as np

from tpu_training.data.vectors import MIN_COSINE_DISTANCE

GLOBAL_BACKGROUND_RANK, LOCAL_BACKGROUND_RANK = 50, 10
"""The score at this rank among a query's candidates is what that matcher gives by chance."""
KEYPOINT_SCORE_OFFSET, PATCH_SCORE_OFFSET = 0.5, 2.0
"""Added to a score and to its background, so that a ratio of two scores near zero is no evidence."""
PATCH_CHANCE_FACTOR = 4
"""Patches also match by pose and lighting, so only a score of this many times the background is evidence."""
CONFIDENCE_RANGE = 0.2, 2.0
CHANCE_PROMINENCE, MAX_PROMINENCE = 1.2, 4
"""By chance, the best score exceeds the local background by about this many times that one's lead over the global."""
WEIGHT_GRID = (0.0, 0.1, 0.25, 0.7, 2.0)
MIN_LABELLED_PROBE_COUNT, MIN_RECIPROCAL_RANK_GAIN = 30, 0.01


class FusionWeights(NamedTuple):
    keypoints: float = 0.25
    patches: float = 0.7


class MatchScores(NamedTuple):
    """Each matcher's scores of the same candidates, shaped (queries, candidates). Row −1 is no candidate."""

    rows: np.ndarray
    global_scores: np.ndarray
    keypoint_scores: np.ndarray
    patch_scores: np.ndarray
    """Both are 0 for a candidate that was not matched."""

    def compute_keypoint_evidence(self) -> np.ndarray:
        return _compute_evidence(self.keypoint_scores + KEYPOINT_SCORE_OFFSET, self.rows >= 0)

    def fuse_scores(self, weights: FusionWeights) -> np.ndarray:
        """Evidence shrinks a candidate's distance, 1 − cosine. Without evidence, it keeps its order."""
        is_valid = self.rows >= 0
        global_scores = np.where(is_valid, self.global_scores, 0).astype(np.float64)
        background = _get_background(global_scores, is_valid, GLOBAL_BACKGROUND_RANK)
        best = global_scores.max(axis=1, keepdims=True, where=is_valid, initial=-1)
        ceiling = np.maximum(1, best + MIN_COSINE_DISTANCE)  # An earlier stage's scores need not be cosines.
        distances, background_distances = ceiling - global_scores, (ceiling - background).clip(MIN_COSINE_DISTANCE)
        # A vector whose best match stands out needs strong evidence to be overruled.
        confidence = np.log(background_distances / (ceiling - best)).clip(*CONFIDENCE_RANGE)
        # Wide vectors are all far apart, so there a clear match shows only against the spread of the other scores.
        near_background = _get_background(global_scores, is_valid, LOCAL_BACKGROUND_RANK)
        spread = (near_background - background).clip(MIN_COSINE_DISTANCE)
        can_tell_spread = is_valid.sum(axis=1, keepdims=True) > GLOBAL_BACKGROUND_RANK
        can_tell_spread &= near_background > background
        prominence = np.where(can_tell_spread, (best - near_background) / (CHANCE_PROMINENCE * spread), 1)
        prominence = prominence.clip(1, MAX_PROMINENCE)
        keypoint_evidence = self.compute_keypoint_evidence()
        patch_evidence = _compute_evidence(self.patch_scores + PATCH_SCORE_OFFSET, is_valid, PATCH_CHANCE_FACTOR)
        evidence = (weights.keypoints * keypoint_evidence + weights.patches * patch_evidence) / (
            confidence * prominence
        ) ** 2
        # Below the best distance, the score is linear in the logarithm, or strong matches would all round to 1.
        best_distances = background_distances * np.exp(-confidence)
        log_ratios = np.log(distances.clip(MIN_COSINE_DISTANCE) / best_distances) - evidence
        return ceiling - best_distances * np.where(log_ratios > 0, np.exp(log_ratios), 1 + log_ratios)

    def fit_weights(self, is_relevant: np.ndarray) -> FusionWeights:
        """The weights with the best mean reciprocal rank. The defaults stay unless others are clearly better."""
        is_relevant = is_relevant & (self.rows >= 0)
        has_relevant = is_relevant.any(axis=1)
        if has_relevant.sum() < MIN_LABELLED_PROBE_COUNT:
            return FusionWeights()

        def score_weights(weights: FusionWeights) -> float:
            order = np.argsort(np.where(self.rows >= 0, -self.fuse_scores(weights), np.inf), axis=1, kind="stable")
            ranks = np.take_along_axis(is_relevant, order, axis=1).argmax(axis=1)[has_relevant]
            return float(np.mean(1 / (1 + ranks))) + MIN_RECIPROCAL_RANK_GAIN * (weights == FusionWeights())

        grid = itertools.starmap(FusionWeights, itertools.product(WEIGHT_GRID, repeat=2))
        return max([FusionWeights(), *grid], key=score_weights)


def _get_background(scores: np.ndarray, is_valid: np.ndarray, rank: int) -> np.ndarray:
    """(queries, 1) scores at `rank`, or at the middle rank of a shorter list."""
    descending = -np.sort(np.where(is_valid, -scores, np.inf), axis=1)
    ranks = np.minimum(rank, is_valid.sum(axis=1, keepdims=True) // 2)
    return np.where(is_valid.any(axis=1, keepdims=True), np.take_along_axis(descending, ranks, axis=1), scores[:, :1])


def _compute_evidence(scores: np.ndarray, is_valid: np.ndarray, chance_factor: float = 1) -> np.ndarray:
    return np.log(scores / (chance_factor * _get_background(scores, is_valid, LOCAL_BACKGROUND_RANK))).clip(0)
