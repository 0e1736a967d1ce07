"""The decoded-image cache, prefetching, background checkpoints, and the JAX engine without TensorFlow."""

import json
import threading
import weakref

import numpy as np
import pytest
from helpers import TINY_SETTINGS, assert_same_tensors, encode_image, load_final_state, run_python
from PIL import Image

import tpu_training
from tfrecords_tools.common.parallel import iter_in_background
from tfrecords_tools.records.reader import Records
from tpu_training.data.image_loader import ImageLoader
from tpu_training.data.pixel_cache import create_pixel_cache
from tpu_training.data.pixels import crop_and_resize, resize_quickly
from tpu_training.formats import checkpoints
from tpu_training.models.preprocessing import Preprocessing
from tpu_training.training import image_inputs

PREPROCESSING = Preprocessing(20, 24)


@pytest.fixture
def read_rows(monkeypatch):
    read_images, rows_read = Records.read_images, []

    def record_rows(self, rows, crops):
        rows_read.extend(rows.tolist())
        return read_images(self, rows, crops)

    monkeypatch.setattr(Records, "read_images", record_rows)
    return rows_read


def load_windows(records, windows, cache=None):
    return np.concatenate(list(ImageLoader(records, PREPROCESSING, cache=cache).iter_window_batches(windows, 4)))


def make_windows(seed):
    random = np.random.default_rng(seed)
    return [(random.integers(60, size=16), random.choice(["fin", "whole"], 16).tolist()) for _ in range(5)]


def test_cached_images_equal_decoded_ones_and_are_not_read_again(records, read_rows):
    cache = create_pixel_cache(["fin", "whole"], 60, PREPROCESSING.image_shape, 2**20)
    for windows in map(make_windows, range(3)):  # Each mixes cached, new and repeated images.
        expected = load_windows(records, windows)
        np.testing.assert_array_equal(load_windows(records, windows, cache), expected)
        read_rows.clear()
        np.testing.assert_array_equal(load_windows(records, windows, cache), expected)
        assert read_rows == []


def test_images_beyond_the_budget_are_not_cached():
    assert create_pixel_cache(["whole"], 10, (4, 4, 3), 480) is not None
    assert create_pixel_cache(["whole"], 10, (4, 4, 3), 479) is None
    assert create_pixel_cache(["whole"], 10, (4, 4, 3), 480, reserved_bytes=1) is None
    assert create_pixel_cache(["whole"], 4_000_000, (4096, 4096, 3), float("inf")) is None


def test_a_disk_that_fills_up_changes_no_pixels(records, monkeypatch):
    cache, windows = create_pixel_cache(["fin", "whole"], 60, PREPROCESSING.image_shape, 2**20), make_windows(0)
    load_windows(records, windows[:1], cache)
    write = cache._file.write
    monkeypatch.setattr(cache._file, "write", lambda content: write(content.tobytes()[:100]))
    for _ in range(2):
        np.testing.assert_array_equal(load_windows(records, windows, cache), load_windows(records, windows))


def test_quick_resizing_does_not_alias():
    stripes = Image.fromarray(np.tile(np.array([0, 255], np.uint8), (30, 320)))
    pixels = crop_and_resize(encode_image(stripes, "PNG"), (0, 0, 0, 0), Preprocessing(40, 37), resize_quickly)
    assert np.abs(pixels - 127.5).max() < 1


def test_a_background_iterator_is_bounded_and_raises_errors_in_order():
    produced = []

    def iter_values():
        for value in range(10):
            produced.append(value)
            yield value
        raise OSError("gone")

    values = iter_in_background(iter_values(), 2)
    assert next(values) == 0
    values.close()
    assert len(produced) <= 3
    values = iter_in_background(iter_values(), 2)
    assert [next(values) for _ in range(10)] == list(range(10))
    with pytest.raises(OSError, match="gone"):
        next(values)


def test_a_streamed_run_equals_a_cached_one_and_trains_while_it_writes(run, records, tmp_path, monkeypatch):
    save_checkpoint, has_reached_epoch_2, waits = checkpoints.save_checkpoint, threading.Event(), []

    def save_after_next_epoch_starts(*arguments):
        waits.append(has_reached_epoch_2.wait(60))
        save_checkpoint(*arguments)

    monkeypatch.setattr(checkpoints, "save_checkpoint", save_after_next_epoch_starts)
    callbacks = [lambda point: point["epoch"] > 1 and has_reached_epoch_2.set()]
    streamed = tpu_training.train(records, tmp_path, **TINY_SETTINGS, image_cache_gib=0, callbacks=callbacks)
    assert waits == [True] * TINY_SETTINGS["epochs"]
    assert_same_tensors(load_final_state(streamed), load_final_state(run))


@pytest.mark.slow
def test_training_reads_each_image_once_and_frees_its_cache(records, tmp_path, read_rows, monkeypatch):
    caches = []

    def record_cache(*arguments):
        cache = create_pixel_cache(*arguments)
        caches.append(weakref.ref(cache))
        return cache

    monkeypatch.setattr(image_inputs, "create_pixel_cache", record_cache)
    tpu_training.train(records, tmp_path, **TINY_SETTINGS | {"validation.share": 0, "refit_projection": False})
    assert len(read_rows) == 64  # The first epoch's last batch is padded with four repeats.
    assert caches and all(cache() is None for cache in caches)


@pytest.mark.slow
def test_a_failed_background_write_stops_the_run(records, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(checkpoints, "save_checkpoint", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        tpu_training.train(records, tmp_path, **TINY_SETTINGS | {"epochs": 1})
    assert not tpu_training.Run.open(tmp_path).finished


def test_the_loader_imports_no_framework():
    code = "import sys, tpu_training.data.training_images; print({'keras', 'jax', 'tensorflow'} & set(sys.modules))"
    assert run_python(code).strip() == "set()"


@pytest.mark.slow
def test_jax_trains_embeds_and_searches_without_tensorflow(records, tmp_path):
    code = """if True:
        import json, sys
        sys.modules["tensorflow"] = None
        import tpu_training
        from tpu_training.search.index import build_index
        records, out = sys.argv[1:3]
        run = tpu_training.train(records, f"{out}/run", **json.loads(sys.argv[3]))
        vectors = tpu_training.embed(run, records, out=f"{out}/vectors")
        nearest = build_index(vectors.vectors, "engine").find_nearest(vectors.vectors, 1)
        assert nearest.rows[:, 0].tolist() == list(range(60))
        print(tpu_training.search(vectors, vectors, f"{out}/out.csv", rerank="none").scores["none"])"""
    assert float(run_python(code, records.path, tmp_path, json.dumps(TINY_SETTINGS), KERAS_BACKEND="jax")) > 0.5
