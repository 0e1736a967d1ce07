"""How each of a network's parameters is trained: at what share of the learning rate, and whether it decays."""

from typing import NamedTuple

import keras

from tpu_training.config import Optimisation, TrainConfig
from tpu_training.models.backbones import find_backbone
from tpu_training.models.blocks import get_blocks, get_named_parameters
from tpu_training.models.networks import POOLING_LAYER_NAME


class ParameterGroup(NamedTuple):
    learning_rate_factor: float
    has_weight_decay: bool


def build_parameter_groups(model: keras.Model, config: Optimisation) -> dict[str, ParameterGroup]:
    factors: dict[str, float] = {}
    not_decayed: tuple[str, ...] = ()
    if isinstance(config, TrainConfig):
        not_decayed = find_backbone(config.backbone).not_decayed
        factors = dict.fromkeys(get_named_parameters(model.get_layer(POOLING_LAYER_NAME)), config.backbone_rate_factor)
        for distance, block in enumerate(reversed(get_blocks(model))):
            factors |= dict.fromkeys(
                get_named_parameters(block), config.backbone_rate_factor * config.layer_decay**distance
            )
    return {
        name: ParameterGroup(factors.get(name, 1.0), variable.ndim > 1 and not name.endswith(not_decayed))
        for name, variable in get_named_parameters(model).items()
    }


def get_frozen_parameter_names(model: keras.Model) -> set[str]:
    layers = [*get_blocks(model), *model.layers]
    return {name for layer in layers if not layer.trainable for name in get_named_parameters(layer)}
