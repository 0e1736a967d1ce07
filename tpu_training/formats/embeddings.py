"""Reading embeddings: `vectors.npy`, `items.csv` and, where we wrote it, a manifest; or a gallery's latest version."""

import functools
import os
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import numpy as np

from tfrecords_tools.common import storage
from tfrecords_tools.common.columns import normalize_column_name
from tfrecords_tools.common.errors import InputError, format_list
from tfrecords_tools.common.labels import collect_individuals, normalize_label_spellings
from tfrecords_tools.common.outputs import read_manifest
from tfrecords_tools.common.path_like import PathLikeResult
from tfrecords_tools.common.spreadsheets import format_values
from tfrecords_tools.images.boxes import WHOLE_IMAGE_CROP
from tfrecords_tools.images.keys import make_image_key, make_legacy_key, make_vector_key
from tpu_training.formats.arrays import map_array
from tpu_training.formats.gallery.log import GalleryLog, has_log
from tpu_training.formats.gallery.snapshot import (
    EMBEDDINGS_MANIFEST_FILE,
    ITEMS_FILE,
    VECTORS_FILE,
    load_snapshot,
    read_checked_log,
)
from tpu_training.formats.gallery.state import GalleryState, compute_labels_checksum
from tpu_training.formats.items import Items, get_path_and_box, make_file_array, read_items
from tpu_training.formats.manifests import EMBEDDINGS_FORMAT_VERSION, EmbeddingsManifest
from tpu_training.formats.migrations import is_legacy_gallery, migrate_embeddings_manifest
from tpu_training.formats.rows import make_block_slices, select_rows_lazily

SIGNATURES_FILE, LOCAL_FEATURES_FILE, IMAGE_PATHS_FILE, IMAGE_KEYS_FILE = (
    "contents.npy",
    "local.npy",
    "files.npy",
    "keys.npy",
)
EMBEDDINGS_OUTPUT_KIND = "embeddings"
ARRAY_NAME = "the array"
BOUNDARY_ROW_COUNT = 16
FOLD_COLUMN = "fold"
"""In out-of-fold embeddings, it tells which model made each row."""


