"""The posterior over a season's two unknowns: its fraction of new individuals, and how hard its known ones are.

A known individual that matches poorly looks like a new one, so the scores alone bound only the product of the two.
The mated probes give a prior on the difficulty, and reviewed answers separate them.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.special import expit, ndtr, ndtri, softmax

BIN_COUNT = 120
"""Significances are quantized into so many bins. One further bin is for a correct answer that is not listed."""
UNLISTED_BIN, NEW_INDIVIDUAL_BIN, UNREVIEWED_BIN = BIN_COUNT, -1, -2

# A difficulty is one value of each of these. Scores are normal here, and a wrong individual's are standard normal.
SEPARATIONS = np.sinh(np.linspace(0.05, 2.3, 30)) * 2
"""The correct individual's mean score, where it can be matched."""
SPREADS = np.array([-0.8, -0.35, 0, 0.2, 0.45, 0.7, 1])
"""Its standard deviation is (1 + separation) to this power."""
MATCHABLE_FRACTIONS = expit(np.linspace(-1.5, 5, 9))
"""The other known queries look exactly like new individuals, as when they show the other flank."""
SEPARATION_PRIOR_WIDTH = 4.0
SEPARATION_CHANGE_PROBABILITY, MATCHABLE_CHANGE_PROBABILITY, MAX_SEPARATION_FACTOR = 0.12, 0.02, 1.3
"""How likely a season differs from the probes in either way. It is then equally likely at any harder level."""
NEW_FRACTIONS, NEW_FRACTION_PRIOR = np.linspace(0.01, 0.99, 34), (1.3, 1.8)
"""The prior is a Beta distribution."""
MAX_EFFECTIVE_PROBE_COUNT, MAX_EFFECTIVE_QUERY_COUNT, MAX_FITTED_QUERY_COUNT = 400, 800, 1000
"""The model is approximate, so more observations than this must not make it more certain."""
MIN_RELATIVE_PRIOR = 1e-6
POSTERIOR_SAMPLE_COUNT, INTERVAL_PERCENTILES = 200, (5, 95)


class DifficultyGrid:
    """Significances run from `lowest` to `highest`. The last bin also holds all that would be higher."""

    def __init__(self, lowest: float, highest: float, label_count: int) -> None:
        self.edges = np.linspace(lowest, highest, BIN_COUNT)
        wrong_counts = np.exp(-self.edges)
        expected_counts, normal_edges = -np.diff(wrong_counts, append=0), -ndtri(wrong_counts / (label_count + 1))
        separations, spreads = (values.reshape(-1, 1) for values in np.meshgrid(SEPARATIONS, SPREADS, indexing="ij"))
        survival = ndtr((separations - normal_edges) / (1 + separations) ** spreads)
        # A higher score must never be less probably correct.
        ratios = [
            isotonic_regression(each, weights=expected_counts).x
            for each in -np.diff(survival, axis=1, append=0) / expected_counts
        ]
        listed = (np.array(ratios)[:, None] * MATCHABLE_FRACTIONS[:, None]).reshape(-1, BIN_COUNT)
        self.likelihood_ratios = np.column_stack([listed, 1 - listed @ expected_counts]).clip(1e-30)
        """(difficulties, bins + 1) the correct individual's probability in a bin, over its count of wrong ones."""

    def find_bins(self, significances: np.ndarray) -> np.ndarray:
        return (np.searchsorted(self.edges, significances + 1e-9, "right") - 1).clip(0)

    def compute_prior(self, probe_bins: np.ndarray, probe_weights: np.ndarray) -> np.ndarray:
        """(difficulties,) for a season. `probe_bins` are those of the mated probes' correct individuals."""
        separation_widths, matchable_widths = np.gradient(SEPARATIONS), np.gradient(MATCHABLE_FRACTIONS)
        by_separation = separation_widths * np.exp(-((SEPARATIONS / SEPARATION_PRIOR_WIDTH) ** 2) / 2)
        log_prior = np.log(by_separation).repeat(len(SPREADS) * len(MATCHABLE_FRACTIONS))
        counts = np.bincount(probe_bins, probe_weights, BIN_COUNT + 1).astype(float)
        counts /= 1 + counts.sum() / MAX_EFFECTIVE_PROBE_COUNT
        for_probes = softmax(log_prior + np.log(self.likelihood_ratios) @ counts)
        if not len(probe_bins):
            return for_probes
        separation_changes = _make_transition_matrix(
            separation_widths[:, None] * (SEPARATIONS[:, None] <= MAX_SEPARATION_FACTOR * SEPARATIONS),
            SEPARATION_CHANGE_PROBABILITY,
        )
        matchable_changes = _make_transition_matrix(
            np.triu(matchable_widths[:, None].repeat(len(MATCHABLE_FRACTIONS), axis=1)), MATCHABLE_CHANGE_PROBABILITY
        )
        by_axis = for_probes.reshape(len(SEPARATIONS), len(SPREADS), -1)
        return np.einsum("ab,bsn,mn->asm", separation_changes, by_axis, matchable_changes).ravel()


