"""From a map of features to one vector."""

from typing import Any

from tpu_training.engines.quiet_keras import keras, ops
from tpu_training.engines.replicas import Tensor
from tpu_training.models.layers import register_serializable
from tpu_training.models.transformer_layers import NamedWeightsLayer


@register_serializable
class GeM(keras.layers.Layer):
    """mean(x^p)^(1/p) over height and width, in float32."""

    def __init__(self, power: float = 3.0, dtype: Any = "float32", **kwargs: Any) -> None:
        super().__init__(dtype=dtype, **kwargs)
        self.power = power

    def call(self, features: Tensor) -> Tensor:
        positive = ops.maximum(ops.cast(features, "float32"), 1e-6)
        return ops.mean(positive**self.power, axis=(1, 2)) ** (1 / self.power)

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return input_shape[0], input_shape[-1]


@register_serializable
class NormedMean(NamedWeightsLayer):
    """The mean over height and width, with a pretrained layer norm before or after it."""

    def __init__(self, norm_name: str, norm_first: bool, epsilon: float, **kwargs: Any) -> None:
        super().__init__("", epsilon, **{**kwargs, "dtype": "float32"})
        self.norm_name, self.norm_first = norm_name, norm_first

    def build(self, input_shape: tuple[Any, ...]) -> None:
        self.add_layer_norm(self.norm_name, input_shape[-1])

    def call(self, features: Tensor) -> Tensor:
        if self.norm_first:
            return ops.mean(self.apply_layer_norm(self.norm_name, features), axis=(1, 2))
        return self.apply_layer_norm(self.norm_name, ops.mean(features, axis=(1, 2)))

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return input_shape[0], input_shape[-1]
