"""The contract between an engine and the code that it runs."""

import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from tfrecords_tools.common.errors import InputError
from tpu_training.engines import host
from tpu_training.engines.flat_buffers import FlatBufferLayout
from tpu_training.engines.replicas import Replicas, Tensors

Arrays = dict[str, np.ndarray]
ReplicaProgram = Callable[[Tensors, Tensors, Replicas], tuple[Tensors, Tensors]]
"""One replica's pure function: (state, batch, replicas) → (changed state, outputs alike on all replicas)."""
PendingOutputs = Callable[[], Arrays]
"""Waits for a call that is under way, and returns its outputs."""
Result = TypeVar("Result")

JAX_TPU_INSTALL_HINT = "Uninstall any tensorflow-tpu, which needs another libtpu, and then install 'jax[tpu]'."
TPU_SETUP_HINTS = {
    "tensorflow": (
        "On Kaggle or Colab, restart and import tpu_training before Keras, with KERAS_BACKEND unset or 'jax'. "
        "On a Cloud TPU VM, install tensorflow-tpu==2.19.1 and import tpu_training before TensorFlow."
    ),
    "jax": f"{JAX_TPU_INSTALL_HINT} End any other process or notebook that holds the TPU.",
}


def select_fastest_gpu_dtype(generation: float) -> str:
    """By compute capability: from Ampere on; V100 and T4; P100 and older."""
    return "bfloat16" if generation >= 8 else "float16" if generation >= 7 else "float32"


def make_unreachable_tpu_error(engine: str, cause: object) -> InputError:
    return InputError(
        f"This host has a TPU that {engine} cannot use: {cause}. {TPU_SETUP_HINTS[engine]} "
        "To run on the CPU all the same, set TPU_TRAINING_DEVICE=cpu."
    )


def prefetch_results(calls: Iterable[Callable[[], Result]]) -> Iterator[Result]:
    """Their results. Each call is started before the last one is waited for, so that the devices are never idle."""
    waiting = None
    for call in calls:
        if waiting:
            yield waiting()
        waiting = call
    if waiting:
        yield waiting()


@dataclass(frozen=True)
class StateLayout:
    """How named arrays are held on the devices. By default, each replica has a copy of each."""

    sharded_names: Collection[str] = ()
    flat_buffer_layout: FlatBufferLayout = field(default_factory=FlatBufferLayout)


@dataclass
class DeviceState:
    """Named tensors on the devices."""

    tensors: dict[str, Any]
    sharded_row_counts: dict[str, int]
    """The tensors that are split across replicas along their first axis, and their length before padding."""
    flat_buffer_layout: FlatBufferLayout = field(default_factory=FlatBufferLayout)


@dataclass
class CompiledProgram:
    """A program on all replicas. A batch's first axis runs over this host's replicas."""

    start_call: Callable[[Arrays], PendingOutputs]

    def __call__(self, batch: Arrays) -> Arrays:
        return self.start_call(batch)()


class Engine(ABC):
    name: str
    device_kind: str
    replica_count: int
    host_count: int
    host_index: int
    fast_dtype: str
    """The quickest type that the devices compute in: bfloat16, float16 or float32."""

    def __str__(self) -> str:
        hosts = f" on {self.host_count} hosts" if self.host_count > 1 else ""
        return f"{self.name}, {self.replica_count} × {self.device_kind.upper()}{hosts}"

    @property
    def local_replica_count(self) -> int:
        return self.replica_count // self.host_count

    @property
    def is_chief(self) -> bool:
        return self.host_index == 0

    def get_host_slice(self, count: int) -> slice:
        """This host's part of `count` things that are dealt out to all replicas in order."""
        each = count // self.host_count
        return slice(self.host_index * each, (self.host_index + 1) * each)

    def create_device_state(self, arrays: Mapping[str, np.ndarray], layout: StateLayout | None = None) -> DeviceState:
        layout, tensors = layout or StateLayout(), {}
        arrays = layout.flat_buffer_layout.flatten_tensors(np, arrays)
        for name, array in sorted(arrays.items()):  # One order, so that sums round alike after a resume.
            if name in layout.sharded_names:
                padding = [(0, -len(array) % self.replica_count)] + [(0, 0)] * (array.ndim - 1)
                parts = np.split(np.pad(array, padding), self.replica_count)
                tensors[name] = self._put_sharded(parts[self.get_host_slice(self.replica_count)])
            else:
                tensors[name] = self._put_replicated(array)
        return DeviceState(
            tensors, {name: len(arrays[name]) for name in layout.sharded_names}, layout.flat_buffer_layout
        )

    def fetch_state(self, state: DeviceState) -> Arrays:
        """The whole state, whatever the replica count. All hosts must call it together."""
        arrays = {}
        for name, tensor in state.tensors.items():
            if name in state.sharded_row_counts:
                arrays[name] = np.concatenate(self._fetch_shards(tensor))[: state.sharded_row_counts[name]]
            else:
                arrays[name] = self._fetch_replicated(tensor)
        return state.flat_buffer_layout.unflatten_tensors(np, arrays)

    def broadcast_from_chief(self, value: int = 0) -> int:
        """The writer's value, once every host has got here."""
        return self.gather_integer_from_hosts(value)[0]

    def gather_integer_from_hosts(self, value: int) -> list[int]:
        """Each host's value."""
        if self.host_count == 1:
            return [value]
        values = self._all_gather_program({"value": np.full(self.local_replica_count, value, np.int32)})["all"]
        return values[:: self.local_replica_count].tolist()

    @functools.cached_property
    def _all_gather_program(self) -> CompiledProgram:
        return self.compile_program(
            lambda _, batch, replicas: ({}, {"all": replicas.gather_across_replicas(batch["value"])}),
            DeviceState({}, {}),
        )

    def get_device_memory_bytes(self) -> int | None:
        """What each device offers, where that is known."""
        if stated := os.environ.get("TPU_TRAINING_MEMORY_GIB"):
            return round(float(stated) * 2**30)
        if self.device_kind == "cpu":
            memory = host.get_cpu_memory_bytes()
            return memory and memory // self.local_replica_count
        return self._get_accelerator_memory_bytes()

    @abstractmethod
    def compile_program(
        self,
        program: ReplicaProgram,
        state: DeviceState,
        exact: bool = False,
        changes_state: bool = True,
        is_float32_transformer: bool = False,
    ) -> CompiledProgram:
        """Each call runs `program` on every replica and updates `state`. `exact` keeps matrix products in float32.

        `is_float32_transformer` is a hint for how to compile it on a CPU.
        """

    @abstractmethod
    def put_on_devices(self, local_parts: Sequence[np.ndarray] | np.ndarray) -> Any:
        """Transfers one array to each of this host's replicas. The result can be a value of any number of batches."""

    @abstractmethod
    def is_out_of_memory(self, error: Exception) -> bool: ...

    @abstractmethod
    def _get_accelerator_memory_bytes(self) -> int | None: ...

    @abstractmethod
    def _put_replicated(self, array: np.ndarray) -> Any: ...

    @abstractmethod
    def _put_sharded(self, local_parts: list[np.ndarray]) -> Any: ...

    @abstractmethod
    def _fetch_replicated(self, tensor: Any) -> np.ndarray: ...

    @abstractmethod
    def _fetch_shards(self, tensor: Any) -> list[np.ndarray]: ...
