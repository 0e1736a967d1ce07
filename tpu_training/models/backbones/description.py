"""All that the rest of the package needs to know of a backbone."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tpu_training.engines.quiet_keras import keras
from tpu_training.engines.replicas import Tensor
from tpu_training.models.pooling import GeM

PixelStatistics = tuple[tuple[float, ...], tuple[float, ...]]
"""The mean and deviation of each colour, on a scale of 0 to 1."""
IMAGENET_PIXEL_STATISTICS: PixelStatistics = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
CENTRED_PIXEL_STATISTICS: PixelStatistics = ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
RAW_PIXEL_STATISTICS: PixelStatistics = ((0.0, 0.0, 0.0), (1 / 255, 1 / 255, 1 / 255))
"""Leaves pixels in 0–255, as `keras.applications` takes them."""

BlockFunction = Callable[[Tensor], Tensor]
"""A Keras layer or model, or a function that applies layers to its input."""


class BuildOptions(NamedTuple):
    dtype: str
    """A Keras dtype policy, such as `mixed_bfloat16`."""
    drop_path: float = 0.0

    def compute_drop_path_rate(self, block: int, depth: int) -> float:
        """It grows from none in the first block to `drop_path` in the last."""
        return self.drop_path * block / max(1, depth - 1)


class PoolingSpec(NamedTuple):
    make: Callable[..., keras.layers.Layer]
    """Called with the layer's `name`."""
    blocks: tuple[int, ...] = (-1,)
    """The blocks whose outputs it takes: a list if there are several."""


@dataclass(frozen=True)
class Backbone:
    name: str
    blocks: Callable[[BuildOptions], Iterable[BlockFunction]]
    """In order, the stem first. It makes new layers each time that it is called."""
    poolings: Mapping[str, PoolingSpec] = field(default_factory=lambda: {"gem": PoolingSpec(GeM)})
    """The first is the one that it was pretrained for."""
    pixels: PixelStatistics = RAW_PIXEL_STATISTICS
    """What its weights expect, where they come without a config.json."""
    architecture: str | None = None
    """timm's name for it. Without one, `weights=pretrained` keeps the weights that `blocks` builds it with."""
    hub_name: str | None = None
    """Its default checkpoint."""
    renamed: Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]] = dict
    """Gives an older checkpoint's tensors today's names."""
    size_multiple: int = 1
    smallest_side: int = 1
    not_decayed: tuple[str, ...] = ()
    """Endings of the names of parameters that get no weight decay. Nor do any vectors, such as biases."""
    extra_tokens: int = 0
    """In a transformer's outputs, those that come before the patches."""
    is_mostly_matrix_products: bool = False
    """Then it is quicker in bfloat16 on a CPU that has that type."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Its own defaults for training."""
