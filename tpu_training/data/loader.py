"""The interfaces through which a network gets its inputs."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

RANDOM_VALUES_PER_IMAGE = 11
MIRROR_SAMPLE_COLUMN, MIRROR_PROBABILITY = 5, 0.5
"""An image is mirrored if that one of its uniform samples is below the probability."""


class TrainingRequest(NamedTuple):
    rows: np.ndarray
    uniform_samples: np.ndarray
    """(rows, RANDOM_VALUES_PER_IMAGE) values in [0, 1), for each row's crop source and augmentation."""


class BatchLoader(Protocol):
    def iter_batches(self, requests: Iterable[np.ndarray], batch_size: int) -> Generator[np.ndarray, None, None]:
        """The inputs of each request's rows, in order. A request is read together, and holds whole batches."""


class TrainingLoader(Protocol):
    def iter_training_batches(
        self, requests: Iterable[TrainingRequest], batch_size: int
    ) -> Generator[dict[str, np.ndarray], None, None]:
        """As `iter_batches`, with the inputs under `inputs`, beside any parameters of their augmentation."""


@dataclass
class VectorLoader:
    vectors: Any
    """Anything that gives an array for an array of rows."""

    def iter_batches(self, requests: Iterable[np.ndarray], batch_size: int) -> Generator[np.ndarray, None, None]:
        for rows in requests:
            yield from np.split(self.vectors[rows], len(rows) // batch_size)

    def iter_training_batches(
        self, requests: Iterable[TrainingRequest], batch_size: int
    ) -> Generator[dict[str, np.ndarray], None, None]:
        for vectors in self.iter_batches((request.rows for request in requests), batch_size):
            yield {"inputs": vectors}
