"""Resizing as two matrix products, which every engine compiles and every export format holds."""

import functools

import numpy as np
from PIL import Image

from tpu_training.engines.quiet_keras import ops
from tpu_training.engines.replicas import Tensor


def resize_feature_maps(
    maps: Tensor, height: int, width: int, kernel: Image.Resampling = Image.Resampling.BILINEAR
) -> Tensor:
    """`maps` is (batch, height, width, channels), in float32. Shrinking is anti-aliased."""
    if tuple(maps.shape[1:3]) == (height, width):
        return maps
    maps = ops.einsum("ih,bhwc->biwc", _build_resampling_matrix(maps.shape[1], height, kernel), maps)
    return ops.einsum("jw,biwc->bijc", _build_resampling_matrix(maps.shape[2], width, kernel), maps)


@functools.cache
def _build_resampling_matrix(before: int, after: int, kernel: Image.Resampling) -> np.ndarray:
    """What Pillow, and PyTorch with it, does along one axis."""
    return np.asarray(Image.fromarray(np.eye(before, dtype=np.float32)).resize((before, after), kernel))
