"""Results without training, the new families' training, and the parts that users bring."""

import numpy as np
import oracles
import pytest
import stepping
from helpers import (
    TINY_SETTINGS,
    assert_same_tensors,
    get_engine,
    load_final_state,
    read_csv,
    skip_random_initializers,
    write_image_dataset,
)
from hypothesis import given
from hypothesis import strategies as st
from test_step import make_image_batch, make_image_step, skip_unless_engine

import tpu_training
from tfrecords_tools.common.errors import InputError
from tpu_training.data.samplers import sample_class_balanced_epoch
from tpu_training.models.preprocessing import Preprocessing

pytestmark = pytest.mark.engine
FAMILIES = {
    "vit_tiny_patch16_224": ({"frozen_blocks": 10, "pooling": "layers"}, 32),
    "convnext-tiny": ({"frozen_blocks": 19}, 32),
    "resnet-18": ({"frozen_blocks": 6}, 32),
    "swin-tiny": ({"frozen_blocks": 11}, 224),
}


@pytest.mark.slow
@pytest.mark.jax_too
@skip_random_initializers()
def test_a_backbone_embeds_without_a_run(photos, tmp_path):
    embeddings = tpu_training.embed("dinov2-s", photos / "train.csv", out=tmp_path, size=[30, 44])
    assert embeddings.vectors.shape == (60, 384) and embeddings.manifest.image_size == [28, 42]
    assert tpu_training.evaluate(embeddings).scores["top1"] > 0.8
    match = tpu_training.Gallery("dinov2-s", embeddings).look_up(photos / "images/0007.jpg")[0]
    assert (match.id, match.cosine) == ("0007.jpg", pytest.approx(1, abs=1e-3))
    with pytest.raises(InputError, match="Did you mean 'dinov2-s'"):
        tpu_training.embed("dinov2s", photos / "images", out=tmp_path)


def test_no_epochs_fit_only_the_projection(run, records, tmp_path):
    fitted = tpu_training.train(
        records, tmp_path, **{**TINY_SETTINGS, "weights": run, "epochs": 0, "projection_shrinkage": 0.1}
    )
    before, after = run.load_weights()[0], fitted.load_weights()[0]
    changed = {name.partition("/")[0] for name in before if not np.array_equal(before[name], after[name])}
    assert fitted.finished and changed == {"projection", "embedding"} and "0 updates" in repr(fitted)


def test_padding_keeps_the_aspect_ratio():
    from helpers import encode_image, make_tensorflow_decoder
    from PIL import Image

    pixels = make_tensorflow_decoder(Preprocessing.from_size([32, 48], "pad"))(
        encode_image(Image.new("RGB", (40, 80), "white"), "PNG"), (0, 0, 0, 0)
    )
    assert (
        pixels.shape == (32, 48, 3) and (pixels[:, 16:32] == 255).all() and (pixels[:, np.r_[:16, 32:48]] == 128).all()
    )


def test_several_scales_are_averaged(run, photos, tmp_path):
    alone = [
        tpu_training.embed(run, photos / "images", out=tmp_path / str(scale), scale=scale).vectors for scale in (1, 2)
    ]
    both = tpu_training.embed(run, photos / "images", out=tmp_path / "both", scale=[1, 2])
    np.testing.assert_allclose(both.vectors, oracles.normalize_rows(sum(alone)), atol=0.02)
    assert tpu_training.Gallery(run, both).look_up(photos / "images/0007.jpg")[0].cosine == pytest.approx(1, abs=1e-5)


@pytest.mark.slow
@pytest.mark.jax_too
def test_frozen_blocks_stay_and_the_others_move_at_their_own_rates():
    settings = {
        "frozen_blocks": 2,
        "backbone_rate_factor": 0.1,
        "layer_decay": 0.5,
        "weight_decay": 0,
        "clip_norm": None,
    }
    step, engine = make_image_step("float32", **settings), get_engine(1)
    start, batch = step.build_initial_state(), make_image_batch(step, 1) | {"count": np.ones(1, np.int32)}
    state = engine.create_device_state(start, step.layout)
    rate = engine.compile_program(step, state)(batch)["learning_rate"]
    moves = {name: np.abs(value - start[name]).max() / rate for name, value in engine.fetch_state(state).items()}
    assert moves["frozen/conv_stem/moving_mean"] == moves["frozen/blocks.2.0.conv_exp/kernel"] == 0
    assert "momentum/conv_stem/kernel" not in moves
    kernel_updates = [moves[f"weights/{name}/kernel"] for name in ("projection", "conv_head", "blocks.3.0.conv_pw")]
    assert kernel_updates == pytest.approx([1, 0.1, 0.05], rel=0.01)  # Adam's first move is its rate.


