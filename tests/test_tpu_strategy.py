"""Programs trace under a real `TPUStrategy`, and TensorFlow's TPU bridge accepts them. Nothing runs on a TPU."""

from types import SimpleNamespace

import numpy as np
import pytest
from test_step import make_image_batch, make_image_step, skip_unless_engine

pytestmark = pytest.mark.slow
REPLICA_COUNT = 8


@pytest.fixture
def engine():
    skip_unless_engine("tensorflow")
    import tensorflow as tf

    from tpu_training.engines.tensorflow import TensorFlowEngine

    class StubResolver(tf.distribute.cluster_resolver.SimpleClusterResolver):
        def get_tpu_system_metadata(self):
            names = [f"/job:localhost/replica:0/task:0/device:TPU:{index}" for index in range(REPLICA_COUNT)]
            devices = [SimpleNamespace(name=name) for name in names]
            return SimpleNamespace(
                devices=devices, num_cores=REPLICA_COUNT, num_hosts=1, num_of_cores_per_host=REPLICA_COUNT
            )

    had_soft_placement = tf.config.get_soft_device_placement()
    tf.config.set_soft_device_placement(True)
    strategy = tf.distribute.TPUStrategy(StubResolver(tf.train.ClusterSpec({})))
    strategy._enable_packed_variable_in_eager_mode = False
    yield TensorFlowEngine(strategy, "tpu")
    tf.config.set_soft_device_placement(had_soft_placement)


def trace_program(engine, program, state, batch, changes_state=True):
    distributed = {name: engine._distribute_values(array) for name, array in batch.items()}
    indices = engine._distribute_values(np.arange(REPLICA_COUNT, dtype=np.int32))
    return engine.build_tf_function(program, state, changes_state).get_concrete_function(distributed, indices)


def run_tpu_bridge(function):
    """Returns the MLIR, once it is one replicated TPU cluster in which no operation falls back to the host."""
    import tensorflow as tf

    module = tf.mlir.experimental.convert_function(function, pass_pipeline="tf-replicated-clustering-bridge-v2")
    assert module.count('"tf_device.cluster_func"') == 1
    assert "_xla_outside_compilation" not in module and "XlaHostCompute" not in module
    return module


def test_the_step_with_augmentation(engine):
    step = make_image_step()
    state = engine.create_device_state(step.build_initial_state(), step.layout)
    module = run_tpu_bridge(trace_program(engine, step, state, make_image_batch(step, REPLICA_COUNT)))
    assert "CrossReplicaSum" in module and "bf16" in module
    assert "x768xui8>" in module  # It gathers tiles of 16 × 16 × 3, and not pixels.


def test_the_search_program(engine):
    from tpu_training.search.knn_program import SearchProgram

    zeros = np.zeros(REPLICA_COUNT, np.int32)
    batch = {"queries": np.zeros((REPLICA_COUNT, 2, 16, 48), "f"), "index": np.zeros((REPLICA_COUNT, 5001, 48), "f")}
    batch |= {"first_row": zeros, "skipped_rows": zeros}
    function = trace_program(engine, SearchProgram(10, 32), engine.create_device_state({}), batch, False)
    assert "TopKV2" in run_tpu_bridge(function)


def test_the_gradient_accumulator(engine):
    import keras
    import tensorflow as tf

    from tpu_training.training.accumulation import GradientAccumulator

    with engine.strategy.scope():
        weight = keras.Variable(np.ones(3, np.float32))
        optimizer = GradientAccumulator(keras.optimizers.AdamW(), 2)
        optimizer.build([weight])

    @tf.function
    def run_micro_step():
        engine.strategy.run(lambda: optimizer.apply([tf.ones(3)], [weight]))

    assert "CrossReplicaSum" in run_tpu_bridge(run_micro_step.get_concrete_function())
