"""Sparse score matrices, shared by the re-ranking methods."""

import itertools
from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array

PAIR_BATCH_SIZE = 2**23

SparseRow = tuple[np.ndarray, np.ndarray]
"""One query's index rows, and their scores."""


def build_sparse_matrix(weights: np.ndarray, columns: np.ndarray, width: int) -> csr_array:
    """From (N, k) weights and their (N, k) column indices to a matrix of shape (N, width)."""
    rows = np.repeat(np.arange(len(columns)), columns.shape[1])
    return csr_array((weights.ravel(), (rows, columns.ravel())), (len(columns), width))


def prune_entries(matrix: csr_array, threshold: float | np.ndarray) -> csr_array:
    """Drops, in place, the entries below `threshold`."""
    matrix.data[matrix.data < threshold] = 0
    matrix.eliminate_zeros()
    return matrix


def iterate_sparse_rows(matrix: csr_array) -> Iterator[SparseRow]:
    for first, last in itertools.pairwise(matrix.indptr):
        yield matrix.indices[first:last], matrix.data[first:last]


def iterate_sparse_products(queries: csr_array, index: csr_array) -> Iterator[SparseRow]:
    """For each query, the index rows that have a positive dot product with it, and those products."""
    by_column = index.T.tocsr()
    pair_counts = np.cumsum((queries != 0) @ np.diff(by_column.indptr).astype(np.int64))
    starts = np.flatnonzero(np.diff(pair_counts // PAIR_BATCH_SIZE, prepend=-1))
    for start, end in itertools.pairwise([*starts, len(pair_counts)]):
        yield from iterate_sparse_rows(prune_entries(queries[start:end] @ by_column, 0))


def add_sparse_rows(first: SparseRow, second: SparseRow) -> SparseRow:
    rows, inverse = np.unique(np.concatenate([first[0], second[0]]), return_inverse=True)
    return rows, np.bincount(inverse, np.concatenate([first[1], second[1]]))
