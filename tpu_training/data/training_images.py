"""Training batches of images: canvases, and the random parameters that the compiled step augments them with."""

from collections import deque
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from tfrecords_tools.common.parallel import map_in_threads
from tfrecords_tools.records.reader import ImageSet, ReadWindow
from tpu_training.config import TrainConfig
from tpu_training.data.augment import (
    Augmentation,
    apply_custom_augmentation,
    compute_augmentation_parameters,
    make_canvas,
)
from tpu_training.data.image_loader import ImageLoader
from tpu_training.data.loader import TrainingRequest
from tpu_training.data.pixel_cache import PixelCache
from tpu_training.data.pixels import resize_precisely, resize_quickly
from tpu_training.data.warp import augment_images
from tpu_training.engines.base import Arrays
from tpu_training.models.preprocessing import Preprocessing


@dataclass
class TrainingImageLoader:
    images: ImageSet
    preprocessing: Preprocessing
    """Of the network's input."""
    config: TrainConfig
    custom_augmentation: Augmentation | None = None
    """It follows the built-in augmentation, which then has to run on the host."""
    cache: PixelCache | None = None

    def iter_training_batches(
        self, requests: Iterable[TrainingRequest], batch_size: int
    ) -> Generator[Arrays, None, None]:
        canvas = make_canvas(self.preprocessing, self.config.augment)
        # A canvas of the input's size is not scaled again, so it must equal the pixels of inference.
        resize = resize_precisely if canvas == self.preprocessing else resize_quickly
        loader = ImageLoader(self.images, canvas, cache=self.cache, resize=resize)
        samples_by_batch: deque[np.ndarray] = deque()

        def make_window(request: TrainingRequest) -> ReadWindow:  # On the loader's thread.
            samples_by_batch.extend(np.split(request.uniform_samples, len(request.rows) // batch_size))
            return request.rows, self.select_crop_sources(request.uniform_samples[:, 0])

        with closing(loader.iter_window_batches(map(make_window, requests), batch_size)) as canvas_batches:
            for canvases in canvas_batches:
                uniform_samples = samples_by_batch.popleft()
                batch = compute_augmentation_parameters(uniform_samples, self.config.augment, self.preprocessing)
                batch["inputs"] = canvases
                yield self._augment_on_host(batch, uniform_samples) if self.custom_augmentation else batch

    def select_crop_sources(self, uniform_samples: np.ndarray) -> list[str]:
        names = self.config.training_crops
        limits = np.cumsum([self.config.crops.get(name, 1) for name in names])
        return [names[index] for index in np.searchsorted(limits, uniform_samples * limits[-1], side="right")]

    def _augment_on_host(self, batch: Arrays, uniform_samples: np.ndarray) -> Arrays:
        def augment_image(row: int) -> np.ndarray:
            assert self.custom_augmentation
            (pixels,) = augment_images(np, {name: values[row, None] for name, values in batch.items()}).astype(np.uint8)
            # Seeded by the row's own samples, so that a resumed run repeats it.
            random = np.random.default_rng(uniform_samples[row].view(np.uint64))
            return apply_custom_augmentation(self.custom_augmentation, pixels, random)

        return {"inputs": np.stack(list(map_in_threads(augment_image, range(len(uniform_samples)))))}
