"""The kNN on the engine's devices: the index in blocks, resident where it fits, and streamed otherwise."""

import functools
import math
from typing import Any

import numpy as np

from tfrecords_tools.common.parallel import map_in_threads
from tfrecords_tools.common.progress import ProgressCallback
from tpu_training import engines
from tpu_training.data.vectors import l2_normalize
from tpu_training.engines.base import CompiledProgram, Engine, PendingOutputs, prefetch_results
from tpu_training.formats.rows import make_block_slices
from tpu_training.search.ranking import Ranking

QUERY_TILE_ROWS, INDEX_ROWS_PER_REPLICA = 1024, 2**19
"""The maximum query and index row counts of one matrix product."""
MAX_BLOCK_VALUES, MAX_RESCORED_VALUES = 2**28, 2**28
"""Limits on the host's copy of a block, and on the candidate vectors that a replica gathers for one tile."""
RESIDENT_MEMORY_FRACTION, WORKING_MEMORY_FRACTION = 0.5, 0.25
DEFAULT_MEMORY_BYTES, FLOAT32_BYTES = 2**33, 4
EXTRA_CANDIDATE_FRACTION, MIN_CANDIDATE_COUNT = 0.5, 32
MIN_ROWS_PER_CANDIDATE = 16
"""In a smaller partition, rescoring costs as much as the prefilter saves."""


