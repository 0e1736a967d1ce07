"""The kNN's device program: each replica searches its own partition of an index block, in `keras.ops`.

The prefilter scores all pairs in bfloat16, and rescores each query's best candidates in float32. With q̂ and x̂ the
rounded vectors, |q·x − q̂·x̂| ≤ |q − q̂| |x| + |q̂| |x − x̂|. Both errors are measured, so the program also returns an
upper bound on the cosine of any row that was not a candidate. The result is exact if its k-th cosine exceeds that.
"""

from dataclasses import dataclass

import numpy as np
from keras import ops

from tpu_training.engines.replicas import Replicas, Tensor, Tensors

GROUP_SIZE = 8
MASKED_SCORE, PADDING_SCORE = -4.0, -8.0
"""Both are below any cosine. Padding is the lower, so that it is never selected."""
MIN_NORMAL_FLOAT32 = float(np.finfo(np.float32).tiny)
MAX_ROUNDED_NORM = 1 + 2.0**-7
"""Of a unit vector in bfloat16, with slack for the float32 error of the measured norms."""
ACCUMULATION_ERROR = 2.0**-22
"""For each term of a float32 sum of products. Matrix units may truncate instead of rounding."""


@dataclass(frozen=True)
class SearchProgram:
    """A batch holds `queries`, unit vectors shaped (tiles, rows, width); `index`, the replica's partition; `first_row`,
    the index row at which that starts; and `skipped_rows`, how many of its first rows belong to another partition.
    """

    k: int
    candidate_count: int | None
    """For each query and partition. With None there is no prefilter, and all pairs are scored in float32."""

    def __call__(self, state: Tensors, batch: Tensors, replicas: Replicas) -> tuple[Tensors, Tensors]:
        tiles, row_count = batch["queries"], batch["index"].shape[0]
        index = ops.pad(_normalize_rows(batch["index"]), [(0, -row_count % GROUP_SIZE), (0, 0)])
        positions = ops.arange(index.shape[0], dtype="int32")
        is_valid = ops.logical_and(positions >= batch["skipped_rows"], positions < row_count)
        if self.candidate_count:
            rounded_index, index_errors = round_to_bfloat16(index)
            index_error = ops.max(index_errors) + ACCUMULATION_ERROR * index.shape[1]

        def search_in_float32(queries: Tensor) -> Tensors:
            scores = ops.einsum("qd,nd->qn", queries, index)
            cosines, rows = select_top_k(ops.where(is_valid, scores, MASKED_SCORE), self.k)
            return {"cosines": cosines, "rows": rows, "bounds": ops.full(queries.shape[:1], PADDING_SCORE, "float32")}

        def search_with_prefilter(queries: Tensor) -> Tensors:
            assert self.candidate_count
            rounded_queries, query_errors = round_to_bfloat16(queries)
            scores = replicas.kernels.bfloat16_products(rounded_queries, rounded_index)
            scores, candidates = select_top_k(ops.where(is_valid, scores, MASKED_SCORE), self.candidate_count)
            # Not a matrix product, which the device would round.
            cosines = ops.sum(ops.take(index, candidates, axis=0) * queries[:, None], axis=2)
            cosines, ranks = ops.top_k(ops.where(scores > MASKED_SCORE, cosines, MASKED_SCORE), self.k)
            bounds = scores[:, -1] + MAX_ROUNDED_NORM * (query_errors + index_error)
            return {"cosines": cosines, "rows": ops.take_along_axis(candidates, ranks, axis=1), "bounds": bounds}

        def search_tile(i: Tensor, results: Tensors) -> Tensors:
            latest = (search_with_prefilter if self.candidate_count else search_in_float32)(tiles[i])
            return {
                name: ops.slice_update(results[name], (i, *[0] * len(value.shape)), value[None])
                for name, value in latest.items()
            }

        shape = (*tiles.shape[:2], self.k)
        zeros = {"cosines": ops.zeros(shape), "rows": ops.zeros(shape, "int32"), "bounds": ops.zeros(shape[:2])}
        results = replicas.run_loop(shape[0], search_tile, zeros)
        cosines = ops.reshape(results["cosines"], (-1, self.k))
        rows = ops.reshape(results["rows"], (-1, self.k)) + batch["first_row"]
        bounds = ops.reshape(results["bounds"], (-1,))
        if replicas.count > 1:
            cosines, ranks = ops.top_k(_gather_columns(cosines, replicas), self.k)
            rows = ops.take_along_axis(_gather_columns(rows, replicas), ranks, axis=1)
            bounds = ops.max(replicas.gather_across_replicas(bounds), axis=0)
        return {}, {"cosines": cosines, "rows": rows, "bounds": bounds}


def round_to_bfloat16(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Also returns the norm of each row's rounding error.

    It rounds the bit pattern, because XLA may remove a cast to bfloat16 and back, and the error would then read 0.
    """
    rounded = ops.view(ops.bitwise_and(ops.view(vectors, "int32") + 2**15, -(2**16)), "float32")
    return ops.cast(rounded, "bfloat16"), ops.sqrt(ops.sum(ops.square(vectors - rounded), axis=1))


def select_top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`ops.top_k`, which sorts whole rows on a device, applied to short rows only.

    The best k scores lie in the k groups with the largest maxima, and those groups are selected recursively.
    """
    query_count, column_count = scores.shape
    if column_count <= k * GROUP_SIZE:
        return ops.top_k(scores, k)
    if column_count % GROUP_SIZE:
        scores = ops.pad(scores, [(0, 0), (0, -column_count % GROUP_SIZE)], constant_values=PADDING_SCORE)
    groups = ops.reshape(scores, (query_count, -1, GROUP_SIZE))
    selected = select_top_k(ops.max(groups, axis=2), k)[1]
    offsets = ops.arange(query_count, dtype="int32")[:, None] * groups.shape[1]
    members = ops.take(ops.reshape(groups, (-1, GROUP_SIZE)), offsets + selected, axis=0)
    best, columns = ops.top_k(ops.reshape(members, (query_count, -1)), k)
    return best, ops.take_along_axis(selected, columns // GROUP_SIZE, axis=1) * GROUP_SIZE + columns % GROUP_SIZE


def _normalize_rows(vectors: Tensor) -> Tensor:
    # Scaled first, as the squares of very large or very small numbers do not fit.
    scaled = vectors / ops.maximum(ops.max(ops.abs(vectors), axis=1, keepdims=True), MIN_NORMAL_FLOAT32)
    return scaled * ops.rsqrt(ops.maximum(ops.sum(scaled * scaled, axis=1, keepdims=True), 1.0))


def _gather_columns(lists: Tensor, replicas: Replicas) -> Tensor:
    """Concatenates all replicas' (queries, k) arrays along axis 1, in partition order."""
    return ops.reshape(ops.swapaxes(replicas.gather_across_replicas(lists), 0, 1), (lists.shape[0], -1))
