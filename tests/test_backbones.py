import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
import timm_references as timm
from helpers import REPOSITORY_ROOT, TINY_SETTINGS, run_python, skip_random_initializers

import tpu_training
from tfrecords_tools.common.errors import InputError
from tpu_training.formats.manifests import TrainingData
from tpu_training.models.networks import build_network

EXPECTED = np.load(timm.FILE)


def mark_slow_except(quick, names):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


@skip_random_initializers()
def load_backbone(name, weights="pretrained"):
    from tpu_training.models import backbones
    from tpu_training.models.backbones.pretrained import load_pretrained_weights

    model = backbones.build_backbone(name)
    load_pretrained_weights(model, name, str(weights))
    return model


def compute_features(model, pixels):
    """On JAX, compiles the whole model once, as an eager call compiles each of its operations separately."""
    import keras

    return np.array(model.predict_on_batch(pixels) if keras.backend.backend() == "jax" else model(pixels))


def assert_matches_timm(features, name):
    assert EXPECTED[name].std() > 0.05
    np.testing.assert_allclose(features, EXPECTED[name], atol=1e-3)


@pytest.mark.engine
@pytest.mark.parametrize("name", mark_slow_except(["efficientnetv2-b0"], timm.PRETRAINED))
@skip_random_initializers()
def test_pretrained_features_match_timm_also_from_a_stored_run(name, tmp_path):
    from tpu_training.config import TrainConfig
    from tpu_training.models import networks
    from tpu_training.models.backbones.pretrained import load_pretrained_weights

    run = tpu_training.Run.open_or_create(tmp_path, TrainConfig(backbone=name), TrainingData())
    model = build_network(run.config, 0)
    load_pretrained_weights(model.get_layer("backbone"), name)
    assert_matches_timm(compute_features(model.get_layer("backbone"), timm.make_pixels()), name)
    run.save_final_weights(networks.get_parameter_values(model))
    stored_backbone = tpu_training.Run.open(tmp_path).model().get_layer("backbone")
    assert_matches_timm(compute_features(stored_backbone, timm.make_pixels()), name)
    if name == "efficientnet-b0":
        code = """
import sys, numpy, timm_references, tpu_training
numpy.save(sys.argv[2], tpu_training.Run.open(sys.argv[1]).model().get_layer("backbone")(timm_references.make_pixels()))
"""
        run_python(code, tmp_path, tmp_path / "features.npy")
        assert_matches_timm(np.load(tmp_path / "features.npy"), name)


def write_checkpoint(name, directory):
    safetensors.numpy.save_file(
        timm.make_random_checkpoint(json.loads(EXPECTED[f"{name} shapes"].item())), directory / "model.safetensors"
    )
    return directory / "model.safetensors"


@pytest.mark.parametrize("name", mark_slow_except([], timm.RANDOM))
def test_features_match_timm_from_a_random_checkpoint(name, tmp_path):
    assert_matches_timm(load_backbone(name, write_checkpoint(name, tmp_path))(timm.make_pixels()), name)
    (tmp_path / "model.safetensors").unlink()


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in timm.ALL if name not in {**timm.PRETRAINED, **timm.RANDOM}])
def test_the_other_sizes_have_timms_parameter_count(name):
    import keras

    from tpu_training.models.backbones import build_backbone

    with keras.StatelessScope(initialize_variables=False):
        count = sum(np.prod(weight.shape) for weight in build_backbone(name).trainable_weights)
    keras.utils.clear_session(free_memory=False)  # Forgets the variables that were never initialised.
    assert count == EXPECTED[f"{name} parameters"]


def test_wrong_weights_are_refused(tmp_path):
    with pytest.raises(InputError, match="do not fit"):
        load_backbone("efficientnetv2-tiny", write_checkpoint("efficientnetv2-b3", tmp_path))
    (tmp_path / "model.pth").write_bytes(b"\x80\x04K\x01.")
    with pytest.raises(InputError, match="not a safetensors file"):
        load_backbone("efficientnetv2-tiny", tmp_path / "model.pth")
    with pytest.raises(InputError, match="Did you mean 'efficientnet-b4'"):
        load_backbone("efficientnet_b4")


def test_a_checkpoint_for_another_architecture_is_refused(tmp_path):
    write_checkpoint("efficientnet-b3", tmp_path)
    (tmp_path / "config.json").write_text('{"architecture": "efficientnet_b3"}')
    with pytest.raises(InputError, match="architecture efficientnet_b3, which is not supported"):
        load_backbone("efficientnet-b3", tmp_path)


def test_directory_named_pretrained_has_no_effect(run, records, tmp_path, monkeypatch):
    shutil.copytree(run, tmp_path / "pretrained")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="has no pretrained weights"):
        tpu_training.train(records, "out", dry_run=True, **{**TINY_SETTINGS, "weights": "pretrained"})


def write_checkpoint_with_config(name, directory):
    write_checkpoint(name, directory)
    description = {"architecture": name, "pretrained_cfg": json.loads(EXPECTED[f"{name} config"].item())}
    (directory / "config.json").write_text(json.dumps(description))
    return directory