@pytest.mark.parametrize(("frozen_blocks", "is_fixed"), [(1, None), (1, False), (0, True)])
def test_what_follows_a_frozen_or_fixed_block_still_trains(frozen_blocks, is_fixed):
    from keras import ops

    from tpu_training.engines.kernels import Kernels
    from tpu_training.models.networks import call_stateless, get_parameter_values

    model = make_image_step("float32", frozen_blocks=frozen_blocks, fixed_batch_norm=is_fixed, dropout=0.5).model
    values, pixels = get_parameter_values(model), np.random.default_rng(0).integers(256, size=(4, 16, 16, 3))
    tensors, again = {name: ops.array(value) for name, value in values.items()}, []
    noting = Kernels(rematerialise=lambda function: again.append(function) or function)
    first, statistics = call_stateless(model, tensors, pixels, ops.array([0, 0], "int32"), noting)
    second, _ = call_stateless(model, tensors, pixels, ops.array([0, 1], "int32"))
    assert len(again) == (3 if frozen_blocks else 5)
    assert not np.array_equal(first, second)  # Dropout.
    moved = {name.partition("/")[0] for name, value in statistics.items() if not np.array_equal(value, values[name])}
    assert {"conv_head", "embedding"} <= moved and "conv_stem" not in moved if is_fixed is False else not moved


