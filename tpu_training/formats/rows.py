"""Rows of large, memory-mapped arrays, selected and stacked without a copy."""

import tempfile
from collections.abc import Sequence
from typing import cast

import numpy as np

BLOCK_VALUES, CPU_CACHE_VALUES = 2**22, 2**18


class RowSubsetView:
    """Some rows of an array, read only when they are asked for. It stands in for a copy that might not fit."""

    def __init__(self, vectors: np.ndarray, rows: np.ndarray) -> None:
        self._vectors, self._rows = vectors, rows
        self.shape = len(rows), vectors.shape[1]
        self.size = len(rows) * vectors.shape[1]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        return self._vectors[self._rows[rows]]

    def select_columns(self, columns: slice) -> "RowSubsetView":
        return RowSubsetView(select_columns_lazily(self._vectors, columns), self._rows)


class ConcatenatedView:
    """Arrays one after another, read only when rows are asked for. A narrower one is padded with zeros."""

    def __init__(self, parts: Sequence[np.ndarray]) -> None:
        self._parts, self._starts = parts, np.cumsum([0, *map(len, parts)])
        self.shape = len(self), max(part.shape[1] for part in parts)
        self.size = len(self) * self.shape[1]

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        row_indices = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        numbers = np.searchsorted(self._starts, row_indices, side="right") - 1
        values = np.zeros((*row_indices.shape, self.shape[1]), self._parts[0][:0].dtype)
        for number in np.unique(numbers):
            part, is_in_part = self._parts[number], numbers == number
            values[is_in_part, : part.shape[1]] = part[row_indices[is_in_part] - self._starts[number]]
        return values

    def select_columns(self, columns: slice) -> "ConcatenatedView":
        return ConcatenatedView([select_columns_lazily(part, columns) for part in self._parts])


def concatenate_lazily(parts: Sequence[np.ndarray]) -> np.ndarray:
    """`np.concatenate(parts)` for reading, without a copy."""
    return parts[0] if len(parts) == 1 else cast(np.ndarray, ConcatenatedView(parts))


def select_rows_lazily(vectors: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`vectors[rows]` for reading, without a large copy."""
    is_small = len(rows) * vectors.shape[1] <= BLOCK_VALUES
    return vectors[rows] if is_small else cast(np.ndarray, RowSubsetView(vectors, rows))


def select_columns_lazily(vectors: np.ndarray | RowSubsetView | ConcatenatedView, columns: slice) -> np.ndarray:
    """`vectors[:, columns]` for reading, without a copy."""
    return vectors[:, columns] if isinstance(vectors, np.ndarray) else cast(np.ndarray, vectors.select_columns(columns))


def allocate_mapped_array(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Zeros in a temporary file, so that the operating system can evict them from memory."""
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))


def make_block_slices(vectors: np.ndarray, values: int = BLOCK_VALUES) -> list[slice]:
    rows = max(1, values // vectors.shape[1])
    return [slice(start, min(start + rows, len(vectors))) for start in range(0, len(vectors), rows)]
