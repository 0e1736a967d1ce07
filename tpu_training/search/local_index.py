"""An index's local features, and the keypoint matches of one query in any orientation."""

import functools
from collections.abc import Callable

import numpy as np

from tpu_training.formats.rows import select_rows_lazily
from tpu_training.search.keypoint_index import KeypointIndex, KeypointMatches, RowFilter
from tpu_training.search.keypoints import Keypoints, read_keypoint_counts
from tpu_training.search.local_features import get_keypoint_features, get_patch_features

MAX_WHOLE_INDEX_SIZE, SHORTLIST_SIZE = 20_000, 100
"""In a larger index, a query's keypoints are matched only with its shortlist of nearest vectors."""
MIN_KEYPOINT_COVERAGE, COVERAGE_SAMPLE_SIZE = 0.9, 1000
SIDEWAYS_QUARTER_TURNS = (1, 3)
PROBE_KEYPOINT_COUNT, PROBE_CANDIDATE_COUNT, MIN_PROBE_SCORE = 128, 3, 0.5
"""A sideways orientation is matched in full only if the query's strongest keypoints find this score in it."""


class LocalIndex:
    """`find_bursts` returns one code per image. It is called, and the descriptors are indexed, on first use.

    `validation_score` is the mAP@100 of the vectors alone, where their model has one.
    """

    def __init__(
        self,
        local_features: np.ndarray,
        find_bursts: Callable[[], np.ndarray],
        knn_backend: str = "auto",
        validation_score: float | None = None,
    ):
        self.local_features, self.validation_score = local_features, validation_score
        self.patch_features, self.knn_backend = get_patch_features(local_features), knn_backend
        self.uses_shortlists = len(local_features) > MAX_WHOLE_INDEX_SIZE
        self._find_bursts = find_bursts
        self._whole_index: KeypointIndex | None = None

    def prepare_index(self) -> None:
        """Indexes the descriptors, once. Call it before matching on several threads."""
        bursts = self.bursts
        if self._whole_index is None and self.keypoint_features is not None and not self.uses_shortlists:
            self._whole_index = KeypointIndex(self.keypoint_features, bursts, self.knn_backend)

    @functools.cached_property
    def keypoint_features(self) -> np.ndarray | None:
        return _get_complete_keypoint_features(self.local_features)

    @property
    def is_on_engine(self) -> bool:
        return self._whole_index is not None and self._whole_index.is_on_engine

    @functools.cached_property
    def bursts(self) -> np.ndarray:
        return self._find_bursts()

    def match_keypoints(
        self, query: Keypoints, nearest_rows: np.ndarray, is_allowed: RowFilter | None = None
    ) -> dict[int, KeypointMatches]:
        """Returns the matches by index row. `nearest_rows` are the query's allowed candidates, best first, or −1."""
        self.prepare_index()
        if self._whole_index:
            return _match_in_any_orientation(self._whole_index, query, is_allowed)
        rows = nearest_rows[nearest_rows >= 0][:SHORTLIST_SIZE]
        if self.keypoint_features is None or not len(rows):
            return {}
        shortlist = KeypointIndex(
            select_rows_lazily(self.keypoint_features, rows), self.bursts[rows], is_for_one_query=True
        )
        return {int(rows[index]): each for index, each in _match_in_any_orientation(shortlist, query, None).items()}


def _get_complete_keypoint_features(local_features: np.ndarray) -> np.ndarray | None:
    """None unless nearly all images have keypoints. In a gallery that gains them gradually, the few would win."""
    features = get_keypoint_features(local_features)
    if features is None:
        return None
    sample = select_rows_lazily(features, np.arange(len(features))[:: len(features) // COVERAGE_SAMPLE_SIZE + 1])
    return features if np.mean(read_keypoint_counts(sample) > 0) >= MIN_KEYPOINT_COVERAGE else None


def _match_in_any_orientation(
    index: KeypointIndex, query: Keypoints, is_allowed: RowFilter | None
) -> dict[int, KeypointMatches]:
    """Each index image keeps its best orientation's matches, as either side may lie sideways."""
    matches_by_row = index.match_keypoints(query, is_allowed)
    for quarter_turns in SIDEWAYS_QUARTER_TURNS:
        probe = query.select_strongest(PROBE_KEYPOINT_COUNT).rotate_anticlockwise(quarter_turns)
        if not any(
            each.score >= MIN_PROBE_SCORE
            for each in index.match_keypoints(probe, is_allowed, PROBE_CANDIDATE_COUNT).values()
        ):
            continue
        for row, matches in index.match_keypoints(query.rotate_anticlockwise(quarter_turns), is_allowed).items():
            if row not in matches_by_row or matches.score > matches_by_row[row].score:
                matches_by_row[row] = matches
    return matches_by_row
