"""The layers of convolutional backbones. Each is named as in timm, and loads its own weights from timm's tensors."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tpu_training.engines.kernels import get_current_kernels
from tpu_training.engines.quiet_keras import keras, ops
from tpu_training.engines.replicas import Tensor

register_serializable = keras.saving.register_keras_serializable("tpu_training")
TimmTensors = Mapping[str, np.ndarray]
_FAN_OUT_INITIALIZER = {
    "class_name": "VarianceScaling",
    "config": {"scale": 2.0, "mode": "fan_out", "distribution": "uniform"},
}


def transpose_conv_kernel(tensor: np.ndarray) -> np.ndarray:
    """PyTorch's (out, in, height, width) in Keras's order."""
    return tensor.transpose(2, 3, 1, 0)


def _apply_silu(x: Tensor) -> Tensor:
    """In this form TensorFlow merges it into the convolution before it."""
    return x * ops.sigmoid(x)


def compute_strided_shape(input_shape: tuple[Any, ...], stride: int, channels: int) -> tuple[Any, ...]:
    height, width = (side and -(-side // stride) for side in input_shape[1:3])
    return input_shape[0], height, width, channels


def pad_symmetrically(x: Tensor, size: int) -> Tensor:
    """PyTorch pads both sides alike, also at stride 2, where "same" does not."""
    edge = size // 2
    return ops.pad(x, [(0, 0), (edge, edge), (edge, edge), (0, 0)]) if edge else x


class BackboneLayer(keras.layers.Layer):
    """Weights stay float32, and are cast where they meet the activations."""

    def add_float32_weight(
        self, name: str, shape: Sequence[int], initializer: Any, trainable: bool = True
    ) -> keras.Variable:
        return self.add_weight(name=name, shape=shape, initializer=initializer, trainable=trainable, autocast=False)

    def cast_to_compute_dtype(self, value: Tensor) -> Tensor:
        return ops.cast(value, self.compute_dtype)

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return input_shape

    def get_saved_activation_shapes(self, output_shape: tuple[int, ...]) -> list[tuple[int, ...]]:
        """Of the large tensors that the backward pass needs from this layer, to estimate memory."""
        return [output_shape]

    def convert_timm_weights(self, tensors: TimmTensors) -> list[np.ndarray]:
        """This layer's weights, in order."""
        raise NotImplementedError


@register_serializable
class PixelScaling(BackboneLayer):
    """From pixels in 0–255 to what the pretrained weights expect."""

    def build(self, input_shape: tuple[Any, ...]) -> None:
        self.mean = self.add_float32_weight("mean", (3,), keras.initializers.Constant(0.5), trainable=False)
        self.deviation = self.add_float32_weight("deviation", (3,), keras.initializers.Constant(0.5), trainable=False)

    def call(self, pixels: Tensor) -> Tensor:
        return self.cast_to_compute_dtype((ops.cast(pixels, "float32") / 255 - self.mean) / self.deviation)

    def convert_timm_weights(self, tensors: TimmTensors) -> list[np.ndarray]:
        return [tensors["pixel_mean"], tensors["pixel_deviation"]]


@register_serializable
class FixedBatchNorm(keras.layers.BatchNormalization):
    """It learns its scale and offset, and keeps the statistics that it was given."""

    def call(self, inputs: Tensor, training: bool = False, mask: Tensor = None) -> Tensor:
        return super().call(inputs, training=False, mask=mask)


@register_serializable
class ConvNorm(BackboneLayer):
    """Convolution, batch norm and an activation. Outside training the norm is folded into the kernel."""

    MOMENTUM = 0.9

    def __init__(
        self,
        filters: int | None,
        size: int,
        stride: int,
        norm_name: str,
        activate: bool = True,
        as_resnet: bool = False,
        **kwargs: Any,
    ) -> None:
        """Without `filters`, the convolution is depthwise. `as_resnet` takes ReLU and PyTorch's padding and epsilon."""
        super().__init__(**kwargs)
        self.filters, self.size, self.stride = filters, size, stride
        self.norm_name, self.activate, self.as_resnet = norm_name, activate, as_resnet
        self.epsilon = 1e-5 if as_resnet else 1e-3

    def build(self, input_shape: tuple[Any, ...]) -> None:
        channels = (self.filters or input_shape[-1],)
        self.kernel = self.add_float32_weight(
            "kernel", (self.size, self.size, input_shape[-1], self.filters or 1), _FAN_OUT_INITIALIZER
        )
        self.gamma = self.add_float32_weight("gamma", channels, "ones")
        self.beta = self.add_float32_weight("beta", channels, "zeros")
        self.moving_mean = self.add_float32_weight("moving_mean", channels, "zeros", trainable=False)
        self.moving_variance = self.add_float32_weight("moving_variance", channels, "ones", trainable=False)

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        convolve = get_current_kernels().conv if self.filters else ops.depthwise_conv
        gamma, beta, padding = self.gamma.value, self.beta.value, "same"
        if self.as_resnet and self.stride > 1:
            x, padding = pad_symmetrically(x, self.size), "valid"
        if training and self.trainable:
            x = convolve(x, self.cast_to_compute_dtype(self.kernel), self.stride, padding)
            x, mean, variance = get_current_kernels().batch_norm(x, gamma, beta, self.epsilon)
            for moving, latest in ((self.moving_mean, mean), (self.moving_variance, variance)):
                moving.assign(moving.value * self.MOMENTUM + latest * (1 - self.MOMENTUM))
        else:
            scale = gamma * ops.rsqrt(self.moving_variance.value + self.epsilon)
            kernel = self.kernel.value * (scale if self.filters else scale[:, None])
            x = convolve(x, self.cast_to_compute_dtype(kernel), self.stride, padding)
            x = ops.add(x, self.cast_to_compute_dtype(beta - self.moving_mean.value * scale))
        if not self.activate:
            return x
        if self.as_resnet:
            return ops.relu(x)
        return get_current_kernels().fuse(_apply_silu)(x) if training else _apply_silu(x)

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return compute_strided_shape(input_shape, self.stride, self.filters or input_shape[-1])

    def get_saved_activation_shapes(self, output_shape: tuple[int, ...]) -> list[tuple[int, ...]]:
        return [output_shape] * (3 if self.activate else 2)

    def convert_timm_weights(self, tensors: TimmTensors) -> list[np.ndarray]:
        kernel = transpose_conv_kernel(tensors[f"{self.name}.weight"])
        norm = [tensors[f"{self.norm_name}.{part}"] for part in ("weight", "bias", "running_mean", "running_var")]
        return [kernel if self.filters else kernel.swapaxes(2, 3), *norm]


