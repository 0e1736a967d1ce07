"""What code running on one replica may ask of its engine."""

from collections.abc import Callable
from typing import Any, Protocol

Tensor = Any
Tensors = dict[str, Tensor]


class Replicas(Protocol):
    count: int
    index: Tensor
    kernels: Any
    """The engine's `Kernels`."""

    def sum_across_replicas(self, tree: Any) -> Any:
        """Each tensor summed over the replicas, in one all-reduce. Differentiable."""

    def gather_across_replicas(self, tensor: Tensor) -> Tensor:
        """All replicas' tensors, stacked along a new first axis. Differentiable."""

    def run_loop(self, times: Tensor, body: Callable[[Tensor, Any], Any], carry: Any) -> Any:
        """A compiled loop of `carry = body(i, carry)`, whose body may use collectives."""

    def compute_gradients(self, function: Callable[[Tensors], tuple[Tensor, Any]], at: Tensors) -> tuple[Tensors, Any]:
        """The gradients of `function`'s first result, and its second result."""
