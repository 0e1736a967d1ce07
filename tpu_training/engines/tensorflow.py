"""The tf.distribute engine: TPUStrategy on a TPU, mirrored across GPUs or hosts, else one device."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import tensorflow as tf

from tfrecords_tools.common.errors import InputError
from tpu_training.engines import host
from tpu_training.engines.base import (
    JAX_TPU_INSTALL_HINT,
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

tf.get_logger().setLevel("ERROR")
warnings.filterwarnings("ignore", "Converting sparse IndexedSlices")  # The centres' gradient is dense anyway.
# Unless told otherwise, TPUStrategy prepares for inputs of any size.
STATIC_SHAPE_RUN_OPTIONS = tf.distribute.RunOptions(experimental_enable_dynamic_batch_size=False)
# Then a whole transformer is faster under XLA. Earlier releases have not been timed.
XLA_HAS_FAST_CPU_MATMUL = tuple(map(int, tf.__version__.split(".")[:2])) >= (2, 22)


def create_engine() -> "TensorFlowEngine":
    if host.should_use_tpu():
        return TensorFlowEngine(_create_tpu_strategy(), "tpu")
    if host.is_cpu_requested():
        with suppress(RuntimeError):  # Too late once TensorFlow has started; the devices below still hold.
            tf.config.set_visible_devices([], "GPU")
    if host.get_cpu_replica_count() > 1:
        logical = [tf.config.LogicalDeviceConfiguration()] * host.get_cpu_replica_count()
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], logical)
    kind = "GPU" if tf.config.get_visible_devices("GPU") and not host.is_cpu_requested() else "CPU"
    addresses, worker_index = host.read_cluster_spec()
    if len(addresses) > 1:
        return TensorFlowEngine(tf.distribute.MultiWorkerMirroredStrategy(), kind.lower(), len(addresses), worker_index)
    return create_engine_on_devices([device.name for device in tf.config.list_logical_devices(kind)], kind.lower())


def create_engine_on_devices(devices: list[str], kind: str = "cpu") -> "TensorFlowEngine":
    if len(devices) == 1:
        return TensorFlowEngine(tf.distribute.OneDeviceStrategy(devices[0]), kind)
    # Virtual CPUs share their memory, and have no use for a ring.
    reduction = tf.distribute.ReductionToOneDevice() if kind == "cpu" else None
    return TensorFlowEngine(tf.distribute.MirroredStrategy(devices, reduction), kind)


def _create_tpu_strategy() -> tf.distribute.TPUStrategy:
    if not host.get_package_version("tensorflow-tpu"):
        raise make_unreachable_tpu_error("tensorflow", "this build of TensorFlow has no TPU support")
    if host.count_pod_hosts() > 1:
        # The pod's TensorFlow servers could not run the Python generator that feeds the images.
        raise InputError(f"A TPU pod needs the JAX engine. {JAX_TPU_INSTALL_HINT} Leave KERAS_BACKEND unset.")
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu="local")  # Other names go to the cloud.
        topology = tf.tpu.experimental.initialize_tpu_system(resolver)
        cores = resolver.get_tpu_system_metadata().num_cores
        assignment = tf.tpu.experimental.DeviceAssignment.build(topology, num_replicas=cores)
        return tf.distribute.TPUStrategy(resolver, experimental_device_assignment=assignment)
    except (tf.errors.OpError, ValueError, RuntimeError) as error:
        raise make_unreachable_tpu_error("tensorflow", str(error).strip().splitlines()[0]) from None


class TensorFlowEngine(Engine):
    name = "tensorflow"

    def __init__(
        self, strategy: tf.distribute.Strategy, device_kind: str, host_count: int = 1, host_index: int = 0
    ) -> None:
        self.strategy, self.device_kind = strategy, device_kind
        self.replica_count, self.host_count, self.host_index = strategy.num_replicas_in_sync, host_count, host_index
        gpus = tf.config.get_visible_devices("GPU") if device_kind == "gpu" else []
        generations = [tf.config.experimental.get_device_details(gpu).get("compute_capability", (0,)) for gpu in gpus]
        self.fast_dtype = (
            "bfloat16" if device_kind == "tpu" else select_fastest_gpu_dtype(min(generations, default=(0,))[0])
        )
        # TPUStrategy compiles by itself. XLA slows convolutions on a CPU, and cannot span mirrored replicas.
        self.uses_xla = device_kind == "gpu" and self.replica_count == 1

    def build_tf_function(
        self,
        program: ReplicaProgram,
        state: DeviceState,
        changes_state: bool = True,
        is_float32_transformer: bool = False,
    ) -> Any:
        """The program as a tf.function of a dealt-out batch and the replicas' indices."""

        def on_replica(batch: Tensors, index: Tensor) -> Tensors:
            values = {name: _cast_to_int32(variable.read_value()) for name, variable in state.tensors.items()}
            changes, outputs = program(values, batch, TensorFlowReplicas(index, kernels))
            for name, value in changes.items():
                state.tensors[name].assign(tf.cast(value, state.tensors[name].dtype))
            return outputs

        is_single_cpu_device = self.device_kind == "cpu" and self.replica_count == 1
        uses_xla = self.uses_xla or (is_single_cpu_device and is_float32_transformer and XLA_HAS_FAST_CPU_MATMUL)
        is_compiled_whole = uses_xla or self.device_kind == "tpu"
        kernels = Kernels(has_fast_gather=self.device_kind != "tpu", rematerialise=tf.recompute_grad)
        if not is_compiled_whole:
            kernels = dataclasses.replace(
                kernels, batch_norm=_apply_fused_batch_norm, fuse=functools.cache(_fuse_with_xla)
            )
        if self.device_kind == "cpu" and changes_state:
            kernels = dataclasses.replace(kernels, conv=_apply_training_conv)
        body = tf.function(on_replica, autograph=False, jit_compile=True) if uses_xla else on_replica

        @tf.function(autograph=False)
        def on_all(batch: Tensors, index: Tensor) -> Tensors:
            return self.strategy.experimental_local_results(
                self.strategy.run(body, (batch, index), options=STATIC_SHAPE_RUN_OPTIONS)
            )[0]

        return on_all

    def compile_program(
        self,
        program: ReplicaProgram,
        state: DeviceState,
        exact: bool = False,
        changes_state: bool = True,
        is_float32_transformer: bool = False,
    ) -> CompiledProgram:
        on_all = self.build_tf_function(program, state, changes_state, is_float32_transformer)
        index = self._distribute_values(
            np.arange(self.replica_count, dtype=np.int32)[self.get_host_slice(self.replica_count)]
        )

        def start(batch: Arrays) -> PendingOutputs:
            # Despite its name, this switch also decides whether a TPU multiplies in bfloat16.
            was_rounding = tf.config.experimental.tensor_float_32_execution_enabled()
            tf.config.experimental.enable_tensor_float_32_execution(was_rounding and not exact)
            try:
                outputs = on_all({name: self._distribute_values(array) for name, array in batch.items()}, index)
            finally:
                tf.config.experimental.enable_tensor_float_32_execution(was_rounding)
            return lambda: {name: tensor.numpy() for name, tensor in outputs.items()}

        return CompiledProgram(start)

    def put_on_devices(self, local_parts: Sequence[np.ndarray] | np.ndarray) -> Any:
        tensors = []
        for device, part in zip(self.strategy.extended.worker_devices, local_parts, strict=True):
            with tf.device(device):
                tensors.append(tf.identity(part))
        return self._distribute_values(tensors)

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, tf.errors.ResourceExhaustedError)

    def _get_accelerator_memory_bytes(self) -> int | None:
        if self.device_kind == "tpu":
            return round(host.TPU_MEMORY_GIB[host.list_tpu_device_ids()[0]] * 2**30)
        from tensorflow.python.client import device_lib  # No public call gives the limit.

        limits = [device.memory_limit for device in device_lib.list_local_devices() if device.device_type == "GPU"]
        return min(limits, default=None)

    def _distribute_values(self, parts: Any) -> Any:
        if isinstance(parts, (tf.Tensor, tf.distribute.DistributedValues)):  # From put_on_devices.
            return parts
        if self.replica_count == 1:
            return tf.convert_to_tensor(parts[0])
        remaining = iter(parts)
        return self.strategy.experimental_distribute_values_from_function(
            lambda _: tf.convert_to_tensor(next(remaining))
        )

    def _put_replicated(self, array: np.ndarray) -> tf.Variable:
        # Each replica owns its variable: the step keeps copies equal, and shards apart.
        with self.strategy.scope():
            return tf.Variable(
                array.astype(np.int64) if array.dtype == np.int32 else array,  # See _cast_to_int32.
                trainable=False,
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
            )

    def _put_sharded(self, local_parts: list[np.ndarray]) -> tf.Variable:
        variable = self._put_replicated(local_parts[0])
        for component, part in zip(self.strategy.experimental_local_results(variable), local_parts, strict=True):
            component.assign(part)
        return variable

    def _fetch_replicated(self, tensor: tf.Variable) -> np.ndarray:
        return np.asarray(_cast_to_int32(self.strategy.experimental_local_results(tensor)[0]).numpy())

    def _fetch_shards(self, tensor: tf.Variable) -> list[np.ndarray]:
        parts = [component.numpy() for component in self.strategy.experimental_local_results(tensor)]
        return parts if self.host_count == 1 else [self.strategy.gather(self._distribute_values(parts), axis=0).numpy()]


