"""Keypoint matching against a whole index: LNBNN votes (Crall et al. 2013, HotSpotter), then verification."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tfrecords_tools.common.parallel import map_in_threads
from tpu_training.data.vectors import l2_normalize
from tpu_training.engines import host
from tpu_training.formats.rows import allocate_mapped_array
from tpu_training.search.approximate import InvertedFileIndex
from tpu_training.search.exact import search_with_growing_k
from tpu_training.search.index import Index, build_index
from tpu_training.search.keypoints import (
    DESCRIPTOR_WIDTH,
    KEYPOINTS_PER_IMAGE,
    Keypoints,
    read_keypoint_counts,
    rotate_positions,
)
from tpu_training.search.ranking import mark_first_occurrences
from tpu_training.search.verification import Tolerances, count_supporting_matches

WHITENED_WIDTH, WHITENING_EXPONENT, WHITENING_SHRINKAGE, WHITENING_IMAGE_COUNT = 64, 0.4, 0.01, 64
QUANTIZATION_SCALE = 200
"""Whitened unit descriptors are held as int8. A value above 127 / 200 is rare, and is clipped."""
VOTED_GROUP_COUNT = 6
"""A keypoint votes for its neighbours in so many bursts. The next burst's distance is its background."""
INITIAL_NEIGHBOUR_COUNT, MAX_NEIGHBOUR_COUNT = 16, 1024
VERIFIED_CANDIDATE_COUNT = 50
KEYPOINT_TOLERANCES = Tolerances(max_distance=0.35, absolute=0.02, relative=0.27)
"""The unit is the square root of the subject's area."""
MIN_DESCRIPTORS_FOR_INVERTED_FILE = 20_000

RowFilter = Callable[[np.ndarray], np.ndarray]
"""Maps index rows, in any shape, to whether one query may match them."""


class KeypointMatches(NamedTuple):
    """One query's one-to-one matches with one index image."""

    weights: np.ndarray
    """(N,) each match's margin times the number of matches that support it. It is 0 if none does."""
    query_positions: np.ndarray
    """(N, 2) y and x, as fractions of the image's sides."""
    index_keypoints: np.ndarray
    """(N,) indices among the index image's keypoints."""

    @property
    def score(self) -> float:
        return float(self.weights.sum())


class _Votes(NamedTuple):
    query_keypoints: np.ndarray
    descriptor_rows: np.ndarray
    margins: np.ndarray


@dataclass
class DescriptorWhitening:
    mean: np.ndarray
    projection: np.ndarray

    @classmethod
    def fit(cls, descriptors: np.ndarray) -> "DescriptorWhitening":
        mean = descriptors.sum(axis=0, dtype=np.float32) / max(1, len(descriptors))
        variances, axes = np.linalg.eigh((descriptors - mean).T @ (descriptors - mean))
        scales = (variances + WHITENING_SHRINKAGE * variances.mean()).clip(1e-6) ** -WHITENING_EXPONENT
        return cls(mean, (axes * scales)[:, -WHITENED_WIDTH:].astype(np.float32))

    def transform_keypoints(self, keypoints: Keypoints) -> np.ndarray:
        """Returns float32 unit (N, WHITENED_WIDTH) descriptors."""
        return l2_normalize((keypoints.unpack_descriptors() - self.mean) @ self.projection)


