"""The open-set model: the probability of each candidate, and of a new individual. See docs/identification.md."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tpu_training.identification.candidates import NEW_INDIVIDUAL_CODE, NO_CANDIDATE, Candidates
from tpu_training.identification.probes import MIN_ENCOUNTERS_FOR_PROBABILITIES, Probes
from tpu_training.identification.season import (
    BIN_COUNT,
    NEW_INDIVIDUAL_BIN,
    UNLISTED_BIN,
    UNREVIEWED_BIN,
    DifficultyGrid,
    SeasonPosterior,
)
from tpu_training.identification.significance import EvidenceModel, NullDistribution


class AnswerProbabilities(NamedTuple):
    """What these leave of a query's probability is that of the known individuals that are not listed."""

    candidates: np.ndarray
    """(queries, ranks), in the order of the candidates that were given."""
    new: np.ndarray
    """(queries,)"""
    evidence: np.ndarray
    """(queries, ranks). It has the order of `candidates`, without their ties."""
    new_fraction_interval: tuple[float, float]


@dataclass
class OpenSetModel:
    probes: Probes
    evidence_model: EvidenceModel
    null_distribution: NullDistribution
    grid: DifficultyGrid

    @classmethod
    def fit(cls, probes: Probes) -> "OpenSetModel":
        evidence_model = EvidenceModel.fit(probes)
        null_evidence = evidence_model.compute_evidence(probes.non_mated.candidates)
        null_distribution = NullDistribution.fit(null_evidence, probes.label_count)
        lowest, highest = null_distribution.significances[[0, -1]]
        return cls(probes, evidence_model, null_distribution, DifficultyGrid(lowest, highest, probes.label_count))

    @property
    def has_reliable_probabilities(self) -> bool:
        return self.probes.non_mated.encounter_count >= MIN_ENCOUNTERS_FOR_PROBABILITIES

    def describe_probes(self) -> str:
        mated_count = self.probes.mated.encounter_count
        matched = (
            f"{mated_count:,} matched across {self.probes.separation}" if mated_count else "no individual seen twice"
        )
        return f"{self.probes.non_mated.encounter_count:,} of the gallery's encounters, with {matched}"

    def compute_significances(self, candidates: Candidates) -> np.ndarray:
        """(queries, ranks)"""
        return self.null_distribution.compute_significances(self.evidence_model.compute_evidence(candidates))

    def predict_probabilities(
        self,
        candidates: Candidates,
        weights: np.ndarray,
        reviewed_labels: np.ndarray | None = None,
        new_fraction: float | None = None,
    ) -> AnswerProbabilities:
        """Fits the season's unknowns to all these queries, and averages each one's probabilities over them.

        Args:
            weights: (queries,) how much each counts in that fit.
            reviewed_labels: (queries,) the correct label code, `NEW_INDIVIDUAL_CODE`, or −1 where it is not known.
            new_fraction: It is estimated if None.
        """
        bins, queries = self.grid.find_bins(self.compute_significances(candidates)), np.arange(len(candidates))[:, None]
        bin_counts = np.zeros((len(candidates), BIN_COUNT + 1), np.float32)
        np.add.at(bin_counts, (queries, bins), candidates.is_listed)
        bin_counts[:, UNLISTED_BIN] = 1

        mated = self.probes.mated
        prior = self.grid.compute_prior(self._find_correct_bins(mated.candidates, mated.labels), mated.weights)
        labels = np.full(len(candidates), NO_CANDIDATE) if reviewed_labels is None else reviewed_labels
        reviewed_bins = self._find_correct_bins(candidates, labels)
        posterior = SeasonPosterior.fit(self.grid, prior, bin_counts, weights, reviewed_bins, new_fraction)

        by_bin = posterior.predict_bins(bin_counts)
        listed, unlisted = by_bin[queries, bins] * candidates.is_listed, by_bin[:, UNLISTED_BIN]
        new = (1 - listed.sum(axis=1) - unlisted).clip(0, 1)
        # An individual that cannot be matched is as likely to be listed by chance as any other.
        listed += candidates.is_listed * unlisted[:, None] / self.probes.label_count
        evidence = self.evidence_model.compute_evidence(candidates)
        return AnswerProbabilities(listed, new, evidence, posterior.compute_interval())

    def _find_correct_bins(self, candidates: Candidates, labels: np.ndarray) -> np.ndarray:
        is_correct = candidates.labels == labels[:, None]
        bins = self.grid.find_bins(self.compute_significances(candidates))
        return np.select(
            [labels == NEW_INDIVIDUAL_CODE, labels == NO_CANDIDATE, is_correct.any(axis=1)],
            [NEW_INDIVIDUAL_BIN, UNREVIEWED_BIN, (bins * is_correct).sum(axis=1)],
            UNLISTED_BIN,
        )
