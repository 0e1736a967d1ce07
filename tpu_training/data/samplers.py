"""The order of an epoch: a function of seed and epoch alone, so any host can start at any step."""

from collections.abc import Iterator

import numpy as np

from tpu_training.data.loader import MIRROR_PROBABILITY, MIRROR_SAMPLE_COLUMN, RANDOM_VALUES_PER_IMAGE, TrainingRequest

SHUFFLE_CHUNK_LENGTH = 8
"""Neighbouring records that are read together, and then used in successive updates."""


def sample_shuffled_epoch(rows: np.ndarray, update_size: int, seed: int, epoch: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows of each update, shaped (steps, update_size), and which of them are not padding.

    Shuffled runs of records are laid down the columns. An update so samples each image from another
    run, a host reads whole runs for its own columns, and the padding is spread over the updates.
    """
    random = np.random.default_rng([seed, epoch])
    steps = -(-len(rows) // update_size)
    runs = (np.arange(len(rows)) + random.integers(SHUFFLE_CHUNK_LENGTH)) // SHUFFLE_CHUNK_LENGTH
    shuffled = rows[np.argsort(random.permutation(runs[-1] + 1)[runs] + random.random(len(rows)))]
    is_real = np.arange(steps * update_size) < len(rows)
    # Padding repeats images, which keeps batch norm sound; its loss counts for nothing.
    return np.resize(shuffled, (update_size, steps)).T, is_real.reshape(update_size, steps).T


def sample_class_balanced_epoch(
    rows: np.ndarray, labels: np.ndarray, per_class: int, update_size: int, seed: int, epoch: int
) -> tuple[np.ndarray, np.ndarray]:
    """As `sample_shuffled_epoch`, but the classes take turns, each with `per_class` of its images side by side.

    `rows` (N,) are the training rows, and `labels` holds the class index of every row of the records.
    """
    random = np.random.default_rng([seed, epoch])
    steps = -(-len(rows) // update_size)
    shuffled = random.permutation(rows)
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    sizes = np.bincount(labels[rows])
    turns = -(-steps * update_size // per_class)
    rounds = -(-turns // len(sizes))
    classes = np.concatenate([random.permutation(len(sizes)) for _ in range(rounds)])[:turns]
    earlier_turns = np.arange(turns) // len(sizes)
    indices_in_class = (per_class * earlier_turns[:, None] + np.arange(per_class)) % sizes[classes, None]
    order = by_class[(np.cumsum(sizes) - sizes)[classes, None] + indices_in_class]
    return np.resize(order, (steps, update_size)), np.ones((steps, update_size), bool)


def iter_epoch_requests(
    order: np.ndarray, first_step: int, columns: slice, seed: int, epoch: int, is_mirrored: np.ndarray | None = None
) -> Iterator[TrainingRequest]:
    """`is_mirrored`, of `order`'s shape, replaces the random choice of the images to mirror."""
    for start in range(first_step, len(order), SHUFFLE_CHUNK_LENGTH):
        steps = range(start, min(start + SHUFFLE_CHUNK_LENGTH, len(order)))
        random_values = [
            np.random.default_rng([seed, epoch, step, 1]).random((order.shape[1], RANDOM_VALUES_PER_IMAGE))[columns]
            for step in steps
        ]
        request = TrainingRequest(order[steps, columns].ravel(), np.concatenate(random_values))
        if is_mirrored is not None:
            chosen_samples = np.where(is_mirrored[steps, columns], 0, MIRROR_PROBABILITY)
            request.uniform_samples[:, MIRROR_SAMPLE_COLUMN] = chosen_samples.ravel()
        yield request
