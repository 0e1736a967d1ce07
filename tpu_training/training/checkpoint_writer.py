"""Writes checkpoints on a thread, so that the devices go on training."""

import copy
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.outputs import OwnershipCheck
from tpu_training.engines.base import Arrays
from tpu_training.formats import checkpoints
from tpu_training.formats.checkpoints import Checkpoint
from tpu_training.formats.run import StoredRun
from tpu_training.training.history import write_tensorboard_events


class DivergenceError(InputError):
    pass


class CheckpointWriter:
    """One write at a time. It updates the run's manifest, so call `wait_for_write` before changing that."""

    def __init__(self, run: StoredRun, check_owner: OwnershipCheck, is_chief: bool, written_row_count: int) -> None:
        self._run, self._check_owner, self._is_chief = run, check_owner, is_chief
        self._written_row_count, self._keeps_best = written_row_count, run.config.validation.selects_best
        self._thread = ThreadPoolExecutor(1)
        self._pending_write: Future[None] | None = None

    def start_write(self, state: Arrays, history: list[dict[str, object]]) -> None:
        assert self._pending_write is None, "Call wait_for_write first."
        self._pending_write = self._thread.submit(self._write_checkpoint, Checkpoint(state, copy.deepcopy(history)))

    def wait_for_write(self) -> None:
        """Raises the write's error, if it had one."""
        write, self._pending_write = self._pending_write, None
        if write:
            write.result()

    def raise_if_failed(self) -> None:
        if self._pending_write and self._pending_write.done():
            self.wait_for_write()

    def close(self) -> None:
        self._thread.shutdown()

    def _write_checkpoint(self, checkpoint: Checkpoint) -> None:
        if not all(np.isfinite(array).all() for array in checkpoint.state.values()):
            raise make_divergence_error(self._run.path, int(checkpoint.state["step"]))
        if self._is_chief:
            self._check_owner()
            write_tensorboard_events(self._run.path, checkpoint.history[self._written_row_count :])
            self._written_row_count = len(checkpoint.history)
            checkpoints.save_checkpoint(self._run.path, checkpoint, self._keeps_best)
            self._run.update_manifest(history=checkpoint.history)


def make_divergence_error(run_directory: str, step: int) -> DivergenceError:
    saved = checkpoints.list_checkpoint_steps(run_directory)
    kept = f"The checkpoint at step {saved[0]:,} is kept." if saved else "No checkpoint was written."
    return DivergenceError(
        f"The loss or the weights are not finite at step {step:,}. {kept} Try a lower learning_rate."
    )