@dataclass
class SeasonPosterior:
    """Equally likely samples."""

    new_fractions: np.ndarray
    """(samples,)"""
    likelihood_ratios: np.ndarray
    """(samples, bins + 1)"""

    @classmethod
    def fit(
        cls,
        grid: DifficultyGrid,
        difficulty_prior: np.ndarray,
        bin_counts: np.ndarray,
        weights: np.ndarray,
        reviewed_bins: np.ndarray,
        new_fraction: float | None,
    ) -> "SeasonPosterior":
        """Evaluates the posterior on the whole grid, and samples it at even quantiles.

        Args:
            bin_counts: (queries, bins + 1) how many of a query's candidates are in each bin, and 1 in the last.
            weights: (queries,) how much each counts.
            reviewed_bins: (queries,) the correct answer's bin, `NEW_INDIVIDUAL_BIN` or `UNREVIEWED_BIN`.
            new_fraction: It is estimated if None.
        """
        fractions = NEW_FRACTIONS if new_fraction is None else np.clip([new_fraction], 1e-3, 1 - 1e-3)
        is_plausible = difficulty_prior > MIN_RELATIVE_PRIOR * difficulty_prior.max()
        likelihood_ratios, difficulty_prior = grid.likelihood_ratios[is_plausible], difficulty_prior[is_plausible]
        alpha, beta = NEW_FRACTION_PRIOR
        log_posterior = (
            np.log(difficulty_prior) + np.log(fractions ** (alpha - 1) * (1 - fractions) ** (beta - 1))[:, None]
        )

        def sum_log_likelihoods(queries: np.ndarray, counts: np.ndarray) -> np.ndarray:
            ratios = (likelihood_ratios @ bin_counts[queries].T).astype(np.float32)
            return np.stack([np.log(each + (1 - each) * ratios) @ counts for each in fractions.tolist()])

        sample = np.flatnonzero(weights)[:: np.count_nonzero(weights) // MAX_FITTED_QUERY_COUNT + 1]
        effective_count = weights.sum() / (1 + weights.sum() / MAX_EFFECTIVE_QUERY_COUNT)
        log_posterior += sum_log_likelihoods(
            sample, weights[sample] * effective_count / max(1e-9, weights[sample].sum())
        )

        # Answers are conditioned on the scores, so it does not matter by which scores they were chosen for review.
        reviewed = np.flatnonzero((reviewed_bins != UNREVIEWED_BIN) & (weights > 0))
        is_new, counts = reviewed_bins[reviewed] == NEW_INDIVIDUAL_BIN, weights[reviewed]
        new_count, known_count = counts[is_new].sum(), counts[~is_new].sum()
        log_posterior += (new_count * np.log(fractions) + known_count * np.log1p(-fractions))[:, None]
        log_posterior += np.log(likelihood_ratios[:, reviewed_bins[reviewed][~is_new]]) @ counts[~is_new]
        log_posterior -= sum_log_likelihoods(reviewed, counts)

        quantiles = (np.arange(POSTERIOR_SAMPLE_COUNT) + 0.5) / POSTERIOR_SAMPLE_COUNT
        cells = np.searchsorted(softmax(log_posterior).cumsum(), quantiles)
        fraction_indices, difficulties = np.unravel_index(cells, log_posterior.shape)
        return cls(fractions[fraction_indices], likelihood_ratios[difficulties])

    def compute_interval(self) -> tuple[float, float]:
        """The 90% credible interval of the new fraction."""
        low, high = np.percentile(self.new_fractions, INTERVAL_PERCENTILES)
        margin = float(NEW_FRACTIONS[1] - NEW_FRACTIONS[0]) / 2
        return max(0.0, float(low) - margin), min(1.0, float(high) + margin)

    def predict_bins(self, bin_counts: np.ndarray) -> np.ndarray:
        """(queries, bins + 1) the probability that a query's candidate in each bin is correct."""
        known_fractions = 1 - self.new_fractions
        totals = self.new_fractions + known_fractions * (bin_counts @ self.likelihood_ratios.T)
        return (known_fractions / totals) @ self.likelihood_ratios / len(known_fractions)


def _make_transition_matrix(weights: np.ndarray, change_probability: float) -> np.ndarray:
    """Column j is the distribution of the level that follows level j."""
    return (1 - change_probability) * np.eye(len(weights)) + change_probability * weights / weights.sum(axis=0)
