import numpy as np
import pytest
from helpers import get_engine

import tpu_training

pytestmark = pytest.mark.engine
UPDATES = 4
RANDOM = np.random.default_rng(0)
INPUTS, TARGETS = RANDOM.normal(size=(UPDATES, 32, 5)).astype("f"), RANDOM.normal(size=(UPDATES, 32, 3)).astype("f")
START = RANDOM.normal(size=(5, 3)).astype("f")


def make_optimizer(kind):
    import keras

    schedule = keras.optimizers.schedules.CosineDecay(0.1, UPDATES + 1)
    if kind == "adamw":
        return keras.optimizers.AdamW(schedule, weight_decay=0.1, global_clipnorm=0.7, use_ema=True, ema_momentum=0.5)
    return keras.optimizers.SGD(schedule, momentum=0.9, **({"clipvalue": 0.3} if kind == "sgd" else {}))


def compute_gradient(weight, inputs, targets):
    """Of the mean squared error."""
    from keras import ops

    return 2 * ops.matmul(ops.transpose(inputs), ops.matmul(inputs, weight) - targets) / (3 * inputs.shape[0])


def train_on_full_batches(kind):
    import keras

    weight, plain = keras.Variable(START), make_optimizer(kind)
    for inputs, targets in zip(INPUTS, TARGETS, strict=True):
        plain.apply([compute_gradient(weight, inputs, targets)], [weight])
    return [weight.numpy(), *(variable.numpy() for variable in plain.variables)]


@pytest.mark.parametrize("kind", ["adamw", "sgd"])
@pytest.mark.parametrize("replicas", [1, 8])
def test_accumulated_updates_equal_whole_batches_and_nothing_moves_between(kind, replicas):
    import contextlib

    import keras

    engine = get_engine(replicas)
    if replicas > 1 and engine.name == "jax":
        pytest.skip("tf.distribute only")
    with engine.strategy.scope() if replicas > 1 else contextlib.nullcontext():
        weight, wrapper = keras.Variable(START), tpu_training.GradientAccumulator(make_optimizer(kind), 2)
        wrapper.build([weight])

    def run_micro_step(inputs, targets):
        wrapper.apply([compute_gradient(weight, inputs, targets)], [weight])

    if replicas > 1:
        import tensorflow as tf

        def run_on_replica_rows(inputs, targets):
            replica = tf.distribute.get_replica_context().replica_id_in_sync_group
            local_step(tf.reshape(inputs, (8, 2, 5))[replica], tf.reshape(targets, (8, 2, 3))[replica])

        local_step, run_micro_step = (
            run_micro_step,
            tf.function(lambda *batch: engine.strategy.run(run_on_replica_rows, batch), autograph=False),
        )

    def copy_state():
        return [weight.numpy(), *(variable.numpy() for variable in wrapper.inner_optimizer.variables)]

    for inputs, targets in zip(INPUTS, TARGETS, strict=True):
        before = copy_state()
        run_micro_step(inputs[:16], targets[:16])
        assert all(np.array_equal(a, b) for a, b in zip(copy_state(), before, strict=True))
        run_micro_step(inputs[16:], targets[16:])
    for actual, expected in zip(copy_state(), train_on_full_batches(kind), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_fit_under_tf_distribute():
    import keras

    if get_engine(1).name == "jax":
        pytest.skip("tf.distribute only")
    with get_engine(2).strategy.scope():
        model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(3, use_bias=False)])
        model.set_weights([START])
        model.compile(tpu_training.GradientAccumulator(make_optimizer("unclipped"), 2), "mse")
    model.fit(INPUTS.reshape(-1, 5), TARGETS.reshape(-1, 3), batch_size=16, shuffle=False, verbose=0)
    np.testing.assert_allclose(model.get_weights()[0], train_on_full_batches("unclipped")[0], atol=1e-5)
