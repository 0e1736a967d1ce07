"""From a job to a finished run: where to start from, how to fit in memory, and what to keep."""

import gc
import math
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import keras

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.messages import logger
from tfrecords_tools.common.outputs import lock_output_directory
from tpu_training.config import FuseConfig, TrainConfig
from tpu_training.engines.base import Arrays, Engine
from tpu_training.formats import checkpoints
from tpu_training.formats.checkpoints import Checkpoint, get_inference_weights
from tpu_training.formats.migrations import drop_validation_scores
from tpu_training.formats.run import HELD_OUT_IDS_FILE, StoredRun
from tpu_training.models.networks import build_network
from tpu_training.training.history import Callback, TrainingHistory
from tpu_training.training.initialization import load_initial_weights
from tpu_training.training.job import TrainingJob
from tpu_training.training.linear_fusion import initialize_linear_fusion
from tpu_training.training.loop import Trainer, TrainingSession
from tpu_training.training.memory import MemoryEstimator, MemoryPlan
from tpu_training.training.projection import ProjectionFitter
from tpu_training.training.step import TrainStep


def run_training(
    engine: Engine, run: StoredRun, job: TrainingJob, dtype: str, started: float, callbacks: Sequence[Callback] = ()
) -> None:
    """Trains `run` from its newest checkpoint. `started` is when the time limit began, on the monotonic clock."""
    config = job.config
    job.compute_rows_per_replica(engine.replica_count)
    if config.validation.selects_best and not job.validation.can_score:
        raise InputError(f"keep_best and early_stop_epochs need validation, and there is {job.validation.description}.")
    deadline = started + (config.time_limit_hours or math.inf) * 3600
    keras.utils.set_random_seed(config.seed)
    model = build_network(run.config, run.input_width, dtype)
    step = TrainStep(model, config, job.build_objectives(), job.total_steps, uses_loss_scaling=dtype == "mixed_float16")
    plans = MemoryEstimator(engine, model, job, dtype).list_feasible_plans()
    plans = plans[-min(engine.gather_integer_from_hosts(len(plans))) :]  # Hosts may differ in their free memory.
    projector = (
        ProjectionFitter(engine, model, job, config, plans[0].rows_per_replica)
        if isinstance(config, TrainConfig)
        else None
    )
    refits = bool(projector and projector.should_refit)
    with ExitStack() as stack:
        stack.callback(job.inputs.close)
        terminated = stack.enter_context(_handle_sigterm())
        check_owner = stack.enter_context(lock_output_directory(run.path, "run")) if engine.is_chief else lambda: None
        session = TrainingSession(
            engine,
            run,
            job,
            check_owner,
            lambda: terminated.is_set() or time.monotonic() > deadline,
            refits and not config.validation.selects_best,
        )
        callbacks = callbacks if engine.is_chief else ()
        start = _restore_or_initialize_checkpoint(session, step, projector)
        state, history = _train_with_oom_fallback(session, step, plans, start, callbacks)
        if state is not None:
            _finalize_run(session, state, history, projector if refits else None)
        run.stop_requested = any(
            engine.gather_integer_from_hosts(terminated.is_set())
        )  # No host goes on before the run is written.
    if not engine.is_chief and storage.exists(storage.join_path(run.path, HELD_OUT_IDS_FILE)):
        run.manifest = StoredRun.open(run.path).manifest


def _restore_or_initialize_checkpoint(
    session: TrainingSession, step: TrainStep, projector: ProjectionFitter | None
) -> Checkpoint:
    engine, run, job = session.engine, session.run, session.job
    checkpoint = checkpoints.load_latest_checkpoint(run.path)
    resumed_at = int(checkpoint.state["step"]) if checkpoint else 0
    if engine.broadcast_from_chief(resumed_at) != resumed_at:
        raise InputError(
            f"The hosts see different checkpoints in {run.path}. Use a directory that all share, such as gs://."
        )
    if checkpoint:
        logger.info(f"Resuming at step {resumed_at:,} of {job.total_steps:,} on {engine}.")
    else:
        logger.info(
            f"Training {len(job.sampled_rows):,} images of {len(job.class_sizes):,} classes "
            f"for {job.total_steps:,} steps on {engine}."
        )
    logger.info(f"Validation: {job.validation.description}.")
    if not checkpoint:
        class_means = None
        if projector:
            has_projection = load_initial_weights(step.model, projector.config)
            has_targets_or_weights = job.teacher or projector.config.weights != "none"
            if has_targets_or_weights and projector.config.warm_start and job.total_steps:
                class_means = projector.run_warm_start(fit_projection=not has_projection)
        elif isinstance(job.config, FuseConfig) and job.config.residual:
            class_means = initialize_linear_fusion(step.model, job)
        checkpoint = Checkpoint(step.build_initial_state(class_means), [])
    if run.validation is None:  # It is new, or was scored in a way that cannot be compared.
        checkpoint.history = drop_validation_scores(checkpoint.history)
        run.manifest.validation = job.validation.as_dict()
        if engine.is_chief:
            run.save_split(job.held_out_ids, job.training_digests)
            run.update_manifest()
    return checkpoint


def _train_with_oom_fallback(
    session: TrainingSession, step: TrainStep, plans: list[MemoryPlan], start: Checkpoint, callbacks: Sequence[Callback]
) -> tuple[Arrays | None, TrainingHistory]:
    job, engine = session.job, session.engine
    if plans[0].micro_batch_count > 1 or plans[0].uses_rematerialisation:
        logger.info(
            f"To fit in memory, training runs in {plans[0]}. An update still holds {job.effective_batch_size:,} images."
        )
    for number, plan in enumerate(plans):
        if number:
            logger.warning(f"Out of memory. Trying again in {plan}.")
            gc.collect()
            start = checkpoints.load_latest_checkpoint(session.run.path) or start
        step.uses_rematerialisation = plan.uses_rematerialisation
        history = TrainingHistory(list(start.history), job.total_steps, job.steps_per_epoch, callbacks)
        try:
            return Trainer(session, step, plan, start.state, history).run_training_loop(), history
        except Exception as error:
            if not engine.is_out_of_memory(error):
                raise
    raise InputError(f"Out of memory even in {plans[-1]}. Try a smaller image_size or backbone.")


def _finalize_run(
    session: TrainingSession, state: Arrays, history: TrainingHistory, projector: ProjectionFitter | None
) -> None:
    run, score, last_step = session.run, None, int(state["step"])
    best = checkpoints.find_best_row(history.rows) if session.job.config.validation.selects_best else None
    kept_step, values = best["step"] if best else last_step, get_inference_weights(state)
    if kept_step != last_step:
        values = session.best_weights or get_inference_weights(checkpoints.load_checkpoint(run.path, kept_step).state)
    if projector:
        values, score = projector.refit_projection(values)
    if session.engine.is_chief:
        session.check_owner()
        if score:
            session.store_validation_score(score)
        if score and not best:  # The epochs' scores stay comparable with each other.
            history.record_validation_score(score.value)
            history.write_final_score(run.path)
        run.manifest.history, run.manifest.kept_step = history.rows, None if kept_step == last_step else kept_step
        run.save_final_weights(values)
        checkpoints.prune_checkpoints(run.path, [last_step, kept_step])


@contextmanager
def _handle_sigterm() -> Iterator[threading.Event]:
    caught = threading.Event()
    if threading.current_thread() is not threading.main_thread():  # Only the main thread gets signals.
        yield caught
        return
    before = signal.signal(signal.SIGTERM, lambda *_: caught.set())
    try:
        yield caught
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
