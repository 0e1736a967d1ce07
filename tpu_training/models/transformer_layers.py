"""What transformers and ConvNeXt are made of. A part's weights have timm's names, so loading them is a look-up.

The stream between blocks stays in float32; only the matrix products and what lies between them do not.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tpu_training.engines.kernels import get_current_kernels
from tpu_training.engines.quiet_keras import keras, ops
from tpu_training.engines.replicas import Tensor
from tpu_training.models.layers import BackboneLayer, TimmTensors, register_serializable, transpose_conv_kernel

_DEFAULT_INITIALIZER = {"class_name": "RandomUniform", "config": {"minval": -0.035, "maxval": 0.035}}
QUICK_GELU_SLOPE = 1.702


def apply_gelu(x: Tensor) -> Tensor:
    precise = ops.cast(x, "float32")
    return ops.cast(0.5 * precise * (1 + ops.erf(precise * 0.5**0.5)), x.dtype)


def apply_tanh_gelu(x: Tensor) -> Tensor:
    return ops.cast(ops.gelu(ops.cast(x, "float32"), approximate=True), x.dtype)


def apply_quick_gelu(x: Tensor) -> Tensor:
    return x * ops.sigmoid(QUICK_GELU_SLOPE * x)


class NamedWeightsLayer(BackboneLayer):
    """A layer whose weight `NAME` is timm's tensor `PREFIX.NAME`, transposed to Keras's order."""

    def __init__(self, prefix: str, epsilon: float = 1e-6, drop_path: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.prefix, self.epsilon, self.drop_path = prefix, epsilon, drop_path
        self.parts: dict[str, keras.Variable] = {}
        self.seeds = keras.random.SeedGenerator() if drop_path else None

    def add_named_weight(self, name: str, shape: Sequence[int], initializer: Any = _DEFAULT_INITIALIZER) -> None:
        self.parts[name] = self.add_float32_weight(name, shape, initializer)

    def add_linear(self, name: str, *shape: int, use_bias: bool = True) -> None:
        self.add_named_weight(f"{name}.weight", shape)
        if use_bias:
            self.add_named_weight(f"{name}.bias", shape[-1:], "zeros")

    def add_layer_norm(self, name: str, width: int) -> None:
        self.add_named_weight(f"{name}.weight", (width,), "ones")
        self.add_named_weight(f"{name}.bias", (width,), "zeros")

    def add_mlp(self, name: str, width: int, hidden: int) -> None:
        self.add_linear(f"{name}.fc1", width, hidden)
        self.add_linear(f"{name}.fc2", hidden, width)

    def get_weight_tensor(self, name: str) -> Tensor:
        return ops.convert_to_tensor(self.parts[name].value)

    def apply_linear(self, name: str, x: Tensor) -> Tensor:
        kernel = self.cast_to_compute_dtype(self.get_weight_tensor(f"{name}.weight"))
        kernel = ops.reshape(kernel, (-1, kernel.shape[-1]))
        rows = ops.matmul(
            ops.reshape(self.cast_to_compute_dtype(x), (-1, x.shape[-1])), kernel
        )  # As one plain matrix, it is quickest.
        if f"{name}.bias" in self.parts:
            rows = ops.add(rows, self.cast_to_compute_dtype(self.get_weight_tensor(f"{name}.bias")))
        return ops.reshape(rows, (-1, *x.shape[1:-1], kernel.shape[-1]))

    def embed_patches(self, name: str, maps: Tensor) -> Tensor:
        """A convolution whose stride is its size: each patch becomes one vector."""
        size = self.parts[f"{name}.weight"].shape[0]
        rows, columns, channels = maps.shape[1] // size, maps.shape[2] // size, maps.shape[3]
        cut = ops.reshape(maps[:, : rows * size, : columns * size], (-1, rows, size, columns, size * channels))
        return self.apply_linear(
            name, ops.reshape(ops.swapaxes(cut, 2, 3), (-1, rows, columns, size * size * channels))
        )

    def apply_layer_norm(self, name: str, x: Tensor, dtype: str | None = None) -> Tensor:
        function = _make_layer_norm(self.epsilon, dtype or self.compute_dtype)
        return get_current_kernels().fuse(function)(
            x, self.get_weight_tensor(f"{name}.weight"), self.get_weight_tensor(f"{name}.bias")
        )

    def apply_mlp(self, name: str, x: Tensor, activation: Callable[[Tensor], Tensor] = apply_gelu) -> Tensor:
        return self.apply_linear(
            f"{name}.fc2", get_current_kernels().fuse(activation)(self.apply_linear(f"{name}.fc1", x))
        )

    def apply_residual(self, stream: Tensor, branch: Tensor, training: bool, scale_name: str = "") -> Tensor:
        """Adds a branch, which drop path leaves out for some of the images."""
        scale = self.get_weight_tensor(scale_name) if scale_name in self.parts else ops.ones((1,), "float32")
        if training and self.drop_path:
            uniform_samples = keras.random.uniform(
                (ops.shape(stream)[0], *[1] * (len(stream.shape) - 1)), dtype="float32", seed=self.seeds
            )
            scale = scale * ops.cast(uniform_samples >= self.drop_path, "float32") / (1 - self.drop_path)
        return get_current_kernels().fuse(_add_scaled_branch)(stream, branch, scale)

    def convert_timm_weights(self, tensors: TimmTensors) -> list[np.ndarray]:
        return [self.convert_timm_tensor(name, tensors[f"{self.prefix}.{name}".lstrip(".")]) for name in self.parts]

    def convert_timm_tensor(self, name: str, tensor: np.ndarray) -> np.ndarray:
        if not name.endswith(".weight"):
            return tensor
        return transpose_conv_kernel(tensor) if tensor.ndim == 4 else tensor.T


@register_serializable
class PatchDropout(keras.layers.Layer):
    """In training, removes a random `rate` of each image's patch tokens (Liu et al. 2023, PatchDropout)."""

    def __init__(self, rate: float, extra_tokens: int, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.rate, self.extra_tokens = rate, extra_tokens
        self.seeds = keras.random.SeedGenerator()

    def call(self, tokens: Tensor, training: bool = False) -> Tensor:
        if not training:
            return tokens
        extras, patches = tokens[:, : self.extra_tokens], tokens[:, self.extra_tokens :]
        priorities = keras.random.uniform(patches.shape[:2], dtype="float32", seed=self.seeds)
        _, kept_indices = ops.top_k(priorities, max(1, round(patches.shape[1] * (1 - self.rate))))
        first_indices = ops.arange(patches.shape[0], dtype="int32")[:, None] * patches.shape[1]
        kept = ops.take(ops.reshape(patches, (-1, patches.shape[2])), first_indices + kept_indices, axis=0)
        return ops.concatenate([extras, kept], axis=1)

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return input_shape


def compute_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor = None) -> Tensor:
    """From (batch, tokens, heads, width) to (batch, tokens, heads × width).

    `bias` is (windows, heads, tokens, tokens), where each image is so many rows of the batch.
    """
    _, tokens, heads, width = query.shape
    fused = get_current_kernels().attention
    if fused and bias is None and keras.backend.standardize_dtype(query.dtype) != "float32":
        return ops.reshape(fused(query, key, value), (-1, tokens, heads * width))
    query, key, value = (ops.swapaxes(part, 1, 2) for part in (query, key, value))
    logits = ops.einsum("bhqd,bhkd->bhqk", query * width**-0.5, key)
    if bias is not None:
        by_image = ops.reshape(logits, (-1, bias.shape[0], *logits.shape[1:])) + ops.cast(bias, logits.dtype)
        logits = ops.reshape(by_image, (-1, *logits.shape[1:]))
    shares = get_current_kernels().fuse(_apply_float32_softmax)(logits)
    return ops.reshape(ops.swapaxes(ops.matmul(shares, value), 1, 2), (-1, tokens, heads * width))


def split_heads(x: Tensor, parts: int, heads: int) -> list[Tensor]:
    """From (batch, tokens, parts × heads × width)."""
    width = x.shape[-1] // (parts * heads)
    return [ops.reshape(part, (-1, x.shape[1], heads, width)) for part in (ops.split(x, parts, axis=2))]


def _apply_float32_softmax(logits: Tensor) -> Tensor:
    return ops.cast(ops.softmax(ops.cast(logits, "float32")), logits.dtype)


def _add_scaled_branch(stream: Tensor, branch: Tensor, scale: Tensor) -> Tensor:
    return ops.cast(stream, "float32") + ops.cast(branch, "float32") * scale


@functools.cache
def _make_layer_norm(epsilon: float, dtype: str) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    def apply_layer_norm(x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
        centred = ops.cast(x, "float32")
        centred = centred - ops.mean(centred, axis=-1, keepdims=True)
        variance = ops.mean(ops.square(centred), axis=-1, keepdims=True)
        return ops.cast(centred * ops.rsqrt(variance + epsilon) * gamma + beta, dtype)

    return apply_layer_norm
