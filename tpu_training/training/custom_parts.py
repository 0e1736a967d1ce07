"""The signatures of a job's own backbone, objective and augmentation."""

from typing import Any

import numpy as np

from tpu_training import engines
from tpu_training.config import TrainConfig
from tpu_training.data.augment import Augmentation, apply_custom_augmentation
from tpu_training.models.behaviour import Signature, measure_backbone, measure_if_repeatable
from tpu_training.models.specs import get_backbone_spec
from tpu_training.training.job import TrainingJob

BUILT_IN_OBJECTIVES = ("curricularface", "arcface", "contrastive")
PROBE_ROW_COUNT, AUGMENTED_IMAGE_COUNT = 16, 32


def measure_custom_parts(
    config: TrainConfig, job: TrainingJob, augmentation: Augmentation | None
) -> dict[str, Signature | None]:
    """By the setting that names each part."""
    signatures = {}
    if not get_backbone_spec(config.backbone).is_built_in:
        signatures["backbone"] = measure_backbone(config)
    if config.head.kind not in BUILT_IN_OBJECTIVES:
        engines.get_engine()
        signatures["head.kind"] = measure_if_repeatable(lambda: _run_objective(config, job))
    if augmentation:
        signatures["augment.custom"] = measure_if_repeatable(lambda: _run_augmentation(config, augmentation))
    return signatures


def _run_objective(config: TrainConfig, job: TrainingJob) -> np.ndarray:
    """The losses of a fixed batch at the first and the last step."""
    from tpu_training.engines.quiet_keras import keras, ops
    from tpu_training.models.objectives.base import LossContext

    objective, random = job.build_objectives()[0], np.random.default_rng(0)
    by_class = job.training_rows[np.argsort(job.labels[job.training_rows], kind="stable")]
    rows = np.repeat(by_class[np.linspace(0, len(by_class) - 1, PROBE_ROW_COUNT // 2).astype(int)], 2)[None]
    batch = {"labels": job.labels[rows], "is_real": np.ones(rows.shape, np.float32)}
    batch = {name: values[0] for name, values in (batch | objective.targets(rows, job.labels[rows])).items()}
    embeddings = random.standard_normal((PROBE_ROW_COUNT, config.embedding_size), np.float32)
    parameters = objective.initial_parameters(config.embedding_size, random, None)
    memory = {name: np.float32(value) for name, value in objective.initial_memory().items()}
    replicas = engines.import_engine_module().get_current_replicas()
    with keras.device("cpu:0"):
        tensors: list[Any] = keras.tree.map_structure(ops.convert_to_tensor, [embeddings, batch, parameters, memory])
        steps = (ops.array(step, "int32") for step in (0, job.total_steps))
        losses = [
            objective.loss(tensors[0], tensors[1], LossContext(tensors[2], tensors[3], step, replicas))[0]
            for step in steps
        ]
        return np.array([ops.convert_to_numpy(loss) for loss in losses])


def _run_augmentation(config: TrainConfig, augmentation: Augmentation) -> np.ndarray:
    """How much it changes some fixed images."""
    from tpu_training.models.networks import make_preprocessing

    random, changes = np.random.default_rng(0), []
    for _ in range(AUGMENTED_IMAGE_COUNT):
        pixels = random.integers(0, 256, make_preprocessing(config).image_shape, np.uint8)
        augmented = apply_custom_augmentation(augmentation, pixels.copy(), random)
        changes.append(np.abs(augmented.astype(np.float32) - pixels).mean(axis=(0, 1)))
    return np.array(changes)
