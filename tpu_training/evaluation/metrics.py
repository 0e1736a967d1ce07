"""Retrieval and identification metrics. `hits` is a boolean array, (queries, ranks), that marks correct results."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
from numpy.typing import ArrayLike

RETRIEVAL_DEPTH, IDENTIFICATION_DEPTH = 100, 5
MAX_RESAMPLE_COUNT, MIN_RESAMPLE_COUNT, RESAMPLED_QUERY_BUDGET = 1000, 200, 10**7
INTERVAL_PERCENTILES = (2.5, 97.5)

ConfidenceInterval = tuple[float, float]


def compute_average_precisions(hits: np.ndarray, relevant_counts: np.ndarray) -> np.ndarray:
    """Σ precision(k)·relevant(k) / min(relevant images, 100), for each row of hits."""
    hits = hits[:, :RETRIEVAL_DEPTH]
    precisions = hits.cumsum(axis=1) / np.arange(1, hits.shape[1] + 1)
    return (precisions * hits).sum(axis=1) / np.clip(relevant_counts, 1, RETRIEVAL_DEPTH)


def compute_hit_mask(ranked: Sequence[str], relevant: Collection[str]) -> np.ndarray:
    """Returns hits of shape (100,). A repeated id is not a hit, but still occupies its rank."""
    remaining, hits = set(relevant), np.zeros(RETRIEVAL_DEPTH, bool)
    for rank, image in enumerate(ranked[:RETRIEVAL_DEPTH]):
        if image in remaining:
            remaining.remove(image)
            hits[rank] = True
    return hits


def compute_reciprocal_ranks(hits: np.ndarray) -> np.ndarray:
    """1 / the rank of the first hit among five, else 0. Their mean is MAP@5."""
    hits = hits[:, :IDENTIFICATION_DEPTH]
    return np.where(hits.any(axis=1), 1 / (hits.argmax(axis=1) + 1), 0.0)


def compute_global_average_precision(is_correct: np.ndarray, is_answerable: np.ndarray, weights: np.ndarray) -> float:
    """GAP, for one prediction a query, the most confident first. A query counts `weights` times.

    Each array is (queries,).
    """
    correct_weights = weights * is_correct
    precisions = correct_weights.cumsum() / weights.cumsum().clip(1)
    return compute_ratio(precisions @ correct_weights, weights @ is_answerable)


def compute_open_set_score(known_accuracy: ArrayLike, new_accuracy: ArrayLike) -> np.ndarray:
    """The geometric mean of the accuracies on known and on new individuals, each balanced over individuals."""
    return np.sqrt(np.multiply(known_accuracy, new_accuracy))


def compute_adjusted_rand_index(first: np.ndarray, second: np.ndarray) -> float:
    """Returns the pairwise agreement of two clusterings: 1 if they are identical, and 0 at chance level.

    Both are (N,) integer codes.
    """

    def count_pairs(codes: np.ndarray) -> float:
        counts = np.unique(codes, return_counts=True)[1].astype(float)
        return float(counts @ (counts - 1) / 2)

    common_pairs, first_pairs, second_pairs = (
        count_pairs(first * (second.max() + 1) + second),
        count_pairs(first),
        count_pairs(second),
    )
    expected_pairs, max_pairs = (
        first_pairs * second_pairs / max(1.0, count_pairs(0 * first)),
        (first_pairs + second_pairs) / 2,
    )
    return (common_pairs - expected_pairs) / (max_pairs - expected_pairs) if max_pairs > expected_pairs else 1.0


def compute_balancing_weights(labels: np.ndarray) -> np.ndarray:
    """Returns weights that sum to 1 for each label."""
    _, codes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    return 1 / sizes[codes]


def compute_ratio(numerator: np.ndarray | float, denominator: np.ndarray | float) -> float:
    return float(numerator / denominator) if denominator else np.nan


def compute_bootstrap_interval(statistic: Callable[[np.ndarray], float], labels: np.ndarray) -> ConfidenceInterval:
    """Returns the 95% bootstrap interval of `statistic(query_weights)`, resampling individuals.

    One individual's queries are correlated, so resampling queries would give too narrow an interval.
    """
    individuals, codes = np.unique(labels, return_inverse=True)
    count, random = len(individuals), np.random.default_rng(0)
    resample_count = int(np.clip(RESAMPLED_QUERY_BUDGET // len(labels), MIN_RESAMPLE_COUNT, MAX_RESAMPLE_COUNT))
    sample_counts = (np.bincount(random.integers(count, size=count), minlength=count) for _ in range(resample_count))
    low, high = np.nanpercentile(
        [statistic(counts.astype(float)[codes]) for counts in sample_counts], INTERVAL_PERCENTILES
    )
    return float(low), float(high)
