"""Labels and groups as integer codes."""

import numpy as np

from tfrecords_tools.common.labels import is_individual, normalize_label


def encode_labels(*label_lists: list[str]) -> list[np.ndarray]:
    """The same number for the same label in every list, in order of first appearance; −1 for none or a placeholder."""
    codes: dict[str, int] = {}
    by_spelling = {
        label: codes.setdefault(normalize_label(label), len(codes)) if is_individual(label) else -1
        for labels in label_lists
        for label in dict.fromkeys(labels)
    }
    return [np.fromiter(map(by_spelling.__getitem__, labels), np.int64, len(labels)) for labels in label_lists]


def encode_groups(cells: list[str]) -> np.ndarray:
    """As `encode_labels`, but each empty cell is a group of its own."""
    (codes,) = encode_labels(cells)
    return np.where(codes >= 0, codes, codes.max() + np.cumsum(codes < 0))


def group_indices(codes: np.ndarray) -> list[np.ndarray]:
    """The rows, ascending, that share each code."""
    order = np.argsort(codes, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)
