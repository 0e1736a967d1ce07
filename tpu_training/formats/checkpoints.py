"""Checkpoints: the whole state in one safetensors file, committed by a small JSON file written after it."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.messages import logger

CHECKPOINT_DIRECTORY = "checkpoints"
MAX_CHECKPOINT_COUNT = 2
_CHECKPOINT_NAME_PATTERN = re.compile(r"step-(\d{9})\.(json|safetensors)")
_SAFETENSORS_PARTIAL_NAME_PATTERN = re.compile(r"\.tmp[0-9A-Za-z]{6}")


@dataclass
class Checkpoint:
    state: dict[str, np.ndarray]
    history: list[dict[str, Any]]


def get_state_group(state: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The tensors named `name/…`, without that prefix."""
    return {key.removeprefix(f"{name}/"): value for key, value in state.items() if key.startswith(f"{name}/")}


def get_inference_weights(state: Mapping[str, Any]) -> dict[str, Any]:
    """The network's parameters to embed with: their moving average where one is kept."""
    groups = ("frozen", "weights", "statistics", "average")
    values = {name: value for each in groups for name, value in get_state_group(state, each).items()}
    return {name: value for name, value in values.items() if "/" in name}  # An objective's own belong to no layer.


def write_tensors(path: str, tensors: dict[str, np.ndarray]) -> str:
    """Returns the file's checksum."""
    with storage.write_atomically(path) as partial:
        Path(partial).touch()
        default_mode = os.stat(partial).st_mode
        try:
            safetensors.numpy.save_file(
                {name: np.require(value, requirements="C") for name, value in tensors.items()}, partial
            )
        except safetensors.SafetensorError as error:
            raise OSError(f"{path}: {error}") from None
        os.chmod(partial, default_mode)  # safetensors makes a file that only its owner can read.
        return storage.compute_file_checksum(partial)


def read_tensors(path: str, checksum: str) -> dict[str, np.ndarray]:
    if storage.exists(path):
        with storage.as_local_file(path) as local:
            if storage.compute_file_checksum(local) == checksum:
                return safetensors.numpy.load_file(local)
    raise InputError(f"{path} is missing or damaged.")


def find_best_row(history: list[dict[str, Any]]) -> dict[str, Any] | None:
    """The first row with the highest validation score."""
    return max((row for row in history if "validation" in row), key=lambda row: row["validation"], default=None)


def save_checkpoint(run: str, checkpoint: Checkpoint, keeps_best: bool = False) -> None:
    """Keeps the newest checkpoints and, with `keeps_best`, the best one as of each."""
    step = int(checkpoint.state["step"])
    stem = _get_path_stem(run, step)
    checksum = write_tensors(f"{stem}.safetensors", checkpoint.state)
    storage.write_json(f"{stem}.json", {"sha256": checksum, "history": checkpoint.history})
    kept_steps = [earlier for earlier in list_checkpoint_steps(run) if earlier <= step][:MAX_CHECKPOINT_COUNT]
    best_rows = [find_best_row([row for row in checkpoint.history if row["step"] <= each]) for each in kept_steps]
    prune_checkpoints(run, kept_steps + [row["step"] for row in best_rows if row and keeps_best])


def prune_checkpoints(run: str, kept_steps: list[int]) -> None:
    for name in sorted(
        storage.list_directory(storage.join_path(run, CHECKPOINT_DIRECTORY))
    ):  # A commit goes before its tensors.
        checkpoint = _CHECKPOINT_NAME_PATTERN.fullmatch(name)
        is_old = checkpoint and int(checkpoint[1]) not in kept_steps
        if is_old or storage.is_partial_file(name) or _SAFETENSORS_PARTIAL_NAME_PATTERN.fullmatch(name):
            storage.remove_file(storage.join_path(run, CHECKPOINT_DIRECTORY, name))


def list_checkpoint_steps(run: str) -> list[int]:
    """The committed checkpoints, newest first."""
    matches = (
        re.fullmatch(r"step-(\d+)\.json", name)
        for name in storage.list_directory(storage.join_path(run, CHECKPOINT_DIRECTORY))
    )
    return sorted((int(match[1]) for match in matches if match), reverse=True)


def load_checkpoint(run: str, step: int) -> Checkpoint:
    receipt = storage.read_json(f"{_get_path_stem(run, step)}.json")
    return Checkpoint(read_tensors(f"{_get_path_stem(run, step)}.safetensors", receipt["sha256"]), receipt["history"])


def load_latest_checkpoint(run: str) -> Checkpoint | None:
    """The newest checkpoint that is whole."""
    committed = list_checkpoint_steps(run)
    for step in committed:
        try:
            return load_checkpoint(run, step)
        except (InputError, KeyError):
            logger.warning(f"The checkpoint at step {step:,} is damaged; falling back to the one before.")
    if committed:
        raise InputError(
            f"Every checkpoint in {storage.join_path(run, CHECKPOINT_DIRECTORY)} is damaged. "
            "Remove that directory to start again."
        )
    return None


def get_checkpoint_file_names(some_steps: list[int]) -> list[str]:
    """Within a run's directory, each checkpoint's tensors and then its commit."""
    return [_get_path_stem("", step) + suffix for step in some_steps for suffix in (".safetensors", ".json")]


def _get_path_stem(run: str, step: int) -> str:
    return storage.join_path(run, CHECKPOINT_DIRECTORY, f"step-{step:09d}")