@register_serializable
class SqueezeExcite(BackboneLayer):
    def __init__(self, reduced: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.reduced = reduced

    def build(self, input_shape: tuple[Any, ...]) -> None:
        self.reduce_kernel = self.add_float32_weight("reduce_kernel", (input_shape[-1], self.reduced), "glorot_uniform")
        self.reduce_bias = self.add_float32_weight("reduce_bias", (self.reduced,), "zeros")
        self.expand_kernel = self.add_float32_weight("expand_kernel", (self.reduced, input_shape[-1]), "glorot_uniform")
        self.expand_bias = self.add_float32_weight("expand_bias", (input_shape[-1],), "zeros")

    def call(self, x: Tensor) -> Tensor:
        summary = ops.mean(x, axis=(1, 2))
        summary = ops.silu(
            summary @ self.cast_to_compute_dtype(self.reduce_kernel) + self.cast_to_compute_dtype(self.reduce_bias)
        )
        gate = ops.sigmoid(
            summary @ self.cast_to_compute_dtype(self.expand_kernel) + self.cast_to_compute_dtype(self.expand_bias)
        )
        return x * gate[:, None, None]

    def convert_timm_weights(self, tensors: TimmTensors) -> list[np.ndarray]:
        parts = (f"{self.name}.conv_reduce", f"{self.name}.conv_expand")
        return [
            value
            for part in parts
            for value in (transpose_conv_kernel(tensors[f"{part}.weight"])[0, 0], tensors[f"{part}.bias"])
        ]


@register_serializable
class StandardisedConv(BackboneLayer):
    """NFNet's convolution, whose kernel is standardised in place of a batch norm."""

    EPSILON, SILU_GAIN = 1e-5, 1.7881293296813965

    def __init__(self, filters: int, size: int, stride: int = 1, groups: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.filters, self.size, self.stride, self.groups = filters, size, stride, groups

    def build(self, input_shape: tuple[Any, ...]) -> None:
        shape = (self.size, self.size, input_shape[-1] // self.groups, self.filters)
        self.kernel = self.add_float32_weight("kernel", shape, "lecun_uniform")
        self.gain = self.add_float32_weight("gain", (self.filters,), "ones")
        self.bias = self.add_float32_weight("bias", (self.filters,), "zeros")

    def call(self, x: Tensor) -> Tensor:
        mean, variance = ops.moments(self.kernel.value, axes=[0, 1, 2])
        gain = self.gain.value * (self.SILU_GAIN / math.sqrt(math.prod(self.kernel.shape[:3])))
        kernel = self.cast_to_compute_dtype((self.kernel.value - mean) * ops.rsqrt(variance + self.EPSILON) * gain)
        x = pad_symmetrically(x, self.size)
        # TensorFlow cannot train a grouped convolution on a CPU, so each group is its own.
        groups = zip(ops.split(x, self.groups, axis=3), ops.split(kernel, self.groups, axis=3), strict=True)
        x = ops.concatenate([ops.conv(part, part_kernel, self.stride) for part, part_kernel in groups], axis=3)
        return ops.add(x, self.cast_to_compute_dtype(self.bias))

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return compute_strided_shape(input_shape, self.stride, self.filters)

    def get_saved_activation_shapes(self, output_shape: tuple[int, ...]) -> list[tuple[int, ...]]:
        return [output_shape] * 3

    def convert_timm_weights(self, tensors: TimmTensors) -> list[np.ndarray]:
        kernel, gain, bias = (tensors[f"{self.name}.{part}"] for part in ("weight", "gain", "bias"))
        return [transpose_conv_kernel(kernel), gain.ravel(), bias]


@register_serializable
class ChannelAttention(BackboneLayer):
    """Efficient channel attention: a gate from a 1-D convolution across the channels' means."""

    def build(self, input_shape: tuple[Any, ...]) -> None:
        size = max(3, int((math.log2(input_shape[-1]) + 1) / 2) | 1)
        self.kernel = self.add_float32_weight("kernel", (size, 1, 1), "lecun_uniform")

    def call(self, x: Tensor) -> Tensor:
        gate = ops.conv(ops.mean(x, axis=(1, 2))[..., None], self.cast_to_compute_dtype(self.kernel), padding="same")
        return x * ops.sigmoid(gate[:, None, None, :, 0])

    def convert_timm_weights(self, tensors: TimmTensors) -> list[np.ndarray]:
        return [tensors[f"{self.name}.conv.weight"].transpose(2, 1, 0)]
