"""Embedding on a CPU with LiteRT. Once a model has been converted, it starts without TensorFlow."""

import math
import queue
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np

from tfrecords_tools.common.parallel import get_core_count
from tpu_training.data.loader import BatchLoader
from tpu_training.engines import host
from tpu_training.engines.base import prefetch_results

MAX_LITERT_MODEL_BYTES = 400 * 2**20
"""A larger one is slow to convert, and so slow to run that starting TensorFlow hardly counts."""
MAX_INTERPRETER_POOL_BYTES = 2**30
ROWS_PER_CORE, MAX_PIXELS_PER_BATCH = 32, 2**24


class LiteRTRunner:
    """Runs one image per core, for cache locality. Large models get several cores per interpreter."""

    def __init__(self, model: bytes, row_count: int) -> None:
        from ai_edge_litert.interpreter import Interpreter

        self._interpreter_count = max(1, min(get_core_count(), row_count, MAX_INTERPRETER_POOL_BYTES // len(model)))
        self._idle_interpreters: queue.SimpleQueue[Interpreter] = queue.SimpleQueue()
        with host.suppress_stderr():
            for _ in range(self._interpreter_count):
                interpreter = Interpreter(model_content=model, num_threads=get_core_count() // self._interpreter_count)
                interpreter.allocate_tensors()
                self._idle_interpreters.put(interpreter)
        (self._input_details,), (self._output_details,) = (
            interpreter.get_input_details(),
            interpreter.get_output_details(),
        )

    def predict_single(self, pixels: np.ndarray) -> np.ndarray:
        interpreter = self._idle_interpreters.get()
        try:
            interpreter.set_tensor(self._input_details["index"], pixels[None].astype(np.float32))
            interpreter.invoke()
            return interpreter.get_tensor(self._output_details["index"])[0]
        finally:
            self._idle_interpreters.put(interpreter)

    def iter_output_batches(self, loader: BatchLoader, rows: np.ndarray) -> Iterator[np.ndarray]:
        """The outputs for `rows`, in order."""
        max_rows = MAX_PIXELS_PER_BATCH // math.prod(self._input_details["shape"][1:3].tolist())
        size = max(self._interpreter_count, min(ROWS_PER_CORE * get_core_count(), max_rows))
        requests = (rows[start : start + size] for start in range(0, len(rows), size))
        pool = ThreadPoolExecutor(self._interpreter_count)

        def start(pixels: np.ndarray) -> Callable[[], np.ndarray]:
            outputs = pool.map(self.predict_single, pixels)
            return lambda: np.stack(list(outputs))

        try:
            with closing(loader.iter_batches(requests, size)) as inputs:
                yield from prefetch_results(map(start, inputs))
        finally:
            pool.shutdown(cancel_futures=True)
