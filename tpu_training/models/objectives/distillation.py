"""Imitating another model's vectors."""

from collections.abc import Callable

import numpy as np

from tpu_training.engines.quiet_keras import ops
from tpu_training.engines.replicas import Tensor, Tensors
from tpu_training.models.margins import apply_l2_normalization
from tpu_training.models.objectives.base import Arrays, LossContext, Objective, TrainingTask


class DistillationObjective(Objective):
    """The cosine distance to each image's target. `compute_targets` maps training rows to unit vectors."""

    needs_labels = False

    def __init__(self, task: TrainingTask, compute_targets: Callable[[np.ndarray], np.ndarray], weight: float) -> None:
        super().__init__(task)
        self.compute_targets, self.loss_weight = compute_targets, weight * task.config.head.scale

    def targets(self, rows: np.ndarray, labels: np.ndarray) -> Arrays:
        return {"teacher_vectors": self.compute_targets(rows)}

    def loss(self, embeddings: Tensor, batch: Tensors, moment: LossContext) -> tuple[Tensor, Tensors]:
        cosines = ops.sum(apply_l2_normalization(embeddings) * batch["teacher_vectors"], axis=-1)
        return self.loss_weight * ops.mean((1 - cosines) * batch["is_real"]), {}
