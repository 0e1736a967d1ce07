import dataclasses
import functools

import numpy as np
import oracles
import pytest
import stepping
from helpers import assert_same_tensors, get_engine, run_python
from stepping import iterate_batches, make_step, run_updates

from tpu_training.data.augment import compute_augmentation_parameters, make_canvas
from tpu_training.data.loader import RANDOM_VALUES_PER_IMAGE
from tpu_training.models.preprocessing import Preprocessing

pytestmark = pytest.mark.engine
SLOW = [pytest.mark.slow, pytest.mark.jax_too]


@functools.cache
def on_one_device():
    return run_updates(make_step())[1]


def list_shards(tensor):
    if get_engine(1).name == "jax":
        return [np.asarray(shard.data) for shard in tensor.addressable_shards]
    return [component.numpy() for component in tensor.values]


def skip_unless_engine(name):
    if get_engine(1).name != name:
        pytest.skip(f"needs KERAS_BACKEND={name}")


@pytest.mark.parametrize(
    ("replicas", "accum_steps", "steps_per_call", "sharded"),
    [
        pytest.param(8, 2, 1, False, marks=SLOW),
        pytest.param(8, 2, 1, True, marks=SLOW),
        (2, 2, 3, True),
        (1, 4, 3, True),
    ],
)
def test_how_a_batch_is_split_does_not_matter(replicas, accum_steps, steps_per_call, sharded):
    state, fetched = run_updates(make_step(accum_steps, **{"head.sharded": sharded}), replicas, steps_per_call)
    assert_same_tensors(fetched, on_one_device(), 1e-5)
    assert fetched["step"] == 4 and fetched["t"] != 0
    if replicas == 8:
        for name in ("weights", "momentum", "velocity"):
            assert [len(part) for part in list_shards(state.tensors[f"{name}/centres"])] == [6 if sharded else 43] * 8


def test_updates_equal_keras_adamw_on_the_oracles_gradients():
    import keras

    step = make_step(second_class_count=0, class_count=5)
    start, given = step.build_initial_state(), stepping.make_training_data(5)
    names = [name for name in start if name.startswith("weights/")]
    variables = [keras.Variable(start[name]) for name in names]
    optimizer = keras.optimizers.AdamW(0.0, weight_decay=0.1, global_clipnorm=0.5)
    optimizer.exclude_from_weight_decay([variable for variable in variables if variable.ndim == 1])
    t = 0.0

    def forward(weights, update):
        windows = np.lib.stride_tricks.sliding_window_view(given["inputs"][update], (3, 3), (1, 2))
        maps = np.logaddexp(
            0, np.einsum("bhwcij,ijco->bhwo", windows, weights["weights/conv/kernel"]) + weights["weights/conv/bias"]
        )
        embeddings = np.cbrt((maps**3).mean((1, 2))) @ weights["weights/dense/kernel"] + weights["weights/dense/bias"]
        losses, trues = oracles.compute_margin_losses(
            embeddings,
            given["labels"][update],
            weights["weights/centres"],
            True,
            30,
            given["margins"][update].astype(float),
            t,
        )
        return (losses * given["is_real"][update]).mean(), np.average(trues, weights=given["is_real"][update])

    for update, rate in enumerate([0.01, 0.02, 0.015, 0.005]):
        now = {name: variable.numpy().astype(float) for name, variable in zip(names, variables, strict=True)}
        gradients = [
            oracles.compute_numerical_gradient(
                lambda at, n=name, w=now, u=update: forward({**w, n: at}, u)[0], now[name]
            )
            for name in names
        ]
        optimizer.learning_rate = rate
        optimizer.apply([keras.ops.array(gradient, "float32") for gradient in gradients], variables)
        t = 0.99 * t + 0.01 * forward(now, update)[1]
    fetched = run_updates(step)[1]
    assert_same_tensors(
        {name: fetched[name] for name in names}, {n: v.numpy() for n, v in zip(names, variables, strict=True)}, 1e-4
    )
    assert fetched["t"] == pytest.approx(t, abs=1e-6)


