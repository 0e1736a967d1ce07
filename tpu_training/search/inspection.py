"""The evidence behind single matches, computed on demand for the few that are displayed."""

from dataclasses import dataclass, field

import numpy as np

from tpu_training.data.vectors import compute_paired_cosines
from tpu_training.formats.embeddings import Embeddings, has_compatible_local_features
from tpu_training.search.index import build_index
from tpu_training.search.keypoint_index import KeypointMatches
from tpu_training.search.keypoints import Keypoints
from tpu_training.search.local_features import get_keypoint_features, get_patch_features
from tpu_training.search.local_index import SHORTLIST_SIZE, LocalIndex
from tpu_training.search.patches import find_matched_coordinates

DISPLAYED_MATCH_COUNT = 12


@dataclass
class MatchInspector:
    query: Embeddings
    index: Embeddings
    local_index: LocalIndex | None = None
    """That of `index`, if the search has built it already."""
    _last_matches: tuple[int, dict[int, KeypointMatches]] | None = field(default=None, init=False)

    def compute_cosines(self, query_row: int, index_rows: np.ndarray) -> np.ndarray:
        query_rows = np.full(len(index_rows), query_row)
        return compute_paired_cosines(self.query.vectors, query_rows, self.index.vectors, index_rows)

    def find_matched_points(self, query_row: int, index_row: int) -> list[list[int]]:
        """The best verified keypoint matches, or patch matches where no keypoints are stored.

        Each is (query y, query x, index y, index x), in percent of a side.
        """
        query, index = self.query.local_features, self.index.local_features
        if query is None or index is None or not has_compatible_local_features(self.query, self.index):
            return []
        self.local_index = self.local_index or LocalIndex(index, lambda: np.arange(len(index)))
        query_features = query[query_row : query_row + 1]
        keypoint_features = get_keypoint_features(query_features)
        if keypoint_features is None or self.local_index.keypoint_features is None:
            pair = get_patch_features(query_features)[0], self.local_index.patch_features[index_row : index_row + 1][0]
            points = find_matched_coordinates(*pair, DISPLAYED_MATCH_COUNT)
        elif matches := self._match_keypoints(self.local_index, query_row, keypoint_features).get(index_row):
            best = np.argsort(-matches.weights, kind="stable")[:DISPLAYED_MATCH_COUNT]
            other = Keypoints.from_bytes(self.local_index.keypoint_features[index_row : index_row + 1])
            points = np.hstack([matches.query_positions, other.positions[matches.index_keypoints]])[
                best[matches.weights[best] > 0]
            ]
        else:
            return []
        return (100 * points).round().astype(int).tolist()

    def _match_keypoints(self, index: LocalIndex, query_row: int, features: np.ndarray) -> dict[int, KeypointMatches]:
        if self._last_matches is None or self._last_matches[0] != query_row:
            nearest_rows = np.zeros(0, int)
            if index.uses_shortlists:
                vector = self.query.vectors[query_row : query_row + 1]
                (nearest_rows,) = build_index(self.index.vectors).search(vector, SHORTLIST_SIZE).rows
            self._last_matches = query_row, index.match_keypoints(Keypoints.from_bytes(features), nearest_rows)
        return self._last_matches[1]
