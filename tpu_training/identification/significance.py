"""How unlikely a candidate's scores are by chance. docs/identification.md explains the model.

A candidate's significance is −ln of the number of wrong individuals that are expected to score as high. It is the same
scale for every gallery and matcher: a new individual's best candidate exceeds 3 about one time in twenty.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import logsumexp

from tpu_training.evaluation.metrics import IDENTIFICATION_DEPTH
from tpu_training.identification.candidates import SCORE_LOWER_BOUND, Candidates
from tpu_training.identification.probes import Probes

DEFAULT_WEIGHTS = np.array([2.0, 1.0, 0.0, 1.5])
"""Of the vector, keypoint and patch evidence, and of the fused score's lead."""
DEFAULT_WEIGHTS_WITHOUT_KEYPOINTS = np.array([2.0, 0.0, 1.0, 1.5])
WEIGHT_PRIOR_PRECISION = 4.0
LINEAR_VECTOR_EVIDENCE = 1.5
"""The vectors' lead over the background is squared up to this value, so that a clear one outweighs local matches."""
MIN_TAIL_COUNT = 10
MAX_EXTRAPOLATION = 10.0
"""How far the exponential tail extends beyond the largest significance that the probes can show."""


@dataclass
class EvidenceModel:
    """Weighs a candidate's scores against those of the same query's lower ranks, which the season affects alike."""

    typical_background: np.ndarray
    """(matchers,) it stands in for a query's empty ranks."""
    weights: np.ndarray

    @classmethod
    def from_defaults(cls, candidates: Candidates) -> "EvidenceModel":
        last_ranks = (candidates.is_listed.sum(axis=1) - 1).clip(0)
        last_scores = candidates.log_scores[np.arange(len(candidates)), last_ranks][candidates.is_listed[:, 0]]
        typical_background = last_scores.sum(axis=0) / max(1, len(last_scores))
        if len(typical_background) == 1:
            return cls(typical_background, DEFAULT_WEIGHTS[:1])
        has_keypoints = np.ptp(candidates.log_scores[..., 1]) > 0
        return cls(typical_background, DEFAULT_WEIGHTS if has_keypoints else DEFAULT_WEIGHTS_WITHOUT_KEYPOINTS)

    @classmethod
    def fit(cls, probes: Probes) -> "EvidenceModel":
        """A softmax over the candidates and "none of them", with a Gaussian prior at the default weights."""
        model, probe_sets = cls.from_defaults(probes.non_mated.candidates), (probes.mated, probes.non_mated)
        if len(model.weights) == 1 or not probes.mated.is_correct.any():
            return model
        candidates = Candidates.concatenate_queries([each.candidates for each in probe_sets])
        features = np.dstack([model._compute_features(candidates), np.ones(candidates.labels.shape)])
        is_correct = np.concatenate([each.is_correct for each in probe_sets])
        counts = np.concatenate([each.weights for each in probe_sets])
        prior, precisions = (
            np.append(model.weights, 0),
            np.append(np.full(len(model.weights), WEIGHT_PRIOR_PRECISION), 0),
        )

        def compute_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
            logits = np.where(candidates.is_listed, features @ weights, -np.inf)
            log_totals = logsumexp(np.pad(logits, [(0, 0), (0, 1)]), axis=1)
            loss = counts @ (log_totals - logits.sum(axis=1, where=is_correct))
            gradient = np.einsum("n,nr,nrf->f", counts, np.exp(logits - log_totals[:, None]) - is_correct, features)
            return loss + precisions @ (weights - prior) ** 2 / 2, gradient + precisions * (weights - prior)

        bounds = [(0, None)] * len(model.weights) + [(None, None)]
        return cls(model.typical_background, minimize(compute_loss, prior, jac=True, bounds=bounds).x[:-1])

    def compute_evidence(self, candidates: Candidates) -> np.ndarray:
        """(queries, ranks), and −∞ for an empty rank."""
        return np.where(candidates.is_listed, self._compute_features(candidates) @ self.weights, -np.inf)

    def _compute_features(self, candidates: Candidates) -> np.ndarray:
        is_listed = candidates.is_listed[..., None]
        descending = -np.sort(np.where(is_listed, -candidates.log_scores, np.inf), axis=1)
        lower_ranks = np.where(np.isfinite(descending), descending, self.typical_background)[:, IDENTIFICATION_DEPTH:]
        features = candidates.log_scores - lower_ranks.mean(axis=1, keepdims=True)
        if features.shape[2] == 1:
            return features
        features[..., 0] *= np.abs(features[..., 0]).clip(max=LINEAR_VECTOR_EVIDENCE)
        # The fused score orders one query's candidates, but its scale differs between queries.
        scores = candidates.scores.clip(SCORE_LOWER_BOUND)
        deficits = (scores.max(axis=1, keepdims=True) - scores) * candidates.is_listed
        return np.dstack([features, -deficits / deficits.max(axis=1, keepdims=True).clip(1e-9)])


@dataclass
class NullDistribution:
    """The evidence of the non-mated probes' candidates: their observed counts, and an exponential tail above them."""

    evidence: np.ndarray
    significances: np.ndarray
    """Both ascend, and are the knots of a piecewise linear function."""

    @classmethod
    def fit(cls, evidence: np.ndarray, label_count: int) -> "NullDistribution":
        """`evidence` is (probes, ranks). A query meets one individual more than a probe, whose own was removed."""
        probe_count = len(evidence) * (label_count - 1) / label_count
        descending = -np.sort(-evidence[np.isfinite(evidence)])
        tail_count = min(len(descending) - 1, max(MIN_TAIL_COUNT, round(probe_count**0.5)))
        tail_scale = max(1e-9, float(np.mean(descending[:tail_count] - descending[tail_count])))
        ranks = np.unique(np.geomspace(tail_count, len(descending) - 1, 100).round().astype(int))[::-1]
        tail_length, significances = np.log(tail_count) + MAX_EXTRAPOLATION, np.log(probe_count / ranks)
        return cls(
            np.append(descending[ranks], descending[tail_count] + tail_scale * tail_length),
            np.append(significances, significances[-1] + tail_length),
        )

    def compute_significances(self, evidence: np.ndarray) -> np.ndarray:
        """Equal evidence gets the lowest of its significances."""
        return -np.interp(-evidence, -self.evidence[::-1], -self.significances[::-1])
