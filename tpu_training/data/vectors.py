"""Arithmetic on rows of vectors, which may be memory-mapped and of any float type."""

from collections.abc import Callable

import numpy as np

from tpu_training.formats.rows import CPU_CACHE_VALUES, make_block_slices

MIN_COSINE_DISTANCE = 1e-6
"""The lower bound of 1 − cosine, so that its logarithm and its ratios are finite for copies."""


def compute_inverse_norms(vectors: np.ndarray) -> np.ndarray | None:
    """None unless the vectors are float32, and float32 can hold their squares."""
    if vectors.dtype != np.float32:
        return None
    squares = np.einsum("...d,...d->...", vectors, vectors)
    return 1 / np.sqrt(squares) if ((squares > 1e-30) & (squares < 1e30)).all() else None


def l2_normalize(vectors: np.ndarray) -> np.ndarray:
    """Unit rows in float32. A zero row stays zero."""
    vectors = np.asarray(vectors)
    if (scales := compute_inverse_norms(vectors)) is not None:
        return vectors * scales[..., None]
    return _normalize_in_float64(vectors).astype(np.float32)


def _normalize_in_float64(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.astype(np.float64)
    norms = np.sqrt(np.einsum("...d,...d->...", vectors, vectors))
    vectors /= np.maximum(norms, 1e-300)[..., None]
    return vectors


def compute_class_sums(
    vectors: np.ndarray, labels: np.ndarray, class_count: int, read: Callable[[np.ndarray], np.ndarray] = np.asarray
) -> np.ndarray:
    """The sum of each class's vectors, which pass through `read` a block at a time.

    From (N, width) vectors and (N,) class indices to (class_count, width).
    """
    import scipy.sparse

    dtype = read(vectors[:1]).dtype
    sums = np.zeros((class_count, vectors.shape[1]), dtype)
    for rows in make_block_slices(vectors):
        present, codes = np.unique(labels[rows], return_inverse=True)
        membership = scipy.sparse.csr_array((np.ones(len(codes), dtype), (codes, np.arange(len(codes)))))
        sums[present] += membership @ read(vectors[rows])
    return sums


def compute_class_means(vectors: np.ndarray, labels: np.ndarray, class_count: int) -> np.ndarray:
    """From (N, width) vectors and (N,) class indices to (class_count, width). An empty class gives zeros."""
    sizes = np.bincount(labels, minlength=class_count).clip(1).astype(vectors.dtype)
    return compute_class_sums(vectors, labels, class_count) / sizes[:, None]


def compute_own_class_means(vectors: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each of the (N, width) vectors, the float64 mean of those with its label."""
    classes, codes = np.unique(labels, return_inverse=True)
    return compute_class_means(vectors.astype(np.float64), codes, len(classes))[codes]


def compute_paired_cosines(
    left: np.ndarray, left_rows: np.ndarray, right: np.ndarray, right_rows: np.ndarray
) -> np.ndarray:
    """Returns the float32 (N,) cosines of `left[left_rows]` and `right[right_rows]`, pair by pair."""
    return _multiply_row_pairs(left, left_rows, right, right_rows, lambda vectors, rows, _: l2_normalize(vectors[rows]))


def compute_exact_cosines(
    left: np.ndarray, left_rows: np.ndarray, right: np.ndarray, right_rows: np.ndarray
) -> np.ndarray:
    """As `compute_paired_cosines`, but worked out in float64, so that equal pairs round to the same float32."""
    return _multiply_row_pairs(
        left, left_rows, right, right_rows, lambda vectors, rows, _: _normalize_in_float64(vectors[rows])
    )


def compute_exact_cosine_matrix(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """As `compute_exact_cosines`, for all (left, right) pairs. Equal rows of `right` are multiplied once."""
    row_bytes = np.ascontiguousarray(right).view(f"V{right.shape[1] * right.itemsize}")[:, 0]
    _, distinct_rows, columns = np.unique(row_bytes, return_index=True, return_inverse=True)
    distinct = _normalize_in_float64(right[distinct_rows]).T
    blocks = [(_normalize_in_float64(left[rows]) @ distinct).astype(np.float32) for rows in make_block_slices(left)]
    return np.concatenate(blocks)[:, columns]


def compute_paired_products(
    left: np.ndarray, left_rows: np.ndarray, right: np.ndarray, right_rows: np.ndarray
) -> np.ndarray:
    """For C-ordered float32 rows. It reuses its memory, as fresh pages can cost more than the arithmetic."""
    return _multiply_row_pairs(
        left, left_rows, right, right_rows, lambda vectors, rows, out: vectors.take(rows, 0, out, "clip")
    )


def _multiply_row_pairs(
    left: np.ndarray, left_rows: np.ndarray, right: np.ndarray, right_rows: np.ndarray, read: Callable[..., np.ndarray]
) -> np.ndarray:
    products, step = np.empty(len(left_rows), np.float32), max(1, CPU_CACHE_VALUES // left.shape[1])
    buffers = np.empty((2, min(step, len(products)), left.shape[1]), np.float32)
    for start in range(0, len(products), step):
        rows = left_rows[start : start + step], right_rows[start : start + step]
        first, second = map(read, (left, right), rows, buffers[:, : len(rows[0])])
        products[start : start + step] = (first[:, None] @ second[:, :, None]).ravel()
    return products


def fit_principal_basis(vectors: np.ndarray, width: int) -> np.ndarray:
    """The float32 (D, `width`) matrix that best preserves the dot products of (N, D) `vectors`. Spare columns are 0."""
    directions = np.linalg.eigh(vectors.T.astype(np.float64) @ vectors)[1][:, ::-1][:, :width]
    # An eigenvector's sign depends on the linear algebra library, and a run may resume on another machine.
    directions = directions * np.sign(directions[np.abs(directions).argmax(axis=0), np.arange(directions.shape[1])])
    return np.pad(directions, ((0, 0), (0, width - directions.shape[1]))).astype(np.float32)
