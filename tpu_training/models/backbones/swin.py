"""Swin (Liu et al. 2021), which MegaDescriptor uses: attention within windows that shift from block to block."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from tpu_training.engines.quiet_keras import ops
from tpu_training.engines.replicas import Tensor
from tpu_training.models.backbones.description import (
    IMAGENET_PIXEL_STATISTICS,
    Backbone,
    BlockFunction,
    BuildOptions,
    PoolingSpec,
)
from tpu_training.models.layers import compute_strided_shape, register_serializable
from tpu_training.models.pooling import NormedMean
from tpu_training.models.transformer_layers import NamedWeightsLayer, compute_attention, split_heads

PATCH_SIZE, OUTPUT_STRIDE, HEAD_WIDTH, MLP_RATIO, EPSILON = 4, 32, 32, 4, 1e-5
MASKED_ATTENTION_BIAS = -100.0
"""Added to the logit of two places that only the shift has put in one window."""
BIAS_TABLE_NAME = "attn.relative_position_bias_table"
_VARIANTS = {"tiny": (96, 6), "small": (96, 18), "base": (128, 18), "large": (192, 18)}
"""The first stage's width, and the third's depth."""
DEFAULT_SETTINGS = {
    "backbone_rate_factor": 0.1,
    "layer_decay": 0.9,
    "projection_shrinkage": 0.2,
    "projection_least_images": 32,
}


@register_serializable
class SwinPatches(NamedWeightsLayer):
    def __init__(self, width: int, **kwargs: Any) -> None:
        super().__init__("patch_embed", EPSILON, **kwargs)
        self.width = width

    def build(self, input_shape: tuple[Any, ...]) -> None:
        self.add_linear("proj", PATCH_SIZE, PATCH_SIZE, input_shape[-1], self.width)
        self.add_layer_norm("norm", self.width)

    def call(self, x: Tensor) -> Tensor:
        return self.apply_layer_norm("norm", self.embed_patches("proj", x))

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return compute_strided_shape(input_shape, PATCH_SIZE, self.width)


@register_serializable
class SwinMerge(NamedWeightsLayer):
    """Each 2 × 2 places become one."""

    def build(self, input_shape: tuple[Any, ...]) -> None:
        self.add_layer_norm("norm", 4 * input_shape[-1])
        self.add_linear("reduction", 4 * input_shape[-1], 2 * input_shape[-1], use_bias=False)

    def call(self, x: Tensor) -> Tensor:
        merged = ops.concatenate([x[:, row::2, column::2] for column in (0, 1) for row in (0, 1)], axis=3)
        return self.apply_linear("reduction", self.apply_layer_norm("norm", merged))

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return compute_strided_shape(input_shape, 2, 2 * input_shape[-1])


@register_serializable
class SwinBlock(NamedWeightsLayer):
    def __init__(self, prefix: str, window: int, shifts: bool, drop_path: float, **kwargs: Any) -> None:
        super().__init__(prefix, EPSILON, drop_path, **kwargs)
        self.window, self.shifts = window, shifts

    def build(self, input_shape: tuple[Any, ...]) -> None:
        width = input_shape[-1]
        self.head_count = width // HEAD_WIDTH
        self.add_layer_norm("norm1", width)
        self.add_named_weight(BIAS_TABLE_NAME, ((2 * self.window - 1) ** 2, self.head_count))
        self.add_linear("attn.qkv", width, 3 * width)
        self.add_linear("attn.proj", width, width)
        self.add_layer_norm("norm2", width)
        self.add_mlp("mlp", width, MLP_RATIO * width)

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        x = self.apply_residual(x, self._apply_window_attention(self.apply_layer_norm("norm1", x)), training)
        return self.apply_residual(x, self.apply_mlp("mlp", self.apply_layer_norm("norm2", x)), training)

    def _apply_window_attention(self, x: Tensor) -> Tensor:
        window, (_, height, width, channels) = self.window, x.shape
        shift = [window // 2 if self.shifts and side > window else 0 for side in (height, width)]
        x = ops.pad(_shift_cyclically(x, shift), [(0, 0), (0, -height % window), (0, -width % window), (0, 0)])
        rows, columns = x.shape[1] // window, x.shape[2] // window
        windows = ops.swapaxes(ops.reshape(x, (-1, rows, window, columns, window * channels)), 2, 3)
        windows = ops.reshape(windows, (-1, window * window, channels))
        bias = ops.transpose(
            ops.take(self.get_weight_tensor(BIAS_TABLE_NAME), _compute_relative_position_index(window), axis=0),
            (2, 0, 1),
        )[None]
        if any(shift):
            bias = bias + _build_shift_mask(rows, columns, window, shift)
        query, key, value = split_heads(self.apply_linear("attn.qkv", windows), 3, self.head_count)
        mixed = self.apply_linear("attn.proj", compute_attention(query, key, value, bias))
        mixed = ops.swapaxes(ops.reshape(mixed, (-1, rows, columns, window, window * channels)), 2, 3)
        mixed = ops.reshape(mixed, (-1, rows * window, columns * window, channels))
        return _shift_cyclically(mixed[:, :height, :width], [-each for each in shift])

    def get_saved_activation_shapes(self, output_shape: tuple[int, ...]) -> list[tuple[int, ...]]:
        logits = (*output_shape[:-1], self.head_count * self.window**2)
        return [output_shape] * (12 + 3 * MLP_RATIO) + [logits] * 2


def _shift_cyclically(x: Tensor, shift: Sequence[int]) -> Tensor:
    if shift[0]:
        x = ops.concatenate([x[:, shift[0] :], x[:, : shift[0]]], axis=1)
    return ops.concatenate([x[:, :, shift[1] :], x[:, :, : shift[1]]], axis=2) if shift[1] else x


def _compute_relative_position_index(window: int) -> np.ndarray:
    """For each pair of places in a window, its row in the table of biases."""
    rows, columns = np.divmod(np.arange(window * window, dtype=np.int32), window)
    return (rows[:, None] - rows + window - 1) * (2 * window - 1) + columns[:, None] - columns + window - 1


def _build_shift_mask(rows: int, columns: int, window: int, shift: Sequence[int]) -> np.ndarray:
    """Shaped (windows, 1, places, places)."""
    has_wrapped = [
        np.arange(count * window) >= count * window - by for count, by in zip((rows, columns), shift, strict=True)
    ]
    regions = 2 * has_wrapped[0][:, None] + has_wrapped[1]
    regions = regions.reshape(rows, window, columns, window).swapaxes(1, 2).reshape(rows * columns, 1, -1)
    return np.where(regions[..., None] == regions[..., None, :], 0, MASKED_ATTENTION_BIAS).astype(np.float32)


def build_swin_blocks(build: BuildOptions, width: int, depths: Sequence[int], window: int) -> Iterator[BlockFunction]:
    yield SwinPatches(width, name="patch_embed", dtype=build.dtype)
    for stage, depth in enumerate(depths):
        if stage:
            yield SwinMerge(f"layers.{stage}.downsample", EPSILON, name=f"layers.{stage}.downsample", dtype=build.dtype)
        for block in range(depth):
            prefix, drop_path = (
                f"layers.{stage}.blocks.{block}",
                build.compute_drop_path_rate(sum(depths[:stage]) + block, sum(depths)),
            )
            yield SwinBlock(prefix, window, block % 2 == 1, drop_path, name=prefix, dtype=build.dtype)


def _rename_legacy_downsample_tensors(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Before timm 0.9, a merge ended its stage. Now it begins the next."""
    if "layers.0.downsample.reduction.weight" not in tensors:
        return tensors
    merge = re.compile(r"(?<=^layers\.)\d(?=\.downsample)")
    return {merge.sub(lambda stage: str(int(stage[0]) + 1), name): tensor for name, tensor in tensors.items()}


def parse_swin_architecture(architecture: str) -> Backbone | None:
    parsed = re.fullmatch(rf"swin_({'|'.join(_VARIANTS)})_patch4_window(7|12)_\d+", architecture)
    if not parsed:
        return None
    (width, depth), window = _VARIANTS[parsed[1]], int(parsed[2])
    return Backbone(
        architecture,
        partial(build_swin_blocks, width=width, depths=(2, 2, depth, 2), window=window),
        {"mean": PoolingSpec(partial(NormedMean, "norm", True, EPSILON))},
        IMAGENET_PIXEL_STATISTICS,
        architecture,
        renamed=_rename_legacy_downsample_tensors,
        size_multiple=OUTPUT_STRIDE,
        smallest_side=OUTPUT_STRIDE * window,
        not_decayed=(BIAS_TABLE_NAME,),
        is_mostly_matrix_products=True,
        settings={**DEFAULT_SETTINGS, "image_size": OUTPUT_STRIDE * window},
    )


BACKBONES = [
    dataclasses.replace(backbone, name=f"swin-{size}", hub_name=f"timm/{backbone.architecture}.ms_in22k")
    for size in _VARIANTS
    if (backbone := parse_swin_architecture(f"swin_{size}_patch4_window7_224"))
]