@pytest.mark.slow
@pytest.mark.jax_too
def test_all_replicas_hold_the_same_batch_norm_statistics():
    state, fetched = run_updates(make_step(2, batch_norm=True, **{"head.sharded": False}), 8)
    assert np.abs(fetched["statistics/conv/moving_mean"]).max() > 0
    for name, tensor in state.tensors.items():
        assert all(np.array_equal(part, list_shards(tensor)[0]) for part in list_shards(tensor)), name


def test_packing_changes_no_result(monkeypatch):
    from tpu_training.engines import flat_buffers

    state, packed = run_updates(make_step(2, batch_norm=True))
    monkeypatch.setattr(flat_buffers, "MAX_FLATTENED_TENSOR_SIZE", 0)
    loose_state, loose = run_updates(make_step(2, batch_norm=True))
    assert len(state.tensors) < len(loose_state.tensors) == len(packed)
    assert_same_tensors(packed, loose, 1e-5)


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=SLOW)])
def test_sampling_moves_the_batchs_classes_and_a_few_others(replicas):
    step, engine = make_step(2, class_count=1000, **{"head.sample_share": 0.1}), get_engine(replicas)
    start = step.build_initial_state()
    state, batch = engine.create_device_state(start, step.layout), next(iterate_batches(step, replicas))
    loss = engine.compile_program(step, state)(batch)["loss"]
    moved = np.flatnonzero((engine.fetch_state(state)["weights/centres"] != start["weights/centres"]).any(axis=(1, 2)))
    assert len(moved) == 100 and set(batch["labels"].ravel()) <= set(moved)
    # The same as a full head that has only the sampled classes.
    full = make_step(2, class_count=100)
    fewer = engine.create_device_state(
        {name: value[moved] if name.endswith("/centres") else value for name, value in start.items()}, full.layout
    )
    renumbered = batch | {"labels": np.searchsorted(moved, batch["labels"]).astype(np.int32)}
    assert engine.compile_program(full, fewer)(renumbered)["loss"] == pytest.approx(loss, rel=1e-5)
    np.testing.assert_allclose(
        engine.fetch_state(state)["weights/centres"][moved], engine.fetch_state(fewer)["weights/centres"], atol=1e-5
    )


def test_the_head_has_its_own_learning_rate():
    def compute_first_updates(factor):
        step, engine = make_step(**{"head.learning_rate_factor": factor}), get_engine(1)
        state = engine.create_device_state(step.build_initial_state(), step.layout)
        engine.compile_program(step, state)(next(iterate_batches(step, 1)))
        return [
            engine.fetch_state(state)[name] - step.build_initial_state()[name]
            for name in ("weights/centres", "weights/dense/kernel")
        ]

    (centres, kernel), (faster_centres, same_kernel) = compute_first_updates(1), compute_first_updates(10)
    np.testing.assert_allclose(faster_centres, 10 * centres, atol=1e-5)
    np.testing.assert_array_equal(same_kernel, kernel)


def test_accumulation_takes_one_all_reduce_an_update(monkeypatch):
    from tpu_training import engines

    replicas_class, sizes = type(engines.import_engine_module().get_current_replicas()), []
    original = replicas_class.sum_across_replicas
    monkeypatch.setattr(
        replicas_class, "sum_across_replicas", lambda self, tree: sizes.append(sorted(tree)) or original(self, tree)
    )
    run_updates(make_step(4, **{"head.sharded": False}), 2)
    # Traced once, or once a replica; the call is outside the loop, as it holds the final statistics.
    assert len(sizes) == (1 if get_engine(1).name == "jax" else 2) and {"gradients", "statistics"} <= set(sizes[0])