@dataclass(repr=False, kw_only=True)
class Embeddings(Items, PathLikeResult):
    vectors: np.ndarray
    path: str
    manifest: EmbeddingsManifest = field(default_factory=EmbeddingsManifest)

    @classmethod
    def open(cls, directory: "EmbeddingsSource") -> "Embeddings":
        if isinstance(directory, Embeddings):
            return directory
        if not isinstance(directory, str | os.PathLike):
            return cls.from_arrays(*directory) if isinstance(directory, tuple) else cls.from_arrays(directory)
        while not has_log(directory):
            manifest = read_embeddings_manifest(directory)
            if manifest.gallery_version:
                break
            try:
                embeddings = cls.from_manifest(directory, manifest)
            except (InputError, FileNotFoundError):
                if read_embeddings_manifest(directory) == manifest:
                    raise
            else:
                # A writer changes the manifest before any other file, so an equal one shows that none interfered.
                if read_embeddings_manifest(directory) == manifest:
                    return embeddings
        log = read_checked_log(directory)
        return cls.from_gallery(log, log.replay_entries())

    @classmethod
    def from_arrays(cls, vectors: Any, labels: Any = None, ids: Any = None, **columns: Any) -> "Embeddings":
        """`vectors` is (N, width), and each other argument has N values. The default ids are the row numbers."""
        array = np.asarray(vectors)
        cells = {"id": range(len(np.atleast_1d(array))) if ids is None else ids, "label": labels, **columns}
        table = {name: _format_cells(name, values) for name, values in cells.items() if values is not None}
        _validate_vectors(ARRAY_NAME, array, table["id"], "ids")
        for name in (name for name, values in table.items() if len(values) != len(array)):
            raise InputError(f"{ARRAY_NAME} has {len(array):,} rows, but {name} has {len(table[name]):,}.")
        ids, labels = table.pop("id"), normalize_label_spellings(table.pop("label", [""] * len(array)))
        if not len(ids) or len(set(ids)) < len(ids):
            raise InputError(f"{ARRAY_NAME} needs at least one row, and a different id for each.")
        named = {normalize_column_name(name): values for name, values in table.items()}
        return UnsavedEmbeddings(ids, labels, columns=named, vectors=array, path=ARRAY_NAME)

    @classmethod
    def from_gallery(cls, log: GalleryLog, state: GalleryState) -> "Embeddings":
        """`state` is the log's latest."""
        items, vectors = load_snapshot(log.directory, state)
        assert state.settings is not None  # It has images.
        manifest = EmbeddingsManifest(**state.settings.to_dict(), gallery_version=log.version)
        return cls(**vars(items), vectors=vectors, path=log.directory, manifest=manifest)

    @classmethod
    def from_manifest(cls, directory: storage.PathLike, manifest: EmbeddingsManifest) -> "Embeddings":
        """The files that `manifest` describes."""
        vectors_path, items_path = (
            get_committed_path(directory, name, manifest) for name in (VECTORS_FILE, ITEMS_FILE)
        )
        for path in (vectors_path, items_path):
            if not storage.exists(path):
                raise InputError(f"{directory} is not an embeddings directory: {path} is missing.")
        items = read_items(items_path, manifest.split_column)
        vectors = _validate_vectors(vectors_path, map_array(vectors_path), items.ids, ITEMS_FILE)
        if manifest.order and manifest.order != compute_column_digest(items.ids):
            if manifest.ends == compute_boundary_digest(vectors, vectors):
                raise InputError(
                    f"{items_path}: its ids or their order have changed, but the vectors have not. Restore it or, "
                    f"if that is meant, copy {VECTORS_FILE} and {ITEMS_FILE} to a new directory."
                )
            manifest, items = EmbeddingsManifest(), Items(items.ids, items.labels, columns=items.columns)
        elif manifest.ends and manifest.ends != compute_boundary_digest(vectors, vectors):
            manifest = EmbeddingsManifest(skipped=manifest.skipped)  # Another tool has replaced the vectors.
        contents_path = get_committed_path(directory, SIGNATURES_FILE, manifest)
        if manifest.has_contents and storage.exists(contents_path):
            items.signatures = map_array(contents_path)
        local_path = get_committed_path(directory, LOCAL_FEATURES_FILE, manifest)
        if manifest.local and storage.exists(local_path):
            items.local_features = np.asarray(map_array(local_path))
        files_path = get_committed_path(directory, IMAGE_PATHS_FILE, manifest)
        if manifest.has_files and manifest.written_at and storage.exists(files_path):
            items.files = _resolve_moved_paths(
                map_array(files_path), manifest.written_at, storage.to_absolute_path(directory)
            )
        keys_path = get_committed_path(directory, IMAGE_KEYS_FILE, manifest)
        if manifest.has_keys and storage.exists(keys_path):
            items.keys = map_array(keys_path)
        return cls(**vars(items), vectors=vectors, path=storage.to_absolute_path(directory), manifest=manifest)

    def __repr__(self) -> str:
        classes = len(collect_individuals(self.labels))
        labels = f"{classes:,} classes" if classes else "unlabelled"
        local = "" if self.local_features is None else ", with local features"
        return f"{self.path}: {len(self):,} vectors of width {self.vectors.shape[1]:,}, {labels}{local}"

    def __getitem__(self, selection: Any) -> "Embeddings":
        """A subset, by a boolean mask, a slice, row numbers or ids."""
        keys = selection if isinstance(selection, slice) else np.atleast_1d(selection)
        if isinstance(keys, np.ndarray) and keys.dtype.kind in "OUT":
            rows_by_id = {id_: row for row, id_ in enumerate(self.ids)}
            if missing_ids := [id_ for id_ in keys.tolist() if id_ not in rows_by_id]:
                raise InputError(f"{self.path} lacks these ids:{format_list(missing_ids)}")
            keys = np.array([rows_by_id[id_] for id_ in keys.tolist()], int)
        rows = np.arange(len(self))[keys]
        if not len(rows) or len(np.unique(rows)) < len(rows):
            raise InputError(f"A subset of {self.path} needs at least one row, and no row twice.")
        manifest = replace(self.manifest, skipped=[], made_from=None, checksum=None)
        items = self.select_items(rows)
        return UnsavedEmbeddings(**vars(items), vectors=self.vectors[rows], path=self.path, manifest=manifest)

    @property
    def model(self) -> str | None:
        return self.manifest.model

    @property
    def skipped(self) -> list[str]:
        return self.manifest.skipped

    @property
    def gallery_version(self) -> int | None:
        """None unless these are a gallery's."""
        return self.manifest.gallery_version

    @property
    def labels_checksum(self) -> str:
        """Finds these labels among a gallery's versions."""
        return compute_labels_checksum(zip(self.ids, self.labels, strict=True))

    def get_keys(self) -> list[str]:
        """Returns each image's key. Where none is stored, it is derived from the digest or else from the vector."""
        if self.keys is not None:
            return self.keys.astype(str).tolist()
        if self.signatures is None:
            return [
                make_vector_key(vector) for rows in make_block_slices(self.vectors) for vector in self.vectors[rows]
            ]
        has_crops = self.manifest.crop_name != WHOLE_IMAGE_CROP
        keys = []
        for row, digest in enumerate(self.signatures["digest"].astype(str).tolist()):
            path, box = get_path_and_box(self, row)
            may_be_crop = box or (has_crops and not path)  # Records do not say which images have a box.
            keys.append(make_legacy_key(digest, box) if may_be_crop else make_image_key(digest))
        return keys

    @functools.cached_property
    def checksum(self) -> str:
        """Of all the vectors."""
        return storage.compute_chunked_digest(
            np.ascontiguousarray(self.vectors[rows]).data for rows in make_block_slices(self.vectors)
        )

    @property
    def review_key(self) -> str:
        """Names these images' decisions in a browser's storage, and their new individuals."""
        return storage.compute_fingerprint(self.ids, self.checksum)

    @property
    def input_fingerprint(self) -> str | None:
        """A name for the inputs and settings that gave the vectors, unless those were edited since."""
        is_edited = self.manifest.checksum and self.manifest.checksum != self.checksum
        return None if is_edited else self.manifest.made_from

    @property
    def fingerprint(self) -> str:
        """Fusion runs are named after it, so its formula must stay."""
        if self.gallery_version:
            content = self.checksum
        else:
            content = self.input_fingerprint or storage.compute_file_checksum(
                get_committed_path(self.path, VECTORS_FILE, self.manifest)
            )
        held_out = np.flatnonzero(self.held_out).tolist()
        return storage.compute_fingerprint(
            content, compute_column_digest(self.ids), compute_column_digest(self.labels), held_out
        )

    @property
    def content_key(self) -> str:
        """Changes with any vector, id, label or other cell."""
        cells = {name: compute_column_digest(list(column)) for name, column in self.to_table().items()}
        return storage.compute_fingerprint(self.checksum, self.model, self.skipped, cells, self.local_features is None)

    def select_labelled_rows(self) -> "Embeddings":
        """The rows that name an individual."""
        rows = np.flatnonzero(self.get_labelled_mask())
        if not len(rows):
            advice = "pass (vectors, labels)" if self.path == ARRAY_NAME else f"its {ITEMS_FILE} needs a label column"
            raise InputError(f"{self.path} has no labels: {advice}.")
        return self if len(rows) == len(self) else self.select_rows(rows)

    def select_rows(self, rows: np.ndarray) -> "Embeddings":
        items, vectors = self.select_items(rows), select_rows_lazily(self.vectors, rows)
        return Embeddings(**vars(items), vectors=vectors, path=self.path, manifest=self.manifest)


