"""Crop, flip, rotation, shear and colour change in one resampling of a canvas.

`ops` is `keras.ops` inside the compiled step, or `numpy` where the pixels are needed on the host.
"""

import math
from collections.abc import Callable, Mapping
from types import ModuleType

from tpu_training.engines.replicas import Tensor

BATCH_KEYS = ("inputs", "row_offsets", "column_offsets", "colour_matrices")
TILE_SIDE = 16

Sampler = Callable[[ModuleType, Tensor, Tensor, Tensor], Tensor]
"""Bilinear samples, float32 (N, H, W, 3), of uint8 (N, height, width, 3) canvases at float32 (N, H, W) y and x."""


def sample_by_gathering(ops: ModuleType, canvases: Tensor, ys: Tensor, xs: Tensor) -> Tensor:
    """A `Sampler` that gathers four pixels for each output pixel."""
    count, height, width, channel_count = canvases.shape
    pixels = ops.reshape(canvases, (-1, channel_count))
    tops, lefts = ops.minimum(ops.floor(ys), height - 2), ops.minimum(ops.floor(xs), width - 2)
    first_rows = ops.arange(count, dtype="int32")[:, None, None] * height
    top_left_indices = (first_rows + ops.array(tops, "int32")) * width + ops.array(lefts, "int32")

    def interpolate_row(indices: Tensor) -> Tensor:
        left, right = (ops.array(ops.take(pixels, each, axis=0), "float32") for each in (indices, indices + 1))
        return left + (right - left) * (xs - lefts)[..., None]

    upper, lower = interpolate_row(top_left_indices), interpolate_row(top_left_indices + width)
    return upper + (lower - upper) * (ys - tops)[..., None]


def sample_by_tiles(ops: ModuleType, canvases: Tensor, ys: Tensor, xs: Tensor, max_stride: float) -> Tensor:
    """The same samples for a TPU, where a gather costs the same for a pixel as for a whole tile.

    Each output tile gathers the few canvas tiles that it can touch, and interpolates by a matrix product.
    `max_stride` bounds the change of a coordinate over one output row plus one output column.
    """
    count, height, width = ys.shape
    span = math.ceil(((TILE_SIDE - 1) * max_stride + 1) / TILE_SIDE) + 1
    canvas_tiles = _split_into_tiles(ops, canvases)
    _, tile_row_count, tile_column_count = canvas_tiles.shape[:3]

    def locate_tiles(coordinates: Tensor, tile_count: int) -> tuple[Tensor, Tensor]:
        """Along one axis: each output tile's `span` canvas tiles, and each of its pixels' weights within those."""
        tiles = _split_into_tiles(ops, coordinates[..., None])
        by_tile = ops.reshape(tiles, (count, -1, TILE_SIDE**2, 1))
        first_tiles = ops.floor(ops.min(by_tile, axis=2, keepdims=True) / TILE_SIDE)
        distances = by_tile - first_tiles * TILE_SIDE - ops.arange(span * TILE_SIDE, dtype="float32")
        indices = ops.array(first_tiles[:, :, 0], "int32") + ops.arange(span, dtype="int32")
        return ops.minimum(indices, tile_count - 1), ops.maximum(1 - ops.abs(distances), 0)

    tile_rows, y_weights = locate_tiles(ys, tile_row_count)
    tile_columns, x_weights = locate_tiles(xs, tile_column_count)
    tile_rows = tile_rows + ops.arange(count, dtype="int32")[:, None, None] * tile_row_count
    indices = tile_rows[..., None] * tile_column_count + tile_columns[:, :, None]
    gathered = ops.take(ops.reshape(canvas_tiles, (-1, TILE_SIDE**2 * 3)), indices, axis=0)
    regions = _join_tiles(ops, ops.reshape(ops.array(gathered, "float32"), (-1, span, span, TILE_SIDE, TILE_SIDE, 3)))
    weight_shape = (-1, TILE_SIDE**2, span * TILE_SIDE)
    columns = ops.einsum("tpy,tyxc->tcpx", ops.reshape(y_weights, weight_shape), regions)
    samples = ops.swapaxes(ops.sum(columns * ops.reshape(x_weights, weight_shape)[:, None], axis=3), 1, 2)
    tile_shape = (count, -(-height // TILE_SIDE), -(-width // TILE_SIDE), TILE_SIDE, TILE_SIDE, 3)
    return _join_tiles(ops, ops.reshape(samples, tile_shape))[:, :height, :width]


def augment_images(ops: ModuleType, batch: Mapping[str, Tensor], sample: Sampler = sample_by_gathering) -> Tensor:
    """Returns float32 (N, height, width, 3) pixels with whole values from 0 to 255.

    `batch` holds the uint8 canvases as `inputs`, and the arrays of `compute_augmentation_parameters`.
    Beyond a canvas, its edge is repeated.
    """
    canvases, rows, columns, colour_matrices = (batch[name] for name in BATCH_KEYS)
    ys, xs = (
        ops.clip(rows[:, :, None, axis] + columns[:, None, :, axis], 0, canvases.shape[1 + axis] - 1) for axis in (0, 1)
    )
    pixels, matrices = sample(ops, canvases, ys, xs), colour_matrices[:, None, None]
    # Not a matrix product, which an accelerator would round to bfloat16.
    recoloured = sum(pixels[..., channel, None] * matrices[..., channel, :] for channel in range(3))
    return ops.round(ops.clip(recoloured + matrices[..., 3, :], 0, 255))


def _split_into_tiles(ops: ModuleType, images: Tensor) -> Tensor:
    """(N, H, W, C) → (N, tile rows, tile columns, TILE_SIDE, TILE_SIDE, C). The last row and column are repeated."""
    for axis in (1, 2):
        if padding := -images.shape[axis] % TILE_SIDE:
            edge = images[:, -1:] if axis == 1 else images[:, :, -1:]
            images = ops.concatenate([images, *[edge] * padding], axis=axis)
    count, height, width, channel_count = images.shape
    shape = (count, height // TILE_SIDE, TILE_SIDE, width // TILE_SIDE, TILE_SIDE, channel_count)
    return ops.swapaxes(ops.reshape(images, shape), 2, 3)


def _join_tiles(ops: ModuleType, tiles: Tensor) -> Tensor:
    count, row_count, column_count = tiles.shape[:3]
    return ops.reshape(ops.swapaxes(tiles, 2, 3), (count, row_count * TILE_SIDE, column_count * TILE_SIDE, -1))
