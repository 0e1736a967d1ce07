"""A gallery's append-only log. It is the only record of the gallery's state.

Each file in `log/` is one commit: a list of entries, and a checksum that also covers all earlier commits. A commit is
created once and never changed, so a reader always sees one whole version, and of two writers only one succeeds.
"""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError
from tpu_training.formats.gallery.state import Diff, GalleryImage, GalleryState, list_changed_serials
from tpu_training.formats.manifests import EMBEDDINGS_FORMAT_VERSION

LOG_DIRECTORY = "log"
REMOTE_READER_COUNT = 32
_COMMIT_NAME_PATTERN = re.compile(r"(\d{8})\.jsonl")


@dataclass
class LogEntry:
    time: str
    """ISO 8601, in UTC."""
    user: str
    command: str
    source: str
    """The table, directory or embeddings that the command read."""
    summary: str
    diff: Diff
    items_checksum: str
    """Of the items.csv that this version exports. It shows whether that file was edited."""
    labels_checksum: str
    """See `compute_labels_checksum`. A sheet states it, to say which version its names come from."""
    undoes: int | None = None
    """The version that this entry takes back."""
    replaced_checksum: str = ""
    """Of the items.csv that was there before the log."""


@dataclass
class GalleryLog:
    """Version n is the state after `entries[:n]`."""

    directory: str
    entries: list[LogEntry] = field(default_factory=list)
    commit_count: int = 0
    checksum: str = ""

    @classmethod
    def read(cls, directory: storage.PathLike) -> "GalleryLog":
        """The log is empty if the directory holds none."""
        log = cls(storage.to_absolute_path(directory))
        paths = [log._get_commit_path(number + 1) for number in range(_count_commits(log.directory))]
        with ThreadPoolExecutor(REMOTE_READER_COUNT if storage.is_remote(directory) else 1) as pool:
            for path, content in zip(paths, pool.map(_read_commit, paths), strict=True):
                log._parse_commit(path, content)
        return log

    @property
    def version(self) -> int:
        return len(self.entries)

    def is_outdated(self) -> bool:
        return storage.exists(self._get_commit_path(self.commit_count + 1))

    def replay_entries(self, version: int | None = None) -> GalleryState:
        """Returns the state at `version`, by default the latest."""
        state = GalleryState()
        for entry in self.entries[:version]:
            state.apply_diff(entry.diff)
        return state

    def find_version(self, labels_checksum: str | None) -> int | None:
        """Returns the latest version that has these labels, if any has."""
        checksums = enumerate((entry.labels_checksum for entry in self.entries), start=1)
        return max((version for version, checksum in checksums if checksum == labels_checksum), default=None)

    def get_head_stamp(self) -> str:
        """Changes if the latest commit that was read is replaced, as when a backup is restored."""
        return storage.get_file_signature(self._get_commit_path(self.commit_count))

    def list_all_images(self) -> list[GalleryImage]:
        """Returns every image in every form that any version holds."""
        state, images = GalleryState(), []
        for entry in self.entries:
            state.apply_diff(entry.diff)
            images += [state.images[serial] for serial in list_changed_serials(entry.diff)]
        return images

    def list_undoable_versions(self) -> list[int]:
        """Returns the changes that are in effect, oldest first. The first version has nothing before it."""
        versions: list[int] = []
        for version, entry in enumerate(self.entries[1:], start=2):
            if entry.undoes is None:
                versions.append(version)
            else:
                versions.pop()
        return versions

    def commit_entries(self, entries: list[LogEntry]) -> None:
        """Appends all of `entries`, or none if another writer has committed since this log was read."""
        lines = (json.dumps(vars(entry), ensure_ascii=False, separators=(",", ":")) + "\n" for entry in entries)
        body = "".join(lines).encode(errors="backslashreplace")
        checksum = self._compute_next_checksum(body)
        header = json.dumps({"format_version": EMBEDDINGS_FORMAT_VERSION, "checksum": checksum})
        if not storage.create_file(self._get_commit_path(self.commit_count + 1), header.encode() + b"\n" + body):
            raise InputError(f"{self.directory}: another job changed the gallery meanwhile. Run this command again.")
        self._advance_to(entries, checksum)

    def _parse_commit(self, path: str, content: bytes) -> None:
        first_line, _, body = content.partition(b"\n")
        try:
            header = json.loads(first_line)
            format_version, checksum = int(header["format_version"]), header["checksum"]
        except (ValueError, KeyError, TypeError):
            raise _make_damage_error(path, "has no valid header") from None
        if format_version > EMBEDDINGS_FORMAT_VERSION:
            raise InputError(f"{path} has format version {format_version}. Upgrade tpu-training to read it.")
        if checksum != self._compute_next_checksum(body):
            raise _make_damage_error(path, "fails its checksum: it is damaged, or belongs to another gallery")
        self._advance_to([LogEntry(**json.loads(line)) for line in body.splitlines()], checksum)

    def _advance_to(self, entries: list[LogEntry], checksum: str) -> None:
        self.entries = self.entries + entries
        self.commit_count, self.checksum = self.commit_count + 1, checksum

    def _compute_next_checksum(self, body: bytes) -> str:
        return storage.compute_chunked_digest([self.checksum.encode(), body])

    def _get_commit_path(self, number: int) -> str:
        return storage.join_path(self.directory, LOG_DIRECTORY, f"{number:08d}.jsonl")


def has_log(directory: storage.PathLike) -> bool:
    return _count_commits(directory) > 0


def _count_commits(directory: storage.PathLike) -> int:
    """From the highest number: a listing may miss a file that is created while it runs."""
    matches = map(_COMMIT_NAME_PATTERN.fullmatch, storage.list_directory(storage.join_path(directory, LOG_DIRECTORY)))
    return max((int(match[1]) for match in matches if match), default=0)


def _read_commit(path: str) -> bytes:
    try:
        return storage.read_bytes(path)
    except FileNotFoundError:
        raise _make_damage_error(path, "is missing") from None


def _make_damage_error(path: str, cause: str) -> InputError:
    return InputError(f"The gallery's log file {path} {cause}. Restore it from a backup.")
