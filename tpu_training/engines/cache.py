"""What is slow to make and is kept for the next command. All of it may be deleted at any time."""

import functools
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import google_crc32c
import platformdirs

from tfrecords_tools.common import storage
from tpu_training.engines import host

MAX_CACHE_BYTES = 2**31
"""In each subdirectory. Past this, what has gone unused for longest is removed."""
OWNER_ONLY_MODE = 0o600


def get_cache_directory(name: str) -> Path:
    return Path(os.environ.get("TPU_TRAINING_CACHE") or platformdirs.user_cache_dir("tpu-training"), name)


def get_or_compute(key: object, make: Callable[[], bytes]) -> bytes:
    """What `make` gave for this key, as long as this package and its frameworks are the same.

    An entry's name holds its CRC, so a damaged entry is computed again.
    """
    directory, prefix = get_cache_directory("models"), storage.compute_fingerprint(key, _compute_code_fingerprint())
    with suppress(OSError):
        for path in directory.glob(f"{prefix}-*.kept"):
            content = path.read_bytes()
            if path.name == _format_entry_name(prefix, content):
                with suppress(OSError):
                    os.utime(path)
                return content
            path.unlink()
    content = make()
    with suppress(OSError):  # A full or read-only disk only costs time.
        with storage.write_atomically(directory / _format_entry_name(prefix, content)) as partial:
            # An entry may hold the weights of a private model.
            Path(partial).touch(OWNER_ONLY_MODE)
            Path(partial).write_bytes(content)
        _evict_lru_entries(directory)
    return content


def _format_entry_name(prefix: str, content: bytes) -> str:
    return f"{prefix}-{google_crc32c.value(content):08x}.kept"


@functools.cache
def _compute_code_fingerprint() -> str:
    sources = [storage.compute_digest(file.read_bytes()) for file in sorted(Path(__file__).parents[1].rglob("*.py"))]
    return storage.compute_fingerprint(
        sources, [host.get_package_version(name) for name in ("keras", *host.TENSORFLOW_PACKAGES)]
    )


def _evict_lru_entries(directory: Path) -> None:
    total = 0
    for file in sorted(directory.glob("*.kept"), key=lambda file: -file.stat().st_mtime):
        total += file.stat().st_size
        if total > MAX_CACHE_BYTES:
            file.unlink()
