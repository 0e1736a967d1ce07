"""Single files that a user names with --out. One replaces only an earlier output of its kind, and never an input."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError

FILE_PREFIX_BYTES = 2**20


class FileKind(NamedTuple):
    name: str
    is_matching_prefix: Callable[[str], bool] | None = None
    """Whether a file that starts with this text is an output of this kind.

    None for a table that people edit. Its checksum is kept in a hidden file beside it, and it is replaced only
    while that checksum matches.
    """


class OutputFile:
    """Construct it before the job starts: the constructor rejects a path that must not be overwritten."""

    def __init__(self, path: storage.PathLike, kind: FileKind, others: Iterable[storage.PathLike | None] = ()) -> None:
        """`others` are the job's inputs, and its other outputs."""
        self.path, self._kind = storage.to_absolute_path(path), kind
        if storage.is_directory(path):
            raise InputError(f"{path} is a directory. Name a file for the {kind.name}.")
        for other in others:
            if other is not None and storage.is_same_path(path, other):
                raise InputError(
                    f"{path} is also read or written by this command. Name another file for the {kind.name}."
                )
        if not self._is_stream():
            self._require_replaceable()

    @contextmanager
    def write_atomically(self) -> Iterator[str]:
        """Yields a local path to fill. A symbolic link, a pipe or a device is written through, and stays as it is."""
        if self._is_stream():
            with tempfile.TemporaryDirectory() as directory:
                temporary_path = os.path.join(directory, "output")
                yield temporary_path
                with open(temporary_path, "rb") as source, open(self.path, "wb") as stream:
                    shutil.copyfileobj(source, stream)
            return
        with storage.write_atomically(self._target_path) as temporary_path:
            yield temporary_path
            self._require_replaceable()  # The file may have been edited while the job ran.
            if self._kind.is_matching_prefix is None:
                # The earlier file's checksum stays valid, in case the job is killed before the file is replaced.
                files = [temporary_path, *([self.path] if storage.exists(self.path) else [])]
                storage.write_bytes(self._checksum_path, "".join(map(self._format_checksum, files)).encode())

    def write_text(self, text: str) -> None:
        with self.write_atomically() as temporary_path, open(temporary_path, "w", encoding="utf-8", newline="") as file:
            file.write(text)

    @property
    def _target_path(self) -> str:
        return self.path if storage.is_remote(self.path) else os.path.realpath(self.path)

    @property
    def _checksum_path(self) -> str:
        return storage.join_path(
            storage.get_parent_directory(self._target_path), f".{storage.get_base_name(self._target_path)}.sha256"
        )

    def _format_checksum(self, path: str) -> str:
        return f"{storage.compute_file_checksum(path)} {self._kind.name}\n"

    def _require_replaceable(self) -> None:
        if not storage.exists(self.path) or not storage.get_file_size(self.path):
            return
        if self._kind.is_matching_prefix is None:
            checksums = storage.read_bytes(self._checksum_path) if storage.exists(self._checksum_path) else b""
            is_replaceable, expected = self._format_checksum(self.path).encode() in checksums, "an unedited"
        else:
            with storage.open_for_reading(self.path) as file:
                start = file.read(FILE_PREFIX_BYTES).decode(errors="replace")
            is_replaceable, expected = self._kind.is_matching_prefix(start), "an earlier"
        if not is_replaceable:
            raise InputError(
                f"{self.path} exists, and is not {expected} {self._kind.name}. Name another file, or remove it."
            )

    def _is_stream(self) -> bool:
        return not storage.is_remote(self.path) and os.path.exists(self.path) and not os.path.isfile(self.path)