class UnsavedEmbeddings(Embeddings):
    """Arrays, or a subset. No directory holds exactly these rows, so they cannot stand for a path."""

    def __fspath__(self) -> str:
        raise InputError("These embeddings are only in memory, and a directory is needed here. Call save_embeddings.")


def _is_embeddings_source(value: object) -> bool:
    is_pair = isinstance(value, tuple) and len(value) == 2
    return isinstance(value, str | os.PathLike) or hasattr(value[0] if is_pair else value, "__array__")  # type: ignore[index]


EmbeddingsSource = Annotated[Any, _is_embeddings_source, "a path, Embeddings, an array, or a pair (vectors, labels)"]


def _format_cells(name: str, values: Any) -> list[str]:
    if np.ndim(values) != 1:
        raise InputError(f"{name} needs one value per row, not an array of shape {np.shape(values)}.")
    return format_values(values.tolist() if hasattr(values, "tolist") else values)


def has_compatible_local_features(first: Embeddings, second: Embeddings) -> bool:
    have_them = first.local_features is not None and second.local_features is not None
    return have_them and first.manifest.local == second.manifest.local


def require_same_model(first: Embeddings, *others: Embeddings) -> None:
    for each in (first, *others):
        if each.manifest.is_out_of_fold:
            raise InputError(
                f"Each fold of {each.path} is from another model. `evaluate` it alone, or use one fold's run."
            )
    for other in others:
        if other.vectors.shape[1] != first.vectors.shape[1]:
            raise InputError(
                f"{first.path} has vectors of width {first.vectors.shape[1]}, but {other.path} of width "
                f"{other.vectors.shape[1]}."
            )
    known = [each for each in (first, *others) if each.model]
    for other in known[1:]:
        if other.model != known[0].model:
            raise InputError(
                f"{known[0].path} and {other.path} were made by different models, so their vectors cannot be "
                "compared. Embed both with one run."
            )


