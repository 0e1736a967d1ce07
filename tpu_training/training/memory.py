"""How much of a device's memory a step takes, and the ways to make it fit without changing the update's size."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import keras

from tfrecords_tools.common.errors import InputError
from tpu_training.config import TrainConfig
from tpu_training.engines.base import Engine
from tpu_training.models.blocks import Block, get_blocks, iter_leaf_layers
from tpu_training.models.layers import BackboneLayer
from tpu_training.models.networks import make_preprocessing
from tpu_training.training.job import TrainingJob

USABLE_MEMORY_FRACTION = 0.9
MIN_MICRO_BATCH_SIZE, MIN_STABLE_MICRO_BATCH_SIZE = 2, 8
"""Batch norm needs the first, and is noisy under the second. Rematerialising is preferred to going under it."""
TPU_LANES, TPU_SUBLANES = 128, 8
LOGIT_BUFFER_COUNT, FLOAT32_BYTES = 3, 4

Shape = tuple[int, ...]


class MemoryPlan(NamedTuple):
    micro_batch_count: int
    """For each forward pass that the settings ask for."""
    rows_per_replica: int
    """On each replica, in one of those."""
    uses_rematerialisation: bool

    def __str__(self) -> str:
        pieces = (
            f"{self.micro_batch_count} micro-batches of {self.rows_per_replica} images a device"
            if self.micro_batch_count > 1
            else "whole batches"
        )
        return pieces + (", rematerialised" if self.uses_rematerialisation else "")


@dataclass
class MemoryEstimator:
    engine: Engine
    model: keras.Model
    job: TrainingJob
    dtype: str

    def list_feasible_plans(self) -> list[MemoryPlan]:
        """Those that the settings allow and that seem to fit, the quickest first."""
        config, rows = self.job.config, self.job.compute_rows_per_replica(self.engine.replica_count)
        counts = [count for count in range(1, rows // MIN_MICRO_BATCH_SIZE + 1) if not rows % count]
        if config.micro_batches:
            if config.micro_batches not in counts:
                raise InputError(
                    f"micro_batches={config.micro_batches} cannot cut {rows} images a device evenly. "
                    f"Try one of {counts}."
                )
            counts = [config.micro_batches]
        steady = [count for count in counts if rows // count >= MIN_STABLE_MICRO_BATCH_SIZE] or counts[:1]
        if config.rematerialise is None and get_blocks(self.model):
            choices = [(count, False) for count in steady] + [(count, True) for count in counts]
        else:
            choices = [(count, bool(config.rematerialise)) for count in counts]
        plans = [MemoryPlan(count, rows // count, again) for count, again in choices]
        limit = self.engine.get_device_memory_bytes() or math.inf
        fitting = [
            plan
            for plan in plans
            if sum(self.estimate_bytes_by_component(plan).values()) <= USABLE_MEMORY_FRACTION * limit
        ]
        if (
            not fitting
            and sum(self.estimate_bytes_by_component(plans[-1]).values()) - self._estimate_activation_bytes(plans[-1])
            > limit
        ):
            raise InputError(
                f"The model and its head need more than the {limit / 2**30:.1f} GiB that a device has, whatever the "
                "batch. Try a smaller backbone or embedding_size, or more devices."
            )
        return fitting or plans[-1:]  # An estimate can be too high, so the smallest is always tried.

    def estimate_bytes_by_component(self, plan: MemoryPlan) -> dict[str, int]:
        """Bytes on each device."""
        config, model = self.job.config, self.model
        shards = self.engine.replica_count if config.head.sharded else 1
        centres = math.ceil(len(self.job.objective_class_sizes) / shards) * config.head.sub_centres
        copies = 4 + (
            config.accum_steps * plan.micro_batch_count > 1
        )  # Itself, its gradient, two moments, a running sum.
        frozen = sum(block.count_params() for block in get_blocks(model) if not block.trainable)
        trained = model.count_params() - frozen
        values = (
            model.count_params() + frozen + trained * (copies + bool(config.ema_momentum))
        )  # Keras holds a copy too.
        logits = LOGIT_BUFFER_COUNT * plan.rows_per_replica * shards * config.head.sample_share
        return {
            "parameters": FLOAT32_BYTES * values,
            "head": round(FLOAT32_BYTES * centres * (copies * model.output_shape[-1] + logits)),
            "activations": self._estimate_activation_bytes(plan),
        }

    def _estimate_activation_bytes(self, plan: MemoryPlan) -> int:
        if not isinstance(self.job.config, TrainConfig):
            return 0
        frame = make_preprocessing(self.job.config)
        shape: Shape = (plan.rows_per_replica, frame.height, frame.width, 3)
        kept, largest = 0, 0
        for block in get_blocks(self.model):
            output = tuple(block.body.compute_output_spec(keras.KerasTensor(shape, block.input.dtype)).shape)
            within = sum(map(self._compute_padded_size, _collect_saved_activation_shapes(block, shape, output)))
            if block.trainable:
                kept += self._compute_padded_size(shape) if plan.uses_rematerialisation else within
            shape, largest = output, max(largest, within)
        # The block that is being worked on needs room of its own.
        return (kept + largest) * (FLOAT32_BYTES if self.dtype == "float32" else FLOAT32_BYTES // 2)

    def _compute_padded_size(self, shape: Shape) -> int:
        """A TPU lays either the channels or the batch along its 128 lanes, and the other along 8 sublanes."""
        if self.engine.device_kind != "tpu":
            return math.prod(shape)
        rows, *middle, channels = shape
        if len(middle) == 1:  # Tokens take the batch's place.
            rows, middle = middle[0], [rows]
        layouts = ((rows, channels), (channels, rows))
        return math.prod(middle) * min(
            _round_up_to_multiple(few, TPU_SUBLANES) * _round_up_to_multiple(many, TPU_LANES) for few, many in layouts
        )


def _collect_saved_activation_shapes(block: Block, shape: Shape, output: Shape) -> list[Shape]:
    kept = []
    for layer in iter_leaf_layers(block):
        if isinstance(layer, BackboneLayer):
            channels = shape[-1] if layer is block.body else layer.input.shape[-1]
            shape = layer.compute_output_shape((*shape[:-1], channels))
            # A strided shortcut lies beside the strided path, not after it.
            shape = (*map(max, shape[:-1], output[:-1]), shape[-1])
            kept += layer.get_saved_activation_shapes(shape)
    return kept or [output]


def _round_up_to_multiple(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
