"""The interface of a forward pass, whichever runtime executes it."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from tpu_training.data.loader import BatchLoader


class Runner(Protocol):
    def predict_single(self, inputs: np.ndarray, /) -> np.ndarray:
        """The (output_size,) output for one input without a batch axis."""

    def iter_output_batches(self, loader: BatchLoader, rows: np.ndarray, /) -> Iterator[np.ndarray]:
        """The outputs for the indices `rows`, in order, as (batch_rows, output_size) arrays."""
