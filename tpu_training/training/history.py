"""A run's curves, in its manifest and for TensorBoard."""

import io
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfrecords_tools.common import storage
from tfrecords_tools.records import examples

TARGET_POINT_COUNT = 500
AXIS_KEYS = ("step", "epoch")

Callback = Callable[[dict[str, Any]], object]
"""Gets `step`, `epoch` and either a point of the training curves or a `validation` score. True ends the run."""


class TrainingHistory:
    """A point's loss is the mean since the point before. Its other values are the latest."""

    def __init__(
        self, rows: list[dict[str, Any]], total_steps: int, epoch_steps: int, callbacks: Sequence[Callback] = ()
    ) -> None:
        self.rows, self.steps_per_epoch, self.callbacks = rows, epoch_steps, callbacks
        self._steps_per_point = max(1, total_steps // TARGET_POINT_COUNT)
        self._loss_sum, self._pending_step_count = 0.0, 0
        self._latest_metrics: dict[str, Any] = {}
        self.is_finish_requested = False
        """Whether a callback has returned True."""

    def record_metrics(self, step: int, count: int, metrics: dict[str, float]) -> None:
        """Takes the summed loss of `count` updates."""
        self._loss_sum, self._pending_step_count = self._loss_sum + metrics["loss"], self._pending_step_count + count
        self._latest_metrics = {"step": step, "epoch": step / self.steps_per_epoch, **metrics}
        if self._pending_step_count >= self._steps_per_point:
            self.flush_point()

    def flush_point(self) -> None:
        if self._pending_step_count:
            self.rows.append({**self._latest_metrics, "loss": self._loss_sum / self._pending_step_count})
            self._loss_sum, self._pending_step_count = 0.0, 0
            self._notify_callbacks(self.rows[-1])

    def record_validation_score(self, score: float) -> None:
        if not self.rows:
            self.rows.append({"step": 0, "epoch": 0.0})
        self.rows[-1]["validation"] = score
        self._notify_callbacks({name: self.rows[-1][name] for name in (*AXIS_KEYS, "validation")})

    def _notify_callbacks(self, values: dict[str, Any]) -> None:
        for callback in self.callbacks:
            result = callback(dict(values))  # A logger may return a count, or anything else that is truthy.
            self.is_finish_requested |= result is True or result is np.True_

    def format_epoch_summary(self, epoch: int, epochs: int) -> str:
        losses = [row["loss"] for row in self.rows if row["epoch"] > epoch - 1]
        return f"Epoch {epoch}/{epochs}: loss {sum(losses) / len(losses):.3f}"

    def write_final_score(self, run: str) -> None:
        """For a score that comes after the last point was written."""
        last = self.rows[-1]
        write_tensorboard_events(run, [{"step": last["step"], "validation": last["validation"]}], ".final")


def write_tensorboard_events(run: str, rows: list[dict[str, Any]], suffix: str = "") -> None:
    """The points go in a file of their own, as a bucket's files cannot be appended to."""
    from tensorboard.compat.proto.event_pb2 import Event

    file = io.BytesIO()
    for row in rows:
        event = Event(wall_time=time.time(), step=row["step"])
        for name in row:
            if name not in AXIS_KEYS:
                event.summary.value.add(tag=name, simple_value=row[name])
        examples.write_record(file, event.SerializeToString())
    name = f"events.out.tfevents.{rows[0]['step']:010d}{suffix}"
    storage.write_bytes(storage.join_path(run, "tensorboard", name), file.getvalue())
