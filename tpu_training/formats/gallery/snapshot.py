"""One version of a gallery as a table and vectors, and its export as `items.csv` and `vectors.npy`.

The exported files serve other tools. This package reads the log alone.
"""

import json
from collections.abc import Sequence

import numpy as np

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.tables import format_csv_lines
from tpu_training.formats.arrays import save_array
from tpu_training.formats.gallery import files
from tpu_training.formats.gallery.log import GalleryLog
from tpu_training.formats.gallery.state import GalleryImage, GalleryState
from tpu_training.formats.items import TRAIN_SPLIT, VALIDATION_SPLIT, Items, make_file_array
from tpu_training.formats.manifests import SnapshotManifest

VECTORS_FILE, ITEMS_FILE, EMBEDDINGS_MANIFEST_FILE = "vectors.npy", "items.csv", "embeddings.json"
MAX_IN_MEMORY_VALUES = 2**28
"""Vectors of up to 1 GiB are read into one array."""


def read_checked_log(directory: storage.PathLike) -> GalleryLog:
    """Returns the log, unless the exported files show that it is incomplete or that items.csv was edited."""
    # Read first: they are written after the log, so they cannot be newer than the log that is read next.
    items, manifest = _read_optional_file(directory, ITEMS_FILE), _read_manifest(directory)
    log = GalleryLog.read(directory)
    if manifest.gallery_version > log.version:
        raise InputError(
            f"{log.directory} has had {manifest.gallery_version:,} changes, but its log holds {log.version:,}. "
            "Restore its log directory from a backup."
        )
    checksums = {checksum for entry in log.entries for checksum in (entry.items_checksum, entry.replaced_checksum)}
    if log.entries and items and storage.compute_digest(items) not in checksums:
        raise InputError(
            f"{storage.join_path(log.directory, ITEMS_FILE)} was edited, but a gallery takes changes only through "
            "its log. Move that file out of the gallery. `gallery relabel` and `gallery annotate` make such changes."
        )
    return log


def load_snapshot(directory: str, state: GalleryState) -> tuple[Items, np.ndarray]:
    """Returns the live images and their vectors. A label that nobody reviewed is left empty, so nothing learns it."""
    images = list(state.get_live_images().values())
    if not images:
        raise InputError(f"{directory}: the gallery is empty. Add images, or take back a removal with `gallery undo`.")
    metadata = [state.get_columns(image) for image in images]
    column_names = dict.fromkeys(name for columns in metadata for name in columns)
    splits = np.array([image.split for image in images])
    contents = files.read_rows(directory, images, files.SIGNATURES_ARRAY)
    items = Items(
        ids=[image.id for image in images],
        labels=_get_reviewed_labels(images),
        held_out=splits == VALIDATION_SPLIT,
        trained=splits == TRAIN_SPLIT,
        columns={name: [columns.get(name, "") for columns in metadata] for name in column_names},
        signatures=contents if (contents["digest"] != b"").all() else None,
        local_features=files.read_rows(directory, images, files.LOCAL_FEATURES_ARRAY) if state.has_local else None,
        files=make_file_array(
            [files.get_copy_path(directory, image.copy) if image.copy else image.path for image in images],
            [None if image.copy else image.box for image in images],
        ),
        keys=np.array([image.key for image in images], bytes),
    )
    vectors = files.read_rows(directory, images, files.VECTORS_ARRAY)
    return items, vectors[:] if vectors.size <= MAX_IN_MEMORY_VALUES else vectors


def format_items(state: GalleryState) -> bytes:
    """Returns items.csv. It has no metadata columns, which keeps a rename's write small."""
    images = list(state.get_live_images().values())
    rows = zip((image.id for image in images), _get_reviewed_labels(images), strict=True)
    return "".join(format_csv_lines([("id", "label"), *rows])).encode()


def export_snapshot(log: GalleryLog, state: GalleryState) -> None:
    """Brings the exported files up to `state`, the log's latest. After a kill they are an earlier version or absent."""
    _write_files(log, state, _read_manifest(log.directory).rows)
    while log.is_outdated():  # On a bucket, a later writer's files may just have been overwritten.
        log = GalleryLog.read(log.directory)
        _write_files(log, log.replay_entries(), None)


def _write_files(log: GalleryLog, state: GalleryState, exported_rows: str | None) -> None:
    vectors_path, items_path, manifest_path = (
        storage.join_path(log.directory, name) for name in (VECTORS_FILE, ITEMS_FILE, EMBEDDINGS_MANIFEST_FILE)
    )
    images = list(state.get_live_images().values())
    rows = storage.compute_fingerprint([(image.segment, image.row) for image in images])
    if rows != exported_rows or not storage.exists(vectors_path):
        storage.write_json(manifest_path, SnapshotManifest(gallery_version=log.version).to_dict())
        storage.remove_file(items_path)  # It must never be paired with another version's vectors.
        storage.remove_file(vectors_path)
        if images:
            save_array(vectors_path, files.read_rows(log.directory, images, files.VECTORS_ARRAY))
    storage.write_bytes(items_path, format_items(state))
    storage.write_json(manifest_path, SnapshotManifest(gallery_version=log.version, rows=rows).to_dict())


def _get_reviewed_labels(images: Sequence[GalleryImage]) -> list[str]:
    return [image.label if image.is_reviewed else "" for image in images]


def _read_optional_file(directory: storage.PathLike, name: str) -> bytes:
    try:
        return storage.read_bytes(storage.join_path(directory, name))
    except (FileNotFoundError, NotADirectoryError):
        return b""


def _read_manifest(directory: storage.PathLike) -> SnapshotManifest:
    """A damaged one counts as absent, since the next change writes it again."""
    try:
        return SnapshotManifest.from_dict(json.loads(_read_optional_file(directory, EMBEDDINGS_MANIFEST_FILE)))
    except (ValueError, TypeError):
        return SnapshotManifest()
