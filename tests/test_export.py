import numpy as np
import oracles
import pytest
from helpers import encode_image, make_image, run_python
from PIL import Image
from test_images import load_pixels, make_edge_case_images
from test_step import skip_unless_engine

import tpu_training
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.sources.file_dataset import open_images
from tpu_training.engines import host

pytestmark = [pytest.mark.slow, pytest.mark.engine, pytest.mark.jax_too]
SERVE = """
import sys
sys.modules.update(tpu_training=None, tfrecords_tools=None)
import pathlib, numpy as np, tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
images = tf.constant([path.read_bytes() for path in sorted(pathlib.Path(sys.argv[2]).iterdir())])
np.testing.assert_array_equal(model(images), model.signatures["serving_default"](images=images)["vectors"])
np.save(sys.argv[3], model(images))
"""


def test_the_saved_model_gives_embeds_vectors_without_this_package(run, tmp_path):
    import keras

    directory = tmp_path / "images"
    directory.mkdir()
    contents = {
        name: content
        for name, (content, _) in make_edge_case_images().items()
        if "tiff" not in name and name not in ("exif-png", "webp")
    }
    contents |= {f"plain{side}": encode_image(make_image(3, 3, (side, side + 9))) for side in (20, 70, 600)}
    for name, content in contents.items():
        (directory / f"{name}.jpg").write_bytes(content)
    exported = tpu_training.export(run, tmp_path / "export", flip=True)
    run_python(SERVE, exported.saved_model, directory, tmp_path / "served.npy")
    expected = tpu_training.embed(run, directory, out=tmp_path / "vectors", flip=True)
    for id_, served, vector in zip(expected.ids, np.load(tmp_path / "served.npy"), expected.vectors, strict=True):
        if id_.startswith(("exif", "cmyk", "sixteen")):  # `embed` encodes these again.
            assert served @ vector > 0.995, id_
        else:
            np.testing.assert_allclose(served, vector, atol=1e-4, err_msg=id_)

    images = np.stack(list(load_pixels(open_images(directory), 32).values())).astype("f")
    np.testing.assert_allclose(keras.saving.load_model(exported.keras_file)(images), run.model()(images), atol=1e-5)
    if keras.backend.backend() == "tensorflow":
        with pytest.raises(InputError, match="another export"):
            tpu_training.export(run, tmp_path / "export")


RUN_ELSEWHERE = """
import os, sys
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules.update(tpu_training=None, tfrecords_tools=None)
import numpy as np, onnxruntime, tensorflow as tf
pixels = np.load(f"{sys.argv[1]}/pixels.npy")
(by_onnx,) = onnxruntime.InferenceSession(f"{sys.argv[1]}/export/model.onnx").run(None, {"pixels": pixels})
lite = tf.lite.Interpreter(f"{sys.argv[1]}/export/model.tflite")
lite.allocate_tensors()
lite.set_tensor(lite.get_input_details()[0]["index"], pixels[:1])
lite.invoke()
np.savez(f"{sys.argv[1]}/found.npz", onnx=by_onnx, litert=lite.get_tensor(lite.get_output_details()[0]["index"]))
"""


@pytest.mark.parametrize("model", ["run", "dinov2-s"])
def test_onnx_and_litert_give_embeds_vectors_without_this_package(model, run, photos, tmp_path, monkeypatch):
    skip_unless_engine("tensorflow")
    pytest.importorskip("tf2onnx")
    monkeypatch.setattr(host, "has_cpu_bfloat16", lambda: False)
    model, options = (run, {"scale": [1, 0.5], "flip": True}) if model == "run" else (model, {})
    expected = tpu_training.embed(model, photos / "images", out=tmp_path / "vectors", size=[42, 56], **options).vectors
    np.save(
        tmp_path / "pixels.npy",
        np.stack(list(load_pixels(open_images(photos / "images"), [42, 56]).values())).astype("f"),
    )
    exported = tpu_training.export(model, tmp_path / "export", size=[42, 56], format=["onnx", "litert"], **options)
    run_python(RUN_ELSEWHERE, tmp_path)
    for actual in np.load(tmp_path / "found.npz").values():
        np.testing.assert_allclose(actual, expected[: len(actual)], atol=1e-4)
    if not options:
        import keras

        actual = keras.saving.load_model(exported.keras_file)(np.load(tmp_path / "pixels.npy"))
        np.testing.assert_allclose(oracles.normalize_rows(actual), expected, atol=1e-4)


@pytest.mark.parametrize("fit", ["squeeze", "pad"])
def test_the_resize_in_the_graph_equals_embeds(fit):
    skip_unless_engine("tensorflow")
    from tpu_training.data.pixels import crop_and_resize
    from tpu_training.inference.portable_resizing import resize_batch
    from tpu_training.models.preprocessing import Preprocessing

    frame, random = Preprocessing(42, 56, fit), np.random.default_rng(0)
    for sides in [(42, 56), (7, 300), *random.integers(5, 200, (12, 2))]:
        pixels = random.integers(0, 256, (*sides, 3), np.uint8)
        expected = crop_and_resize(encode_image(Image.fromarray(pixels), "PNG"), (0, 0, 0, 0), frame)
        errors = np.abs(resize_batch(pixels[None].astype(np.float32), frame)[0] - expected)
        assert errors.max() <= 1 and errors.mean() < 0.01, sides


def test_an_export_that_does_not_run_is_not_written(tmp_path):
    skip_unless_engine("tensorflow")
    pytest.importorskip("tf2onnx")
    import keras
    import tensorflow as tf

    class Unconvertible(keras.layers.Layer):
        def call(self, inputs):
            return tf.math.lgamma(1 + inputs / 255)

    name = tpu_training.register_backbone(tpu_training.Backbone("unconvertible", lambda build: [Unconvertible()]))
    with pytest.raises(InputError, match="the onnx model does not run"):
        tpu_training.export(name, tmp_path, size=32, format="onnx")
    assert not list(tmp_path.glob("[!.]*"))
