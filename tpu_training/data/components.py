"""Connected components of rows that are linked in pairs."""

from collections.abc import Sequence

import numpy as np

EdgeList = tuple[np.ndarray, np.ndarray]
"""Pairs of rows."""


def find_connected_components(count: int, links: Sequence[EdgeList]) -> np.ndarray:
    """One code for all the rows that links join, directly or through others."""
    first, second = (np.concatenate(ends) for ends in zip(*links, strict=True))
    if not len(first):
        return np.arange(count)
    from scipy.sparse import coo_array, csgraph  # Most searches have no links, and should not wait for SciPy.

    graph = coo_array((np.ones(len(first), bool), (first, second)), (count, count))
    return csgraph.connected_components(graph, directed=False)[1].astype(np.int64)
