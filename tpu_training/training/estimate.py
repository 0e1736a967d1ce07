"""What a run will take, worked out without training."""

from dataclasses import dataclass
from typing import Any

from tpu_training.engines.base import Engine
from tpu_training.training.job import TrainingJob

FLOAT32_BYTES, PARAMETER_COPIES_PER_CHECKPOINT = 4, 3


@dataclass(repr=False)
class TrainingEstimate:
    engine: str
    dtype: str
    images: int
    classes: int
    validation: str
    validation_images: int
    effective_batch: int
    steps: int
    plan: str
    """How a batch is made to fit."""
    memory_bytes: dict[str, int]
    """On each device."""
    checkpoint_bytes: int

    def __repr__(self) -> str:
        parts = ", ".join(f"{name} {size / 2**30:.2f}" for name, size in self.memory_bytes.items())
        return (
            f"{self.images:,} images of {self.classes:,} classes, and {self.validation_images:,} for validation\n"
            f"Validation: {self.validation}\n"
            f"{self.steps:,} steps of {self.effective_batch:,} images, on {self.engine}, in {self.dtype}\n"
            f"Estimated memory a device, in {self.plan}: {sum(self.memory_bytes.values()) / 2**30:.2f} GiB ({parts})"
        )


def estimate_training(engine: Engine, model: Any, job: TrainingJob, dtype: str) -> TrainingEstimate:
    from tpu_training.training.memory import MemoryEstimator

    config, memory = job.config, MemoryEstimator(engine, model, job, dtype)
    plan = memory.list_feasible_plans()[0]
    job.build_objectives()
    list(job.inputs.make_loader(config.epochs - 1).iter_batches([job.training_rows[:1]], 1))
    values = model.count_params() + len(job.objective_class_sizes) * config.head.sub_centres * model.output_shape[-1]
    return TrainingEstimate(
        str(engine),
        dtype,
        len(job.sampled_rows),
        len(job.class_sizes),
        job.validation.description,
        len(job.held_out_ids),
        job.effective_batch_size,
        job.total_steps,
        str(plan),
        memory.estimate_bytes_by_component(plan),
        FLOAT32_BYTES * values * (PARAMETER_COPIES_PER_CHECKPOINT + bool(config.ema_momentum)),
    )