@pytest.mark.engine
@pytest.mark.parametrize(
    "name",
    mark_slow_except(
        ["dinov2-s", "resnet18", "swin_tiny_patch4_window7_224", "convnext_tiny"],
        [*timm.POOLED, *timm.POOLED_PRETRAINED],
    ),
)
@skip_random_initializers()
def test_each_family_matches_timm(name, tmp_path):
    from tpu_training.inference.embedder import Embedder

    source, size = (
        (write_checkpoint_with_config(name, tmp_path), timm.POOLED[name])
        if name in timm.POOLED
        else (name, timm.POOLED_PRETRAINED[name][1])
    )
    actual = compute_features(Embedder.open(source).load_network(), timm.make_pixels(*size))
    (tmp_path / "model.safetensors").unlink(missing_ok=True)
    scale = max(1, np.abs(EXPECTED[name]).mean())
    assert EXPECTED[name].std() > 0.05
    np.testing.assert_allclose(actual / scale, EXPECTED[name] / scale, atol=1e-3)


def test_checkpoint_directory_selects_family_and_settings(tmp_path):
    from tpu_training.training.settings import resolve_train_config

    directory = str(write_checkpoint_with_config("vit_tiny_patch16_224", tmp_path))
    chosen = resolve_train_config({"backbone": directory, "layer_decay": 0.5})
    assert (chosen.backbone, chosen.weights, chosen.layer_decay) == ("vit_tiny_patch16_224", directory, 0.5)
    assert chosen.frozen_blocks > 0 and resolve_train_config({"weights": directory}).backbone == "vit_tiny_patch16_224"
    assert [resolve_train_config(given).backbone for given in ({}, {"weights": "none"})] == [
        "dinov2-s",
        "efficientnetv2-b0",
    ]
    (tmp_path / "config.json").write_text('{"architecture": "eva02_base_patch14_224"}')
    with pytest.raises(InputError, match="eva02_base_patch14_224, which is not supported"):
        resolve_train_config({"backbone": directory})


@pytest.mark.engine
def test_a_keras_file_exported_by_version_1_still_loads():
    import keras

    import tpu_training.models.networks

    stored, images = REPOSITORY_ROOT / "tests/stored/v1", timm.make_pixels(32, 32)
    actual = keras.saving.load_model(stored / "model.keras")(images)
    np.testing.assert_allclose(actual, tpu_training.Run.open(stored / "run").model()(images), atol=1e-4)


@pytest.mark.engine
def test_patch_dropout_keeps_the_extra_tokens_and_a_random_subset_of_patches():
    from tpu_training.models.transformer_layers import PatchDropout

    tokens, layer = np.arange(3 * 22 * 2, dtype=np.float32).reshape(3, 22, 2), PatchDropout(0.75, extra_tokens=2)
    np.testing.assert_array_equal(layer(tokens), tokens)
    kept = np.array(layer(tokens, training=True))
    indices = ((kept - tokens[:, :1])[..., 0] / 2).astype(int)
    np.testing.assert_array_equal(kept, np.take_along_axis(tokens, indices[..., None], axis=1))
    assert indices[:, :2].tolist() == [[0, 1]] * 3
    assert [len(set(row)) for row in indices] == [2 + 5] * 3
    assert len({frozenset(row) for row in indices}) == 3


def test_patch_dropout_applies_behind_frozen_blocks_and_follows_the_seed():
    from tpu_training.config import TrainConfig
    from tpu_training.models.networks import build_pooled_network, call_stateless, get_parameter_values

    network = build_pooled_network(TrainConfig(backbone="vit_tiny_patch16_224", frozen_blocks=11, patch_dropout=0.5))
    values, pixels = get_parameter_values(network), timm.make_pixels(64, 64)
    first, repeated, other = (call_stateless(network, values, pixels, np.int32([0, seed]))[0] for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, repeated)
    assert np.abs(first - other).max() > 1e-3
    with pytest.raises(InputError, match="needs a vision transformer"):
        build_pooled_network(TrainConfig(backbone="efficientnetv2-tiny", patch_dropout=0.5))


@pytest.mark.parametrize(
    ("architecture", "is_tanh"), [("vit_base_patch32_siglip_256", True), ("vit_base_patch16_siglip_256", False)]
)
def test_siglip_has_timms_gelu(architecture, is_tanh):
    from scipy.special import erf

    from tpu_training.models.backbones import find_backbone
    from tpu_training.models.backbones.description import BuildOptions

    backbone, x = find_backbone(architecture), np.linspace(-4, 4, 99, dtype=np.float32)
    expected = 0.5 * x * (1 + (np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)) if is_tanh else erf(x / 2**0.5)))
    for layer in (list(backbone.blocks(BuildOptions("float32")))[-1], backbone.poolings["attention"].make()):
        np.testing.assert_allclose(layer.activation(x), expected, atol=1e-5)
