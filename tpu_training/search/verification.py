"""Geometric verification: a match counts as far as nearby matches move the same way."""

from typing import NamedTuple

import numpy as np

MIN_DISTANCE, LOG_SCALE_TOLERANCE = 0.02, 0.4


class Tolerances(NamedTuple):
    """In the unit of the positions."""

    max_distance: float
    """Between two matches that can support each other."""
    absolute: float
    relative: float
    """Their displacements may differ by `absolute` plus this times their distance, as an animal bends and turns."""


def count_supporting_matches(
    source_geometry: np.ndarray, target_geometry: np.ndarray, tolerances: Tolerances
) -> np.ndarray:
    """For each of N matches between two images, the number of others that agree with it.

    Both arrays are (N, 3): each point's y, its x, and the logarithm of its size.
    """
    changes = target_geometry - source_geometry
    sources, displacements = (each[:, 0] + 1j * each[:, 1] for each in (source_geometry, changes))
    distances, log_scales = np.abs(sources[:, None] - sources), changes[:, 2]
    errors = np.abs(displacements[:, None] - displacements)
    is_consistent = errors < tolerances.absolute + tolerances.relative * distances
    is_consistent &= (distances > MIN_DISTANCE) & (distances < tolerances.max_distance)
    is_consistent &= np.abs(log_scales[:, None] - log_scales) < LOG_SCALE_TOLERANCE
    return np.count_nonzero(is_consistent, axis=1)
