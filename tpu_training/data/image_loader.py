"""The one image loader, for training and embedding on any engine. It imports no framework and uses no randomness."""

import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tfrecords_tools.common.parallel import get_core_count, iter_in_background
from tfrecords_tools.images.boxes import WHOLE_IMAGE_CROP
from tfrecords_tools.records.reader import EncodedImage, ImageSet, ReadWindow
from tpu_training.data.pixel_cache import NOT_CACHED, PixelCache
from tpu_training.data.pixels import Resizer, crop_and_resize, resize_precisely
from tpu_training.models.preprocessing import Preprocessing

IMAGES_PER_TASK = 4
"""Starting a task holds the GIL, so each takes several images."""


class _PendingBatch(NamedTuple):
    pixels: np.ndarray
    rows: np.ndarray
    crops: Sequence[str]
    cache_slots: np.ndarray
    tasks: list[Future[None]]


@dataclass
class ImageLoader:
    """Decodes on one thread per core. The decoders, the resizing and the copies all release the GIL."""

    images: ImageSet
    preprocessing: Preprocessing
    crop: str = WHOLE_IMAGE_CROP
    """The crop source of `iter_batches`."""
    cache: PixelCache | None = None
    resize: Resizer = resize_precisely

    def iter_batches(self, requests: Iterable[np.ndarray], batch_size: int) -> Generator[np.ndarray, None, None]:
        return self.iter_window_batches(((rows, [self.crop] * len(rows)) for rows in requests), batch_size)

    def iter_window_batches(self, windows: Iterable[ReadWindow], batch_size: int) -> Generator[np.ndarray, None, None]:
        """Yields uint8 (batch_size, height, width, 3), in order. A window's last batch may be short."""
        core_count = get_core_count()
        batches_ahead = -(-2 * core_count * IMAGES_PER_TASK // batch_size)
        with (
            ThreadPoolExecutor(core_count) as pool,
            closing(iter_in_background(self._start_batches(windows, batch_size, pool), batches_ahead)) as batches,
        ):
            for batch in batches:
                for task in batch.tasks:
                    task.result()
                if self.cache:
                    for index in np.flatnonzero(batch.cache_slots == NOT_CACHED).tolist():
                        self.cache.add_image(int(batch.rows[index]), batch.crops[index], batch.pixels[index])
                yield batch.pixels

    def _start_batches(
        self, windows: Iterable[ReadWindow], batch_size: int, pool: ThreadPoolExecutor
    ) -> Generator[_PendingBatch, None, None]:
        planned, planned_ahead = itertools.tee((*window, self._find_cache_slots(*window)) for window in windows)
        uncached_windows = (
            (rows[slots == NOT_CACHED], list(itertools.compress(crops, slots == NOT_CACHED)))
            for rows, crops, slots in planned_ahead
        )
        for (rows, crops, slots), encoded in zip(planned, self.images.stream_windows(uncached_windows), strict=True):
            for start in range(0, len(rows), batch_size):
                span = slice(start, start + batch_size)
                pixels, tasks = self._start_batch(slots[span], encoded, pool)
                yield _PendingBatch(pixels, rows[span], crops[span], slots[span], tasks)

    def _find_cache_slots(self, rows: np.ndarray, crops: Sequence[str]) -> np.ndarray:
        return self.cache.find_slots(rows, crops) if self.cache else np.full(len(rows), NOT_CACHED)

    def _start_batch(
        self, slots: np.ndarray, encoded: Iterator[EncodedImage], pool: ThreadPoolExecutor
    ) -> tuple[np.ndarray, list[Future[None]]]:
        sources = [next(encoded) if slot == NOT_CACHED else slot for slot in slots.tolist()]
        pixels = np.empty((len(sources), *self.preprocessing.image_shape), np.uint8)
        spans = (slice(start, start + IMAGES_PER_TASK) for start in range(0, len(sources), IMAGES_PER_TASK))
        return pixels, [pool.submit(self._fill_pixels, pixels[span], sources[span]) for span in spans]

    def _fill_pixels(self, outputs: np.ndarray, sources: list[EncodedImage | int]) -> None:
        """A source is an encoded image, or its slot in the cache."""
        for output, source in zip(outputs, sources, strict=True):
            if isinstance(source, tuple):
                output[...] = crop_and_resize(*source, self.preprocessing, self.resize)
            else:
                assert self.cache
                output[...] = self.cache.read_slot(source)
