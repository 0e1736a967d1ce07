"""The JAX engine: one program, mapped over all devices of all hosts."""

import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import jax
import keras
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpu_training.engines import cache, host
from tpu_training.engines.base import (
    Arrays,
    CompiledProgram,
    DeviceState,
    Engine,
    PendingOutputs,
    ReplicaProgram,
    make_unreachable_tpu_error,
    select_fastest_gpu_dtype,
)
from tpu_training.engines.kernels import PORTABLE_KERNELS, Kernels
from tpu_training.engines.replicas import Tensor, Tensors

REPLICA_AXIS = "replica"
SHARDED_SPEC, REPLICATED_SPEC = PartitionSpec(REPLICA_AXIS), PartitionSpec()


def create_engine() -> "JaxEngine":
    if host.is_cpu_requested():
        jax.config.update("jax_platforms", "cpu")
    if host.get_cpu_replica_count() > 1:
        jax.config.update("jax_num_cpu_devices", host.get_cpu_replica_count())
    # Only the first of several hosts would write to it, and the others would keep it waiting.
    if host.count_hosts() == 1 and not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", str(cache.get_cache_directory("jax")))
        jax.config.update("jax_compilation_cache_max_size", cache.MAX_CACHE_BYTES)
        # Building a Keras model compiles hundreds of small programs, which add up to more than the large one.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if host.count_hosts() > 1 and not jax.distributed.is_initialized():
        _initialize_distributed_runtime()
    try:
        return JaxEngine(jax.devices())
    except RuntimeError as error:
        if host.should_use_tpu():
            raise make_unreachable_tpu_error("jax", str(error).strip().splitlines()[0]) from None
        raise


def _initialize_distributed_runtime() -> None:
    addresses, worker_index = host.read_cluster_spec()
    on_sigterm = signal.getsignal(signal.SIGTERM)
    if len(addresses) > 1:
        jax.distributed.initialize(addresses[0], len(addresses), worker_index, cluster_detection_method="deactivate")
    else:
        jax.distributed.initialize()
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_sigterm)  # JAX has put in a handler that swallows it.


