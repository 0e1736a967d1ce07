"""The immutable files that a gallery's log names: segments of vectors, and copies of the images."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.messages import logger
from tfrecords_tools.common.parallel import map_in_threads
from tfrecords_tools.images.decoding import PNG_SIGNATURE
from tfrecords_tools.images.signatures import compute_image_digest
from tpu_training.formats.arrays import iterate_bytes, map_array, save_array
from tpu_training.formats.gallery.state import GalleryImage
from tpu_training.formats.rows import concatenate_lazily, select_rows_lazily

SEGMENT_DIRECTORY, IMAGE_DIRECTORY = "segments", "images"
VECTORS_ARRAY, SIGNATURES_ARRAY, LOCAL_FEATURES_ARRAY = SEGMENT_ARRAYS = "vectors", "contents", "local"
CHECKSUM_LENGTH = 16
_COPY_PATH_PATTERN = re.compile(rf"{IMAGE_DIRECTORY}[/\\]([0-9a-f]{{2}})[/\\]\1[0-9a-f]{{22}}\.(jpg|png)$")


def write_segment(directory: str, vectors: np.ndarray, contents: np.ndarray, local: np.ndarray | None) -> str:
    """Stores one batch of images' arrays, each with a row an image, and returns the segment's name.

    The name joins the arrays' checksums, so two writers never store different data under one name.
    """
    arrays = {
        VECTORS_ARRAY: vectors,
        SIGNATURES_ARRAY: contents,
        **({} if local is None else {LOCAL_FEATURES_ARRAY: local}),
    }
    segment = "-".join(map(_compute_checksum, arrays.values()))
    for name, array in arrays.items():
        save_array(get_segment_path(directory, segment, name), array)
    return segment


def get_segment_path(directory: str, segment: str, array_name: str) -> str:
    return storage.join_path(directory, SEGMENT_DIRECTORY, f"{segment}-{array_name}.npy")


def read_rows(directory: str, images: Sequence[GalleryImage], array_name: str) -> np.ndarray:
    """Returns one of the `SEGMENT_ARRAYS`, with a row for each of `images`. A large 2-D result is read lazily."""
    segments = list(dict.fromkeys(image.segment for image in images))
    arrays = [_read_segment_array(directory, segment, array_name) for segment in segments]
    offsets = dict(zip(segments, np.cumsum([0, *map(len, arrays)]).tolist(), strict=False))
    rows = np.array([offsets[image.segment] + image.row for image in images])
    if len(arrays) == 1 and np.array_equal(rows, np.arange(len(arrays[0]))):
        return arrays[0]
    return (
        np.concatenate(arrays)[rows]
        if array_name == SIGNATURES_ARRAY
        else select_rows_lazily(concatenate_lazily(arrays), rows)
    )


def write_copy(directory: str, content: bytes) -> str:
    """Stores a JPEG or PNG under its own digest, and returns the file's name."""
    name = compute_image_digest(content) + (".png" if content.startswith(PNG_SIGNATURE) else ".jpg")
    storage.write_bytes(get_copy_path(directory, name), content)
    return name


def read_copy(directory: str, name: str) -> bytes | None:
    """Returns None if `name` is empty, or the copy is missing or damaged."""
    try:
        content = storage.read_bytes(get_copy_path(directory, name)) if name else b""
    except FileNotFoundError:
        return None
    return content if compute_image_digest(content) == get_copy_digest(name) else None


def get_copy_path(directory: str, name: str) -> str:
    return f"{directory}/{IMAGE_DIRECTORY}/{name[:2]}/{name}"  # `storage.join` is slow for 20,000 images.


def get_copy_digest(name: str) -> str:
    return name.partition(".")[0]


def is_copy_path(path: str) -> bool:
    return bool(_COPY_PATH_PATTERN.search(path))


def copy_files(source_directory: str, target_directory: str, images: Iterable[GalleryImage]) -> None:
    """Copies the segments and image copies that `images` need into another gallery, and verifies them."""
    segments, copy_names = set(), set()
    for image in images:
        segments.add(image.segment)
        copy_names.add(image.copy)
    for segment in segments:
        for array_name in SEGMENT_ARRAYS[: len(segment.split("-"))]:
            array = _read_segment_array(source_directory, segment, array_name)
            save_array(get_segment_path(target_directory, segment, array_name), array)

    def copy_image(name: str) -> bool:
        content = read_copy(source_directory, name)
        return content is not None and bool(write_copy(target_directory, content))

    names = sorted(copy_names - {""})
    if failed_count := list(map_in_threads(copy_image, names)).count(False):
        logger.warning(
            f"{source_directory}: {failed_count:,} image copies are missing or damaged. `gallery add` repairs them."
        )


def _read_segment_array(directory: str, segment: str, array_name: str) -> np.ndarray:
    path = get_segment_path(directory, segment, array_name)
    try:
        array = np.asarray(map_array(path))
    except FileNotFoundError:
        raise InputError(f"The gallery's file {path} is missing. Restore it from a backup.") from None
    # Local features are too large to read on every open. Their length is checked as they are mapped.
    if (
        array_name != LOCAL_FEATURES_ARRAY
        and _compute_checksum(array) != segment.split("-")[SEGMENT_ARRAYS.index(array_name)]
    ):
        raise InputError(f"The gallery's file {path} fails its checksum. Restore it from a backup.")
    return array


def _compute_checksum(array: np.ndarray) -> str:
    return storage.compute_chunked_digest(iterate_bytes(array))[:CHECKSUM_LENGTH]
