"""timm's ECA-NFNet: a normaliser-free ResNet with channel attention."""

from collections.abc import Iterator, Sequence
from functools import partial

from tpu_training.engines.quiet_keras import keras, ops
from tpu_training.engines.replicas import Tensor
from tpu_training.models.backbones.description import IMAGENET_PIXEL_STATISTICS, Backbone, BlockFunction, BuildOptions
from tpu_training.models.layers import ChannelAttention, StandardisedConv

STAGE_WIDTHS = (256, 512, 1536, 1536)
GROUP_WIDTH = 64
RESIDUAL_GAIN, ATTENTION_GAIN = 0.2, 2.0


def build_nfnet_blocks(build: BuildOptions, depths: Sequence[int], top: int) -> Iterator[BlockFunction]:
    dtype, variance = build.dtype, 1.0
    yield partial(_apply_stem, dtype=dtype)
    for stage, (depth, filters) in enumerate(zip(depths, STAGE_WIDTHS, strict=True)):
        for block in range(depth):
            stride = 2 if stage and not block else 1
            yield partial(
                _apply_block,
                filters=filters,
                stride=stride,
                variance=variance,
                prefix=f"stages.{stage}.{block}",
                dtype=dtype,
            )
            variance = (variance if block else 1.0) + RESIDUAL_GAIN**2
    yield lambda x: ops.silu(StandardisedConv(top, 1, name="final_conv", dtype=dtype)(x))


def _apply_stem(x: Tensor, dtype: str) -> Tensor:
    for number, (filters, stride) in enumerate(((16, 2), (32, 1), (64, 1), (128, 2)), start=1):
        x = StandardisedConv(filters, 3, stride, name=f"stem.conv{number}", dtype=dtype)(x)
        x = ops.silu(x) if number < 4 else x
    return x


def _apply_block(inputs: Tensor, filters: int, stride: int, variance: float, prefix: str, dtype: str) -> Tensor:
    def apply_convolution(x: Tensor, name: str, *shape: int) -> Tensor:
        return StandardisedConv(*shape, name=f"{prefix}.{name}", dtype=dtype)(x)

    x = ops.silu(inputs) * variance**-0.5
    shortcut = inputs
    if stride > 1 or inputs.shape[-1] != filters:
        pooled = keras.layers.AveragePooling2D(2, padding="same", dtype=dtype)(x) if stride > 1 else x
        shortcut = apply_convolution(pooled, "downsample.conv", filters, 1)
    inner = filters // 4
    x = ops.silu(apply_convolution(x, "conv1", inner, 1))
    x = ops.silu(apply_convolution(x, "conv2", inner, 3, stride, inner // GROUP_WIDTH))
    x = ops.silu(apply_convolution(x, "conv2b", inner, 3, 1, inner // GROUP_WIDTH))
    x = ChannelAttention(name=f"{prefix}.attn_last", dtype=dtype)(apply_convolution(x, "conv3", filters, 1))
    return x * (ATTENTION_GAIN * RESIDUAL_GAIN) + shortcut


BACKBONES = [
    Backbone(
        f"eca-nfnet-{size}",
        partial(build_nfnet_blocks, depths=depths, top=top),
        pixels=IMAGENET_PIXEL_STATISTICS,
        architecture=f"eca_nfnet_{size}",
        hub_name=f"timm/eca_nfnet_{size}.{tag}",
    )
    for size, depths, top, tag in (("l0", (1, 2, 6, 3), 2304, "ra2_in1k"), ("l2", (3, 6, 18, 9), 3072, "ra3_in1k"))
]