class JaxEngine(Engine):
    name = "jax"

    def __init__(self, devices: Sequence[Any]) -> None:
        # A host's replicas are neighbours, so that it feeds one run of each batch.
        self.mesh = Mesh(np.array(sorted(devices, key=lambda device: device.process_index)), (REPLICA_AXIS,))
        self.device_kind, self.replica_count = devices[0].platform, len(devices)
        self.host_count, self.host_index = jax.process_count(), jax.process_index()
        generation = float(getattr(devices[0], "compute_capability", 0)) if self.device_kind == "gpu" else 0
        self.fast_dtype = "bfloat16" if self.device_kind == "tpu" else select_fastest_gpu_dtype(generation)
        # Keras takes cuDNN's attention where it fits. Its TPU kernel needs multiples of 128 tokens, so XLA's is used.
        attention = keras.ops.dot_product_attention if generation >= 8 else None
        self.kernels = Kernels(
            bfloat16_products=_compute_bfloat16_products,
            has_fast_gather=self.device_kind != "tpu",
            attention=attention,
            rematerialise=jax.checkpoint,
        )

    def build_jitted_function(self, program: ReplicaProgram, state: DeviceState, changes_state: bool = True) -> Any:
        """The program as a function of (state, batch) that returns the new state and the outputs."""

        def on_replica(tensors: Tensors, batch: Tensors) -> tuple[Tensors, Tensors]:
            changes, outputs = program(
                tensors,
                {name: part[0] for name, part in batch.items()},
                JaxReplicas(self.replica_count, jax.lax.axis_index(REPLICA_AXIS), self.kernels),
            )
            return {**tensors, **changes} if changes_state else {}, outputs

        layout = {name: SHARDED_SPEC if name in state.sharded_row_counts else REPLICATED_SPEC for name in state.tensors}
        # Unchecked, gradients stay local and collectives differentiate as TensorFlow's do.
        mapped = jax.shard_map(
            on_replica,
            mesh=self.mesh,
            in_specs=(layout, SHARDED_SPEC),
            out_specs=(layout if changes_state else {}, REPLICATED_SPEC),
            check_vma=False,
        )
        return jax.jit(mapped, donate_argnums=0 if changes_state else ())

    def compile_program(
        self,
        program: ReplicaProgram,
        state: DeviceState,
        exact: bool = False,
        changes_state: bool = True,
        is_float32_transformer: bool = False,
    ) -> CompiledProgram:
        jitted = self.build_jitted_function(program, state, changes_state)

        def start(batch: Arrays) -> PendingOutputs:
            placed = {
                name: array if isinstance(array, jax.Array) else self._make_global_array(array, SHARDED_SPEC)
                for name, array in batch.items()
            }
            with jax.default_matmul_precision("highest") if exact else nullcontext():
                changed, outputs = jitted(state.tensors, placed)
            state.tensors.update(changed)
            return lambda: {name: self._fetch_replicated(tensor) for name, tensor in outputs.items()}

        return CompiledProgram(start)

    def put_on_devices(self, local_parts: Sequence[np.ndarray] | np.ndarray) -> jax.Array:
        shards = jax.device_put([part[None] for part in local_parts], self.mesh.local_devices)
        shape = (self.replica_count, *local_parts[0].shape)
        return jax.make_array_from_single_device_arrays(shape, NamedSharding(self.mesh, SHARDED_SPEC), shards)

    def fetch_state(self, state: DeviceState) -> Arrays:
        for tensor in state.tensors.values():  # So that the transfers overlap.
            tensor.addressable_data(0).copy_to_host_async()
        return super().fetch_state(state)

    def is_out_of_memory(self, error: Exception) -> bool:
        return "RESOURCE_EXHAUSTED" in str(error)

    def _get_accelerator_memory_bytes(self) -> int | None:
        return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")

    def _make_global_array(self, array: np.ndarray, layout: PartitionSpec) -> jax.Array:
        return jax.make_array_from_process_local_data(NamedSharding(self.mesh, layout), array)

    def _put_replicated(self, array: np.ndarray) -> jax.Array:
        return self._make_global_array(np.array(array), REPLICATED_SPEC)  # A copy, as the buffer will be donated.

    def _put_sharded(self, local_parts: list[np.ndarray]) -> jax.Array:
        return self._make_global_array(np.concatenate(local_parts), SHARDED_SPEC)

    def _fetch_replicated(self, tensor: jax.Array) -> np.ndarray:
        return np.array(tensor.addressable_data(0))

    def _fetch_shards(self, tensor: jax.Array) -> list[np.ndarray]:
        return [np.asarray(tensor if self.host_count == 1 else multihost_utils.process_allgather(tensor, tiled=True))]


def _compute_bfloat16_products(left: Tensor, right: Tensor) -> Tensor:
    return jax.numpy.einsum("qd,nd->qn", left, right, preferred_element_type="float32")


class JaxReplicas:
    def __init__(self, count: int, index: Tensor, kernels: Kernels = PORTABLE_KERNELS) -> None:
        self.count, self.index, self.kernels = count, index, kernels

    def sum_across_replicas(self, tree: Any) -> Any:
        return tree if self.count == 1 else jax.lax.psum(tree, REPLICA_AXIS)

    def gather_across_replicas(self, tensor: Tensor) -> Tensor:
        return jax.lax.all_gather(tensor, REPLICA_AXIS)

    def run_loop(self, times: Tensor, body: Callable[[Tensor, Any], Any], carry: Any) -> Any:
        return jax.lax.fori_loop(0, times, body, carry)

    def compute_gradients(self, function: Callable[[Tensors], tuple[Tensor, Any]], at: Tensors) -> tuple[Tensors, Any]:
        return jax.grad(function, has_aux=True)(at)


def get_current_replicas() -> JaxReplicas:
    """Keras on JAX hands an optimizer the gradient of the whole batch, as if from one replica."""
    return JaxReplicas(1, 0)


def run_conditionally(condition: Tensor, action: Callable[[], None], variables: Sequence[Any]) -> None:
    """Runs `action`, which changes only these Keras variables, if `condition` holds."""
    before = [variable.value for variable in variables]

    def run_action() -> list[Tensor]:
        with keras.StatelessScope(list(zip(variables, before, strict=True))) as scope:
            action()
        return [scope.get_current_value(variable) for variable in variables]

    for variable, value in zip(variables, jax.lax.cond(condition, run_action, lambda: before), strict=True):
        variable.assign(value)
