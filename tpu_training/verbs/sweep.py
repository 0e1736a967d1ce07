"""The `sweep` verb."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tfrecords_tools.common import storage
from tfrecords_tools.common.arguments import check_argument_types
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.messages import logger
from tfrecords_tools.common.path_like import PathLikeResult
from tfrecords_tools.records.reader import Records
from tpu_training import config as configuration
from tpu_training import engines
from tpu_training.data.pseudo import add_pseudo_labelled_images
from tpu_training.pipelines.halving import Trial, run_rounds, sample_trials
from tpu_training.training.checkpoint_writer import DivergenceError
from tpu_training.training.planning import plan_training_job
from tpu_training.training.settings import resolve_train_config
from tpu_training.verbs.report import report
from tpu_training.verbs.train import train
from tpu_training.verbs.trained_run import Run

FIXED_KEYS = ("epochs", "validation", "epoch_limit", "time_limit_hours")
"""Trials that differed in these could not be compared."""
NAME_LENGTH = 8


class _SweepStoppedError(Exception):
    pass


@dataclass(repr=False)
class Sweep(PathLikeResult):
    path: str
    trials: list[Trial]
    """Best first."""
    best: Run | None
    """None while the sweep is unfinished."""
    report: str | None

    def __repr__(self) -> str:
        if self.best is None:
            return f"{self.path}: unfinished. The same command carries on."
        lines = [f"{self.path}: {len(self.trials)} trials. The best is {self.best.path}"]
        for trial in self.trials:
            outcome = f"mAP@100 {trial.score:.4f} at epoch {trial.epoch_count}" if trial.run else "diverged"
            lines.append(f"{outcome}: {trial.describe_settings()}")
        lines.append("The best of several validation scores is optimistic. Test that run on other images.")
        return "\n  ".join([*lines, f"Report: {self.report}"])


@check_argument_types
def sweep(
    records: storage.PathLike,
    out: storage.PathLike,
    vary: Mapping[str, Sequence[Any]],
    trials: int = 27,
    config: storage.PathLike | None = None,
    **settings: Any,
) -> Sweep:
    """Compares settings by their validation scores, with successive halving. Running it again resumes.

    Args:
        vary: The values to try for each setting.
        trials: The most combinations to try. If there are more, they are sampled.
        config: A YAML file of the settings that all trials share.
        settings: They override `config`.
    """
    started, directory = time.monotonic(), storage.to_absolute_path(out)
    shared = configuration.merge_settings(configuration.read_yaml(config) if config else {}, settings)
    choices = configuration.flatten_settings(vary)
    _validate_choices(choices, trials)
    planned, shared_config = sample_trials(choices, trials), resolve_train_config(shared)
    for trial in planned:
        resolve_train_config(configuration.merge_settings(shared, trial.settings))
    images = add_pseudo_labelled_images(Records.open(records), shared_config.pseudo_labels)
    validation = plan_training_job(images, shared_config).validation
    if not validation.can_score:
        raise InputError(f"A sweep needs a validation score, and there is {validation.description}.")

    def train_until(trial: Trial, epoch: int) -> None:
        limits: dict[str, Any] = {"epochs": shared_config.epochs, "epoch_limit": epoch or None}
        if hours := shared_config.time_limit_hours:
            limits["time_limit_hours"] = max(1e-9, hours - (time.monotonic() - started) / 3600)
        name = storage.compute_fingerprint({key: str(value) for key, value in trial.settings.items()})[:NAME_LENGTH]
        trial_settings = configuration.merge_settings(shared, trial.settings, limits)
        try:
            run = train(records, storage.join_path(directory, "runs", name), **trial_settings)
        except DivergenceError as error:
            logger.warning(str(error))
            trial.run, trial.score = None, float("-inf")
            return
        assert isinstance(run, Run)
        score = run.get_validation_score(epoch)
        if score is None or run.stop_requested:
            raise _SweepStoppedError
        trial.run, trial.score = run, score

    with suppress(_SweepStoppedError):
        ranked = run_rounds(planned, shared_config.epochs, train_until)
        if not isinstance(best := ranked[0].run, Run):
            raise InputError("Every trial of the last round diverged. Try lower values of learning_rate.")
        page = storage.join_path(directory, "report.html")
        engines.run_on_chief(lambda: report([trial.run for trial in ranked if trial.run], page))
        return Sweep(directory, ranked, best, page)
    return Sweep(directory, planned, None, None)


def _validate_choices(choices: Mapping[str, Any], trial_count: int) -> None:
    for key, values in choices.items():
        if key.partition(".")[0] in FIXED_KEYS:
            raise InputError(f"--vary {key}: all trials must share this setting.")
        if not isinstance(values, list | tuple) or len(set(map(str, values))) != len(values) or len(values) < 2:
            raise InputError(f"--vary {key}: expected two or more different values, not {values!r}.")
    if not choices or trial_count < 2:
        raise InputError("A sweep needs two or more trials. Pass --vary KEY=A,B, and --trials of at least 2.")