class DeviceIndex:
    """Starts the engine and transfers `vectors` in its first search. They must not change after that."""

    def __init__(self, vectors: np.ndarray) -> None:
        self.vectors = vectors
        self._resident_blocks: dict[tuple[int, int], Any] = {}
        self._can_be_resident = True

    def search_chunk(self, queries: np.ndarray, k: int, advance: ProgressCallback) -> Ranking:
        """`queries` are unit vectors. `advance` is called with the index rows searched."""
        try:
            return self._search_exactly(queries, k, advance)
        except Exception as error:
            if not self._resident_blocks or not engines.get_engine().is_out_of_memory(error):
                raise
        self._resident_blocks, self._can_be_resident = {}, False  # A model or another index holds the memory.
        return self._search_exactly(queries, k, advance)

    def _search_exactly(self, queries: np.ndarray, k: int, advance: ProgressCallback) -> Ranking:
        # A power of two, to which a device pads a sort.
        candidate_count = _round_up_to_power_of_two(max(MIN_CANDIDATE_COUNT, k * (1 + EXTRA_CANDIDATE_FRACTION)))
        is_large = self._get_partition_rows(k) >= MIN_ROWS_PER_CANDIDATE * candidate_count
        uses_prefilter = is_large and engines.get_engine().fast_dtype == "bfloat16"
        neighbours, bounds = self._search_blocks(queries, k, candidate_count if uses_prefilter else None, advance)
        unverified = np.flatnonzero(neighbours.scores[:, -1] <= bounds)
        if len(unverified):  # More rows than the candidates lie within the rounding error of their k-th cosine.
            repeated, _ = self._search_blocks(queries[unverified], k, None, lambda *_: None)
            neighbours.scores[unverified], neighbours.rows[unverified] = repeated
        return neighbours

    def _search_blocks(
        self, queries: np.ndarray, k: int, candidate_count: int | None, advance: ProgressCallback
    ) -> tuple[Ranking, np.ndarray]:
        """Also returns, for each query, an upper bound on the cosines of the rows that the prefilter excluded."""
        engine, partition_rows = engines.get_engine(), self._get_partition_rows(k)
        program, block_rows = _compile_search(engine, k, candidate_count), partition_rows * engine.replica_count
        max_tile_rows = min(QUERY_TILE_ROWS, max(1, MAX_RESCORED_VALUES // ((candidate_count or 1) * queries.shape[1])))
        tiles = engine.put_on_devices([_split_into_tiles(queries, max_tile_rows)] * engine.replica_count)

        def start_block(first_row: int) -> PendingOutputs:
            # The last partitions overlap earlier ones, so that all have one shape and none is copied to be padded.
            own_starts = first_row + partition_rows * np.arange(engine.replica_count)
            starts = np.minimum(own_starts, len(self.vectors) - partition_rows)
            batch = {"first_row": starts.astype(np.int32), "skipped_rows": (own_starts - starts).astype(np.int32)}
            return program.start_call(batch | {"queries": tiles, "index": self._load_block(starts, partition_rows)})

        first_rows, best = range(0, len(self.vectors), block_rows), None
        bounds = np.full(len(queries), -np.inf, np.float32)
        for first_row, outputs in zip(first_rows, prefetch_results(map(start_block, first_rows)), strict=True):
            latest = Ranking(outputs["cosines"][: len(queries)], outputs["rows"][: len(queries)])
            best = latest if best is None else _merge_neighbours(best, latest)
            np.maximum(bounds, outputs["bounds"][: len(queries)], out=bounds)
            advance(min(block_rows, len(self.vectors) - first_row))
        assert best is not None
        return best, bounds

    @functools.cached_property
    def _memory_bytes(self) -> int:
        return engines.get_engine().get_device_memory_bytes() or DEFAULT_MEMORY_BYTES

    def _get_partition_rows(self, k: int) -> int:
        """Returns the number of index rows that a replica searches in one call."""
        replica_count, (row_count, width) = engines.get_engine().replica_count, self.vectors.shape
        # Two blocks in flight, the normalised and rounded copies, and a tile's scores with their masked copy.
        bytes_per_row = FLOAT32_BYTES * (4 * width + 2 * QUERY_TILE_ROWS)
        max_rows = min(
            INDEX_ROWS_PER_REPLICA,
            MAX_BLOCK_VALUES // (width * replica_count),
            int(WORKING_MEMORY_FRACTION * self._memory_bytes / bytes_per_row),
        )
        block_count = math.ceil(row_count / (max(1, max_rows) * replica_count))
        return max(k, math.ceil(row_count / (block_count * replica_count)))

    def _load_block(self, starts: np.ndarray, partition_rows: int) -> Any:
        engine, key = engines.get_engine(), (int(starts[0]), partition_rows)
        if key in self._resident_blocks:
            return self._resident_blocks[key]
        block = engine.put_on_devices([_read_float32(self.vectors, start, partition_rows) for start in starts])
        index_bytes = FLOAT32_BYTES * self.vectors.size / engine.replica_count
        fits = self._can_be_resident and index_bytes <= RESIDENT_MEMORY_FRACTION * self._memory_bytes
        if fits and partition_rows == self._get_partition_rows(1):  # A very large k needs blocks of its own size.
            self._resident_blocks[key] = block
        return block


def _read_float32(vectors: np.ndarray, start: int, row_count: int) -> np.ndarray:
    rows = np.asarray(vectors[start : start + row_count])
    if rows.dtype == np.float32:
        return rows
    # Normalised before the cast, as the values may be out of float32's range.
    converted, slices = np.empty(rows.shape, np.float32), make_block_slices(rows)
    for block, unit_rows in zip(slices, map_in_threads(lambda block: l2_normalize(rows[block]), slices), strict=True):
        converted[block] = unit_rows
    return converted


def _split_into_tiles(queries: np.ndarray, max_tile_rows: int) -> np.ndarray:
    """Returns (tiles, tile rows, width), zero-padded to one of a few shapes, as each shape is compiled."""
    tile_rows = min(max_tile_rows, _round_up_to_power_of_two(len(queries)))
    return np.pad(queries, [(0, -len(queries) % tile_rows), (0, 0)]).reshape(-1, tile_rows, queries.shape[1])


def _merge_neighbours(earlier: Ranking, later: Ranking) -> Ranking:
    cosines, rows = (np.concatenate(pair, axis=1) for pair in zip(earlier, later, strict=True))
    order = np.argsort(-cosines, axis=1, kind="stable")[:, : earlier.rows.shape[1]]
    return Ranking(np.take_along_axis(cosines, order, axis=1), np.take_along_axis(rows, order, axis=1))


def _round_up_to_power_of_two(count: float) -> int:
    return 1 << (math.ceil(count) - 1).bit_length()


@functools.lru_cache(8)
def _compile_search(engine: Engine, k: int, candidate_count: int | None) -> CompiledProgram:
    """The program holds no data, so a later search of the same shape reuses it."""
    from tpu_training.search.knn_program import SearchProgram  # Once the engine has loaded Keras quietly.

    program = SearchProgram(k, candidate_count)
    return engine.compile_program(
        program, engine.create_device_state({}), exact=candidate_count is None, changes_state=False
    )
