"""The outer loop: train until the last step, with validation, checkpoints and a clean stop."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from tfrecords_tools.common.messages import logger
from tfrecords_tools.common.outputs import OwnershipCheck
from tfrecords_tools.common.progress import ProgressCallback, track_progress
from tpu_training.engines.base import Arrays, Engine, PendingOutputs
from tpu_training.evaluation.validation import ValidationScore
from tpu_training.formats.checkpoints import find_best_row, get_inference_weights
from tpu_training.formats.run import StoredRun
from tpu_training.inference.engine_runner import EngineRunner, get_compile_options, make_embedding_function
from tpu_training.training.batches import StepCall, TrainingBatchLoader
from tpu_training.training.checkpoint_writer import CheckpointWriter, make_divergence_error
from tpu_training.training.history import TrainingHistory
from tpu_training.training.job import TrainingJob
from tpu_training.training.memory import MemoryPlan
from tpu_training.training.step import TrainStep

MAX_IMAGES_FOR_PER_EPOCH_VALIDATION, DEFAULT_VALIDATION_INTERVAL_EPOCHS = 256, 5


@dataclass
class TrainingSession:
    """What stays the same if training has to start again with smaller micro-batches."""

    engine: Engine
    run: StoredRun
    job: TrainingJob
    check_owner: OwnershipCheck
    should_stop: Callable[[], bool]
    defers_final_validation: bool
    """Whether the last epoch's validation is left to the refitting, which embeds the same images."""
    best_weights: Arrays | None = None
    """With `validation.keep_best`, once this process has reached a best score."""

    def store_validation_score(self, score: ValidationScore) -> None:
        self.run.manifest.validation = (self.run.validation or {}) | score.as_dict()


