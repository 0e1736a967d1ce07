"""ConvNeXt (Liu et al. 2022)."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from tpu_training.engines.quiet_keras import keras, ops
from tpu_training.engines.replicas import Tensor
from tpu_training.models.backbones.description import (
    IMAGENET_PIXEL_STATISTICS,
    Backbone,
    BlockFunction,
    BuildOptions,
    PoolingSpec,
)
from tpu_training.models.layers import register_serializable
from tpu_training.models.pooling import NormedMean
from tpu_training.models.transformer_layers import NamedWeightsLayer

STEM_PATCH_SIZE, KERNEL_SIZE, MLP_RATIO, EPSILON = 4, 7, 4, 1e-6
_VARIANTS = {"tiny": (96, 9), "small": (96, 27), "base": (128, 27), "large": (192, 27)}
"""The first stage's width, and the third's depth."""
DEFAULT_SETTINGS = {
    "backbone_rate_factor": 0.15,
    "layer_decay": 0.9,
    "projection_shrinkage": 0.2,
    "projection_least_images": 32,
}


@register_serializable
class ConvNextPatches(NamedWeightsLayer):
    """The stem takes patches and then normalises. Between stages it is the other way round."""

    def __init__(self, prefix: str, width: int, is_stem: bool, **kwargs: Any) -> None:
        super().__init__(prefix, EPSILON, **kwargs)
        self.width, self.is_stem, self.size = width, is_stem, STEM_PATCH_SIZE if is_stem else 2

    def build(self, input_shape: tuple[Any, ...]) -> None:
        self.add_linear("0" if self.is_stem else "1", self.size, self.size, input_shape[-1], self.width)
        self.add_layer_norm(*(("1", self.width) if self.is_stem else ("0", input_shape[-1])))

    def call(self, x: Tensor) -> Tensor:
        return (
            self.apply_layer_norm("1", self.embed_patches("0", x))
            if self.is_stem
            else self.embed_patches("1", self.apply_layer_norm("0", x))
        )

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return input_shape[0], *(side and side // self.size for side in input_shape[1:3]), self.width


@register_serializable
class ConvNextBlock(NamedWeightsLayer):
    def build(self, input_shape: tuple[Any, ...]) -> None:
        width = input_shape[-1]
        self.add_named_weight("gamma", (width,), keras.initializers.Constant(1e-6))
        self.add_named_weight("conv_dw.weight", (KERNEL_SIZE, KERNEL_SIZE, width, 1))
        self.add_named_weight("conv_dw.bias", (width,), "zeros")
        self.add_layer_norm("norm", width)
        self.add_mlp("mlp", width, MLP_RATIO * width)

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        mixed = ops.depthwise_conv(
            self.cast_to_compute_dtype(x),
            self.cast_to_compute_dtype(self.get_weight_tensor("conv_dw.weight")),
            padding="same",
        )
        mixed = ops.add(mixed, self.cast_to_compute_dtype(self.get_weight_tensor("conv_dw.bias")))
        return self.apply_residual(x, self.apply_mlp("mlp", self.apply_layer_norm("norm", mixed)), training, "gamma")

    def get_saved_activation_shapes(self, output_shape: tuple[int, ...]) -> list[tuple[int, ...]]:
        return [output_shape] * (6 + 3 * MLP_RATIO)

    def convert_timm_tensor(self, name: str, tensor: np.ndarray) -> np.ndarray:
        converted = super().convert_timm_tensor(name, tensor)
        return converted.swapaxes(2, 3) if name == "conv_dw.weight" else converted


def build_convnext_blocks(build: BuildOptions, width: int, depths: Sequence[int]) -> Iterator[BlockFunction]:
    for stage, depth in enumerate(depths):
        prefix = f"stages.{stage}.downsample" if stage else "stem"
        yield ConvNextPatches(prefix, width * 2**stage, not stage, name=prefix, dtype=build.dtype)
        for block in range(depth):
            prefix, drop_path = (
                f"stages.{stage}.blocks.{block}",
                build.compute_drop_path_rate(sum(depths[:stage]) + block, sum(depths)),
            )
            yield ConvNextBlock(prefix, EPSILON, drop_path, name=prefix, dtype=build.dtype)


BACKBONES = [
    Backbone(
        f"convnext-{size}",
        partial(build_convnext_blocks, width=width, depths=(3, 3, depth, 3)),
        {"mean": PoolingSpec(partial(NormedMean, "head.norm", False, EPSILON))},
        IMAGENET_PIXEL_STATISTICS,
        f"convnext_{size}",
        f"timm/convnext_{size}.fb_in22k",
        smallest_side=32,
        settings=DEFAULT_SETTINGS,
    )
    for size, (width, depth) in _VARIANTS.items()
]
