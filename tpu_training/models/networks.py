"""The two networks that are trained, and calling them as pure functions of named tensors.

Importing this module registers every layer that an exported .keras file can name.
"""

from collections.abc import Callable, Mapping

import numpy as np

from tfrecords_tools.common.errors import InputError, make_unknown_name_error
from tpu_training.config import FuseConfig, TrainConfig
from tpu_training.engines.kernels import PORTABLE_KERNELS, Kernels, bind_kernels
from tpu_training.engines.quiet_keras import keras, layers, ops
from tpu_training.engines.replicas import Tensor, Tensors
from tpu_training.models.backbones import build_backbone, find_backbone
from tpu_training.models.blocks import get_blocks, get_named_parameters
from tpu_training.models.layers import FixedBatchNorm
from tpu_training.models.margins import apply_l2_normalization
from tpu_training.models.preprocessing import ImageSize, Preprocessing
from tpu_training.models.resizing import resize_feature_maps

NORM_EPSILON = 1e-5
POOLING_LAYER_NAME, PROJECTION_LAYER_NAME, EMBEDDING_LAYER_NAME = "pooling", "projection", "embedding"
"""The names of an image network's last layers."""
LINEAR_LAYER_NAME = "linear"
SEED_STRIDE = 2**20


def build_pooled_network(config: TrainConfig, dtype: str = "float32") -> keras.Model:
    """Pixels in 0–255 → backbone → pooling."""
    poolings = find_backbone(config.backbone).poolings
    name = config.pooling or next(iter(poolings))
    if name not in poolings:
        raise make_unknown_name_error(f"pooling for {config.backbone}", name, poolings)
    backbone = build_backbone(config.backbone, dtype, config.drop_path, poolings[name].blocks, config.patch_dropout)
    blocks = get_blocks(backbone)
    if config.frozen_blocks >= len(blocks):
        raise InputError(f"frozen_blocks={config.frozen_blocks}, but {config.backbone} has {len(blocks) - 1} blocks.")
    for block in blocks[: 1 + config.frozen_blocks] if config.frozen_blocks else ():
        block.trainable = False
    for block in blocks if config.has_frozen_batch_norm else ():
        block.has_fixed_statistics = bool(block.body.non_trainable_weights)
    pixels = keras.Input((None, None, 3), name="pixels")
    return keras.Model(pixels, poolings[name].make(name=POOLING_LAYER_NAME)(backbone(pixels)), name="embedder")


def build_image_network(config: TrainConfig, dtype: str = "float32") -> keras.Model:
    """Pixels in 0–255 → backbone → pooling → a bias-free projection → batch norm."""
    pooled = build_pooled_network(config, dtype)
    x = layers.Dropout(config.dropout, name="dropout", dtype="float32")(pooled.output)
    x = layers.Dense(config.embedding_size, use_bias=False, name=PROJECTION_LAYER_NAME, dtype="float32")(x)
    return keras.Model(
        pooled.input, _make_batch_norm(EMBEDDING_LAYER_NAME, config.has_frozen_batch_norm)(x), name="embedder"
    )


def build_fusion_network(config: FuseConfig, width: int) -> keras.Model:
    vectors = keras.Input((width,), name="vectors")
    x = _make_batch_norm("input_norm")(
        layers.Dropout(config.input_dropout, name="input_dropout", dtype="float32")(vectors)
    )
    x = layers.Dense(config.embedding_size, activation="silu", name=PROJECTION_LAYER_NAME, dtype="float32")(x)
    x = _make_batch_norm(EMBEDDING_LAYER_NAME)(x)
    if config.residual:
        linear = layers.Dense(config.embedding_size, name=LINEAR_LAYER_NAME, trainable=False, dtype="float32")
        x = layers.Add(name="sum", dtype="float32")([x, linear(vectors)])
    return keras.Model(vectors, layers.Dropout(config.dropout, name="dropout", dtype="float32")(x), name="fusion")


def _make_batch_norm(name: str, is_fixed: bool = False) -> layers.Layer:
    kind = FixedBatchNorm if is_fixed else layers.BatchNormalization
    return kind(momentum=0.9, epsilon=NORM_EPSILON, name=name, dtype="float32")


def make_preprocessing(config: TrainConfig, size: ImageSize | None = None) -> Preprocessing:
    """At `size`, or else at the training size; each side is rounded to one that the backbone takes."""
    return Preprocessing.from_size(size or config.image_size, config.fit, find_backbone(config.backbone).size_multiple)


def require_min_image_size(config: TrainConfig, preprocessing: Preprocessing) -> None:
    preprocessing.require_min_side(find_backbone(config.backbone).smallest_side, config.backbone)


def get_parameter_values(model: keras.Model) -> dict[str, np.ndarray]:
    return {name: np.array(variable.numpy()) for name, variable in get_named_parameters(model).items()}


def set_parameter_values(model: keras.Model, values: Mapping[str, np.ndarray]) -> None:
    for name, variable in get_named_parameters(model).items():
        variable.assign(values[name])


def call_stateless(
    model: keras.Model, values: Tensors, inputs: Tensor, seed: Tensor = None, kernels: Kernels = PORTABLE_KERNELS
) -> tuple[Tensor, Tensors]:
    """The outputs under `values`, and the updated statistics. With a `seed`, two integers, it is training."""
    parameters = get_named_parameters(model)
    mapping = [(variable, values[name]) for name, variable in parameters.items()]
    if seed is not None:
        known = {id(variable) for variable in parameters.values()}
        generators = [variable for variable in model.non_trainable_variables if id(variable) not in known]
        mapping += [
            (state, ops.cast(seed + ops.array([SEED_STRIDE * number, 0], "int32"), state.dtype))
            for number, state in enumerate(generators, 1)
        ]
    with bind_kernels(kernels), keras.StatelessScope(mapping) as scope:
        outputs = model(ops.cast(inputs, "float32"), training=seed is not None)
    return outputs, {name: scope.get_current_value(each) for name, each in parameters.items() if not each.trainable}


def compute_normalized_embeddings(
    network: Callable[[Tensor], Tensor], inputs: Tensor, preprocessing: Preprocessing | None
) -> Tensor:
    """The mean over an image's scales and mirror image, where `preprocessing` asks for those.

    From (batch, height, width, 3) pixels in 0–255, or (batch, width) vectors, to unit (batch, embedding_size).
    """
    if preprocessing is None or (len(preprocessing.scales) == 1 and not preprocessing.flip):
        return apply_l2_normalization(network(inputs))
    views = ops.cast(inputs, "float32")
    if preprocessing.flip:
        views = ops.concatenate([views, ops.flip(views, axis=2)])
    total = sum(
        apply_l2_normalization(network(resize_feature_maps(views, *preprocessing.compute_scaled_size(scale))))
        for scale in preprocessing.scales
    )
    return apply_l2_normalization(sum(ops.split(total, 2)) if preprocessing.flip else total)


def build_network(config: TrainConfig | FuseConfig, input_width: int, dtype: str = "float32") -> keras.Model:
    """Returns a run's network with initial weights. `input_width` is that of a fusion run's input vectors."""
    return (
        build_fusion_network(config, input_width)
        if isinstance(config, FuseConfig)
        else build_image_network(config, dtype)
    )
