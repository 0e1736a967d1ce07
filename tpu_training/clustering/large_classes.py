"""Individuals with more images than a neighbour list holds. Such a list shows no contrast, but the whole set does."""

import numpy as np
from scipy.special import gammaincinv

from tpu_training.data.vectors import MIN_COSINE_DISTANCE, l2_normalize
from tpu_training.formats.rows import BLOCK_VALUES, make_block_slices
from tpu_training.search.ranking import Ranking

MIN_CLASS_SIZE, SEED_SIZE, MAX_SEEDS_PER_BATCH = 24, 16, 32
GAP_WINDOW = 0.02
"""A gap is measured over this fraction of the class size on either side, so that a few outliers do not close it."""
MAX_DISTANCE = 2


def find_large_classes(vectors: np.ndarray, neighbours: Ranking, bursts: np.ndarray) -> np.ndarray:
    """Returns each image's class, or −1. `neighbours` holds its nearest other images, and `bursts` its encounter."""
    classes = np.full(len(vectors), -1)
    if len(vectors) <= MIN_CLASS_SIZE:
        return classes
    nearest_ranks = np.argmax(bursts[neighbours.rows] != bursts[:, None], axis=1)
    nearest_distances = (1 - neighbours.scores[np.arange(len(vectors)), nearest_ranks]).clip(MIN_COSINE_DISTANCE)
    # Most images cannot be a seed: their own lists have more contrast than any outside could exceed.
    member_distances = (1 - neighbours.scores[:, MIN_CLASS_SIZE - 2]).clip(MIN_COSINE_DISTANCE)
    min_contrasts = _compute_required_contrast(
        np.log(member_distances / nearest_distances), len(vectors), vectors.shape[1]
    )
    is_covered = min_contrasts > np.log(MAX_DISTANCE / member_distances)
    batch_size, random = (
        int(np.clip(4 * BLOCK_VALUES // len(vectors), 1, MAX_SEEDS_PER_BATCH)),
        np.random.default_rng(0),
    )
    while not is_covered.all():
        centres = random.permutation(np.flatnonzero(~is_covered))[:batch_size]
        seeds = np.column_stack([centres, neighbours.rows[centres, : SEED_SIZE - 1]])
        is_covered[seeds] = True
        for seed, distances in zip(seeds, _compute_mean_distances(vectors, seeds), strict=True):
            if classes[seed[0]] < 0 and len(members := _find_members(distances, nearest_distances, vectors.shape[1])):
                classes[members[classes[members] < 0]], is_covered[members] = seed[0], True
    return classes


def _compute_mean_distances(vectors: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """(seeds, images) the mean of 1 − cosine to a seed's images, other than itself."""
    means = l2_normalize(vectors[seeds.ravel()]).reshape(*seeds.shape, -1).mean(axis=1)
    distances = 1 - np.hstack([means @ l2_normalize(vectors[block]).T for block in make_block_slices(vectors)])
    distances[np.arange(len(seeds))[:, None], seeds] *= SEED_SIZE / (SEED_SIZE - 1)
    return distances.clip(MIN_COSINE_DISTANCE)


def _find_members(distances: np.ndarray, nearest_distances: np.ndarray, width: int) -> np.ndarray:
    """The images before the first gap in a seed's `distances`, if they are one individual. Otherwise none."""
    logs, sizes = np.log(np.sort(distances)), np.arange(MIN_CLASS_SIZE, len(distances))
    margins = (GAP_WINDOW * sizes).astype(int)
    gaps = logs[np.minimum(sizes + margins, len(logs) - 1)] - logs[sizes - 1 - margins]
    gap_sizes = sizes[gaps > logs[3 * sizes // 4] - logs[sizes // 4]]
    if not len(gap_sizes):
        return gap_sizes
    nearby_sizes = sizes[(sizes >= gap_sizes[0]) & (sizes <= gap_sizes[0] * (1 + 4 * GAP_WINDOW))]
    size = nearby_sizes[np.argmax(logs[nearby_sizes] - logs[nearby_sizes - 1])]
    members = np.argpartition(distances, size)[:size]

    outer_contrast = logs[size + min(size, len(logs) - size) // 2] - logs[size // 2]
    inner_contrast = logs[size // 2] - np.log(np.median(nearest_distances[members]))
    return members if outer_contrast > _compute_required_contrast(inner_contrast, size, width) else members[:0]


def _compute_required_contrast(inner_contrast: np.ndarray, size: int, width: int) -> np.ndarray:
    """A species is also far from everything else, but has more inner contrast than `size` points of isotropic noise."""
    median, nearest = gammaincinv(width / 2, [0.5, np.log(2) / size])
    return inner_contrast * np.maximum(1, inner_contrast / np.log(median / nearest))
