"""A user's own parts: edits under the same name, and loading them on the command line."""

import numpy as np
import pytest
from helpers import TINY_SETTINGS, format_overrides, run_cli

import tpu_training as tt
from tpu_training import InputError

pytestmark = pytest.mark.engine
SETTINGS = {key: value for key, value in TINY_SETTINGS.items() if key != "backbone"} | {"epochs": 1}
PARTS = """
import keras
import tpu_training as tt

def make_backbone(activation="relu", strides=2, seed=0):
    def build_blocks(build):
        for width in (8, 16):
            initializer = keras.initializers.GlorotUniform(seed)
            yield keras.layers.Conv2D(width, 3, strides, activation=activation, kernel_initializer=initializer)

    return tt.Backbone("edited", build_blocks)

def make_objective(scale=1.0):
    class Edited(tt.Objective):
        def initial_parameters(self, width, random, class_means):
            return {"classes": random.normal(size=(width, len(self.task.class_sizes))).astype("float32")}

        def loss(self, embeddings, batch, moment):
            logits = scale * embeddings @ moment.parameters["classes"]
            losses = keras.ops.sparse_categorical_crossentropy(batch["labels"], logits, from_logits=True)
            return keras.ops.mean(losses * batch["is_real"]), {}

    return Edited

def make_augmentation(divisor=2):
    return lambda pixels, random: pixels // divisor

backbone, objective, augmentation = make_backbone(), make_objective(), make_augmentation()
"""


@pytest.fixture(scope="module")
def parts():
    exec(PARTS, namespace := {})
    return namespace


@pytest.mark.slow
@pytest.mark.jax_too
def test_an_edited_part_is_noticed(parts, records, tmp_path):
    def train(**edited):
        unedited = {name: parts[f"make_{name}"]() for name in ("backbone", "objective", "augmentation")}
        return tt.train(records, tmp_path / "run", **SETTINGS, **unedited | edited)

    run = train()
    assert train(backbone=parts["make_backbone"](seed=1)).manifest.weights == run.manifest.weights
    edits = [("objective", 2.0), ("augmentation", 3), ("backbone", "gelu")]
    for name, value in edits:
        with pytest.raises(InputError, match="its code has changed"):
            train(**{name: parts[f"make_{name}"](value)})
    tt.register_backbone(parts["make_backbone"](strides=1))
    with pytest.raises(InputError, match="its code has changed"):
        tt.embed(run, records, out=tmp_path / "vectors")


def test_vectors_of_an_edited_untrained_backbone_are_not_mixed(parts, records, tmp_path):
    def embed(name, **edits):
        return tt.embed(
            tt.register_backbone(parts["make_backbone"](**edits)), records, out=tmp_path / name, size=32, crop="whole"
        )

    first = embed("first")
    assert tt.search(first, embed("same"), k=1).rows.shape == (60, 1)
    for edits in ({"seed": 1}, {"activation": "tanh"}):
        edited = embed("same", **edits)
        assert not np.allclose(edited.vectors, first.vectors, atol=1e-3)
        with pytest.raises(InputError, match="different models"):
            tt.search(first, edited)


@pytest.mark.slow
def test_the_command_line_imports_only_what_it_names(records, tmp_path):
    (tmp_path / "parts.py").write_text(PARTS + "open('imported', 'a').write('x')")
    names = "backbone=parts:backbone", "head.kind=parts:objective", "augment.custom=parts:augmentation"
    run_cli("train", records.path, "--out", "run", *format_overrides(SETTINGS), *names, cwd=tmp_path)
    embed = "embed", "run", records.path, "--out", "vectors"
    assert "--register MODULE:ATTRIBUTE" in run_cli(*embed, cwd=tmp_path, check=False).stderr
    assert (tmp_path / "imported").read_text() == "x"
    assert "60 vectors" in run_cli(*embed, "--register", "parts:backbone", cwd=tmp_path).stdout
