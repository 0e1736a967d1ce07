"""All file access, local or `gs://`. Writes are atomic, and no remote file is renamed.

gcsfs retries transient failures itself, with exponential back-off.
"""

import atexit
import functools
import hashlib
import json
import os
import posixpath
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import IO, Any

from tfrecords_tools.common.errors import InputError

PathLike = str | os.PathLike[str]
LOCAL_PATH_MODULE: ModuleType = os.path
UPLOAD_BLOCK_BYTES, STALL_TIMEOUT_SECONDS = 2**26, 60
_PARTIAL_NAME_PATTERN = re.compile(r"\.[0-9a-f]{32}\.partial")


def is_remote(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def _get_path_module(path: PathLike) -> ModuleType:
    """A bucket's paths use "/" on every system."""
    return posixpath if is_remote(path) else LOCAL_PATH_MODULE


def to_absolute_path(path: PathLike) -> str:
    return os.fspath(path).rstrip("/") if is_remote(path) else LOCAL_PATH_MODULE.abspath(path)


def join_path(directory: PathLike, *names: str) -> str:
    return _get_path_module(directory).join(os.fspath(directory), *names)


def get_parent_directory(path: PathLike) -> str:
    return _get_path_module(path).dirname(to_absolute_path(path))


def get_base_name(path: PathLike) -> str:
    return _get_path_module(path).basename(to_absolute_path(path) if is_remote(path) else os.fspath(path))


def to_relative_path(path: str, directory: str) -> str:
    """Returns `path` relative to `directory`, with "/" separators for portability."""
    return path.removeprefix(join_path(directory, "")).replace(_get_path_module(path).sep, "/")


def _get_filesystem(path: PathLike) -> Any:
    import fsspec

    protocol = os.fspath(path).split("://")[0] if is_remote(path) else "file"
    # Other processes write to the same bucket, so a cached listing would be stale.
    options = {"use_listings_cache": False}
    if protocol in ("gs", "gcs"):
        # By default gcsfs swaps in an experimental class, which asks another service about each bucket.
        from aiohttp import ClientTimeout
        from gcsfs.core import GCSFileSystem

        # Without a timeout, older releases wait for ever on a stalled connection. After one, they retry.
        timeout = ClientTimeout(sock_connect=STALL_TIMEOUT_SECONDS, sock_read=STALL_TIMEOUT_SECONDS)
        return GCSFileSystem(requests_timeout=timeout, **options)
    try:
        return fsspec.filesystem(protocol, **options)
    except (ImportError, ValueError) as error:
        raise InputError(f"{path}: {error}") from error


def exists(path: PathLike) -> bool:
    return _get_filesystem(path).exists(to_absolute_path(path)) if is_remote(path) else os.path.exists(path)


def is_directory(path: PathLike) -> bool:
    if not is_remote(path):
        return os.path.isdir(path)
    try:
        return _is_remote_directory(_get_filesystem(path).info(to_absolute_path(path)))
    except OSError:
        return False


def _is_remote_directory(entry: dict[str, Any]) -> bool:
    """The Cloud Console marks a directory with an empty object, whose name ends in a slash."""
    return entry["type"] == "directory" or entry["name"].endswith("/")


def get_file_size(path: PathLike) -> int:
    return _get_filesystem(path).size(os.fspath(path)) if is_remote(path) else os.path.getsize(path)


def get_file_sizes(paths: Sequence[str]) -> list[int | None]:
    """Many files' sizes at once, with None for a missing file."""

    def get_size_or_none(path: str) -> int | None:
        try:
            return get_file_size(path)
        except FileNotFoundError:
            return None

    with ThreadPoolExecutor(32) as pool:
        return list(pool.map(get_size_or_none, paths))


def list_directory(directory: PathLike) -> dict[str, str | None]:
    """Each entry's name, with None for a directory and, for a remote file, its version."""
    try:
        if not is_remote(directory):
            return {entry.name: None if entry.is_dir() else "" for entry in os.scandir(directory)}
        filesystem = _get_filesystem(directory)
        entries = filesystem.ls(to_absolute_path(directory), detail=True)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    return {
        posixpath.basename(entry["name"].rstrip("/")): (
            None if _is_remote_directory(entry) else _format_remote_version(entry)
        )
        for entry in entries
        if entry["name"].rstrip("/") != filesystem._strip_protocol(to_absolute_path(directory))
    }


def get_file_version(path: PathLike) -> str:
    """Returns a string that changes when the file is modified; empty if the file is missing."""
    try:
        if is_remote(path):
            return _format_remote_version(_get_filesystem(path).info(os.fspath(path)))
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return ""
    return f"{status.st_size}-{status.st_mtime_ns}"


def get_file_signature(path: PathLike) -> str:
    """Like `get_file_version`, but distinguishes files with the same size and modification time.

    So it changes when a file is copied, although the content may be the same.
    """
    if is_remote(path):
        return get_file_version(path)
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return ""
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}-{status.st_ino}"


