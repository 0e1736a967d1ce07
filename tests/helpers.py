import contextlib
import csv
import errno
import functools
import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import oracles
import pytest
import safetensors.numpy
from PIL import Image

REPOSITORY_ROOT = Path(__file__).parent.parent
TINY_SETTINGS = {
    "backbone": "efficientnetv2-tiny",
    "weights": "none",
    "image_size": 32,
    "embedding_size": 16,
    "epochs": 3,
    "batch_size": 8,
    "learning_rate": 0.005,
    "validation.share": 0.15,
    "augment.flip": True,
}


def format_overrides(settings):
    return [f"{key}={value}" for key, value in settings.items()]


def build_cli_command(*words):
    return [sys.executable, "-m", "tpu_training.run", *map(str, words)]


def run_cli(*words, check=True, cwd=None, **environment):
    result = subprocess.run(
        build_cli_command(*words),
        capture_output=True,
        text=True,
        cwd=cwd,
        env={**os.environ, **environment},
        timeout=900,
    )
    assert not check or result.returncode == 0, result.stderr
    return result


def run_python(code, *words, **environment):
    environment = {**os.environ, "PYTHONPATH": str(REPOSITORY_ROOT / "tests"), **environment}
    result = subprocess.run(
        [sys.executable, "-c", code, *map(str, words)], capture_output=True, text=True, env=environment, timeout=900
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@functools.cache
def _connect_all_devices():
    from tpu_training import engines

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TPU_TRAINING_CPU_REPLICAS", "8")
        engine = engines.import_engine_module().create_engine()
    if engine.name == "jax" and "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        import jax

        # With a size limit, each write locks and scans the whole cache. The tests' cache is temporary and needs none.
        jax.config.update("jax_compilation_cache_max_size", -1)
        jax.config.update("jax_compilation_cache_dir", f"{jax.config.jax_compilation_cache_dir}-unlimited")
    return engine


@functools.cache
def get_engine(replicas):
    from tpu_training import engines

    everything = _connect_all_devices()
    if everything.name == "jax":
        import jax

        devices = list(everything.mesh.devices) if replicas <= everything.replica_count else jax.devices("cpu")
        return type(everything)(devices[:replicas])
    return engines.import_engine_module().create_engine_on_devices([f"/cpu:{number}" for number in range(replicas)])


@contextlib.contextmanager
def skip_random_initializers():
    """Makes Keras's random initializers return zeros, for models whose initial weights are overwritten or unused.

    Sampling is slow for large models, and JAX compiles a sampler for each weight shape.
    """
    import keras

    def make_zeros(_, shape, dtype=None):
        return keras.ops.convert_to_tensor(np.zeros(shape, np.float32), dtype)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("RandomNormal", "TruncatedNormal", "VarianceScaling"):
            patch.setattr(getattr(keras.initializers, name), "__call__", make_zeros)
        yield


def require_real_dataset(name):
    if not os.environ.get("TPU_TRAINING_DATA"):
        pytest.skip("TPU_TRAINING_DATA does not name a directory with the real sets")
    return Path(os.environ["TPU_TRAINING_DATA"]) / name


def write_csv(path, header, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def write_external_embeddings(directory, vectors, labels=None, ids=None, **others):
    """As another tool would."""
    directory.mkdir(parents=True, exist_ok=True)
    np.save(directory / "vectors.npy", np.asarray(vectors))
    ids = ids or [f"{directory.name}{row}" for row in range(len(vectors))]
    columns = {"id": ids} | ({} if labels is None else {"label": labels}) | others
    write_csv(directory / "items.csv", list(columns), zip(*columns.values(), strict=True))
    return directory


def make_image(label, seed, size=(48, 40)):
    """A smooth pattern for the label, and a little of another for the seed."""
    cells = 0.75 * np.random.default_rng(label).random((3, 3, 3)) + 0.25 * np.random.default_rng([1, seed]).random(
        (3, 3, 3)
    )
    return Image.fromarray((255 * cells).astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def encode_image(image, format="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def write_image_dataset(directory, count=60, classes=6):
    (directory / "images").mkdir(parents=True)
    rows = [
        (f"{n:04d}.jpg", f"class{n % classes}", f"species{n % 2}", f"day{n % classes}-{n // (2 * classes)}")
        for n in range(count)
    ]
    for number, row in enumerate(rows):
        make_image(number % classes, number).save(directory / "images" / row[0], quality=95)
    write_csv(directory / "train.csv", ["image", "label", "species", "encounter"], rows)
    write_csv(
        directory / "fin.csv", ["image", "box"], [(row[0], "4 4 24 20" if n % 10 else "") for n, row in enumerate(rows)]
    )
    write_csv(directory / "body.csv", ["image", "box"], [(row[0], "2 2 46 38") for row in rows])
    return directory


def load_final_state(run):
    """Weights, optimizer slots, statistics, t and step."""
    return safetensors.numpy.load_file(max(Path(run).glob("checkpoints/step-*.safetensors")))


def assert_same_tensors(actual, expected, tolerance=0.0):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=tolerance, rtol=tolerance, err_msg=name)


def simulate_full_disk_after(writes, monkeypatch):
    calls = iter(range(writes))

    def sync_file(_):
        if next(calls, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", sync_file)


def compute_mean_average_precision(rankings, query_labels, index_labels):
    is_relevant = np.asarray(index_labels)[rankings] == np.asarray(query_labels)[:, None]
    counts = [np.sum(np.asarray(index_labels) == label) for label in query_labels]
    return np.mean(
        [
            oracles.compute_average_precision_from_hits(hits, count)
            for hits, count in zip(is_relevant, counts, strict=True)
        ]
    )


def compute_calibration_error(probabilities, is_right):
    bins = np.minimum(10 * probabilities, 9).astype(int)
    return np.abs(np.bincount(bins, probabilities - is_right)).sum() / len(bins)


def make_burst_vectors(random, centres, who, frames=1, encounter_std=0.8, frame_std=0.1):
    """An encounter for each entry of `who`, of near-identical frames. Returns vectors, labels and encounters."""
    encounters = np.repeat(np.arange(len(who)), frames)
    views = centres[who] + encounter_std * random.normal(size=(len(who), centres.shape[1]))
    vectors = views[encounters] + frame_std * random.normal(size=(len(encounters), centres.shape[1]))
    return vectors, np.asarray(who)[encounters], encounters


def make_tensorflow_decoder(preprocessing):
    """TensorFlow's own decoders and crop, with the SavedModel's resizing."""
    import tensorflow as tf

    from tpu_training.inference import serving

    def decode_pixels(content, box):
        is_jpeg = not content.startswith(b"\x89PNG")
        pixels = tf.io.decode_jpeg(content, 3) if is_jpeg else tf.io.decode_png(content, 3)
        height, width, _ = pixels.shape
        left, top, right, bottom = np.clip(box, 0, [width, height] * 2)
        if right <= left or bottom <= top:
            left, top, right, bottom = 0, 0, width, height
        height, width = bottom - top, right - left
        if is_jpeg:
            max_ratio = min(height / preprocessing.height, width / preprocessing.width)
            ratio = max(each for each in (1, 2, 4, 8) if each <= max(1, max_ratio))
            region = np.array([top, left, height, width], np.int32) // ratio
            pixels = tf.io.decode_and_crop_jpeg(content, region, 3, ratio, dct_method="INTEGER_ACCURATE")
        else:
            pixels = pixels[top:bottom, left:right]
        return serving.round_to_uint8(serving.resize_image(pixels, preprocessing)).numpy()

    return decode_pixels
