"""This host's training batches, in the shape that the step takes, prefetched to the devices."""

import itertools
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tfrecords_tools.common.parallel import iter_in_background
from tpu_training.data.samplers import iter_epoch_requests
from tpu_training.engines.base import Arrays, Engine
from tpu_training.models.objectives import Objective
from tpu_training.training.job import TrainingJob

MAX_STEPS_PER_CALL, MAX_INPUT_BYTES_PER_CALL = 8, 2**27
"""Up to four calls' inputs are on a device at a time: two under way, and two that are prefetched."""


class StepCall(NamedTuple):
    update_count: int
    batch: dict[str, Any]


@dataclass
class TrainingBatchLoader:
    engine: Engine
    job: TrainingJob
    objectives: Sequence[Objective]
    micro_batches_per_update: int

    def prefetch_calls(self, completed_steps: int) -> Generator[StepCall, None, None]:
        """All remaining calls, of every epoch. A thread prepares them and puts them on the devices."""
        return iter_in_background(self._iter_device_calls(completed_steps), 1)

    def _iter_device_calls(self, completed_steps: int) -> Generator[StepCall, None, None]:
        while completed_steps < self.job.total_steps:
            with closing(self._iter_epoch_calls(completed_steps)) as calls:
                for count, batch in calls:
                    yield StepCall(count, {name: self.engine.put_on_devices(array) for name, array in batch.items()})
                    completed_steps += count

    def _iter_epoch_calls(self, completed_steps: int) -> Generator[StepCall, None, None]:
        """The calls up to the end of the current epoch, as arrays. No call spans a checkpoint."""
        job, config = self.job, self.job.config
        epoch, position = divmod(completed_steps, job.steps_per_epoch)
        order, is_real = job.sample_epoch(epoch)
        local = self.engine.get_host_slice(job.effective_batch_size)
        epoch_labels, is_mirrored = job.assign_labels(order, epoch)
        requests = iter_epoch_requests(order, position, local, config.seed, epoch, is_mirrored)
        loader = job.inputs.make_training_loader(epoch)
        with closing(loader.iter_training_batches(requests, local.stop - local.start)) as inputs:
            for first_update in inputs:
                steps_per_call = self._select_steps_per_call(first_update["inputs"])
                until_checkpoint = config.checkpoint_steps - completed_steps % config.checkpoint_steps
                updates = [first_update, *itertools.islice(inputs, min(steps_per_call, until_checkpoint) - 1)]
                count = len(updates)
                span = slice(position, position + count), local
                labels = epoch_labels[span]
                batch: dict[str, Any] = {name: [update[name] for update in updates] for name in first_update}
                batch |= {"labels": labels, "is_real": is_real[span].astype(np.float32)}
                for objective in self.objectives:
                    batch |= objective.targets(order[span], labels)
                arrays: Arrays = {
                    name: self._split_by_replica(values, steps_per_call) for name, values in batch.items()
                }
                yield StepCall(count, arrays | {"count": np.full(self.engine.local_replica_count, count, np.int32)})
                position, completed_steps = position + count, completed_steps + count

    def _select_steps_per_call(self, inputs: np.ndarray) -> int:
        """`inputs` are this host's, for one update."""
        fitting_count = MAX_INPUT_BYTES_PER_CALL * self.engine.local_replica_count // inputs.nbytes
        default = 1 if self.engine.device_kind == "cpu" else min(MAX_STEPS_PER_CALL, max(1, fitting_count))
        return self.job.config.steps_per_call or default

    def _split_by_replica(self, updates: Sequence[np.ndarray], steps_per_call: int) -> np.ndarray:
        """(updates, rows, …) → (replicas, steps_per_call, micro-batches, rows, …). Updates repeat as padding."""
        shape = (self.engine.local_replica_count, self.micro_batches_per_update, -1, *updates[0].shape[1:])
        parts = [updates[index % len(updates)].reshape(shape) for index in range(steps_per_call)]
        return parts[0][:, None] if steps_per_call == 1 else np.stack(parts, axis=1)