class KeypointIndex:
    """`features` has each image's keypoint bytes. Images that share one of `groups` are a burst."""

    def __init__(
        self, features: np.ndarray, groups: np.ndarray, knn_backend: str = "auto", is_for_one_query: bool = False
    ) -> None:
        self._features = features
        self._groups = groups if np.ptp(groups) else np.arange(len(groups))  # One burst would have no background.
        counts = read_keypoint_counts(features)
        self._starts = np.concatenate([[0], np.cumsum(counts)])
        self._owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        used_rows = np.flatnonzero(counts)
        sample = used_rows[:: len(used_rows) // WHITENING_IMAGE_COUNT + 1]
        descriptors = [self._read_keypoints(row).unpack_descriptors() for row in sample]
        self._whitening = DescriptorWhitening.fit(np.vstack([np.zeros((0, DESCRIPTOR_WIDTH), np.uint8), *descriptors]))
        self._group_count = len(np.unique(self._groups[used_rows]))
        # For one query, training an inverted file costs more than it saves.
        is_large = len(self._owners) >= MIN_DESCRIPTORS_FOR_INVERTED_FILE and not is_for_one_query
        self.is_on_engine = knn_backend == "engine" or (
            knn_backend == "auto" and is_large and host.is_single_accelerator_host()
        )
        self._index = self._build_descriptor_index(used_rows, is_large) if len(used_rows) else None

    def match_keypoints(
        self, query: Keypoints, is_allowed: RowFilter | None = None, candidate_count: int = VERIFIED_CANDIDATE_COUNT
    ) -> dict[int, KeypointMatches]:
        """Returns, by index row, the matches with the `candidate_count` images that get the most votes."""
        if self._index is None or not len(query.positions):
            return {}
        votes = _filter_one_to_one(self._collect_votes(self._index, query, is_allowed), self._owners)
        rows, row_indices = np.unique(self._owners[votes.descriptor_rows], return_inverse=True)
        best = np.argsort(-np.bincount(row_indices, votes.margins), kind="stable")[:candidate_count]
        sources, targets = _get_geometry(query)[votes.query_keypoints], self._geometry[votes.descriptor_rows]
        stored_positions = rotate_positions(query.positions, -query.quarter_turns)[votes.query_keypoints]
        slots, matches_by_row = votes.descriptor_rows - self._starts[rows][row_indices], {}
        for row_index in best:
            selected = np.flatnonzero(row_indices == row_index)
            weights = votes.margins[selected] * count_supporting_matches(
                sources[selected], targets[selected], KEYPOINT_TOLERANCES
            )
            matches_by_row[int(rows[row_index])] = KeypointMatches(weights, stored_positions[selected], slots[selected])
        return matches_by_row

    def _read_keypoints(self, row: int) -> Keypoints:
        return Keypoints.from_bytes(self._features[row : row + 1])

    def _build_descriptor_index(self, rows: np.ndarray, is_large: bool) -> Index:
        descriptors = allocate_mapped_array((len(self._owners), WHITENED_WIDTH), np.int8)
        self._geometry = allocate_mapped_array((len(self._owners), 3), np.float32)

        def store_descriptors(row: int) -> None:
            keypoints, span = self._read_keypoints(row), slice(*self._starts[row : row + 2])
            scaled = self._whitening.transform_keypoints(keypoints) * QUANTIZATION_SCALE
            descriptors[span], self._geometry[span] = np.rint(scaled).clip(-127, 127), _get_geometry(keypoints)

        list(map_in_threads(store_descriptors, rows.tolist()))
        if self.is_on_engine:
            return build_index(descriptors, "engine")
        return InvertedFileIndex(descriptors) if is_large else build_index(descriptors, "numpy")

    def _collect_votes(self, index: Index, query: Keypoints, is_allowed: RowFilter | None) -> _Votes:
        """A burst counts as one neighbour, so the search deepens for the keypoints whose neighbours it fills."""
        descriptors, batches = self._whitening.transform_keypoints(query), []
        max_k = min(MAX_NEIGHBOUR_COUNT, len(index))
        background_rank = min(VOTED_GROUP_COUNT + 1, self._group_count)

        def search_batch(keypoint_indices: np.ndarray, k: int) -> np.ndarray:
            cosines, descriptor_rows = index.find_nearest(descriptors[keypoint_indices], k)
            owners, is_valid = self._owners[descriptor_rows], descriptor_rows >= 0
            is_candidate = is_valid & is_allowed(owners) if is_allowed else is_valid
            group_ranks = mark_first_occurrences(np.where(is_candidate, self._groups[owners], -1)).cumsum(axis=1)
            has_background = group_ranks[:, -1] >= background_rank
            is_complete = has_background | ~is_valid[:, -1] | (k == max_k)
            distances = np.sqrt((2 - 2 * cosines).clip(0, 4))
            last_ranks = np.where(has_background, (group_ranks < background_rank).sum(axis=1), is_valid.sum(axis=1) - 1)
            margins = np.take_along_axis(distances, last_ranks[:, None], axis=1) - distances
            voters, ranks = np.nonzero(is_candidate & (margins > 0) & is_complete[:, None])
            batches.append(_Votes(keypoint_indices[voters], descriptor_rows[voters, ranks], margins[voters, ranks]))
            return is_complete

        search_with_growing_k(len(descriptors), INITIAL_NEIGHBOUR_COUNT, max_k, search_batch)
        return _Votes(*map(np.concatenate, zip(*batches, strict=True)))


def _get_geometry(keypoints: Keypoints) -> np.ndarray:
    """float32 (N, 3), as `count_supporting_matches` takes it."""
    return np.column_stack([keypoints.positions * keypoints.extent, keypoints.log_sizes])


def _filter_one_to_one(votes: _Votes, owners: np.ndarray) -> _Votes:
    """Within each pair of images, a keypoint on either side keeps only its largest vote."""
    kept = np.argsort(-votes.margins, kind="stable")
    query_keys = owners[votes.descriptor_rows].astype(np.int64) * KEYPOINTS_PER_IMAGE + votes.query_keypoints
    for keys in (query_keys, votes.descriptor_rows):
        kept = kept[np.sort(np.unique(keys[kept], return_index=True)[1])]
    return _Votes(*(each[kept] for each in votes))
