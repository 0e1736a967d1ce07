"""Labelled images that lie nearer to another class than to their own."""

from typing import NamedTuple

import numpy as np

from tpu_training.data.vectors import compute_class_sums, l2_normalize
from tpu_training.formats.rows import make_block_slices
from tpu_training.search.knn import find_nearest_neighbours

MAX_OUTLIER_COUNT = 1000
PLANTED_FRACTION, MIN_PLANTED_COUNT, PLANTING_TRIAL_COUNT = 0.02, 3, 3
MIN_ESTIMATED_PRECISION = 0.9
"""The estimate is optimistic: this gives a true precision of over 0.5 on the sets in docs/results.md."""
TAIL_FRACTIONS = (0.36, 0.12)


class LabelError(NamedTuple):
    row: int
    suggested_label: int
    cosine_margin: float


def find_likely_label_errors(vectors: np.ndarray, labels: np.ndarray, count: int) -> list[LabelError]:
    """Returns the suspects whose margin planted errors reach far more often than correct labels do.

    The table's own errors would pass for false alarms, so those are extrapolated from the bulk of the margins.
    """
    random, class_count = np.random.default_rng(0), labels.max() + 1
    eligible = random.permutation(np.flatnonzero(np.bincount(labels)[labels] > 1))
    suspects = find_label_errors(vectors, labels, count) if class_count > 1 else []
    if not suspects:  # Planting takes several passes over all the vectors.
        return []
    planted_count = min(
        len(eligible), max(MIN_PLANTED_COUNT, round(PLANTED_FRACTION * len(eligible))), MAX_OUTLIER_COUNT
    )
    planted_margins = []
    for _ in range(PLANTING_TRIAL_COUNT):
        rows, altered = np.sort(random.choice(eligible, planted_count, replace=False)), labels.copy()
        altered[rows] = (labels[rows] + random.integers(1, class_count, planted_count)) % class_count
        altered_sums = _sum_classes(vectors, altered, class_count)
        planted_margins += _compute_margins(vectors, altered, altered_sums, rows)[0].tolist()
    sums = _sum_classes(vectors, labels, class_count)
    margins = _compute_margins(vectors, labels, sums, np.sort(eligible[:MAX_OUTLIER_COUNT]))[0]

    def estimate_precision(min_margin: float) -> float:
        recall = max(float(np.mean(np.array(planted_margins) >= min_margin)), 1 / len(planted_margins))
        hit_rate = PLANTED_FRACTION * recall
        return float(hit_rate / (hit_rate + _extrapolate_tail_fraction(margins, min_margin)))

    return [each for each in suspects if estimate_precision(each.cosine_margin) >= MIN_ESTIMATED_PRECISION]


def find_label_errors(vectors: np.ndarray, labels: np.ndarray, count: int) -> list[LabelError]:
    """Returns up to `count` errors, by descending margin. Class means are leave-one-out, so singletons never appear.

    `vectors` is (N, width), and `labels` holds (N,) class indices.
    """
    sums = _sum_classes(vectors, labels, labels.max() + 1)
    own_cosines = np.concatenate(
        [_compute_own_class_cosines(vectors[rows], sums[labels[rows]]) for rows in make_block_slices(vectors)]
    )
    eligible = np.flatnonzero(np.bincount(labels)[labels] > 1)
    outliers = eligible[np.argsort(own_cosines[eligible], kind="stable")[:MAX_OUTLIER_COUNT]]
    if not len(outliers):
        return []
    margins, suggestions = _compute_margins(vectors, labels, sums, outliers)
    errors = map(LabelError, outliers.tolist(), suggestions.tolist(), margins.tolist())
    return sorted((error for error in errors if error.cosine_margin > 0), key=lambda error: -error.cosine_margin)[
        :count
    ]


def _extrapolate_tail_fraction(values: np.ndarray, threshold: float) -> float:
    """The fraction above `threshold`, if the tail is exponential. The highest tenth of `values` plays no part."""
    low, high = np.quantile(values, 1 - np.array(TAIL_FRACTIONS))
    steps_beyond = max(0, threshold - high) / (high - low + 1e-9)
    return TAIL_FRACTIONS[1] * (TAIL_FRACTIONS[1] / TAIL_FRACTIONS[0]) ** steps_beyond


def _sum_classes(vectors: np.ndarray, labels: np.ndarray, class_count: int) -> np.ndarray:
    return compute_class_sums(vectors, labels, class_count, l2_normalize)


def _compute_own_class_cosines(vectors: np.ndarray, own_sums: np.ndarray) -> np.ndarray:
    unit_vectors = l2_normalize(vectors)
    return np.einsum("nd,nd->n", unit_vectors, l2_normalize(own_sums - unit_vectors))


def _compute_margins(
    vectors: np.ndarray, labels: np.ndarray, sums: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each of `rows`, by how much the nearest other class is nearer than its own, and that class."""
    cosines, classes = find_nearest_neighbours(vectors[rows], sums, 2)
    other_cosines = np.where(classes != labels[rows, None], cosines, -np.inf)
    margins = other_cosines.max(axis=1) - _compute_own_class_cosines(vectors[rows], sums[labels[rows]])
    return margins, classes[np.arange(len(rows)), other_cosines.argmax(axis=1)]
