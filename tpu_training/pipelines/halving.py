"""Successive halving: every trial trains for a few epochs, and only the best go on (Jamieson and Talwalkar 2016)."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tfrecords_tools.common.messages import logger
from tpu_training.formats.run import StoredRun

REDUCTION_FACTOR = 3
"""Each round keeps this fraction's inverse of the trials, and trains them this many times as long."""


@dataclass
class Trial:
    settings: dict[str, Any]
    """The varied ones."""
    run: StoredRun | None = None
    epoch_count: int = 0
    """After how many epochs it has its `score`."""
    score: float = -math.inf

    def describe_settings(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.settings.items())


def sample_trials(choices: Mapping[str, Sequence[Any]], count: int) -> list[Trial]:
    """Every combination of the `choices` or, if there are more, a fixed random sample of `count`."""
    combination_count = math.prod(map(len, choices.values()))
    trials = []
    for number in sorted(random.Random(0).sample(range(combination_count), min(count, combination_count))):
        settings = {}
        for key, values in choices.items():
            number, index = divmod(number, len(values))
            settings[key] = values[index]
        trials.append(Trial(settings))
    return trials


def plan_rounds(trial_count: int, epoch_count: int) -> list[int]:
    """The epoch at which each round ends. The last round keeps at least two trials."""
    epochs = [epoch_count]
    while REDUCTION_FACTOR ** len(epochs) < trial_count and epochs[0] > 1:
        epochs.insert(0, math.ceil(epochs[0] / REDUCTION_FACTOR))
    return epochs


def run_rounds(trials: list[Trial], epoch_count: int, train_until: Callable[[Trial, int], None]) -> list[Trial]:
    """Returns the trials, best first. `train_until` sets a trial's run and its score at that epoch."""
    remaining = trials
    for epoch in plan_rounds(len(trials), epoch_count):
        for number, trial in enumerate(remaining, 1):
            logger.info(f"Trial {number} of {len(remaining)}, to epoch {epoch}: {trial.describe_settings()}")
            train_until(trial, epoch)
            trial.epoch_count = epoch
        remaining = sorted(remaining, key=lambda trial: -trial.score)[: math.ceil(len(remaining) / REDUCTION_FACTOR)]
    return sorted(trials, key=lambda trial: (-trial.epoch_count, -trial.score))
