"""What the training step asks of a loss. An objective owns its parameters and any state besides."""

from dataclasses import dataclass

import numpy as np

from tpu_training.config import Optimisation
from tpu_training.engines.quiet_keras import ops
from tpu_training.engines.replicas import Replicas, Tensor, Tensors

Arrays = dict[str, np.ndarray]


@dataclass
class TrainingTask:
    config: Optimisation
    class_sizes: np.ndarray
    """The training images of each class. A label is a place in this array."""
    total_steps: int


@dataclass
class LossContext:
    """What an objective sees while it works out one micro-batch's loss."""

    parameters: Tensors
    memory: Tensors
    step: Tensor
    replicas: Replicas
    rows_in_play: Tensor | None = None

    def gather_rows_across_replicas(self, local: Tensor) -> Tensor:
        """All replicas' rows."""
        return ops.reshape(self.replicas.gather_across_replicas(local), (-1, *local.shape[1:]))


class Objective:
    """Only `loss` must be written. Names of parameters and memory hold no "/"."""

    sharded: tuple[str, ...] = ()
    """Parameters of which each replica holds some rows. Their gradients are not averaged across replicas."""
    sampled: tuple[str, ...] = ()
    """The parameters that `rows_in_play` picks rows of."""
    measures: tuple[str, ...] = ()
    """The names in `loss`'s second result."""
    needs_labels = True
    """Whether `loss` gets the unlabelled images of a distillation as padding. Their label is −1 in other methods."""

    def __init__(self, task: TrainingTask) -> None:
        self.task = task

    def initial_parameters(self, width: int, random: np.random.Generator, class_means: np.ndarray | None) -> Arrays:
        """Trained with the network, at the head's rate. `class_means` is there after a warm start."""
        return {}

    def initial_memory(self) -> dict[str, float]:
        """Numbers that are not trained but `moved`. Each is a curve in the run's history."""
        return {}

    def targets(self, rows: np.ndarray, labels: np.ndarray) -> Arrays:
        """Extra batch entries, each of shape (batch, ...), beside `labels` and `is_real`.

        `rows` (batch,) index the training records, whose order can differ from that of `embed`'s output.
        """
        return {}

    def rows_in_play(self, parameters: Tensors, labels: Tensor, step: Tensor, replicas: Replicas) -> Tensor | None:
        """To train only some rows of its parameters in this update. `loss` then gets those alone."""
        return None

    def loss(self, embeddings: Tensor, batch: Tensors, moment: LossContext) -> tuple[Tensor, Tensors]:
        """The mean over rows, in which padding (`is_real` is 0) counts as 0; and `measures`, averaged alike."""
        raise NotImplementedError

    def moved(self, memory: Tensors, measures: Tensors) -> Tensors:
        """The memory after an update, from each measure's mean over all real rows."""
        return memory