def get_modification_time(path: PathLike) -> float:
    """In seconds since the epoch."""
    return _get_filesystem(path).modified(os.fspath(path)).timestamp() if is_remote(path) else os.path.getmtime(path)


def is_same_path(first: PathLike, second: PathLike) -> bool:
    """Whether two paths lead to one file or directory, which need not exist yet."""
    if is_remote(first) or is_remote(second):
        return to_absolute_path(first) == to_absolute_path(second)
    if os.path.exists(first) and os.path.exists(second):
        return os.path.samefile(first, second)
    return os.path.realpath(first) == os.path.realpath(second)


def is_partial_file(name: str) -> bool:
    """Whether this is the name of a file that `write_atomically` has not finished."""
    return bool(_PARTIAL_NAME_PATTERN.fullmatch(name))


def _format_remote_version(entry: dict[str, Any]) -> str:
    return f"{entry['size']}-{entry.get('crc32c') or entry.get('created')}"


def expand_glob(pattern: str) -> list[str]:
    filesystem = _get_filesystem(pattern)
    names = sorted(filesystem.glob(pattern))
    return [filesystem.unstrip_protocol(name) for name in names] if is_remote(pattern) else names


def open_for_reading(path: PathLike) -> IO[bytes]:
    return _get_filesystem(path).open(os.fspath(path), "rb") if is_remote(path) else open(path, "rb")


def read_bytes(path: PathLike) -> bytes:
    if is_remote(path):
        return _get_filesystem(path).cat_file(os.fspath(path))
    with open(path, "rb") as file:
        return file.read()


