"""Finds the image behind a row of embeddings, and verifies it by its digest."""

import functools
import io
import os
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError, format_list
from tfrecords_tools.common.messages import logger
from tfrecords_tools.images.boxes import WHOLE_IMAGE_CROP, Box
from tfrecords_tools.images.decoding import extract_crop, prepare_image
from tfrecords_tools.images.keys import get_key_digest, is_exact_key, make_image_key
from tfrecords_tools.images.signatures import compute_image_digest
from tfrecords_tools.records.reader import NO_BOX, Records
from tfrecords_tools.records.shards import compute_item_digest
from tfrecords_tools.sources.file_dataset import ImageFileDataset, find_moved_records, open_images
from tfrecords_tools.sources.items import ImageIdentity, ImageSource, SourceItem
from tpu_training.formats.embeddings import Embeddings
from tpu_training.formats.gallery.files import get_copy_digest, is_copy_path
from tpu_training.formats.items import get_path_and_box

FULL_BOX: Box = (0, 0, 1, 1)
MISSING_IMAGE_ADVICE = "Pass their directory to `gallery add`, or leave them out with --skip-bad"


class Crop(NamedTuple):
    content: bytes
    """A JPEG or PNG file."""
    key: str
    """The row's key, made exact where the original allows that."""


class ImageResolver:
    """Looks in the gallery's copies, the original files, and the records or directory that were embedded.

    Embeddings of format version 1 hold no digests. Their images are found by id, and only if `allow_unverified`.
    """

    def __init__(self, embeddings: Embeddings, allow_unverified: bool = False) -> None:
        self._embeddings, self._crop = embeddings, embeddings.manifest.crop_name
        self._trusts_ids = allow_unverified and embeddings.signatures is None

    def load_crop(self, row: int, max_side: int | None) -> Crop | None:
        """Returns the image cut to its box, at most `max_side` pixels a side. None if it is missing or has changed."""
        return self._load_from_file(row, *get_path_and_box(self._embeddings, row), max_side) or self._load_from_source(
            row, max_side
        )

    def load_thumbnail(self, row: int, side: int) -> Image.Image | None:
        crop = self.load_crop(row, 2 * side)
        if crop is None:
            return None
        image = Image.open(io.BytesIO(crop.content)).convert("RGB")
        image.thumbnail((side, side))
        return image

    def build_source(self, temporary_directory: str, skip_bad: bool = False) -> ImageSource:
        """Returns all crops as a source of image files, which are verified again as they are read.

        A crop that has no file of its own is written into `temporary_directory`.
        """
        embeddings = self._embeddings
        items = [self._build_item(row, temporary_directory) for row in range(len(embeddings))]
        missing = [
            get_path_and_box(embeddings, row)[0] or embeddings.ids[row] for row, item in enumerate(items) if not item
        ]
        message = f"{embeddings.path}: {len(missing):,} images are missing or have changed"
        if missing and (not skip_bad or len(missing) == len(items)):
            raise InputError(f"{message}. {MISSING_IMAGE_ADVICE}:{format_list(missing)}")
        if missing:
            logger.warning(f"{message}, and are skipped:{format_list(missing)}")
        rows = [row for row, item in enumerate(items) if item]
        columns = embeddings.select_items(np.array(rows)).columns
        return ImageSource(
            embeddings.path, list(filter(None, items)), columns, [] if self._crop == WHOLE_IMAGE_CROP else [self._crop]
        )

    def _build_item(self, row: int, temporary_directory: str) -> SourceItem | None:
        embeddings, key, (path, box) = self._embeddings, self._keys[row], get_path_and_box(self._embeddings, row)
        if is_copy_path(path) and storage.exists(path):
            file_digest = get_copy_digest(storage.get_base_name(path))
        elif not box and is_exact_key(key) and not embeddings.gallery_version and path and storage.exists(path):
            file_digest = get_key_digest(key)
        elif crop := self.load_crop(row, None):
            path, file_digest = os.path.join(temporary_directory, str(row)), compute_image_digest(crop.content)
            storage.write_bytes(path, crop.content)
        else:
            return None
        digest = file_digest if embeddings.signatures is None else embeddings.signatures["digest"][row].decode()
        # The file is the crop, so training sees the same pixels under either crop source.
        boxes = None if self._crop == WHOLE_IMAGE_CROP else {self._crop: FULL_BOX}
        identity = ImageIdentity(file_digest, digest, key)
        return SourceItem(
            embeddings.ids[row], embeddings.labels[row], path, storage.get_file_version(path), 0, boxes, False, identity
        )

    def _load_from_file(self, row: int, path: str, box: Box | None, max_side: int | None) -> Crop | None:
        key, boxes = self._keys[row], box and {self._crop: box}
        with suppress(OSError, InputError):
            content = storage.read_bytes(path)
            file_digest = compute_image_digest(content)
            is_copy = is_copy_path(path) and file_digest == get_copy_digest(storage.get_base_name(path))
            is_original = get_key_digest(key) == file_digest
            if box and not is_original:  # A legacy key may hold the digest of one of several animals in a file.
                is_original = get_key_digest(key) == compute_item_digest(
                    SourceItem("", "", "", "", 0, boxes, True), content
                )
            if is_copy or is_original or self._trusts_ids:
                prepared = prepare_image(content, boxes, max_side)
                if is_original:
                    key = make_image_key(file_digest, prepared.source_boxes.get(self._crop))
                if key == self._keys[row] or not is_exact_key(self._keys[row]):
                    return Crop(extract_crop(prepared, self._crop), key)
        return None

    def _load_from_source(self, row: int, max_side: int | None) -> Crop | None:
        images, ids, source_keys = self._source
        (source_row,) = ids.get_indexer([self._embeddings.ids[row]])
        if images is None or source_row < 0:
            return None
        if isinstance(images, ImageFileDataset):  # Its boxes are not known.
            path = images.source.items[source_row].path
            return self._load_from_file(row, path, None, max_side) if self._crop == WHOLE_IMAGE_CROP else None
        key, source_key = self._keys[row], source_keys[source_row]
        if is_exact_key(key) and is_exact_key(source_key):
            is_match = key == source_key
        else:
            contents = self._embeddings.signatures
            digest = get_key_digest(key) if contents is None else contents["digest"][row].decode()
            is_match = self._trusts_ids or digest == images.items["digest"].iloc[source_row]
        if not is_match:
            return None
        ((content, box),) = images.read_images(np.array([source_row]), [self._crop])
        path, computed_box = get_path_and_box(self._embeddings, row)  # A box without a path is of the stored image.
        crop_box = computed_box if computed_box and not path else None if box == NO_BOX else box
        prepared = prepare_image(content, crop_box and {self._crop: crop_box}, max_side)
        return Crop(extract_crop(prepared, self._crop), source_key if is_exact_key(source_key) else key)

    @functools.cached_property
    def _keys(self) -> list[str]:
        return self._embeddings.get_keys()

    @functools.cached_property
    def _source(self) -> tuple[Records | ImageFileDataset | None, pd.Index, list[str]]:
        """What was embedded, its ids and, for records, its keys."""
        source = self._embeddings.manifest.source
        source = source and find_moved_records(source, self._embeddings.path)
        try:
            images = open_images(source) if source and storage.exists(source) else None
        except InputError:
            images = None
        keys = images.get_keys(self._crop) if isinstance(images, Records) else []
        return images, pd.Index(images.items["id"] if images else []), keys
