"""Writing an embeddings directory, whole or not at all. A gallery is never written this way."""

import dataclasses
import hashlib
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tfrecords_tools.common import storage
from tfrecords_tools.common.arguments import check_argument_types
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.outputs import OwnershipCheck, lock_output_directory, reject_input_overlap
from tfrecords_tools.common.tables import write_table
from tpu_training.formats import embeddings as stored
from tpu_training.formats.arrays import write_array, write_header
from tpu_training.formats.embeddings import (
    BOUNDARY_ROW_COUNT,
    EMBEDDINGS_MANIFEST_FILE,
    IMAGE_KEYS_FILE,
    IMAGE_PATHS_FILE,
    ITEMS_FILE,
    LOCAL_FEATURES_FILE,
    SIGNATURES_FILE,
    VECTORS_FILE,
    Embeddings,
)
from tpu_training.formats.items import Items
from tpu_training.formats.manifests import EMBEDDINGS_FORMAT_VERSION, EmbeddingsManifest, VectorSettings
from tpu_training.formats.rows import make_block_slices

OPTIONAL_FILES = (SIGNATURES_FILE, IMAGE_PATHS_FILE, IMAGE_KEYS_FILE, LOCAL_FEATURES_FILE)
TEMPORARY_NAME_PATTERN = re.compile(r"staged-[0-9a-f]{32}-\w+\.(npy|csv)|part-[0-9a-f]{16}-\d{9}(-local)?\.np[yz]")


def load_if_up_to_date(directory: storage.PathLike, made_from: str) -> Embeddings | None:
    """What is in `directory`, if it was made from the same inputs and settings and is still whole."""
    try:
        if stored.read_embeddings_manifest(directory).made_from != made_from:
            return None
        embeddings = Embeddings.open(directory)
    except InputError:
        return None
    return embeddings if embeddings.input_fingerprint == made_from else None


def write_embeddings(
    directory: storage.PathLike, items: Items, parts: Iterable[np.ndarray], **fields: Any
) -> Embeddings:
    """`fields` are those of `EmbeddingsManifest`."""
    with open_embeddings_writer(directory, EmbeddingsManifest(**fields)) as writer:
        writer.write_files(items, parts)
    return Embeddings.open(directory)


@check_argument_types
def save_embeddings(embeddings: Embeddings, out: storage.PathLike) -> Embeddings:
    """Writes arrays or a subset to the embeddings directory `out`."""
    reject_input_overlap(out, [] if embeddings.path == stored.ARRAY_NAME else [embeddings.path])
    settings = {each.name: getattr(embeddings.manifest, each.name) for each in dataclasses.fields(VectorSettings)}
    return write_embeddings(out, embeddings, iterate_vector_blocks(embeddings), **settings)


@contextmanager
def open_embeddings_writer(directory: storage.PathLike, manifest: EmbeddingsManifest) -> Iterator["EmbeddingsWriter"]:
    """`manifest` says how the vectors are made. The writer adds what describes the files."""
    reject_gallery_output(directory)
    with lock_output_directory(directory, stored.EMBEDDINGS_OUTPUT_KIND) as check_owner:
        reject_gallery_output(directory)  # Again, as one may have been created before the lock was taken.
        yield EmbeddingsWriter(storage.to_absolute_path(directory), manifest, check_owner)


def reject_gallery_output(directory: storage.PathLike) -> None:
    if stored.is_gallery(directory):
        raise InputError(
            f"{directory} is a gallery, which this command would replace. Choose another --out, or change the "
            "gallery with `gallery add` or `gallery refresh`."
        )


def iterate_vector_blocks(embeddings: Embeddings) -> Iterator[np.ndarray]:
    return (embeddings.vectors[rows] for rows in make_block_slices(embeddings.vectors))


@dataclass
class EmbeddingsWriter:
    directory: str
    manifest: EmbeddingsManifest
    check_owner: OwnershipCheck

    def write_files(self, items: Items, parts: Iterable[np.ndarray]) -> None:
        """The files are staged and committed by the manifest, so a kill never pairs a new one with an old one."""
        prefix = f"staged-{uuid.uuid4().hex}-"
        checksum, ends = _write_vectors(self._get_path(prefix + VECTORS_FILE), len(items), parts)
        write_table(self._get_path(prefix + ITEMS_FILE), items.to_table())
        optional_arrays = zip(
            OPTIONAL_FILES, (items.signatures, items.files, items.keys, items.local_features), strict=True
        )
        arrays = {name: array for name, array in optional_arrays if array is not None}
        for name, array in arrays.items():
            with storage.open_output_stream(self._get_path(prefix + name)) as file:
                write_array(file, array)
        manifest = replace(
            self.manifest,
            format_version=EMBEDDINGS_FORMAT_VERSION,
            checksum=checksum,
            ends=ends,
            order=stored.compute_column_digest(items.ids),
            split_column=items.split_column,
            has_contents=SIGNATURES_FILE in arrays,
            has_files=IMAGE_PATHS_FILE in arrays,
            has_keys=IMAGE_KEYS_FILE in arrays,
            local=self.manifest.local if LOCAL_FEATURES_FILE in arrays else None,
            written_at=self.directory,
            is_replacement=storage.exists(self._get_path(VECTORS_FILE)),
        )
        self._commit_staged_files(manifest, prefix, [VECTORS_FILE, ITEMS_FILE, *arrays])

    def _commit_staged_files(self, manifest: EmbeddingsManifest, prefix: str, names: list[str]) -> None:
        """A bucket has no lock, so the owner is checked before each step that could harm a newer writer's files."""
        existing_names = storage.list_directory(self.directory)  # Before the check, so it lists no newer writer's file.
        self.check_owner()
        storage.write_json(self._get_path(EMBEDDINGS_MANIFEST_FILE), replace(manifest, staged=prefix).to_dict())
        for name in names:
            self.check_owner()
            storage.copy_file(self._get_path(prefix + name), self._get_path(name))
        self.check_owner()
        storage.write_json(self._get_path(EMBEDDINGS_MANIFEST_FILE), manifest.to_dict())
        outdated = set(OPTIONAL_FILES) - set(names)
        for name in existing_names:
            if name in outdated or TEMPORARY_NAME_PATTERN.fullmatch(name):
                storage.remove_file(self._get_path(name))

    def _get_path(self, name: str) -> str:
        return storage.join_path(self.directory, name)


def _write_vectors(path: str, count: int, parts: Iterable[np.ndarray]) -> tuple[str, str]:
    """Returns the manifest's `checksum` and `ends`."""
    hashed = hashlib.sha256()
    with storage.open_output_stream(path) as file:
        for number, part in enumerate(parts):
            block = np.ascontiguousarray(part, "<f4")
            if not number:
                write_header(file, block.dtype, (count, block.shape[1]))
                first = last = block[:0]
            file.write(block.reshape(-1).view(np.uint8).data)
            hashed.update(block.data)
            first, last = (
                np.vstack([first, block[:BOUNDARY_ROW_COUNT]])[:BOUNDARY_ROW_COUNT],
                np.vstack([last, block[-BOUNDARY_ROW_COUNT:]])[-BOUNDARY_ROW_COUNT:],
            )
    return hashed.hexdigest(), stored.compute_boundary_digest(first, last)