def read_ranges(ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
    """The bytes of each (path, start, end). Remote ranges are fetched concurrently."""
    remote = [byte_range for byte_range in ranges if is_remote(byte_range[0])]
    fetched: Iterator[bytes] = iter([])
    if remote:
        paths, starts, ends = map(list, zip(*remote, strict=True))
        fetched = iter(_get_filesystem(paths[0]).cat_ranges(paths, starts, ends))
    chunks = []
    for path, start, end in ranges:
        if is_remote(path):
            chunks.append(next(fetched))
            if isinstance(chunks[-1], Exception):
                raise InputError(f"{path}: cannot be read ({chunks[-1]!r}).")
        else:
            with open(path, "rb", buffering=0) as file:
                file.seek(start)
                chunks.append(file.read(end - start))
    return chunks


def read_json(path: PathLike) -> Any:
    try:
        return json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: damaged ({error}).") from error


@functools.cache
def get_temporary_directory() -> str:
    """A local directory that lasts as long as the process."""
    directory = tempfile.mkdtemp(prefix="tpu-training-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory


@contextmanager
def as_local_file(path: PathLike) -> Iterator[str]:
    """A local path with the file's content, for readers that map or seek.

    A remote file's copy is removed after the block. Where it was mapped, its space is freed with the map.
    """
    if not is_remote(path):
        yield os.fspath(path)
        return
    copy = join_path(get_temporary_directory(), uuid.uuid4().hex)
    try:
        _get_filesystem(path).get_file(os.fspath(path), copy)
        yield copy
    finally:
        with suppress(OSError):  # Windows keeps a mapped file, which is then removed at process exit.
            os.remove(copy)


def get_free_bytes(path: PathLike) -> int:
    """Returns the free bytes on the disk of the local `path`, which need not exist yet."""
    path = to_absolute_path(path)
    return shutil.disk_usage(path).free if os.path.exists(path) else get_free_bytes(get_parent_directory(path))


@contextmanager
def open_output_stream(path: PathLike) -> Iterator[IO[bytes]]:
    """Yields a file to write, without a local copy. After a failure, a remote one may exist in part."""
    if is_remote(path):
        with _get_filesystem(path).open(os.fspath(path), "wb", block_size=UPLOAD_BLOCK_BYTES) as file:
            yield file
    else:
        with write_atomically(path) as temporary_path, open(temporary_path, "wb") as file:
            yield file


@contextmanager
def write_atomically(path: PathLike) -> Iterator[str]:
    """Yields a local path to fill. It replaces `path` only if the block succeeds."""
    directory = get_temporary_directory() if is_remote(path) else get_parent_directory(path)
    os.makedirs(directory, exist_ok=True)
    temporary_path = join_path(directory, f".{uuid.uuid4().hex}.partial")
    try:
        yield temporary_path
        if is_remote(path):
            _get_filesystem(path).put_file(temporary_path, os.fspath(path))
        else:
            with open(temporary_path, "rb+") as file:
                os.fsync(file.fileno())
            with suppress(OSError):  # There is no earlier file, or the file system has no permissions.
                shutil.copymode(path, temporary_path)
            os.replace(temporary_path, path)
    except OSError as error:
        if error.errno and error.filename in (None, temporary_path):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error
        raise
    finally:
        with suppress(FileNotFoundError):
            os.remove(temporary_path)


def write_bytes(path: PathLike, content: bytes) -> None:
    with write_atomically(path) as temporary_path, open(temporary_path, "wb") as file:
        file.write(content)


def create_file(path: PathLike, content: bytes) -> bool:
    """Writes a file unless it exists, and returns whether `path` now holds `content`.

    On a bucket the write is conditional. On a local disk the caller must hold the directory's lock.
    """
    if exists(path):
        return False
    if not is_remote(path):
        write_bytes(path, content)
        return True
    # A retried request fails its precondition even if the first attempt succeeded, so the content decides.
    with suppress(FileExistsError):
        _get_filesystem(path).pipe_file(os.fspath(path), content, mode="create")
    return read_bytes(path) == content


def write_json(path: PathLike, value: object) -> None:
    write_bytes(path, json.dumps(value, ensure_ascii=False, indent=1).encode())


def copy_file(source: PathLike, target: PathLike) -> None:
    if is_remote(source) and is_remote(target):
        _get_filesystem(source).cp_file(os.fspath(source), os.fspath(target))
        return
    with write_atomically(target) as temporary_path, as_local_file(source) as local:
        if get_parent_directory(source) == get_parent_directory(target):
            with suppress(OSError):  # Some file systems, Google Drive's among them, have no hard links.
                os.link(local, temporary_path)
        if not os.path.exists(temporary_path):
            shutil.copyfile(local, temporary_path)


def remove_file(path: PathLike) -> None:
    with suppress(FileNotFoundError):
        if is_remote(path):
            _get_filesystem(path).rm_file(os.fspath(path))
        else:
            os.remove(path)


def compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def compute_chunked_digest(parts: Iterable[bytes | memoryview]) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    return hasher.hexdigest()


def compute_file_checksum(path: PathLike) -> str:
    with as_local_file(path) as local, open(local, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def verify_checksum(path: PathLike, sha256: str) -> bool:
    return exists(path) and compute_file_checksum(path) == sha256


def compute_fingerprint(*values: object) -> str:
    """Returns a deterministic 16-character hexadecimal hash of the JSON encoding of `values`."""
    return compute_digest(json.dumps(values, sort_keys=True, default=str).encode())[:16]
