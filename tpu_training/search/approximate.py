"""Approximate search with a faiss inverted file: each query scans only the `nprobe` nearest cells."""

import functools
import math
import threading
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpu_training.data.vectors import compute_paired_cosines, l2_normalize
from tpu_training.formats.rows import make_block_slices
from tpu_training.search.index import Index, build_index
from tpu_training.search.ranking import Ranking

TRAINING_ROWS_PER_CELL, KMEANS_ITERATIONS = 40, 8
RECALL_QUERY_COUNT, RECALL_K, TARGET_RECALL = 200, 10, 0.97
OVERSAMPLING_FACTOR, EXTRA_CANDIDATE_COUNT = 2, 60
"""The cells hold product-quantized vectors, so more than k candidates are rescored with exact cosines."""
SCANNED_CELL_COUNT, CELLS_PER_ROOT_ROW, MAX_CELL_COUNT = 8, 2, 2048


def import_faiss() -> Any:
    import faiss  # On use, as an exact search should not wait for it.

    return faiss


@dataclass
class ApproximateIndex(Index):
    vectors: np.ndarray
    faiss_index: Any

    @functools.cached_property
    def _exact_index(self) -> Index:
        return build_index(self.vectors)

    @classmethod
    def build_with_recall(cls, vectors: np.ndarray) -> tuple["ApproximateIndex", float]:
        """Returns the index and its recall. `nprobe` grows until a sample of `vectors` reaches `TARGET_RECALL`."""
        faiss = import_faiss()
        cell_count = max(1, min(math.isqrt(len(vectors)), len(vectors) // TRAINING_ROWS_PER_CELL))
        width = vectors.shape[1]
        code_count = width if width % 2 else width // 2  # Codes of four bits, which faiss scans 32 at a time.
        # L2 distance orders unit vectors as the cosine does, and stays precise when they are nearly parallel.
        faiss_index = faiss.index_factory(width, f"IVF{cell_count},PQ{code_count}x4fsr", faiss.METRIC_L2)
        faiss_index.pq.cp.min_points_per_centroid = 1
        faiss_index.cp.niter, faiss_index.cp.min_points_per_centroid = KMEANS_ITERATIONS, 1
        shuffled = np.random.default_rng(0).permutation(len(vectors))
        faiss_index.train(l2_normalize(vectors[np.sort(shuffled[: TRAINING_ROWS_PER_CELL * cell_count])]))
        for rows in make_block_slices(vectors):
            faiss_index.add(l2_normalize(vectors[rows]))
        index, probes = cls(vectors, faiss_index=faiss_index), vectors[np.sort(shuffled[-RECALL_QUERY_COUNT:])]
        expected_rows = (
            build_index(vectors).find_nearest(probes, RECALL_K + 1).rows[:, 1:]
        )  # The first is the probe itself.
        while True:
            actual_rows = index.find_nearest(probes, RECALL_K + 1).rows
            recall = (
                float((expected_rows[:, :, None] == actual_rows[:, None]).any(axis=2).mean())
                if expected_rows.size
                else 1.0
            )
            if recall >= TARGET_RECALL or faiss_index.nprobe >= cell_count:
                return index, recall
            faiss_index.nprobe = min(cell_count, math.ceil(1.5 * faiss_index.nprobe))

    def find_nearest(self, queries: np.ndarray, k: int) -> Ranking:
        k, unit_queries = min(k, len(self)), l2_normalize(queries[:])
        _, rows = self.faiss_index.search(unit_queries, min(len(self), OVERSAMPLING_FACTOR * k + EXTRA_CANDIDATE_COUNT))
        cosines = compute_paired_cosines(
            unit_queries, np.arange(len(rows)).repeat(rows.shape[1]), self.vectors, rows.ravel().clip(0)
        )
        neighbours = Ranking.ordered(cosines.reshape(rows.shape), rows).truncate(k)
        if len(incomplete := np.flatnonzero(neighbours.rows[:, -1] < 0)):  # The scanned cells hold fewer than k rows.
            neighbours.scores[incomplete], neighbours.rows[incomplete] = self._exact_index.find_nearest(
                unit_queries[incomplete], k
            )
        return neighbours


class InvertedFileIndex(Index):
    """For many narrow vectors and many queries: 8-bit codes are scanned, and nothing is rescored.

    A query whose `SCANNED_CELL_COUNT` cells hold fewer than k rows gets row −1 for the rest.
    """

    def __init__(self, vectors: np.ndarray) -> None:
        faiss, self.vectors = import_faiss(), vectors
        cell_count = min(CELLS_PER_ROOT_ROW * math.isqrt(len(vectors)), MAX_CELL_COUNT)
        index = faiss.index_factory(vectors.shape[1], f"IVF{cell_count},SQ8", faiss.METRIC_INNER_PRODUCT)
        index.cp.niter, index.cp.min_points_per_centroid = KMEANS_ITERATIONS // 2, 1
        index.by_residual, index.nprobe = False, SCANNED_CELL_COUNT
        index.train(l2_normalize(vectors[:: len(vectors) // (TRAINING_ROWS_PER_CELL * cell_count) + 1]))
        for rows in make_block_slices(vectors):
            index.add(l2_normalize(vectors[rows].astype(np.float32)))
        self._faiss_index = index

    def find_nearest(self, queries: np.ndarray, k: int) -> Ranking:
        if threading.current_thread() is not threading.main_thread():
            import_faiss().omp_set_num_threads(1)  # The caller has a thread for each core already.
        cosines, rows = self._faiss_index.search(l2_normalize(queries[:]), min(k, len(self)))
        return Ranking(np.where(rows < 0, -np.inf, cosines), rows)