def read_embeddings_manifest(directory: storage.PathLike, name: str = EMBEDDINGS_MANIFEST_FILE) -> EmbeddingsManifest:
    """Returns the manifest in today's form, or an empty one if the directory has none."""
    if not storage.exists(storage.join_path(directory, name)):
        return EmbeddingsManifest()
    return migrate_embeddings_manifest(
        read_manifest(directory, name, EMBEDDINGS_OUTPUT_KIND, EMBEDDINGS_FORMAT_VERSION)
    )


def is_gallery(directory: storage.PathLike) -> bool:
    """Whether the directory holds a gallery, of any format version."""
    if has_log(directory):
        return True
    manifest = read_embeddings_manifest(directory)
    return bool(manifest.gallery_version) or is_legacy_gallery(manifest, storage.list_directory(directory))


def get_committed_path(directory: storage.PathLike, name: str, manifest: EmbeddingsManifest) -> str:
    """A write that was cut short has left the files under their staged names."""
    return storage.join_path(directory, (manifest.staged or "") + name)


def _resolve_moved_paths(files: np.ndarray, before: str, now: str) -> np.ndarray:
    """Follows the images that have been moved or copied together with their embeddings."""
    if before == now or storage.is_remote(before) or storage.is_remote(now):
        return files

    @functools.cache
    def resolve_directory(directory: str) -> str:
        if not directory or storage.is_remote(directory):
            return directory
        beside = os.path.normpath(os.path.join(now, os.path.relpath(directory, before)))
        return beside if not os.path.isdir(directory) and os.path.isdir(beside) else directory

    split_paths = (os.path.split(path.decode()) for path in files["path"].tolist())
    return make_file_array(
        [storage.join_path(resolve_directory(directory), name) for directory, name in split_paths],
        files["box"].tolist(),
    )


def _validate_vectors(path: str, vectors: np.ndarray, ids: list[str], ids_source: str) -> np.ndarray:
    if vectors.ndim != 2 or vectors.dtype.kind not in "fiu" or not vectors.shape[1]:
        raise InputError(f"{path}: expected a row of numbers an image, not {vectors.dtype} of shape {vectors.shape}.")
    if len(vectors) != len(ids):
        raise InputError(f"{path} has {len(vectors):,} rows, but {ids_source} has {len(ids):,}.")
    faulty = [rows.start + row for rows in make_block_slices(vectors) for row in _find_non_finite_rows(vectors[rows])]
    if faulty:
        raise InputError(f"{path}: NaN or infinity in the vectors of{format_list([ids[row] for row in faulty])}")
    return np.asarray(vectors)


def _find_non_finite_rows(block: np.ndarray) -> list[int]:
    is_finite = np.isfinite(block)
    return [] if is_finite.all() else np.flatnonzero(~is_finite.all(axis=1)).tolist()


def compute_column_digest(cells: list[str]) -> str:
    return storage.compute_digest("\n".join(cells).encode())[:16]


def compute_boundary_digest(first: np.ndarray, last: np.ndarray) -> str:
    """Tells our vectors from another model's without reading them all. Reuse is decided by the whole checksum."""
    return storage.compute_digest(first[:BOUNDARY_ROW_COUNT].tobytes() + last[-BOUNDARY_ROW_COUNT:].tobytes())[:16]
