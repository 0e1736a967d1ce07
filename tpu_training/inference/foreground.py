"""The foreground of one image, from the similarities of its own patches. It needs no labels and no other image."""

import cv2
import numpy as np

from tfrecords_tools.images.boxes import Box

MIN_SEPARATION, BORDER_PENALTY = 0.5, 0.5
"""The least distance between the mean foreground and background patches, as unit vectors. The second times the
fraction of the border that the foreground covers is added, as the regions of a scene reach its border.
"""
MIN_COMPONENT_FRACTION = 0.3
"""Of the largest connected component's total score."""
MIN_SUBJECT_FRACTION = 0.03
"""Of the patches. A transformer has a few outlying patches even in a plain texture."""
MIN_BOX_SCORE = 0.25
"""Above 0, because the patches around a subject resemble it a little."""
MIN_GRID_SIDE = 4
"""A smaller grid is nearly all border."""
THRESHOLD_ITERATIONS, BOX_GRID_SIDE, BOX_MARGIN = 5, 64, 2


def compute_foreground_scores(cosines: np.ndarray) -> np.ndarray:
    """From the patches' cosines, (rows, columns, rows, columns), to float32 (rows, columns) scores.

    A typical patch of the subject scores 0.5, and one of the background −0.5. The background is whatever resembles
    the border, so the subject may be anywhere. If there is no one subject, every patch scores 1.
    """
    grid_shape = cosines.shape[:2]
    no_subject, is_border = np.ones(grid_shape, np.float32), np.ones(grid_shape, bool)
    if min(grid_shape) < MIN_GRID_SIDE:
        return no_subject
    is_border[1:-1, 1:-1] = False
    cosines = cosines.reshape(is_border.size, is_border.size)
    # Only the more similar half of the border counts, as the subject may cover the rest.
    border_cosines = np.sort(cosines[:, is_border.ravel()], axis=1)[:, is_border.sum() // 2 :]
    is_foreground = _subtract_two_means_threshold(-border_cosines.mean(axis=1)) > 0
    if not is_foreground.any():
        return no_subject
    contrasts = cosines[:, is_foreground].mean(axis=1) - cosines[:, ~is_foreground].mean(axis=1)
    scores = _subtract_two_means_threshold(contrasts).reshape(grid_shape)
    is_subject = scores > 0
    if not is_subject.any():
        return no_subject
    squared_separation = scores[is_subject].mean() - scores[~is_subject].mean()
    if squared_separation < (MIN_SEPARATION + BORDER_PENALTY * is_subject[is_border].mean()) ** 2:
        return no_subject
    scores = _remove_small_components((scores / squared_separation).astype(np.float32))
    return scores if np.mean(scores > 0) >= MIN_SUBJECT_FRACTION else no_subject


def find_subject_box(cosines: np.ndarray) -> Box | None:
    """As fractions of the image, or None if there is no one subject. See `compute_foreground_scores`."""
    scores = compute_foreground_scores(cosines)
    return None if (scores > 0).all() else measure_foreground(scores, MIN_BOX_SCORE)[0]


def measure_foreground(scores: np.ndarray, min_score: float) -> tuple[Box, float]:
    """Returns the box around the scores above `min_score`, and their area, both as fractions of the image."""
    is_inside = cv2.resize(scores, (BOX_GRID_SIDE, BOX_GRID_SIDE)) > min_score
    if not is_inside.any():
        return (0, 0, 1, 1), 1
    left, top, width, height = cv2.boundingRect(is_inside.astype(np.uint8))
    corners = np.array([left - BOX_MARGIN, top - BOX_MARGIN, left + width + BOX_MARGIN, top + height + BOX_MARGIN])
    return tuple((corners / BOX_GRID_SIDE).clip(0, 1).tolist()), float(is_inside.mean())


def _subtract_two_means_threshold(values: np.ndarray) -> np.ndarray:
    threshold = (values.min() + values.max()) / 2
    for _ in range(THRESHOLD_ITERATIONS):
        if (is_above := values > threshold).any() and not is_above.all():
            threshold = (values[is_above].mean() + values[~is_above].mean()) / 2
    return values - max(threshold, values.min())


def _remove_small_components(scores: np.ndarray) -> np.ndarray:
    components = np.asarray(cv2.connectedComponents((scores > 0).astype(np.uint8))[1], np.int32)
    totals = np.bincount(components.ravel(), scores.clip(0).ravel())
    return np.where(totals[components] < MIN_COMPONENT_FRACTION * totals.max(), -np.abs(scores), scores)
