"""The network's part of local features, from the same forward pass as the vector. `PatchMap` reads it."""

import math

import keras
import numpy as np
from keras import ops

from tpu_training.engines.replicas import Tensor
from tpu_training.models.backbones.description import Backbone
from tpu_training.models.blocks import get_blocks
from tpu_training.models.margins import apply_l2_normalization
from tpu_training.models.preprocessing import Preprocessing
from tpu_training.models.resizing import resize_feature_maps
from tpu_training.search.patches import BITS_PER_PATCH, SIGN_BYTES

TRANSFORMER_DEPTH_FRACTION, CNN_FEATURE_STRIDE = 2 / 3, 16
"""Where the patches come from. Later blocks know what a patch is, but forget its details."""
MIN_FOREGROUND_MAP_SIDE = 7
"""The foreground comes from the last block with so many rows and columns."""
MAX_FEATURE_MAP_CELLS = 256
"""A finer map is shrunk to about this, so that the patches kept still cover the subject."""


def build_feature_map_model(network: keras.Model, frame: Preprocessing) -> keras.Model:
    """The same layers, giving the vector, the features of the patches, and those of the foreground."""
    inner, blocks = network.get_layer("backbone"), get_blocks(network)
    shapes, x = [], keras.KerasTensor((1, frame.height, frame.width, 3))
    for block in blocks:
        x = block.compute_output_spec(x)
        shapes.append(x.shape)
    has_tokens = len(shapes[0]) == 3
    fine = [number for number, shape in enumerate(shapes) if shape[1] >= frame.height // CNN_FEATURE_STRIDE]
    chosen = round(TRANSFORMER_DEPTH_FRACTION * (len(blocks) - 1)) if has_tokens else max(fine, default=0)
    large = [number for number, shape in enumerate(shapes) if min(shape[1:-1]) >= MIN_FOREGROUND_MAP_SIDE]

    vector = inner.output
    for layer in network.layers[network.layers.index(inner) + 1 :]:
        vector = layer(vector)
    return keras.Model(inner.input, [vector, blocks[chosen].output, blocks[max([chosen, *large])].output])


def compute_patch_map(
    patch_features: Tensor, foreground_features: Tensor, backbone: Backbone, frame: Preprocessing
) -> Tensor:
    """One float32 row an image: each patch's sign bytes, all patches' cosines, and the grid's rows and columns."""
    patch_maps, foreground_maps = (_to_maps(each, backbone, frame) for each in (patch_features, foreground_features))
    shrinking = min(1.0, math.sqrt(MAX_FEATURE_MAP_CELLS / (patch_maps.shape[1] * patch_maps.shape[2])))
    rows, columns = (max(1, round(side * shrinking)) for side in patch_maps.shape[1:3])
    count = rows * columns
    patches, foreground = (
        ops.reshape(resize_feature_maps(maps, rows, columns), (-1, count, maps.shape[3]))
        for maps in (patch_maps, foreground_maps)
    )
    patches, width = patches - ops.mean(patches, axis=1, keepdims=True), patches.shape[2]
    if width != BITS_PER_PATCH:  # RandomState, as its numbers are the same in every NumPy.
        patches = ops.matmul(patches, np.random.RandomState(0).normal(size=(width, BITS_PER_PATCH)).astype(np.float32))
    bits = ops.reshape(ops.cast(patches > 0, "float32"), (-1, count * SIGN_BYTES, 8))
    signs = ops.sum(bits * 2 ** np.arange(7, -1, -1, dtype=np.float32), axis=2)
    foreground = apply_l2_normalization(foreground)
    cosines = ops.reshape(ops.matmul(foreground, ops.swapaxes(foreground, 1, 2)), (-1, count * count))
    return ops.concatenate([signs, cosines, 0 * signs[:, :2] + np.array([rows, columns], np.float32)], axis=1)


def _to_maps(features: Tensor, backbone: Backbone, frame: Preprocessing) -> Tensor:
    """Returns float32 (images, rows, columns, width), also from a transformer's tokens."""
    features = ops.cast(features, "float32")
    if len(features.shape) == 4:
        return features
    grid = frame.height // backbone.size_multiple, frame.width // backbone.size_multiple
    return ops.reshape(features[:, backbone.extra_tokens :], (-1, *grid, features.shape[2]))
