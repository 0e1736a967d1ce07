"""Many small tensors, held end to end as one.

A network has hundreds of parameters, and the optimizer does some twenty operations on each. On a few packs, the same
arithmetic is far quicker to trace, to compile and to run.
"""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from types import ModuleType

import numpy as np

from tpu_training.engines.replicas import Tensors

ShapesByName = dict[str, tuple[int, ...]]
MAX_FLATTENED_TENSOR_SIZE = 2**18
"""A larger tensor stays by itself, as it would only be copied for nothing."""


@dataclass(frozen=True)
class FlatBufferLayout:
    """In the methods, `ops` is `numpy` or `keras.ops`. Tensors that belong to no pack pass through."""

    shapes_by_buffer: dict[str, ShapesByName] = field(default_factory=dict)
    """By the pack's name."""

    @classmethod
    def from_shapes(cls, shapes: ShapesByName, kinds: Mapping[str, Hashable]) -> "FlatBufferLayout":
        """A pack for each kind. It is named after its first member."""
        by_kind: dict[Hashable, ShapesByName] = {}
        for name, shape in shapes.items():
            if math.prod(shape) <= MAX_FLATTENED_TENSOR_SIZE:
                by_kind.setdefault(kinds[name], {})[name] = shape
        return cls({next(iter(members)): members for members in by_kind.values() if len(members) > 1})

    def with_prefixes(self, groups: Iterable[str]) -> "FlatBufferLayout":
        """The same packs for tensors named `GROUP/NAME`."""
        return FlatBufferLayout(
            {
                f"{group}/{pack}": {f"{group}/{name}": shape for name, shape in members.items()}
                for group in groups
                for pack, members in self.shapes_by_buffer.items()
            }
        )

    def flatten_tensors(self, ops: ModuleType, tensors: Mapping[str, np.ndarray]) -> Tensors:
        packed = dict(tensors)
        for pack, members in self.shapes_by_buffer.items():
            if pack in tensors:
                parts = [
                    _reshape_if_needed(ops, packed.pop(name), (math.prod(shape),)) for name, shape in members.items()
                ]
                packed[pack] = ops.concatenate(parts)
        return packed

    def unflatten_tensors(self, ops: ModuleType, tensors: Tensors) -> Tensors:
        unpacked = dict(tensors)
        for pack, members in self.shapes_by_buffer.items():
            if pack in tensors:
                ends = np.cumsum([math.prod(shape) for shape in members.values()])
                parts = ops.split(tensors[pack], ends[:-1].tolist())
                for (name, shape), part in zip(members.items(), parts, strict=True):
                    unpacked[name] = _reshape_if_needed(ops, part, shape)
        return unpacked


def _reshape_if_needed(ops: ModuleType, tensor: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return tensor if tuple(tensor.shape) == shape else ops.reshape(tensor, shape)