def make_image_step(dtype="mixed_bfloat16", **changes):
    from tpu_training import config
    from tpu_training.models.networks import build_image_network

    settings = {
        "backbone": "efficientnetv2-tiny",
        "dropout": 0.1,
        "batch_size": 16,
        "accum_steps": 2,
        "ema_momentum": 0.9,
    }
    chosen = config.load_settings(
        config.TrainConfig,
        settings,
        {"head": {"sample_share": 0.5, "sub_centres": 2, "margin_warmup_share": 0.2}},
        changes,
    )
    return stepping.make_step_for_model(build_image_network(chosen, dtype), chosen, 1000, 3)


def make_image_batch(step, replicas, side=16):
    """Canvases, and the parameters that augment them to `side`."""
    batch, random = next(iterate_batches(step, replicas, 2)), np.random.default_rng(0)
    shape, settings, preprocessing = batch["labels"].shape, step.config.augment, Preprocessing(side, side)
    uniform_samples = random.random((batch["labels"].size, RANDOM_VALUES_PER_IMAGE))
    for name, values in compute_augmentation_parameters(uniform_samples, settings, preprocessing).items():
        batch[name] = values.reshape(*shape, *values.shape[1:])
    canvas_shape = make_canvas(preprocessing, settings).image_shape
    return batch | {"inputs": random.integers(256, size=(*shape, *canvas_shape), dtype=np.uint8)}


@pytest.mark.slow
def test_the_whole_step_compiles_under_xla_in_bfloat16(monkeypatch):
    skip_unless_engine("tensorflow")
    step, engine = make_image_step(), get_engine(1)
    monkeypatch.setattr(engine, "uses_xla", True)
    state, batch = engine.create_device_state(step.build_initial_state(), step.layout), make_image_batch(step, 1)
    assert np.isfinite(engine.compile_program(step, state)(batch)["loss"]) and engine.fetch_state(state)["step"] == 2
    assert all(array.dtype.kind in "uif" for array in batch.values())


@pytest.mark.slow
def test_a_transformer_takes_the_same_step_under_xla():
    skip_unless_engine("tensorflow")
    settings = {"backbone": "vit_tiny_patch16_224", "frozen_blocks": 11, "dropout": 0, "head.sample_share": 1}
    step, engine, moved = make_image_step("float32", **settings), get_engine(1), []
    for hint in (False, True):
        state = engine.create_device_state(step.build_initial_state(), step.layout)
        engine.compile_program(step, state, is_float32_transformer=hint)(
            make_image_batch(step, 1) | {"count": np.ones(1, np.int32)}
        )
        moved.append({name: value for name, value in engine.fetch_state(state).items() if name.startswith("momentum")})
    assert_same_tensors(*moved, 1e-4)


def test_the_step_lowers_for_a_tpu(monkeypatch):
    skip_unless_engine("jax")
    import jax

    step, engine = make_image_step(), get_engine(8)
    monkeypatch.setattr(engine, "kernels", dataclasses.replace(engine.kernels, has_fast_gather=False))
    state = engine.create_device_state(step.build_initial_state(), step.layout)
    exported = jax.export.export(engine.build_jitted_function(step, state), platforms=["tpu"])(
        state.tensors, make_image_batch(step, 8)
    )
    assert exported.platforms == ("tpu",) and exported.nr_devices == 8 and "bf16" in exported.mlir_module()


@pytest.mark.slow
def test_jax_gives_the_same_weights_and_needs_no_tensorflow(tmp_path):
    skip_unless_engine("tensorflow")
    pytest.importorskip("jax")
    code = """
import sys
sys.modules["tensorflow"] = None
import numpy as np, helpers
helpers.get_engine(1)
from stepping import make_step, run_updates
for replicas in (1, 8):
    np.savez(f"{sys.argv[1]}/{replicas}.npz", **run_updates(make_step(2, batch_norm=True), replicas)[1])
"""
    run_python(code, tmp_path, KERAS_BACKEND="jax")
    for replicas in (1, 8):
        assert_same_tensors(
            dict(np.load(tmp_path / f"{replicas}.npz")), run_updates(make_step(2, batch_norm=True), replicas)[1], 1e-4
        )
