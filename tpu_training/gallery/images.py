"""Storing images in a gallery, and finding those that it already holds."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError, format_list
from tfrecords_tools.common.labels import normalize_label
from tfrecords_tools.common.messages import logger
from tfrecords_tools.common.parallel import map_in_threads
from tfrecords_tools.common.progress import track_progress
from tfrecords_tools.images.keys import get_key_digest, make_legacy_key
from tfrecords_tools.images.signatures import SIGNATURE_DTYPE, compute_image_digest
from tpu_training.formats.embeddings import Embeddings
from tpu_training.formats.gallery import files
from tpu_training.formats.gallery.state import GalleryImage, GalleryState
from tpu_training.formats.items import Items, get_path_and_box
from tpu_training.formats.manifests import VectorSettings
from tpu_training.search.local_features import LOCAL_FEATURE_BYTES

MAX_COPY_SIDE = 1024
"""In pixels. It exceeds the largest training size in use, and keeps a JPEG at about 300 kB."""


class StoredCopy(NamedTuple):
    name: str
    """Empty if the image could not be read."""
    key: str


def store_copies(directory: str, embeddings: Embeddings) -> list[StoredCopy]:
    """Copies each row's crop into the gallery, if its original still has the digest that was embedded."""
    from tpu_training.gallery.image_resolver import ImageResolver  # It loads pandas, which a rename does not need.

    resolver, keys = ImageResolver(embeddings), embeddings.get_keys()

    def store_copy(row: int) -> StoredCopy:
        crop = resolver.load_crop(row, MAX_COPY_SIDE)
        return StoredCopy(files.write_copy(directory, crop.content), crop.key) if crop else StoredCopy("", keys[row])

    copies = []
    with track_progress("copying images", len(keys)) as advance:
        for copy in map_in_threads(store_copy, range(len(keys))):
            copies.append(copy)
            advance(1)
    return copies


def warn_missing_copies(images: Iterable[GalleryImage], settings: VectorSettings | None) -> None:
    """Another tool's vectors never have images, so there is no warning unless the gallery knows its preprocessing."""
    missing = [image.path or image.id for image in images if not image.copy and not image.is_removed]
    if missing and settings and settings.image_size:
        logger.warning(
            f"{len(missing):,} images have no file with a matching digest, so the gallery has their "
            f"vectors but no copy. To store one, pass the originals to `gallery add`:{format_list(missing, 5)}"
        )


def store_segment(directory: str, embeddings: Embeddings, has_local: bool) -> str:
    """Stores the rows' arrays, and returns the segment's name. Missing local features are stored as no patches."""
    vectors, contents, local = embeddings.vectors, embeddings.signatures, embeddings.local_features
    if vectors[:0].dtype != np.float32:
        vectors = vectors[:].astype(np.float32)
    if contents is None:
        contents = np.zeros(len(vectors), SIGNATURE_DTYPE)
    if has_local and local is None:
        local = np.broadcast_to(np.uint8(0), (len(vectors), LOCAL_FEATURE_BYTES))
    return files.write_segment(directory, vectors, np.asarray(contents), local if has_local else None)


def build_images(embeddings: Embeddings, segment: str, copies: Sequence[StoredCopy]) -> list[GalleryImage]:
    """Returns an image for each row, in the order of `segment`."""
    images = []
    for row, (copy, split) in enumerate(zip(copies, embeddings.get_split_names(), strict=True)):
        path, box = get_path_and_box(embeddings, row)
        image = GalleryImage(embeddings.ids[row], copy.key, embeddings.labels[row], segment, row, copy=copy.name)
        columns = get_row_columns(embeddings, row)
        images.append(image._replace(path=path, box=list(box) if box else None, split=split, columns=columns))
    return images


def insert_or_restore(state: GalleryState, images: Sequence[tuple[int | None, GalleryImage]]) -> None:
    """Adds images, each paired with its tombstone's serial number if it has one. That keeps its id and metadata.

    Cameras reuse file names, so a new image whose id is taken gets a number in front of it.
    """
    taken_ids, last_serial = {image.id for image in state.images.values()}, max(state.images, default=0)
    for serial, image in images:
        state.removed_names.pop(normalize_label(image.label), None)
        if serial is not None:
            tombstone = state.images[serial]
            columns = {**image.columns, **tombstone.columns}
            state.images[serial] = image._replace(id=tombstone.id, source_id=tombstone.source_id, columns=columns)
            continue
        image_id, number = image.id, 1
        while image_id in taken_ids:
            number += 1
            image_id = f"{number}/{image.id}"
        taken_ids.add(image_id)
        last_serial += 1
        state.images[last_serial] = image._replace(id=image_id, source_id=image.id) if number > 1 else image


def get_row_columns(items: Items, row: int) -> dict[str, str]:
    return {name: cells[row] for name, cells in items.columns.items() if cells[row]}


def index_by_key(state: GalleryState) -> dict[str, int]:
    """Returns the serial number for each key. Migrated duplicates share a key; the first live one stands for them."""
    ordered = sorted(state.images.items(), key=lambda item: (item[1].is_removed, item[0]), reverse=True)
    return {image.key: serial for serial, image in ordered}


def find_serials(state: GalleryState, items: Items, keys: Sequence[str]) -> list[int | None]:
    """Returns each row's serial number in the gallery, tombstones included, or None for a new image."""
    serials_by_key, serials = index_by_key(state), []
    for row, key in enumerate(keys):
        serial = serials_by_key.get(key)
        if serial is None and items.signatures is not None:
            digest, box = items.signatures["digest"][row].decode(), get_path_and_box(items, row)[1]
            serial = serials_by_key.get(make_legacy_key(digest, box), serials_by_key.get(make_legacy_key(digest)))
        serials.append(serial)
    return serials


def select_distinct_rows(
    keys: Sequence[str], labels: Sequence[str], locations: Sequence[str], source: str
) -> list[int]:
    """Returns the first row of each key. One image under two labels is an error that names both `locations`."""
    first_rows: dict[str, int] = {}
    conflicts = [
        f"{locations[first]} ({labels[first]}) and {locations[row]} ({labels[row]})"
        for row, key in enumerate(keys)
        if labels[first := first_rows.setdefault(key, row)] != labels[row]
    ]
    if conflicts:
        raise InputError(f"{source} has one image under two names. Correct one of each pair:{format_list(conflicts)}")
    return list(first_rows.values())


def repair_copies(
    directory: str, state: GalleryState, originals: Embeddings, serials_by_row: Mapping[int, int | None]
) -> None:
    """Stores a copy from `originals` for each of those held images whose own copy is absent or damaged."""
    serials = {
        row: serial
        for row, serial in serials_by_row.items()
        if serial is not None and files.read_copy(directory, state.images[serial].copy) is None
    }
    copies = store_copies(directory, originals.select_rows(np.array(list(serials)))) if serials else []
    repaired = {serial: copy for serial, copy in zip(serials.values(), copies, strict=True) if copy.name}
    for serial, copy in repaired.items():
        state.update_image(serial, copy=copy.name, key=copy.key)
    if repaired:
        logger.info(f"Stored a new copy of {len(repaired):,} images that had none, or a damaged one.")


def is_original_present(image: GalleryImage) -> bool:
    try:
        return compute_image_digest(storage.read_bytes(image.path)) == get_key_digest(image.key)
    except OSError:
        return False
