"""Running a network over rows of data on all replicas."""

from collections.abc import Callable, Iterator
from contextlib import closing

import keras
import numpy as np
from keras import ops

from tfrecords_tools.common.messages import logger
from tpu_training.config import Optimisation
from tpu_training.data.loader import BatchLoader
from tpu_training.engines.base import DeviceState, Engine, PendingOutputs, prefetch_results
from tpu_training.engines.replicas import Replicas, Tensor, Tensors
from tpu_training.formats.checkpoints import get_inference_weights
from tpu_training.inference.feature_maps import build_feature_map_model, compute_patch_map
from tpu_training.models.backbones.description import Backbone
from tpu_training.models.networks import call_stateless, compute_normalized_embeddings
from tpu_training.models.preprocessing import Preprocessing
from tpu_training.models.specs import is_float32_transformer, select_cpu_dtype

ROWS_PER_REQUEST = 256

ForwardFunction = Callable[[Tensors, Tensor, Replicas], Tensor]
"""From the state and one replica's inputs to a row of outputs for each."""


def select_dtype_policy(config: Optimisation, engine: Engine) -> str:
    """As a Keras policy."""
    dtype = engine.fast_dtype if config.precision == "auto" else config.precision
    if (dtype, engine.name, engine.device_kind) == ("float32", "tensorflow", "cpu"):
        dtype = select_cpu_dtype(config)
    return dtype if dtype == "float32" else f"mixed_{dtype}"


def get_compile_options(config: Optimisation | None) -> dict[str, bool]:
    """For `Engine.compile`, where the program runs this config's network."""
    if config is None:
        return {}
    return {"exact": config.precision == "float32", "is_float32_transformer": is_float32_transformer(config)}


class EngineRunner:
    """A compiled forward pass with whatever parameters `state` holds when it is called."""

    def __init__(
        self,
        engine: Engine,
        state: DeviceState,
        function: ForwardFunction,
        rows_a_replica: int,
        config: Optimisation | None = None,
    ) -> None:
        def run_forward(tensors: Tensors, batch: Tensors, replicas: Replicas) -> tuple[Tensors, Tensors]:
            outputs = function(state.flat_buffer_layout.unflatten_tensors(ops, tensors), batch["inputs"], replicas)
            return {}, {"outputs": replicas.gather_across_replicas(outputs)}

        self.engine, self.batch_size = engine, rows_a_replica * engine.replica_count
        self._rows_per_call = rows_a_replica
        self._compiled_program = engine.compile_program(
            run_forward, state, changes_state=False, **get_compile_options(config)
        )

    def predict_batch(self, inputs: np.ndarray) -> np.ndarray:
        """From this host's part of a batch, the outputs for all of it."""
        while True:
            try:
                return self._start_batch(inputs)()
            except Exception as error:
                if not self.engine.is_out_of_memory(error):
                    raise
                if self._rows_per_call == 1:
                    raise MemoryError("Even one image does not fit in the device's memory.") from None
                self._rows_per_call = -(-self._rows_per_call // 2)
                logger.warning(f"Out of memory. Trying again with {self._rows_per_call:,} images a device at a time.")

    def predict_single(self, inputs: np.ndarray) -> np.ndarray:
        """For a forward pass of one row a replica."""
        return self.predict_batch(np.stack([inputs] * self.engine.local_replica_count))[0]

    def iter_output_batches(self, loader: BatchLoader, rows: np.ndarray) -> Iterator[np.ndarray]:
        """The outputs for `rows`, in order. The last batch is padded, as shapes are static, and cut back."""
        padded = np.resize(rows, (-(-len(rows) // self.batch_size), self.batch_size))
        local = padded[:, self.engine.get_host_slice(self.batch_size)]
        batches_per_request = max(1, ROWS_PER_REQUEST // local.shape[1])
        requests = (
            local[start : start + batches_per_request].ravel() for start in range(0, len(local), batches_per_request)
        )
        with closing(loader.iter_batches(requests, local.shape[1])) as inputs:
            for number, outputs in enumerate(self._predict_with_prefetch(inputs)):
                yield outputs[: len(rows) - number * self.batch_size]

    def __call__(self, loader: BatchLoader, rows: np.ndarray) -> np.ndarray:
        return np.concatenate(list(self.iter_output_batches(loader, rows)))

    def _predict_with_prefetch(self, inputs: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        yield self.predict_batch(next(inputs))  # Alone, to see how much fits.
        yield from prefetch_results(map(self._start_batch, inputs))

    def _start_batch(self, inputs: np.ndarray) -> Callable[[], np.ndarray]:
        by_replica = inputs.reshape(self.engine.local_replica_count, -1, *inputs.shape[1:])
        starts = range(0, by_replica.shape[1], self._rows_per_call)
        calls: list[PendingOutputs] = [
            self._compiled_program.start_call({"inputs": by_replica[:, start : start + self._rows_per_call]})
            for start in starts
        ]
        return lambda: np.concatenate([call()["outputs"] for call in calls], axis=1).reshape(self.batch_size, -1)


def make_embedding_function(network: keras.Model, preprocessing: Preprocessing | None) -> ForwardFunction:
    def embed_batch(tensors: Tensors, inputs: Tensor, replicas: Replicas) -> Tensor:
        values = get_inference_weights(tensors)
        return compute_normalized_embeddings(
            lambda views: call_stateless(network, values, views, kernels=replicas.kernels)[0], inputs, preprocessing
        )

    return embed_batch


def make_embedding_and_patch_function(
    network: keras.Model, backbone: Backbone, preprocessing: Preprocessing
) -> ForwardFunction:
    """A row is the vector, then the patch map of the largest, unmirrored view."""
    feature_map_model = build_feature_map_model(network, preprocessing)

    def embed_batch(tensors: Tensors, inputs: Tensor, replicas: Replicas) -> Tensor:
        maps: list[Tensor] = []

        def embed_views(views: Tensor) -> Tensor:
            (embeddings, *features), _ = call_stateless(
                feature_map_model, get_inference_weights(tensors), views, kernels=replicas.kernels
            )
            maps.extend(ops.split(each, 2)[0] if preprocessing.flip else each for each in features)
            return embeddings

        return ops.concatenate(
            [
                compute_normalized_embeddings(embed_views, inputs, preprocessing),
                compute_patch_map(maps[0], maps[1], backbone, preprocessing),
            ],
            axis=1,
        )

    return embed_batch


def put_weights_on_devices(engine: Engine, values: dict[str, np.ndarray]) -> DeviceState:
    return engine.create_device_state({f"weights/{name}": value for name, value in values.items()})
