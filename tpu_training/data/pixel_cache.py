"""Decoded images in a memory-mapped temporary file, so that only the first epoch decodes."""

import math
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from typing import IO

import numpy as np

from tfrecords_tools.common.messages import logger
from tpu_training.engines.cache import get_cache_directory

MAX_FREE_DISK_FRACTION = 0.5
NOT_CACHED = -1


class PixelCache:
    """Holds each (crop source, row) at most once, in the order of arrival. One thread at a time may add to it."""

    def __init__(self, file: IO[bytes], crops: Sequence[str], row_count: int, image_shape: tuple[int, ...]) -> None:
        self._file, self._crop_indices = file, {crop: index for index, crop in enumerate(crops)}
        self._slots = np.full((len(crops), row_count), NOT_CACHED, np.int32)
        self._used_slot_count, self._is_writable = 0, True
        file.truncate(self._slots.size * math.prod(image_shape))
        self._pixels = np.memmap(file, np.uint8, "r", shape=(self._slots.size, *image_shape))
        weakref.finalize(self, file.close)

    def find_slots(self, rows: np.ndarray, crops: Sequence[str]) -> np.ndarray:
        """Each image's slot, or `NOT_CACHED`."""
        return self._slots[[self._crop_indices[crop] for crop in crops], rows]

    def read_slot(self, slot: int) -> np.ndarray:
        return self._pixels[slot]

    def add_image(self, row: int, crop: str, pixels: np.ndarray) -> None:
        key = self._crop_indices[crop], row
        if self._slots[key] != NOT_CACHED or not self._is_writable:
            return
        try:  # Not through the mapping, where a full disk would end the process with SIGBUS.
            self._file.seek(self._used_slot_count * pixels.nbytes)
            self._is_writable = self._file.write(pixels.data) == pixels.nbytes
        except OSError:
            self._is_writable = False
        if self._is_writable:
            self._slots[key] = self._used_slot_count
            self._used_slot_count += 1


def create_pixel_cache(
    crops: Sequence[str], row_count: int, image_shape: tuple[int, ...], max_bytes: float, reserved_bytes: int = 0
) -> PixelCache | None:
    """Returns None if the images and `reserved_bytes` exceed `max_bytes` or half of the free disk space."""
    byte_count, directory = len(crops) * row_count * math.prod(image_shape), get_cache_directory("pixels")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        if byte_count + reserved_bytes > min(max_bytes, MAX_FREE_DISK_FRACTION * shutil.disk_usage(directory).free):
            return None
        # The file has no name, so that it is private and disappears even if the process is killed.
        return PixelCache(tempfile.TemporaryFile(buffering=0, dir=directory), crops, row_count, image_shape)
    except OSError as error:
        logger.warning(f"Images are decoded in every epoch, because {directory} cannot be written: {error.strerror}.")
        return None
