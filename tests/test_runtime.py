"""Embedding on a CPU without TensorFlow, and the cache behind it."""

import functools
import os

import numpy as np
import pytest
from helpers import encode_image, make_image, make_tensorflow_decoder, run_python
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import tpu_training
from tpu_training.data.pixels import crop_and_resize
from tpu_training.engines import cache, host
from tpu_training.models.preprocessing import Preprocessing

FRAMES = [Preprocessing.from_size(32), Preprocessing.from_size([24, 40], "pad")]
KINDS = [("JPEG", "RGB"), ("JPEG", "L"), ("PNG", "RGB"), ("PNG", "1"), ("PNG", "P"), ("PNG", "RGBA"), ("PNG", "I;16")]
decoder = functools.cache(make_tensorflow_decoder)


@given(
    st.sampled_from(FRAMES),
    st.sampled_from(KINDS),
    st.tuples(st.integers(1, 400), st.integers(1, 400)),
    st.just((0, 0, 0, 0)) | st.tuples(*[st.integers(-20, 150)] * 2, *[st.integers(100, 420)] * 2),
)
def test_pixels_equal_tensorflows(frame, kind, size, box):
    (format, mode), image = kind, make_image(1, 2, size)
    deep = Image.fromarray(np.asarray(image.convert("L"), np.uint16) * 257)
    content = encode_image(deep if mode == "I;16" else image.convert(mode), format)
    difference = np.abs(crop_and_resize(content, box, frame).astype(int) - decoder(frame)(content, box))
    assert difference.mean() < 0.05 and difference.max() <= 3  # libjpeg smooths colour up to a crop's edge.


def test_vectors_and_patches_equal_the_engines(run, records, tmp_path, monkeypatch):
    options = {"scale": [1, 1.5], "flip": True, "local": True}
    ours = tpu_training.embed(run, records, out=tmp_path / "runtime", **options)
    monkeypatch.setattr(host, "is_single_cpu_device", lambda: False)
    theirs = tpu_training.embed(run, records, out=tmp_path / "engine", **options)
    np.testing.assert_allclose(ours.vectors, theirs.vectors, atol=1e-5)
    assert np.mean(ours.local_features[:] == theirs.local_features[:]) > 0.97


@pytest.mark.slow
def test_a_second_embed_loads_no_framework(run, records, embedded, tmp_path):
    code = """if True:
        import sys, tpu_training
        tpu_training.embed(*sys.argv[1:3], out=sys.argv[3])
        print({"keras", "tensorflow"} & set(sys.modules))"""
    run_python(code, run.path, records.path, tmp_path / "first")
    assert run_python(code, run.path, records.path, tmp_path / "second").strip() == "set()"
    np.testing.assert_allclose(tpu_training.Embeddings.open(tmp_path / "second").vectors, embedded.vectors, atol=1e-5)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TPU_TRAINING_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_the_cache_forgets_other_code_and_the_least_used(empty_cache, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 2)
    for key in "ab":
        cache.get_or_compute(key, key.encode)
    for file in empty_cache.glob("models/*"):
        os.utime(file, (0, 0))
    assert [cache.get_or_compute(key, lambda: b"?") for key in "aca"] == [b"a", b"?", b"a"]
    assert sorted(file.read_bytes() for file in empty_cache.glob("models/*")) == [b"?", b"a"]
    monkeypatch.setattr(cache, "_compute_code_fingerprint", lambda: "later")
    assert cache.get_or_compute("a", lambda: b"new") == b"new"


def test_a_cache_that_cannot_be_written_only_costs_time(empty_cache):
    empty_cache.write_text("a file in the directory's place")
    assert cache.get_or_compute("a", lambda: b"a") == b"a"


def test_a_damaged_cache_entry_is_computed_again_and_private(empty_cache):
    cache.get_or_compute("a", lambda: b"weights")
    (entry,) = empty_cache.glob("models/*")
    entry.write_bytes(b"wei")
    assert [cache.get_or_compute("a", lambda content=content: content) for content in (b"weights", b"?")] == [
        b"weights"
    ] * 2
    assert entry.stat().st_mode & 0o777 == 0o600
