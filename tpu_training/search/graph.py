"""The index's kNN graph, after whitening attenuates the directions in which mutual neighbours differ."""

from dataclasses import dataclass
from typing import cast

import numpy as np

from tpu_training.data.vectors import compute_inverse_norms, l2_normalize
from tpu_training.formats.rows import make_block_slices
from tpu_training.search.knn import find_nearest_neighbours
from tpu_training.search.ranking import Ranking, drop_self_matches

GRAPH_NEIGHBOUR_COUNT = 15
ANCHOR_COUNT, NEIGHBOURS_PER_ANCHOR, MAX_MUTUAL_PAIR_COUNT = 4096, 5, 4096
MAX_DIRECTION_COUNT, WHITENING_SHRINKAGE = 128, 0.6
BURST_DISTANCE_RATIO, MIN_BURST_FRACTION = 0.06, 1 / 3
"""An image is in a burst if its first neighbour's distance is below this ratio of its last neighbour's.
Bursts dominate an index if at least this fraction of its images are in one.
"""


@dataclass
class NeighbourGraph:
    """The field names are the keys of the stored .npz file. `cosines` and `rows` are (rows, neighbour count)."""

    mean: np.ndarray
    directions: np.ndarray
    """The whitening directions, (width, direction count)."""
    removed: np.ndarray
    """The fraction of each direction that whitening subtracts, (direction count,)."""
    cosines: np.ndarray
    rows: np.ndarray
    lengths: np.ndarray
    """The norm of each index vector after normalisation and whitening, (rows,)."""

    @classmethod
    def from_vectors(cls, index: np.ndarray, knn_backend: str = "auto") -> "NeighbourGraph":
        graph = cls(*_fit_whitening(index, knn_backend), cosines=np.zeros(0), rows=np.zeros(0), lengths=np.zeros(0))
        whitened = graph.make_whitened_view(index)
        graph.cosines, graph.rows = drop_self_matches(
            find_nearest_neighbours(whitened, whitened, GRAPH_NEIGHBOUR_COUNT + 1, knn_backend), np.arange(len(index))
        )
        graph.lengths = np.concatenate([np.linalg.norm(whitened[rows], axis=1) for rows in make_block_slices(index)])
        return graph

    @property
    def neighbours(self) -> Ranking:
        return Ranking(self.cosines, self.rows)

    def compute_clustering_coefficient(self) -> float:
        """Returns the fraction of neighbours' neighbours that are direct neighbours too. It is low without clusters."""
        sampled_neighbours = self.rows[:: -(-len(self.rows) // ANCHOR_COUNT)]
        return float((self.rows[sampled_neighbours][..., None] == sampled_neighbours[:, None, None]).any(axis=3).mean())

    def is_dominated_by_bursts(self) -> bool:
        nearest_distances, last_distances = (1 - self.cosines[:, [0, -1]]).T
        return bool(np.mean(nearest_distances < BURST_DISTANCE_RATIO * last_distances) >= MIN_BURST_FRACTION)

    def whiten_vectors(self, vectors: np.ndarray) -> np.ndarray:
        return self._apply_whitening(l2_normalize(vectors) - self.mean)

    def compute_raw_and_whitened_cosines(
        self, queries: np.ndarray, index: np.ndarray, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the raw and the whitened cosines of each query with its index `rows`, both shaped like `rows`.

        The whitening matrix is symmetric, so it is applied twice to the query instead of once to each match.
        """
        twice_whitened = self._apply_whitening(l2_normalize(self.whiten_vectors(queries)))
        matches = index[rows.ravel()].reshape(*rows.shape, -1)
        inverse_norms = compute_inverse_norms(matches)
        if inverse_norms is None:
            matches, inverse_norms = l2_normalize(matches), np.ones(rows.shape, np.float32)
        raw_cosines, products = (
            (matches @ side[..., None])[..., 0] * inverse_norms for side in (l2_normalize(queries), twice_whitened)
        )
        return raw_cosines, (products - (twice_whitened @ self.mean)[:, None]) / self.lengths[rows].clip(1e-6)

    def _apply_whitening(self, centred: np.ndarray) -> np.ndarray:
        return centred - (centred @ self.directions * self.removed) @ self.directions.T

    def make_whitened_view(self, vectors: np.ndarray) -> np.ndarray:
        """Rows are whitened as they are read, so no second copy of a large set is held."""
        return cast(np.ndarray, _WhitenedView(self, vectors))


class _WhitenedView:
    def __init__(self, graph: NeighbourGraph, vectors: np.ndarray) -> None:
        self._graph, self._vectors = graph, vectors
        self.shape, self.size = vectors.shape, vectors.size

    def __len__(self) -> int:
        return len(self._vectors)

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        return self._graph.whiten_vectors(self._vectors[rows])


def _fit_whitening(index: np.ndarray, knn_backend: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns a NeighbourGraph's `mean`, `directions` and `removed`.

    Mutual neighbours mostly show one subject, so their differences are due to pose, lighting and noise.
    """
    sample = np.random.default_rng(0).permutation(len(index))[:ANCHOR_COUNT]
    anchors = l2_normalize(index[sample])
    cosines, partners = drop_self_matches(
        find_nearest_neighbours(anchors, index, NEIGHBOURS_PER_ANCHOR + 1, knn_backend), sample
    )
    distinct_partners, partner_indices = np.unique(partners, return_inverse=True)
    kth_cosines = find_nearest_neighbours(
        index[distinct_partners], index, NEIGHBOURS_PER_ANCHOR + 1, knn_backend
    ).scores[:, -1]
    anchor, rank = np.argwhere(cosines >= kth_cosines[partner_indices.reshape(partners.shape)] - 1e-6)[
        :MAX_MUTUAL_PAIR_COUNT
    ].T
    differences = anchors[anchor] - l2_normalize(index[partners[anchor, rank]])
    _, singular_values, directions = np.linalg.svd(differences, full_matrices=False)
    variances = (singular_values**2).clip(1e-9)
    shrinkage = WHITENING_SHRINKAGE * (variances**2).sum() / variances.sum()
    leading_variances, residual_variance = (
        variances[:MAX_DIRECTION_COUNT],
        variances[MAX_DIRECTION_COUNT:].max(initial=0),
    )
    return (
        anchors.mean(axis=0),
        directions[:MAX_DIRECTION_COUNT].T,
        1 - np.sqrt((residual_variance + shrinkage) / (leading_variances + shrinkage)),
    )
