"""ResNet, as timm and torchvision lay it out."""

from collections.abc import Iterator, Sequence
from functools import partial

from tpu_training.engines.quiet_keras import keras, ops
from tpu_training.engines.replicas import Tensor
from tpu_training.models.backbones.description import (
    IMAGENET_PIXEL_STATISTICS,
    Backbone,
    BlockFunction,
    BuildOptions,
    PoolingSpec,
)
from tpu_training.models.layers import ConvNorm
from tpu_training.models.pooling import GeM

STEM_WIDTH, BOTTLENECK_EXPANSION = 64, 4
MIN_BOTTLENECK_DEPTH = 50
_STAGE_DEPTHS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}
DEFAULT_SETTINGS = {"pooling": "gem", "backbone_rate_factor": 0.3}


def build_resnet_blocks(build: BuildOptions, depths: Sequence[int], is_bottleneck: bool) -> Iterator[BlockFunction]:
    yield partial(_apply_stem, dtype=build.dtype)
    for stage, depth in enumerate(depths):
        for block in range(depth):
            shape = {"width": STEM_WIDTH * 2**stage, "stride": 2 if stage and not block else 1}
            yield partial(
                _apply_block,
                **shape,
                is_bottleneck=is_bottleneck,
                prefix=f"layer{stage + 1}.{block}",
                dtype=build.dtype,
            )


def _apply_stem(x: Tensor, dtype: str) -> Tensor:
    x = ConvNorm(STEM_WIDTH, 7, 2, "bn1", as_resnet=True, name="conv1", dtype=dtype)(x)
    x = keras.layers.ZeroPadding2D(1, dtype=dtype)(x)  # After a ReLU, zeros never win a maximum.
    return keras.layers.MaxPooling2D(3, 2, dtype=dtype)(x)


def _apply_block(inputs: Tensor, width: int, stride: int, is_bottleneck: bool, prefix: str, dtype: str) -> Tensor:
    if is_bottleneck:
        convolutions = [(width, 1, 1), (width, 3, stride), (BOTTLENECK_EXPANSION * width, 1, 1)]
    else:
        convolutions = [(width, 3, stride), (width, 3, 1)]
    conv = partial(ConvNorm, as_resnet=True, dtype=dtype)
    x = shortcut = inputs
    for number, shape in enumerate(convolutions, start=1):
        x = conv(*shape, f"{prefix}.bn{number}", number < len(convolutions), name=f"{prefix}.conv{number}")(x)
    if stride > 1 or inputs.shape[-1] != x.shape[-1]:
        shortcut = conv(x.shape[-1], 1, stride, f"{prefix}.downsample.1", False, name=f"{prefix}.downsample.0")(inputs)
    return ops.relu(x + shortcut)


BACKBONES = [
    Backbone(
        f"resnet-{depth}",
        partial(build_resnet_blocks, depths=depths, is_bottleneck=depth >= MIN_BOTTLENECK_DEPTH),
        poolings={
            "mean": PoolingSpec(partial(keras.layers.GlobalAveragePooling2D, dtype="float32")),
            "gem": PoolingSpec(GeM),
        },
        pixels=IMAGENET_PIXEL_STATISTICS,
        architecture=f"resnet{depth}",
        hub_name=f"timm/resnet{depth}.a1_in1k",
        settings=DEFAULT_SETTINGS,
    )
    for depth, depths in _STAGE_DEPTHS.items()
]
