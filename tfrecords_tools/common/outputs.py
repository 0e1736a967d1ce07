"""Output directories: exclusive to this package, with one writer at a time."""

import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import filelock

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError

OUTPUT_MARKER_FILE = ".tpu-training"
LOCK_FILE = ".tpu-training.lock"

OwnershipCheck = Callable[[], None]
"""Raises if another job has taken the directory over."""


@contextmanager
def lock_output_directory(
    directory: storage.PathLike, kind: str, inputs: Iterable[storage.PathLike] = ()
) -> Iterator[OwnershipCheck]:
    """Claims `directory` for output of one kind, and yields a check to call before each commit.

    It is refused if it is one of the job's `inputs`, or holds one.

    A local directory is locked, so a second writer is refused. A bucket has no lock that a killed
    job would release: there the newest writer wins, and the older one fails its next check.
    """
    reject_input_overlap(directory, inputs)
    _reject_unrelated_content(directory, kind)
    marker, owner = storage.join_path(directory, OUTPUT_MARKER_FILE), uuid.uuid4().hex

    def check_owner() -> None:
        if storage.read_json(marker)["owner"] != owner:
            raise InputError(f"{directory}: another job has taken over this directory, so this one stops.")

    with _acquire_file_lock(directory):
        storage.write_json(marker, {"kind": kind, "owner": owner})
        yield check_owner


def reject_input_overlap(directory: storage.PathLike, inputs: Iterable[storage.PathLike]) -> None:
    for input_path in inputs:
        input_directory = (
            input_path
            if storage.is_directory(input_path)
            else storage.get_parent_directory(
                input_path if storage.is_remote(input_path) else os.path.realpath(input_path)
            )
        )
        if storage.is_same_path(input_directory, directory):
            raise InputError(
                f"Writing to {directory} could destroy the input {os.fspath(input_path)}. Choose another --out."
            )


def get_output_kind(directory: storage.PathLike) -> str | None:
    """Returns the kind of output that the directory was claimed for, or None if it never was."""
    marker = storage.join_path(directory, OUTPUT_MARKER_FILE)
    return storage.read_json(marker)["kind"] if storage.exists(marker) else None


def _reject_unrelated_content(directory: storage.PathLike, kind: str) -> None:
    names = storage.list_directory(directory)
    if OUTPUT_MARKER_FILE in names:
        existing_kind = get_output_kind(directory)
        if existing_kind != kind:
            raise InputError(f"{directory} holds {existing_kind} output, not {kind} output. Choose another --out.")
    elif storage.exists(directory) and not storage.is_directory(directory):
        raise InputError(f"{directory} is a file, and --out must be a directory.")
    elif any(name != LOCK_FILE and not storage.is_partial_file(name) for name in names):
        raise InputError(f"{directory} holds files that tpu-training did not make. Choose another directory.")


@contextmanager
def _acquire_file_lock(directory: storage.PathLike) -> Iterator[None]:
    if storage.is_remote(directory):
        yield
        return
    os.makedirs(os.path.realpath(directory), exist_ok=True)
    lock = filelock.FileLock(storage.join_path(directory, LOCK_FILE), thread_local=False)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(f"{directory}: another job is writing here.") from None
    try:
        for name in os.listdir(directory):
            if storage.is_partial_file(name):  # Left by a killed writer.
                storage.remove_file(storage.join_path(directory, name))
        yield
    finally:
        lock.release()


def read_manifest(directory: storage.PathLike, name: str, kind: str, newest_version: int) -> dict[str, Any]:
    """Reads the manifest `name`. Raises if it is missing or its format version exceeds `newest_version`."""
    path = storage.join_path(directory, name)
    if not storage.exists(path):
        cause = f"it has no {name}" if storage.exists(directory) else "no such directory"
        raise InputError(f"{directory} is not a finished {kind} directory: {cause}.")
    manifest = storage.read_json(path)
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path} was not written by tpu-training: it has no format_version.")
    if version > newest_version:
        raise InputError(f"{path} has format version {version}. Upgrade tpu-training to read it.")
    return manifest