class Trainer:
    def __init__(
        self, session: TrainingSession, step: TrainStep, plan: MemoryPlan, state: Arrays, history: TrainingHistory
    ) -> None:
        self.session, self.engine, self.job, self.history = session, session.engine, session.job, history
        config = self.job.config
        self.completed_steps = int(state["step"])
        self.state = self.engine.create_device_state(step.adjust_state_for_loss_scaling(state), step.layout)
        self.compiled_step = self.engine.compile_program(step, self.state, **get_compile_options(config))
        self.validation_runner = EngineRunner(
            self.engine, self.state, make_embedding_function(step.model, None), plan.rows_per_replica, config
        )
        self.batch_loader = TrainingBatchLoader(
            self.engine, self.job, step.objectives, config.accum_steps * plan.micro_batch_count
        )
        self.writer = CheckpointWriter(session.run, session.check_owner, self.engine.is_chief, len(history.rows))
        self._saved_state, self._is_finished = state, False

    def run_training_loop(self) -> Arrays | None:
        """The state at which training finished, or None if it was stopped and can be resumed."""
        self._is_finished = self.completed_steps == self.job.total_steps or self._has_stopped_improving()
        if not self._is_finished and not self._is_at_epoch_limit(self.completed_steps):
            with (
                track_progress("train", self.job.total_steps, self.completed_steps) as advance,
                closing(self.writer),
                closing(self.batch_loader.prefetch_calls(self.completed_steps)) as calls,
            ):
                self._run_calls(calls, advance)
                self.writer.wait_for_write()
        if self.completed_steps < self.job.total_steps:
            outcome = "Finished early" if self._is_finished else "Stopped and saved"
            logger.info(f"{outcome} at step {self.completed_steps:,} of {self.job.total_steps:,}.")
        return self._saved_state if self._is_finished else None

    def _run_calls(self, calls: Iterable[StepCall], advance: ProgressCallback) -> None:
        """A call starts before the previous one's metrics are read, so the devices do not wait for the host."""
        job, started_steps = self.job, self.completed_steps
        under_way: deque[tuple[int, PendingOutputs]] = deque()
        for count, batch in calls:
            self.writer.raise_if_failed()
            asks_to_stop = self.session.should_stop() or self.history.is_finish_requested
            batch["stop"] = np.full(self.engine.local_replica_count, asks_to_stop, np.int32)
            under_way.append((count, self.compiled_step.start_call(batch)))
            started_steps += count
            ends_epoch = started_steps % job.steps_per_epoch == 0
            # Several hosts must all stop at one step, so they go by the metrics alone.
            is_stopping = asks_to_stop and self.engine.host_count == 1
            saves = ends_epoch or started_steps % job.config.checkpoint_steps == 0
            while under_way and (len(under_way) > 1 or saves or is_stopping):
                is_stopping |= self._collect_metrics(*under_way.popleft(), advance)
            if saves or is_stopping:
                self._score_and_save(ends_epoch)
            if is_stopping or self._is_finished or self._is_at_epoch_limit(started_steps):
                return

    def _score_and_save(self, ends_epoch: bool) -> None:
        def is_finish_requested() -> bool:  # Only the chief calls the callbacks.
            return bool(
                self.engine.broadcast_from_chief(self.history.is_finish_requested or self._has_stopped_improving())
            )

        self.history.flush_point()
        self.writer.wait_for_write()
        is_last = self.completed_steps == self.job.total_steps or is_finish_requested()
        is_best = (ends_epoch or is_last) and self._run_validation(is_last)
        self._is_finished = is_last or is_finish_requested()
        self._saved_state = self.engine.fetch_state(self.state)
        if is_best:
            self.session.best_weights = get_inference_weights(self._saved_state)
        self.writer.start_write(self._saved_state, self.history.rows)

    def _is_at_epoch_limit(self, step: int) -> bool:
        return step >= (self.job.config.epoch_limit or math.inf) * self.job.steps_per_epoch

    def _has_stopped_improving(self) -> bool:
        """It follows from the history alone, so a resumed run ends at the same step."""
        max_epochs, best = self.job.config.validation.early_stop_epochs, find_best_row(self.history.rows)
        if not max_epochs or not best:
            return False
        last_scored_step = max(row["step"] for row in self.history.rows if "validation" in row)
        return last_scored_step - best["step"] >= max_epochs * self.job.steps_per_epoch

    def _collect_metrics(self, count: int, pending: PendingOutputs, advance: ProgressCallback) -> bool:
        """Returns whether any host asked to stop."""
        metrics = {name: float(value) for name, value in pending().items()}
        asked_to_stop = metrics.pop("stop") > 0
        self.completed_steps += count
        self._require_finite(list(metrics.values()))
        self.history.record_metrics(self.completed_steps, count, metrics)
        advance(count, f"loss {metrics['loss'] / count:.3f}")
        return asked_to_stop

    def _require_finite(self, values: np.ndarray | list[float]) -> None:
        if not np.isfinite(values).all():
            self.writer.wait_for_write()  # The error names the newest checkpoint.
            raise make_divergence_error(self.session.run.path, self.completed_steps)

    def _run_validation(self, is_last: bool) -> bool:
        """Scores the model if that is due. Returns whether its weights are the ones to keep so far."""
        job, epoch = self.job, math.ceil(self.completed_steps / self.job.steps_per_epoch)
        summary, settings, is_best = (
            self.history.format_epoch_summary(epoch, job.config.epochs),
            job.config.validation,
            False,
        )
        scores_each_epoch = settings.selects_best or len(job.validation.rows) <= MAX_IMAGES_FOR_PER_EPOCH_VALIDATION
        interval = settings.every_epochs or (1 if scores_each_epoch else DEFAULT_VALIDATION_INTERVAL_EPOCHS)
        is_due = (
            not self.session.defers_final_validation
            if is_last
            else epoch % interval == 0 or epoch == job.config.epoch_limit
        )
        if is_due and job.validation.can_score:
            vectors = self.validation_runner(job.inputs.make_loader(epoch - 1), job.validation.rows)
            self._require_finite(vectors)
            score = job.validation.score_vectors(vectors)
            self.history.record_validation_score(score.value)
            is_best = settings.selects_best and find_best_row(self.history.rows) is self.history.rows[-1]
            if is_best or not settings.selects_best:
                self.session.store_validation_score(score)
            summary += f", {score}"
        logger.info(summary)
        return is_best