def _cast_to_int32(value: Tensor) -> Tensor:
    """TensorFlow keeps an int32 variable on the host, out of reach of a GPU's XLA. So counters are held as int64."""
    return tf.cast(value, tf.int32) if value.dtype == tf.int64 else value


class TensorFlowReplicas:
    def __init__(self, index: Tensor, kernels: Kernels = PORTABLE_KERNELS) -> None:
        self.index, self.kernels = index, kernels
        self.count = tf.distribute.get_strategy().num_replicas_in_sync

    def sum_across_replicas(self, tree: Any) -> Any:
        return tree if self.count == 1 else tf.distribute.get_replica_context().all_reduce("SUM", tree)

    def gather_across_replicas(self, tensor: Tensor) -> Tensor:
        if self.count == 1:
            return tensor[None]
        gathered = tf.distribute.get_replica_context().all_gather(tensor[None], axis=0)
        return tf.ensure_shape(gathered, (self.count, *tensor.shape))

    def run_loop(self, times: Tensor, body: Callable[[Tensor, Any], Any], carry: Any) -> Any:
        def run_while_loop(times: Tensor, body: Callable[[Tensor, Any], Any], carry: Any) -> Any:
            # One iteration at a time, or all micro-batches' activations would be alive at once.
            return tf.while_loop(
                lambda i, _: i < times, lambda i, carry: (i + 1, body(i, carry)), (0, carry), parallel_iterations=1
            )[1]

        if not _is_mirrored_strategy():
            return run_while_loop(times, body, carry)

        def run_across_replicas(strategy: tf.distribute.Strategy, times: Tensor, bodies: Any, carry: Any) -> Any:
            def on_each(i: Tensor, carry: Any) -> Any:
                return strategy.extended.call_for_each_replica(lambda body, carry: body(i, carry), (bodies, carry))

            return run_while_loop(strategy.experimental_local_results(times)[0], on_each, carry)

        carry = tf.nest.map_structure(tf.identity, carry)  # So that every leaf is one replica's own.
        return tf.distribute.get_replica_context().merge_call(run_across_replicas, (times, body, carry))

    def compute_gradients(self, function: Callable[[Tensors], tuple[Tensor, Any]], at: Tensors) -> tuple[Tensors, Any]:
        with tf.GradientTape() as tape:
            tape.watch(at)
            loss, extras = function(at)
        gradients = tape.gradient(loss, at, unconnected_gradients="zero")
        return {name: tf.convert_to_tensor(gradient) for name, gradient in gradients.items()}, extras


