"""Image files read in place, with the same images that records would hold."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tfrecords_tools.common import storage
from tfrecords_tools.common.columns import EXIF_COLUMNS
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.messages import logger
from tfrecords_tools.common.tables import TableSource, is_data_frame
from tfrecords_tools.images.signatures import SIGNATURE_DTYPE, make_signatures
from tfrecords_tools.records.reader import (
    COLUMN_PREFIX,
    NO_BOX,
    RECORDS_MANIFEST_FILE,
    WHOLE_IMAGE_CROP,
    EncodedImage,
    ReadWindow,
    Records,
)
from tfrecords_tools.records.shards import LOAD_BATCH_SIZE, compute_source_fingerprint, load_images
from tfrecords_tools.records.writer import format_image_errors
from tfrecords_tools.sources.items import ImageSource
from tfrecords_tools.sources.options import SourceOptions
from tfrecords_tools.sources.reading import read_source

MAX_RELOCATION_DEPTH = 3
"""As between a pipeline's records/SET and its embeddings/MODEL/SET."""


class ImageFileDataset:
    """An `ImageSet` over a source's own files."""

    def __init__(self, source: ImageSource, skip_bad: bool = False) -> None:
        self.source, self.path = source, source.name
        self.skipped: list[str] = []
        if skip_bad and (problems := self._find_image_errors()) and len(problems) < len(source.items):
            logger.warning(f"{format_image_errors(source, problems)}\nThey are skipped.")
            self.skipped = list(problems)
            source.filter_rows([row for row, item in enumerate(source.items) if item.id not in problems])
        self.items = pd.DataFrame(
            [(item.id, item.label, row) for row, item in enumerate(source.items)], columns=["id", "label", "position"]
        )
        for name, cells in source.columns.items():
            self.items[COLUMN_PREFIX + name] = cells
        names = [(item.id, item.label, item.boxes) for item in source.items]
        self.fingerprint = storage.compute_fingerprint(names, source.columns, compute_source_fingerprint(source.items))
        self._signatures = np.zeros(len(source.items), SIGNATURE_DTYPE)
        self._exif = np.full(len(source.items), {}, object)
        self._keys = np.full(len(source.items), {}, object)

    def read_images(self, rows: np.ndarray, crops: Sequence[str]) -> Iterator[EncodedImage]:
        results = load_images([self.source.items[row] for row in rows], None)
        loaded = [result for result in results if not isinstance(result, InputError)]
        if len(loaded) < len(results):
            advice = "Fix them, or pass --skip-bad."
            raise InputError(f"{format_image_errors(self.source, self._find_image_errors())}\n{advice}")
        images, digests, keys = zip(*loaded, strict=True)
        self._signatures[rows] = make_signatures(digests, [image.thumbnail for image in images])
        self._exif[rows], self._keys[rows] = [image.exif for image in images], keys
        return ((image.content, image.boxes.get(crop, NO_BOX)) for image, crop in zip(images, crops, strict=True))

    def get_box_counts(self) -> dict[str, int]:
        return {name: sum(name in (item.boxes or ()) for item in self.source.items) for name in self.source.box_names}

    def stream_windows(self, windows: Iterable[ReadWindow]) -> Iterator[Iterator[EncodedImage]]:
        return itertools.starmap(self.read_images, windows)

    def load_signatures(self) -> np.ndarray:
        """Reads only the files that have not been read yet."""
        unread = np.flatnonzero(self._signatures["digest"] == b"")
        for start in range(0, len(unread), LOAD_BATCH_SIZE):
            rows = unread[start : start + LOAD_BATCH_SIZE]
            self.read_images(rows, [WHOLE_IMAGE_CROP] * len(rows))
        for name in EXIF_COLUMNS:
            cells = [exif.get(name, "") for exif in self._exif]
            if any(cells) and name not in self.source.columns:
                self.items[COLUMN_PREFIX + name] = cells
        return self._signatures

    def get_keys(self, crop: str) -> list[str]:
        """Returns each image's key under the crop source `crop`."""
        self.load_signatures()
        return [keys.get(crop, keys[WHOLE_IMAGE_CROP]) for keys in self._keys]

    def _find_image_errors(self) -> dict[str, str]:
        problems = {}
        for start in range(0, len(self.source.items), LOAD_BATCH_SIZE):
            items = self.source.items[start : start + LOAD_BATCH_SIZE]
            results = zip(items, load_images(items, None), strict=True)
            problems.update({item.id: str(result) for item, result in results if isinstance(result, InputError)})
        return problems


def find_moved_records(path: str, near: str) -> str:
    """Returns the new path of records that were moved together with the directory `near`, or else `path`."""
    if storage.exists(path):
        return path
    last_names = path.replace("\\", "/").split("/")[-MAX_RELOCATION_DEPTH:]
    for _ in range(MAX_RELOCATION_DEPTH):
        near = storage.get_parent_directory(near)
        for start in range(len(last_names)):
            candidate = storage.join_path(near, *last_names[start:])
            if storage.exists(storage.join_path(candidate, RECORDS_MANIFEST_FILE)):
                return candidate
    return path


def open_images(source: TableSource, skip_bad: bool = False, **options: Any) -> Records | ImageFileDataset:
    """Records, or else a directory or table of image files, read under these `SourceOptions`."""
    if is_data_frame(source) or not storage.exists(storage.join_path(source, RECORDS_MANIFEST_FILE)):
        return ImageFileDataset(read_source(source, **options), skip_bad)
    SourceOptions.from_keywords(options).reject_options("records, which have been read already")
    return Records.open(source)