@given(st.integers(0, 99), st.integers(2, 40), st.sampled_from([2, 4]), st.sampled_from([8, 16]))
def test_classes_take_turns(seed, classes, per_class, update_size):
    labels = np.r_[np.arange(classes), np.random.default_rng(seed).integers(classes, size=60) // 3]
    order, _ = sample_class_balanced_epoch(np.arange(len(labels)), labels, per_class, update_size, seed, 0)
    turns = order.reshape(-1, per_class)
    assert (labels[turns] == labels[turns[:, :1]]).all() and np.ptp(
        np.bincount(labels[turns[:, 0]], minlength=classes)
    ) <= 1
    assert all(len(set(turn)) == min(per_class, np.sum(labels == labels[turn[0]])) for turn in turns.tolist())


def test_the_contrastive_loss_equals_a_loop_on_any_replica_count():
    step, given = (
        stepping.make_step(second_class_count=0, class_count=9, **{"head.kind": "contrastive"}),
        stepping.make_training_data(9),
    )
    vectors, labels, is_real = (
        oracles.normalize_rows(step.model(given["inputs"][0])),
        given["labels"][0],
        given["is_real"][0] > 0,
    )
    losses = []
    for row in np.flatnonzero(is_real):
        others = [other for other in np.flatnonzero(is_real) if other != row]
        logits = 30 * vectors[others] @ vectors[row]
        is_partner = labels[others] == labels[row]
        losses.append(np.log(np.exp(logits).sum()) - logits[is_partner].mean() if is_partner.any() else 0)
    engine = get_engine(1)
    loss = engine.compile_program(step, engine.create_device_state(step.build_initial_state(), step.layout))(
        next(stepping.iterate_batches(step, 1))
    )["loss"]
    assert loss == pytest.approx(np.mean(losses), rel=1e-4)
    assert_same_tensors(stepping.run_updates(step, 2)[1], stepping.run_updates(step)[1], 1e-4)


@pytest.mark.slow
@pytest.mark.jax_too
def test_a_users_own_parts_train_resume_and_are_never_loaded_unasked(records, tmp_path):
    import keras

    from tpu_training.models.backbones import BACKBONES

    def iter_blocks(build):
        yield keras.Sequential(
            [keras.layers.Conv2D(8, 3, 2), keras.layers.BatchNormalization(), keras.layers.Dropout(0.1)]
        )
        yield keras.layers.Conv2D(24, 3, 2, activation="relu")

    class Softmax(tpu_training.Objective):
        def initial_parameters(self, width, random, class_means):
            return {"classes": random.normal(size=(width, len(self.task.class_sizes))).astype("f")}

        def loss(self, embeddings, batch, moment):
            losses = keras.ops.sparse_categorical_crossentropy(
                batch["labels"], embeddings @ moment.parameters["classes"], True
            )
            return keras.ops.mean(losses * batch["is_real"]), {}

    def add_speckle_noise(pixels, random):
        return np.where(random.random(pixels.shape) < 0.1, 0, pixels).astype(np.uint8)

    told = []
    settings = {**TINY_SETTINGS, "epochs": 1, "image_size": [24, 32], "fit": "pad", "refit_projection": False}
    settings |= {
        "backbone": tpu_training.Backbone("mine", iter_blocks),
        "objective": Softmax,
        "augmentation": add_speckle_noise,
    }
    whole = tpu_training.train(records, tmp_path / "whole", **settings)
    for limit in (1e-9, None):
        run = tpu_training.train(records, tmp_path / "run", **settings, callbacks=[told.append], time_limit_hours=limit)
    assert_same_tensors(load_final_state(run), load_final_state(whole))
    assert told == run.history and len(tpu_training.embed(run, records, out=tmp_path / "vectors")) == 60
    with pytest.raises(InputError, match=r"augment\.custom"):
        tpu_training.train(records, run, **{**settings, "augmentation": None})
    del BACKBONES["mine"]
    with pytest.raises(InputError, match="register_backbone"):
        tpu_training.embed(run, records, out=tmp_path / "other")


@pytest.mark.slow
@pytest.mark.jax_too
@pytest.mark.parametrize("name", FAMILIES)
@skip_random_initializers()
def test_the_new_families_lower_for_a_tpu(name):
    skip_unless_engine("jax")
    import jax

    settings, side = FAMILIES[name]
    step, engine = make_image_step(backbone=name, drop_path=0.1, **settings), get_engine(2)
    step.uses_rematerialisation, state = True, engine.create_device_state(step.build_initial_state(), step.layout)
    exported = jax.export.export(engine.build_jitted_function(step, state), platforms=["tpu"])(
        state.tensors, make_image_batch(step, 2, side)
    )
    assert exported.platforms == ("tpu",) and "bf16" in exported.mlir_module()


@skip_random_initializers()
def compute_first_gradients(name):
    """Of a step from parameters that do not depend on the engine."""
    settings, side = FAMILIES[name]
    step, engine = (
        make_image_step("float32", backbone=name, dropout=0, accum_steps=1, **settings, **{"head.sample_share": 1}),
        get_engine(1),
    )
    random, start = np.random.default_rng(0), step.build_initial_state()
    for key in sorted(key for key in start if key.startswith(("weights", "frozen")) and start[key].ndim > 1):
        start[key] = random.standard_normal(start[key].shape, np.float32) * np.float32(0.03)
    batch = {
        key: value[:, :1, :, :4] if value.ndim > 1 else value for key, value in make_image_batch(step, 1, side).items()
    }
    state = engine.create_device_state(start, step.layout)
    engine.compile_program(step, state)(batch)
    return np.concatenate(
        [value.ravel()[:1000] for key, value in sorted(engine.fetch_state(state).items()) if "momentum" in key]
    )


@pytest.mark.slow
def test_the_new_families_agree_between_engines(tmp_path):
    from helpers import run_python

    code = """
import sys, numpy, helpers
helpers.get_engine(1)
from test_extending import FAMILIES, compute_first_gradients
numpy.savez(sys.argv[1], **{name: compute_first_gradients(name) for name in FAMILIES})
"""
    run_python(code, tmp_path / "jax.npz", KERAS_BACKEND="jax")
    for name, expected in np.load(tmp_path / "jax.npz").items():
        assert np.linalg.norm(compute_first_gradients(name) - expected) < 1e-2 * np.linalg.norm(expected), name


@pytest.mark.slow
def test_cross_validation_in_a_recipe(tmp_path):
    write_image_dataset(tmp_path, 120, 10)
    (tmp_path / "r.yaml").write_text(
        "{task: identification, folds: 2, sets: {train: {source: train.csv}, query: {source: images}}}"
    )
    settings = {key: value for key, value in TINY_SETTINGS.items() if key != "validation.share"}
    outcome = tpu_training.pipeline(tmp_path / "r.yaml", tmp_path / "out", data=tmp_path, **{**settings, "epochs": 1})
    embeddings = tpu_training.Embeddings.open(tmp_path / "out/out-of-fold/model")
    for fold in "01":
        part, rows = (
            tpu_training.Embeddings.open(tmp_path / f"out/embeddings/model-fold{fold}/train"),
            np.array(embeddings.columns["fold"]) == fold,
        )
        assert (part.held_out == rows).all() and (part.vectors[rows] == embeddings.vectors[rows]).all()
    assert "over 2 folds" in repr(outcome) and tpu_training.evaluate(embeddings).scores["top1"] > 0.5
    page = tpu_training.report(sorted((tmp_path / "out/runs").iterdir()), tmp_path / "both.html")
    assert "<th>validation.fold</th>" in (tmp_path / "both.html").read_text() and page.path.endswith("both.html")


@pytest.mark.slow
@skip_random_initializers()
def test_a_recipe_without_training_images(photos, tmp_path):
    (tmp_path / "r.yaml").write_text("sets: {index: {source: images}, query: {source: images}}")
    outcome = tpu_training.pipeline(tmp_path / "r.yaml", tmp_path / "out", data=photos, image_size=28)
    assert len(read_csv(outcome.submission)) == 61 and not (tmp_path / "out/runs").exists()