def _is_mirrored_strategy() -> bool:
    """Whether each replica is traced on its own thread, where control flow may not hold a collective."""
    mirrored = (tf.distribute.MirroredStrategy, tf.distribute.MultiWorkerMirroredStrategy)
    return isinstance(tf.distribute.get_strategy(), mirrored)


def _apply_fused_batch_norm(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    return tf.compat.v1.nn.fused_batch_norm(x, gamma, beta, epsilon=epsilon)


def _apply_training_conv(x: Tensor, kernel: Tensor, stride: int, padding: str) -> Tensor:
    """A 1 × 1 convolution is a matrix product, whose gradients a CPU works out much faster."""
    if kernel.shape[:2] != (1, 1) or stride > 1:
        return PORTABLE_KERNELS.conv(x, kernel, stride, padding)
    channels, filters = kernel.shape[2:]
    rows = tf.reshape(x, (-1, channels)) @ tf.reshape(kernel, (channels, filters))
    return tf.reshape(rows, (-1, *x.shape[1:3], filters))


def _fuse_with_xla(function: Callable[..., Any]) -> Callable[..., Any]:
    """The backward pass computes the function again, so that none of its intermediate tensors is kept."""
    forward = tf.function(function, autograph=False, jit_compile=True)

    @tf.function(autograph=False, jit_compile=True)
    def compute_gradients(arguments: list[Tensor], upstream: tuple[Tensor, ...]) -> list[Tensor]:
        with tf.GradientTape() as tape:
            tape.watch([argument for argument in arguments if argument.dtype.is_floating])
            outputs = tf.nest.flatten(function(*arguments))
        gradients = tape.gradient(outputs, arguments, [tf.convert_to_tensor(each) for each in upstream])
        return [None if gradient is None else tf.convert_to_tensor(gradient) for gradient in gradients]

    @tf.custom_gradient
    def call_fused(*arguments: Tensor) -> tuple[Any, Callable[..., list[Tensor]]]:
        return forward(*map(tf.stop_gradient, arguments)), lambda *upstream: compute_gradients(
            list(arguments), upstream
        )

    return call_fused


def get_current_replicas() -> TensorFlowReplicas:
    """The replicas of whichever strategy a user's own loop runs under."""
    return TensorFlowReplicas(None)


def run_conditionally(condition: Tensor, action: Callable[[], None], variables: Sequence[Any]) -> None:
    """Runs `action`, which changes Keras variables and may all-reduce, on all replicas or on none."""

    def run_across_replicas(strategy: tf.distribute.Strategy, condition: Tensor, actions: Any) -> None:
        def run_actions() -> Tensor:
            strategy.extended.call_for_each_replica(lambda action: action(), (actions,))
            return tf.constant(True)

        tf.cond(strategy.experimental_local_results(condition)[0], run_actions, lambda: tf.constant(False))

    tf.distribute.get_replica_context().merge_call(run_across_replicas, (condition, action))
