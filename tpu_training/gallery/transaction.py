"""The one way to change a gallery: read its latest version, edit a copy, and append the difference to the log."""

import datetime
import getpass
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.messages import logger
from tfrecords_tools.common.outputs import OUTPUT_MARKER_FILE, lock_output_directory
from tfrecords_tools.common.tables import TableSource, get_source_name, is_data_frame
from tpu_training.formats.embeddings import EMBEDDINGS_MANIFEST_FILE, EMBEDDINGS_OUTPUT_KIND, VECTORS_FILE, Embeddings
from tpu_training.formats.gallery import files
from tpu_training.formats.gallery.log import GalleryLog, LogEntry, has_log
from tpu_training.formats.gallery.snapshot import ITEMS_FILE, export_snapshot, format_items, read_checked_log
from tpu_training.formats.gallery.state import GalleryState, compute_diff, compute_labels_checksum
from tpu_training.gallery.migration import migrate_states, remove_legacy_files

IMPORT_COMMAND = "import"


class Transaction:
    """Edit `state`, then call `commit_changes`. Nothing is visible to a reader before that."""

    def __init__(self, log: GalleryLog, command: str = "", source: str = "") -> None:
        self.directory = log.directory
        self.history = replace(log)
        """The log, followed by the entries that are staged."""
        self._log, self._command, self._source = log, command, source
        self._base = log.replay_entries()
        self.state = self._base.copy_state()

    def stage_import(self, embeddings: Embeddings, store_files: bool = True) -> None:
        """Starts the log from plain embeddings, or from a gallery of an earlier format."""
        for state, summary in migrate_states(embeddings, self.directory if store_files else None):
            self.state = state.copy_state()
            entry = self._make_entry(summary)
            self._stage_entry(replace(entry, command=IMPORT_COMMAND, source=embeddings.path))
        items_path = storage.join_path(self.directory, ITEMS_FILE)
        if storage.exists(items_path):  # It remains until the first export, and must not count as edited.
            self.history.entries[-1].replaced_checksum = storage.compute_file_checksum(items_path)

    def stage_source(self, source: storage.PathLike) -> None:
        """Starts the log as a copy of another gallery's, with every file that any of its versions needs."""
        log = read_checked_log(source)
        if not log.entries:
            self.stage_import(Embeddings.open(os.fspath(source)))
            return
        files.copy_files(log.directory, self.directory, log.list_all_images())
        self.history.entries = log.entries
        self._base = log.replay_entries()
        self.state = self._base.copy_state()

    def commit_changes(self, summary: str, undoes: int | None = None) -> str:
        """Returns `summary`. A command that changed nothing is not logged, and migrates nothing."""
        entry = replace(self._make_entry(summary), undoes=undoes)
        if entry.diff or undoes:
            self._stage_entry(entry)
            self.commit_staged()
        elif self._log.entries:
            self._export_files()
        return summary

    def commit_staged(self) -> None:
        if staged := self.history.entries[self._log.version :]:
            self._log.commit_entries(staged)
            self._export_files()

    def _make_entry(self, summary: str) -> LogEntry:
        time = datetime.datetime.now(datetime.UTC).isoformat(timespec="microseconds")
        diff, items_checksum = compute_diff(self._base, self.state), storage.compute_digest(format_items(self.state))
        reviewed = (image for image in self.state.get_live_images().values() if image.is_reviewed)
        labels_checksum = compute_labels_checksum((image.id, image.label) for image in reviewed)
        return LogEntry(time, _get_user(), self._command, self._source, summary, diff, items_checksum, labels_checksum)

    def _stage_entry(self, entry: LogEntry) -> None:
        self.history.entries = [*self.history.entries, entry]
        self._base = self.state.copy_state()

    def _export_files(self) -> None:
        try:
            export_snapshot(self._log, self.state)
            remove_legacy_files(self.directory)
        except OSError as error:
            logger.warning(
                f"The change is saved, but {ITEMS_FILE} and {VECTORS_FILE} stay out of date until the next one: {error}"
            )


@contextmanager
def open_transaction(
    directory: storage.PathLike, command: Sequence[object], source: TableSource | None = None, may_create: bool = False
) -> Iterator[Transaction]:
    """Locks a local gallery. On a bucket, the slower of two writers fails as it commits.

    Args:
        command: The words to log, such as `["rename", old, new]`.
        source: The table or directory that the command reads.
        may_create: Whether `directory` may be empty or absent.
    """
    if not has_log(directory):
        if not may_create:
            Embeddings.open(directory)  # It raises with the cause, before any file is created.
    elif not storage.exists(storage.join_path(directory, OUTPUT_MARKER_FILE)):  # A copy may have left out hidden files.
        storage.write_json(
            storage.join_path(directory, OUTPUT_MARKER_FILE), {"kind": EMBEDDINGS_OUTPUT_KIND, "owner": ""}
        )
    source_name = (
        "" if source is None else get_source_name(source) if is_data_frame(source) else storage.to_absolute_path(source)
    )
    with lock_output_directory(directory, EMBEDDINGS_OUTPUT_KIND):
        transaction = Transaction(read_checked_log(directory), shlex.join(map(str, command)), source_name)
        if not transaction.history.entries and has_embeddings(directory):
            embeddings = Embeddings.open(directory)
            if embeddings.gallery_version:
                raise InputError(f"{directory}: another job changed the gallery meanwhile. Run this command again.")
            transaction.stage_import(embeddings)
        yield transaction


def read_gallery(directory: storage.PathLike) -> tuple[GalleryLog, GalleryState]:
    """Returns the history and the latest state. An earlier format is migrated in memory, and stays as it is."""
    transaction = Transaction(read_checked_log(directory))
    if not transaction.history.entries:
        transaction.stage_import(Embeddings.open(directory), store_files=False)
    return transaction.history, transaction.state


def has_embeddings(directory: storage.PathLike) -> bool:
    names = storage.list_directory(directory)
    return has_log(directory) or VECTORS_FILE in names or EMBEDDINGS_MANIFEST_FILE in names


def _get_user() -> str:
    try:
        return os.environ.get("TPU_TRAINING_USER") or getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return "unknown"
