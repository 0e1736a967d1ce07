"""A training job's image loaders: the size of each epoch, and which decoded images are cached."""

import math
from dataclasses import dataclass, field

from tfrecords_tools.records.reader import ImageSet
from tpu_training.config import TrainConfig
from tpu_training.data.augment import Augmentation, make_canvas
from tpu_training.data.image_loader import ImageLoader
from tpu_training.data.pixel_cache import PixelCache, create_pixel_cache
from tpu_training.data.training_images import TrainingImageLoader
from tpu_training.models.preprocessing import Preprocessing


@dataclass
class ImageInputs:
    images: ImageSet
    config: TrainConfig
    custom_augmentation: Augmentation | None = None
    _caches: dict[str, tuple[Preprocessing, PixelCache | None]] = field(default_factory=dict, init=False)
    """By kind. Each holds the images of one size, the latest."""

    def make_training_loader(self, epoch: int) -> TrainingImageLoader:
        config, preprocessing = self.config, self._make_preprocessing(epoch)
        canvas = make_canvas(preprocessing, config.augment)
        cache = self._get_cache("canvases", canvas, config.training_crops) if config.epochs > 1 else None
        return TrainingImageLoader(self.images, preprocessing, config, self.custom_augmentation, cache)

    def make_loader(self, epoch: int) -> ImageLoader:
        """Without augmentation. Its cache gets the part of the budget that the canvases leave."""
        config, preprocessing = self.config, self._make_preprocessing(epoch)
        canvas_count = len(config.training_crops) * len(self.images.items)
        canvas_bytes = canvas_count * math.prod(make_canvas(preprocessing, config.augment).image_shape)
        cache = self._get_cache("inputs", preprocessing, [config.main_crop], canvas_bytes)
        return ImageLoader(self.images, preprocessing, config.main_crop, cache)

    def close(self) -> None:
        self._caches.clear()

    def _make_preprocessing(self, epoch: int) -> Preprocessing:
        from tpu_training.models.networks import make_preprocessing, require_min_image_size

        config, sizes = self.config, [*self.config.early_image_sizes, self.config.image_size]
        # Counted from the end, so that the last epoch always has the final size.
        sizes_left = (config.epochs - 1 - epoch) * len(sizes) // max(1, config.epochs)
        preprocessing = make_preprocessing(config, sizes[-1 - sizes_left])
        require_min_image_size(config, preprocessing)
        return preprocessing

    def _get_cache(
        self, kind: str, size: Preprocessing, crops: list[str], reserved_bytes: int = 0
    ) -> PixelCache | None:
        if kind not in self._caches or self._caches[kind][0] != size:
            row_count, max_bytes = len(self.images.items), self.config.image_cache_gib * 2**30
            self._caches[kind] = size, create_pixel_cache(crops, row_count, size.image_shape, max_bytes, reserved_bytes)
        return self._caches[kind][1]
