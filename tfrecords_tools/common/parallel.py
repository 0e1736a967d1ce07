"""CPU core count and thread-parallel mapping."""

import functools
import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import threadpoolctl

Job = TypeVar("Job")
Result = TypeVar("Result")
JOBS_PER_CORE = 4


def get_core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def get_blas_controller() -> threadpoolctl.ThreadpoolController:
    """Returns the thread controller of NumPy's BLAS libraries."""
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def map_in_threads(function: Callable[[Job], Result], jobs: Sequence[Job]) -> Iterator[Result]:
    """`map` with one thread per core. Jobs run in batches, to bound the memory held by results."""
    core_count = get_core_count()
    with ThreadPoolExecutor(core_count) as pool:
        for start in range(0, len(jobs), JOBS_PER_CORE * core_count):
            with get_blas_controller().limit(limits=max(1, core_count // len(jobs))):
                results = list(pool.map(function, jobs[start : start + JOBS_PER_CORE * core_count]))
            yield from results


def iter_in_background(generator: Generator[Result, None, None], depth: int) -> Generator[Result, None, None]:
    """Runs `generator` on a thread, up to `depth` values ahead. An error is raised at its position among the values."""
    end: Any = object()
    thread = ThreadPoolExecutor(1)
    try:
        pending = deque(thread.submit(next, generator, end) for _ in range(depth))
        while True:
            pending.append(thread.submit(next, generator, end))
            if (value := pending.popleft().result()) is end:
                return
            yield value
    finally:
        thread.shutdown(cancel_futures=True)
        generator.close()
