import numpy as np
import oracles
import pytest
from helpers import get_engine

import tpu_training
from tpu_training.engines.base import DeviceState

pytestmark = pytest.mark.engine
CLASSES, WIDTH, T = 7, 5, 0.3


def compute_losses_and_gradients(route, curricular, embeddings, labels, centres, dtype):
    """Through the Keras layer, or through the loss that the training step uses."""
    import keras
    from keras import ops

    from tpu_training.models.margins import MarginLoss

    head = (tpu_training.CurricularFace if curricular else tpu_training.ArcFace)(CLASSES, 64.0, 0.5, centres.shape[1])
    head.build(embeddings.shape)

    def compute_loss(at):
        inputs, targets = ops.cast(at["embeddings"], dtype), ops.array(labels, "int32")
        if route == "layer":
            logits, _ = head.stateless_call([at["centres"]], [ops.array(T, "float32")], inputs, targets)
            losses = keras.losses.sparse_categorical_crossentropy(targets, logits, from_logits=True)
        else:
            constants = ops.arange(CLASSES, dtype="int32"), CLASSES, ops.array(0.5, "float32"), ops.array(T, "float32")
            losses, _ = MarginLoss(curricular, 64.0).compute_losses(inputs, targets, at["centres"], *constants)
        return ops.sum(losses), losses

    def run_program(_, batch, replicas):
        gradients, losses = replicas.compute_gradients(compute_loss, batch)
        return {}, {**gradients, "losses": losses}

    return get_engine(1).compile_program(run_program, DeviceState({}, {}))(
        {"embeddings": embeddings[None], "centres": centres[None]}
    )


def sample_inputs(sub_centres):
    random = np.random.default_rng(0)
    centres = random.normal(size=(CLASSES, sub_centres, WIDTH)).astype(np.float32)
    labels, embeddings = random.integers(CLASSES, size=8), random.normal(size=(8, WIDTH))
    embeddings[0] = -centres[labels[0], 0] + 0.1 * embeddings[0]  # Past π − m.
    embeddings[1] = centres[labels[1], 0] + 0.3 * embeddings[1]  # Easy.
    return (np.round(embeddings * 32) / 32).astype(np.float32), labels, centres  # Exact in bfloat16.


@pytest.mark.parametrize(("dtype", "sub_centres"), [("float32", 1), ("float32", 3), ("bfloat16", 1)])
@pytest.mark.parametrize("curricular", [True, False])
@pytest.mark.parametrize("route", ["layer", "step"])
def test_losses_and_gradients_equal_the_oracle(route, curricular, dtype, sub_centres):
    embeddings, labels, centres = sample_inputs(sub_centres)
    actual = compute_losses_and_gradients(route, curricular, embeddings, labels, centres, dtype)

    def compute_oracle_loss(embeddings, centres):
        return oracles.compute_margin_losses(embeddings, labels, centres, curricular, 64, 0.5, T)[0]

    np.testing.assert_allclose(actual["losses"], compute_oracle_loss(embeddings, centres), rtol=1e-5, atol=1e-4)
    by_centre = oracles.compute_numerical_gradient(lambda at: compute_oracle_loss(embeddings, at).sum(), centres)
    by_embedding = oracles.compute_numerical_gradient(lambda at: compute_oracle_loss(at, centres).sum(), embeddings)
    np.testing.assert_allclose(actual["centres"], by_centre, rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(actual["embeddings"], by_embedding, rtol=1e-3 if dtype == "float32" else 1e-2, atol=1e-3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("curricular", [True, False])
@pytest.mark.parametrize("route", ["layer", "step"])
def test_finite_at_the_poles_and_for_a_zero_embedding(route, curricular, dtype):
    _, _, centres = sample_inputs(1)
    centres[0, 0] = [2, 0, 0, 0, 0]
    embeddings, labels = np.stack([centres[0, 0], -centres[0, 0], np.zeros(WIDTH, np.float32)]), np.zeros(3, int)
    actual = compute_losses_and_gradients(route, curricular, embeddings, labels, centres, dtype)
    assert all(np.isfinite(values).all() for values in actual.values())
    np.testing.assert_allclose(
        actual["losses"],
        oracles.compute_margin_losses(embeddings, labels, centres, curricular, 64, 0.5, T)[0],
        atol=1e-3,
    )


def test_t_moves_in_training_only():
    embeddings, labels, _ = sample_inputs(1)
    head = tpu_training.CurricularFace(CLASSES)
    evaluated = np.array(head(embeddings, labels))
    assert head.t.numpy() == 0
    np.testing.assert_allclose(head(embeddings, labels, training=True), evaluated, atol=1e-5)
    _, trues = oracles.compute_margin_losses(embeddings, labels, head.centres.numpy(), True, 64, 0.5, 0)
    assert head.t.numpy() == pytest.approx(0.01 * trues.mean(), abs=1e-7)


@pytest.mark.slow
@pytest.mark.jax_too
def test_a_users_own_model_trains_and_reloads(tmp_path):
    import keras

    keras.utils.set_random_seed(0)
    maps, labels = np.random.default_rng(0).random((16, 2, 2, 8), np.float32), np.arange(16) % 4
    inputs = [keras.Input((2, 2, 8)), keras.Input((), dtype="int32")]
    logits = tpu_training.CurricularFace(4, scale=10.0)(keras.layers.Dense(8)(tpu_training.GeM()(inputs[0])), inputs[1])
    model = keras.Model(inputs, logits)
    model.compile(
        tpu_training.GradientAccumulator(keras.optimizers.Adam(0.05), 2),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    losses = model.fit([maps, labels], labels, batch_size=8, epochs=10, verbose=0).history["loss"]
    assert losses[-1] < losses[0] and int(model.optimizer.iterations.numpy()) == 10
    model.save(tmp_path / "own.keras")
    again = keras.saving.load_model(tmp_path / "own.keras")
    np.testing.assert_allclose(again([maps, labels]), model([maps, labels]), atol=1e-5)
    assert int(again.optimizer.iterations.numpy()) == 10
