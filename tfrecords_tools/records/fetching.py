"""Coalesced range reads of records, with prefetching for buckets."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from tfrecords_tools.common import storage

MAX_ROWS_PER_REQUEST = 16
"""Longer requests would be fewer, but one connection is slow."""
MAX_SKIPPED_ROWS = 2
"""The longest gap of unrequested rows, such as held-out ones, that one request may span."""
MAX_PREFETCH_WINDOWS, MAX_PREFETCH_BYTES = 8, 2**28


@dataclass
class RecordLocations:
    """The shard and byte range of each row's record. Rows are in file order."""

    paths: list[str]
    shard_indices: np.ndarray
    start_offsets: np.ndarray
    end_offsets: np.ndarray

    def group_rows_by_request(self, rows: np.ndarray) -> list[np.ndarray]:
        """The distinct rows, in groups that one request each can fetch."""
        rows = np.unique(rows)
        is_gap = (np.diff(rows) > MAX_SKIPPED_ROWS + 1) | (np.diff(self.shard_indices[rows]) != 0)
        contiguous_groups = np.split(rows, np.flatnonzero(is_gap) + 1)
        return [
            group[start : start + MAX_ROWS_PER_REQUEST]
            for group in contiguous_groups
            for start in range(0, len(group), MAX_ROWS_PER_REQUEST)
        ]

    def read_row_groups(self, row_groups: list[np.ndarray]) -> dict[int, memoryview]:
        byte_ranges = [
            (
                self.paths[self.shard_indices[group[0]]],
                int(self.start_offsets[group[0]]),
                int(self.end_offsets[group[-1]]),
            )
            for group in row_groups
        ]
        return {
            row: memoryview(chunk)[self.start_offsets[row] - start : self.end_offsets[row] - start]
            for group, (_, start, _), chunk in zip(
                row_groups, byte_ranges, storage.read_ranges(byte_ranges), strict=True
            )
            for row in group.tolist()
        }

    def fetch_records(self, rows: np.ndarray) -> Iterator[bytes]:
        records_by_row = self.read_row_groups(self.group_rows_by_request(rows))
        return (bytes(records_by_row[row]) for row in rows.tolist())

    def prefetch_windows(self, windows: Iterable[np.ndarray]) -> Iterator[Iterator[bytes]]:
        """`fetch_records` for each window of rows, with the next windows' requests in flight.

        A contiguous group of records usually spans two windows. All of it is fetched with the first.
        """
        pending_windows: deque[list[tuple[int, Future[dict[int, memoryview]]]]] = deque()
        window_bytes: deque[int] = deque()
        previous_futures: dict[int, Future[dict[int, memoryview]]] = {}
        pool = ThreadPoolExecutor(MAX_PREFETCH_WINDOWS)

        def take_oldest_window() -> Iterator[bytes]:
            window_bytes.popleft()
            return (bytes(future.result()[row]) for row, future in pending_windows.popleft())

        try:
            for rows, next_rows in itertools.pairwise(itertools.chain(windows, [np.zeros(0, int)])):
                needed = set(rows.tolist()) - previous_futures.keys()
                candidates = self.group_rows_by_request(np.array([*needed, *next_rows.tolist()], int))
                row_groups = [group for group in candidates if not needed.isdisjoint(group.tolist())]
                future = pool.submit(self.read_row_groups, row_groups)
                fetched = {row: future for group in row_groups for row in group.tolist()}
                pending_windows.append([(row, previous_futures.get(row, future)) for row in rows.tolist()])
                window_bytes.append(int(np.sum(self.end_offsets[rows] - self.start_offsets[rows])))
                previous_futures = fetched
                if len(pending_windows) > MAX_PREFETCH_WINDOWS or (
                    len(pending_windows) > 1 and sum(window_bytes) > MAX_PREFETCH_BYTES
                ):
                    yield take_oldest_window()
            while pending_windows:
                yield take_oldest_window()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
