"""Exact cosine kNN in one call, for vectors that are searched only once."""

import numpy as np

from tpu_training.search.index import build_index
from tpu_training.search.ranking import Ranking


def find_nearest_neighbours(queries: np.ndarray, index: np.ndarray, k: int, knn_backend: str = "auto") -> Ranking:
    """Returns each query's min(k, len(index)) nearest rows of `index`. Neither array need be normalised."""
    return build_index(index, knn_backend).find_nearest(queries, k)
