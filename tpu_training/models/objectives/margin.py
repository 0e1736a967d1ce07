"""ArcFace and CurricularFace over the classes, and a second head over another column."""

import numpy as np

from tpu_training.engines.quiet_keras import keras, ops
from tpu_training.engines.replicas import Replicas, Tensor, Tensors
from tpu_training.models import margins
from tpu_training.models.objectives.base import Arrays, LossContext, Objective, TrainingTask

CENTRES_KEY, SECOND_CENTRES_KEY = "centres", "second_centres"
SUB_CENTRE_NOISE = 0.1
MIN_MARGIN, MARGIN_RANGE, CLASS_SIZE_EXPONENT = 0.05, 0.45, -0.25
POSITIVE_CLASS_PRIORITY = 2.0


class MarginObjective(Objective):
    sampled = (CENTRES_KEY,)
    measures = ("true_cosine",)

    def __init__(self, task: TrainingTask) -> None:
        super().__init__(task)
        self.head_config = task.config.head
        self.sharded = (CENTRES_KEY,) if self.head_config.sharded else ()
        self.class_margins = compute_class_margins(task)
        self._seed_generator = keras.random.SeedGenerator()

    def initial_parameters(self, width: int, random: np.random.Generator, class_means: np.ndarray | None) -> Arrays:
        centres = _sample_random_centres(random, len(self.task.class_sizes), self.head_config.sub_centres, width)
        return {CENTRES_KEY: centres if class_means is None else SUB_CENTRE_NOISE * centres + class_means[:, None]}

    def initial_memory(self) -> dict[str, float]:
        return {"t": 0.0}

    def targets(self, rows: np.ndarray, labels: np.ndarray) -> Arrays:
        return {"margins": self.class_margins[labels]}

    def rows_in_play(self, parameters: Tensors, labels: Tensor, step: Tensor, replicas: Replicas) -> Tensor | None:
        """With `sample_share`: the batch's own classes, and random others."""
        config, row_count = self.task.config, parameters[CENTRES_KEY].shape[0]
        sample_size = max(round(self.head_config.sample_share * row_count), config.batch_size * config.accum_steps)
        if sample_size >= row_count:
            return None
        classes = self._get_class_offset(replicas) + ops.arange(row_count, dtype="int32")
        present = ops.sort(ops.reshape(replicas.gather_across_replicas(labels), (-1,)))
        nearest = ops.take(present, ops.minimum(ops.searchsorted(present, classes), present.shape[0] - 1))
        seed = ops.stack([config.seed, step * replicas.count + (replicas.index if self._is_sharded(replicas) else 0)])
        with keras.StatelessScope([(self._seed_generator.state, ops.cast(seed, self._seed_generator.state.dtype))]):
            uniform_samples = keras.random.uniform((row_count,), seed=self._seed_generator)
        priority = ops.where(nearest == classes, POSITIVE_CLASS_PRIORITY, uniform_samples)
        return ops.sort(ops.cast(ops.top_k(priority, sample_size, sorted=False)[1], "int32"))

    def loss(self, embeddings: Tensor, batch: Tensors, moment: LossContext) -> tuple[Tensor, Tensors]:
        replicas, centres = moment.replicas, moment.parameters[CENTRES_KEY]
        rows = ops.arange(centres.shape[0], dtype="int32") if moment.rows_in_play is None else moment.rows_in_play
        local = embeddings, batch["labels"], batch["margins"], batch["is_real"]
        embeddings, labels, margin, is_real = (
            map(moment.gather_rows_across_replicas, local) if self._is_sharded(replicas) else local
        )
        losses, true = margins.MarginLoss(
            self.head_config.kind == "curricularface", self.head_config.scale
        ).compute_losses(
            embeddings,
            labels,
            centres,
            self._get_class_offset(replicas) + rows,
            len(self.task.class_sizes),
            margin * _compute_margin_warmup_factor(self.task, moment.step),
            moment.memory["t"],
            replicas if self._is_sharded(replicas) else None,
            replicas.kernels,
        )
        return ops.mean(losses * is_real), {"true_cosine": ops.mean(true * is_real)}

    def moved(self, memory: Tensors, measures: Tensors) -> Tensors:
        return {"t": margins.update_t(memory["t"], measures["true_cosine"])}

    def _is_sharded(self, replicas: Replicas) -> bool:
        return self.head_config.sharded and replicas.count > 1

    def _get_class_offset(self, replicas: Replicas) -> Tensor:
        classes_a_replica = -(-len(self.task.class_sizes) // replicas.count)
        return replicas.index * classes_a_replica if self._is_sharded(replicas) else 0


class SecondHeadObjective(Objective):
    """ArcFace over `labels`, one for each row of the training set; −1 where a row has none."""

    def __init__(self, task: TrainingTask, labels: np.ndarray, class_count: int, weight: float) -> None:
        super().__init__(task)
        self.labels, self.class_count, self.loss_weight = labels, class_count, weight

    def initial_parameters(self, width: int, random: np.random.Generator, class_means: np.ndarray | None) -> Arrays:
        return {SECOND_CENTRES_KEY: _sample_random_centres(random, self.class_count, 1, width)}

    def targets(self, rows: np.ndarray, labels: np.ndarray) -> Arrays:
        return {"second_labels": self.labels[rows]}

    def loss(self, embeddings: Tensor, batch: Tensors, moment: LossContext) -> tuple[Tensor, Tensors]:
        head, labels = self.task.config.head, batch["second_labels"]
        losses, _ = margins.MarginLoss(False, head.scale).compute_losses(
            embeddings,
            labels,
            moment.parameters[SECOND_CENTRES_KEY],
            ops.arange(self.class_count, dtype="int32"),
            self.class_count,
            ops.array(head.margin * _compute_margin_warmup_factor(self.task, moment.step), "float32"),
            ops.zeros(()),
            kernels=moment.replicas.kernels,
        )
        return self.loss_weight * ops.mean(losses * batch["is_real"] * ops.cast(labels >= 0, "float32")), {}


def compute_class_margins(task: TrainingTask) -> np.ndarray:
    head = task.config.head
    if not head.margin_by_class_size:
        return np.full(len(task.class_sizes), head.margin, np.float32)
    rarity = task.class_sizes**CLASS_SIZE_EXPONENT
    scaled = (rarity - rarity.min()) / np.ptp(rarity) if np.ptp(rarity) else np.full_like(rarity, 0.5)
    return (MARGIN_RANGE * scaled + MIN_MARGIN).astype(np.float32)


def _compute_margin_warmup_factor(task: TrainingTask, step: Tensor) -> Tensor:
    share = task.config.head.margin_warmup_share
    return ops.minimum(1.0, ops.cast(step + 1, "float32") / task.total_steps / share) if share else 1.0


def _sample_random_centres(random: np.random.Generator, count: int, sub_centres: int, width: int) -> np.ndarray:
    return random.standard_normal((count, sub_centres, width), np.float32) * np.float32(width**-0.5)
