"""The few things that an engine may do faster its own way, with a portable form of each."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from tpu_training.engines.quiet_keras import ops

Tensor = Any
FunctionTransform = Callable[[Callable[..., Any]], Callable[..., Any]]


def apply_portable_batch_norm(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """Normalises images by the batch's statistics; also returns its mean and unbiased variance.

    `x` is (batch, height, width, channels). The others are float32 (channels,).
    """
    precise = ops.cast(x, "float32")
    mean, variance = ops.moments(precise, axes=[0, 1, 2])
    scale = gamma * ops.rsqrt(variance + epsilon)
    count = ops.cast(ops.size(x) // x.shape[-1], "float32")
    unbiased = variance * count / ops.maximum(count - 1, 1)
    return ops.cast(precise * scale + (beta - mean * scale), x.dtype), mean, unbiased


def compute_bfloat16_products(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T` of bfloat16 matrices, accumulated in float32. No matrix unit rounds such operands further."""
    return ops.einsum("qd,nd->qn", ops.cast(left, "float32"), ops.cast(right, "float32"))


def _skip_fusion(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


@dataclass(frozen=True)
class Kernels:
    batch_norm: Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor, Tensor]] = apply_portable_batch_norm
    conv: Callable[[Tensor, Tensor, int, str], Tensor] = ops.conv
    bfloat16_products: Callable[[Tensor, Tensor], Tensor] = compute_bfloat16_products
    has_fast_gather: bool = True
    """Whether gathering single pixels is fast. On a TPU it is not."""
    fuse: FunctionTransform = _skip_fusion
    """Compiles a function of tensors, free of collectives, so that its element-wise steps share one pass."""
    attention: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    """Fused attention over (batch, tokens, heads, width) in half precision, where the engine has it."""
    rematerialise: FunctionTransform | None = None
    """Makes the backward pass compute a function again, in place of keeping its intermediate tensors."""


PORTABLE_KERNELS = Kernels()
_current_kernels = ContextVar("kernels", default=PORTABLE_KERNELS)


def get_current_kernels() -> Kernels:
    """Those of the model call that is under way. Keras passes layers nothing but tensors and `training`."""
    return _current_kernels.get()


@contextmanager
def bind_kernels(chosen: Kernels) -> Iterator[None]:
    token = _current_kernels.set(chosen)
    try:
        yield
    finally:
        _current_kernels.reset(token)
