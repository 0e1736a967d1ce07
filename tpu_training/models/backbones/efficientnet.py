"""EfficientNet and EfficientNetV2, laid out as timm's `tf_` ports so that their weights fit."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

from tpu_training.engines.replicas import Tensor
from tpu_training.models.backbones.description import (
    CENTRED_PIXEL_STATISTICS,
    IMAGENET_PIXEL_STATISTICS,
    Backbone,
    BlockFunction,
    BuildOptions,
    PixelStatistics,
)
from tpu_training.models.layers import ConvNorm, SqueezeExcite


class StageSpec(NamedTuple):
    block_type: Literal["plain", "fused", "separable", "inverted"]
    repeats: int
    kernel_size: int
    stride: int
    expansion_ratio: int
    filters: int


V1_STAGES = (
    StageSpec("separable", 1, 3, 1, 1, 16),
    StageSpec("inverted", 2, 3, 2, 6, 24),
    StageSpec("inverted", 2, 5, 2, 6, 40),
    StageSpec("inverted", 3, 3, 2, 6, 80),
    StageSpec("inverted", 3, 5, 1, 6, 112),
    StageSpec("inverted", 4, 5, 2, 6, 192),
    StageSpec("inverted", 1, 3, 1, 6, 320),
)


def make_v2_stages(repeats: Sequence[int], filters: Sequence[int]) -> list[StageSpec]:
    """V2's sizes differ in depth and width alone."""
    kinds = ("plain", "fused", "fused", "inverted", "inverted", "inverted", "inverted")
    columns = (kinds, repeats, (3,) * 7, (1, 2, 2, 2, 1, 2, 1), (1, 4, 4, 4, 6, 6, 6), filters)
    return [StageSpec._make(row) for row in zip(*columns, strict=False)]


def build_efficientnet_blocks(
    build: BuildOptions,
    stages: Sequence[StageSpec],
    stem: int = 32,
    top: int = 1280,
    width: float = 1.0,
    depth: float = 1.0,
    least_share: float = 0.9,
) -> Iterator[BlockFunction]:
    def scale_filters(filters: int) -> int:
        rounded = max(8, int(filters * width + 4) // 8 * 8)
        return rounded + 8 if rounded < least_share * filters * width else rounded

    yield ConvNorm(scale_filters(stem), 3, 2, "bn1", name="conv_stem", dtype=build.dtype)
    for number, stage in enumerate(stages):
        for repeat in range(math.ceil(stage.repeats * depth)):
            block = stage._replace(filters=scale_filters(stage.filters), stride=1 if repeat else stage.stride)
            yield partial(_apply_block, stage=block, prefix=f"blocks.{number}.{repeat}", dtype=build.dtype)
    yield ConvNorm(scale_filters(top), 1, 1, "bn2", name="conv_head", dtype=build.dtype)


def _apply_block(inputs: Tensor, stage: StageSpec, prefix: str, dtype: str) -> Tensor:
    norms = iter(range(1, 4))

    def apply_convolution(
        x: Tensor, name: str, filters: int | None, size: int = 1, stride: int = 1, activate: bool = True
    ) -> Tensor:
        norm = f"{prefix}.bn{next(norms)}"
        return ConvNorm(filters, size, stride, norm, activate, name=f"{prefix}.{name}", dtype=dtype)(x)

    channels = inputs.shape[-1]
    if stage.block_type == "plain":
        x = apply_convolution(inputs, "conv", stage.filters, stage.kernel_size, stage.stride)
    elif stage.block_type == "fused":
        x = apply_convolution(inputs, "conv_exp", channels * stage.expansion_ratio, stage.kernel_size, stage.stride)
        x = apply_convolution(x, "conv_pwl", stage.filters, activate=False)
    else:
        expands = stage.block_type == "inverted"
        x = apply_convolution(inputs, "conv_pw", channels * stage.expansion_ratio) if expands else inputs
        x = apply_convolution(x, "conv_dw", None, stage.kernel_size, stage.stride)
        x = SqueezeExcite(round(channels / 4), name=f"{prefix}.se", dtype=dtype)(x)
        x = apply_convolution(x, "conv_pwl" if expands else "conv_pw", stage.filters, activate=False)
    return x + inputs if stage.stride == 1 and channels == stage.filters else x


def _make_backbone(
    name: str, tag: str | None, pixels: PixelStatistics = IMAGENET_PIXEL_STATISTICS, **shape: Any
) -> Backbone:
    architecture = f"tf_{name.replace('-', '_')}"
    hub_name = tag and f"timm/{architecture}.{tag}"
    return Backbone(
        name, partial(build_efficientnet_blocks, **shape), pixels=pixels, architecture=architecture, hub_name=hub_name
    )


_WIDTH_AND_DEPTH_MULTIPLIERS = (
    (1.0, 1.0),
    (1.0, 1.1),
    (1.1, 1.2),
    (1.2, 1.4),
    (1.4, 1.8),
    (1.6, 2.2),
    (1.8, 2.6),
    (2.0, 3.1),
)
_V2_BASE_STAGES = make_v2_stages((1, 2, 2, 3, 5, 8), (16, 32, 48, 96, 112, 192))
_V2_LARGE_VARIANTS = {
    "s": ((2, 4, 4, 6, 9, 15), (24, 48, 64, 128, 160, 256)),
    "m": ((3, 5, 5, 7, 14, 18, 5), (24, 48, 80, 160, 176, 304, 512)),
    "l": ((4, 7, 7, 10, 19, 25, 7), (32, 64, 96, 192, 224, 384, 640)),
    "xl": ((4, 8, 8, 16, 24, 32, 8), (32, 64, 96, 192, 256, 512, 640)),
}
BACKBONES = [
    *(
        _make_backbone(f"efficientnet-b{size}", "ns_jft_in1k", stages=V1_STAGES, width=width, depth=depth)
        for size, (width, depth) in enumerate(_WIDTH_AND_DEPTH_MULTIPLIERS)
    ),
    *(
        _make_backbone(
            f"efficientnetv2-b{size}", "in1k", stages=_V2_BASE_STAGES, width=width, depth=depth, least_share=0
        )
        for size, (width, depth) in enumerate(_WIDTH_AND_DEPTH_MULTIPLIERS[:4])
    ),
    *(
        _make_backbone(
            f"efficientnetv2-{size}",
            "in21k_ft_in1k",
            CENTRED_PIXEL_STATISTICS,
            stages=make_v2_stages(repeats, filters),
            stem=filters[0],
        )
        for size, (repeats, filters) in _V2_LARGE_VARIANTS.items()
    ),
    # For the demo and for trying a set-up out: it trains from scratch in seconds.
    _make_backbone(
        "efficientnetv2-tiny", None, stages=make_v2_stages((0, 1, 1, 1), (16, 16, 32, 64)), stem=16, top=128
    ),
]
