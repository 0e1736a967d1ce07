"""gs:// paths against gcp-storage-emulator on 127.0.0.1."""

import asyncio
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from bucket_emulator import serve_bucket
from helpers import (
    REPOSITORY_ROOT,
    TINY_SETTINGS,
    assert_same_tensors,
    build_cli_command,
    format_overrides,
    load_final_state,
    run_cli,
    run_python,
)

import tpu_training
from tfrecords_tools.common import storage
from tpu_training.formats import checkpoints, embeddings_writer
from tpu_training.formats.items import Items
from tpu_training.formats.manifests import EmbeddingsManifest

pytestmark = pytest.mark.slow
SHORTEN_BACKOFF = """
import asyncio, types, gcsfs.retry
gcsfs.retry.asyncio = types.SimpleNamespace(**vars(asyncio) | {"sleep": lambda seconds: asyncio.sleep(seconds / 100)})
"""


@pytest.fixture
def bucket(tmp_path_factory, monkeypatch):
    """Yields the requests that were refused with a 503: every 40th.

    gcsfs waits 1 to 2 s before each retry, so the wait is shortened here and in subprocesses.
    """
    site_directory = tmp_path_factory.mktemp("site")
    (site_directory / "sitecustomize.py").write_text(SHORTEN_BACKOFF)
    monkeypatch.setenv("PYTHONPATH", str(site_directory), prepend=os.pathsep)
    monkeypatch.setattr("gcsfs.retry.asyncio", asyncio)  # Restores the module at teardown.
    exec(SHORTEN_BACKOFF, {})
    with serve_bucket(failure_interval=40) as refused:
        yield refused


def test_a_whole_pipeline_in_a_bucket_with_a_kill_and_503s(bucket, photos, tmp_path):
    recipe = """sets:
  train: {source: train.csv, boxes: {fin: fin.csv}}
  index: {source: train.csv}
  query: {source: images}
"""
    (tmp_path / "recipe.yaml").write_text(recipe)
    storage.copy_file(tmp_path / "recipe.yaml", "gs://test/recipe.yaml")
    for file in photos.rglob("*.*"):
        storage.copy_file(file, f"gs://test/data/{file.relative_to(photos)}")
    words = (
        "pipeline",
        "gs://test/recipe.yaml",
        "--out",
        "gs://test/out",
        "data=gs://test/data",
        *format_overrides(TINY_SETTINGS),
    )

    with subprocess.Popen(build_cli_command(*words), stderr=subprocess.PIPE, text=True) as process:
        while not any(
            checkpoints.list_checkpoint_steps(f"gs://test/out/runs/{name}")
            for name in storage.list_directory("gs://test/out/runs")
        ):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.2)
        process.kill()
    assert "Resuming at step" in run_cli(*words).stderr

    local = tpu_training.pipeline(tmp_path / "recipe.yaml", tmp_path / "out", data=photos, **TINY_SETTINGS)
    assert storage.read_bytes("gs://test/out/submission.csv") == storage.read_bytes(local.submission)
    (run,) = os.listdir(tmp_path / "out/runs")
    assert_same_tensors(
        checkpoints.load_latest_checkpoint(f"gs://test/out/runs/{run}").state,
        load_final_state(tmp_path / "out/runs" / run),
    )
    assert b"data:image/jpeg" in storage.read_bytes("gs://test/out/report.html")
    assert {"GET", "POST"} <= set(bucket)


def test_a_commit_is_conditional_on_the_server(monkeypatch):
    with serve_bucket():
        monkeypatch.setattr(storage, "exists", lambda _: False)  # As when both writers check before either writes.
        assert [storage.create_file("gs://test/a", content) for content in (b"1", b"2", b"1")] == [True, False, True]
        assert storage.read_bytes("gs://test/a") == b"1"


def test_overlapping_writers_lose_no_committed_change():
    def remove_image(image_id):
        try:
            return bool(tpu_training.gallery("remove", "gs://test/g", image_id))
        except tpu_training.InputError as error:
            assert "another job changed" in str(error)
            return False

    with serve_bucket(), ThreadPoolExecutor(3) as pool:
        ids = [str(number) for number in range(13)]
        embeddings_writer.write_embeddings("gs://test/g", Items(ids, ids), [np.eye(13)])
        is_removed = [*pool.map(remove_image, ids[:12]), False]
        remaining = [id_ for id_, removed in zip(ids, is_removed, strict=True) if not removed]
        assert 0 < sum(is_removed) < 12 and tpu_training.Embeddings.open("gs://test/g").ids == remaining
        assert storage.read_bytes("gs://test/g/items.csv").decode().split()[1:] == [f"{n},{n}" for n in remaining]
        for _ in range(sum(is_removed)):
            tpu_training.gallery("undo", "gs://test/g")
        assert (tpu_training.Embeddings.open("gs://test/g").vectors == np.eye(13)).all()


def test_an_older_writer_of_embeddings_leaves_the_newer_ones_files():
    with serve_bucket(), embeddings_writer.open_embeddings_writer("gs://test/e", EmbeddingsManifest()) as older:
        embeddings_writer.write_embeddings("gs://test/e", Items(["new"], [""]), [np.ones((1, 2))])
        with pytest.raises(tpu_training.InputError, match="taken over"):
            older.write_files(Items(["old"], [""]), [np.zeros((1, 2))])
        assert tpu_training.Embeddings.open("gs://test/e").ids == ["new"]


USE_BUCKET = """
import conftest, gcsfs, pathlib, sys, time, numpy as np, tpu_training
from bucket_emulator import serve_bucket
from gcp_storage_emulator import server
from tfrecords_tools.common import storage

storage.STALL_TIMEOUT_SECONDS = 1
with serve_bucket():
    filesystem = storage._get_filesystem("gs://test")
    for name in ("photos/", "photos/ash/", "empty/", "out/"):  # As the Cloud Console creates directories.
        filesystem.pipe_file(f"test/{name}", b"")
    storage.copy_file(pathlib.Path(sys.argv[1]), "gs://test/photos/ash/1.jpg")
    assert storage.list_directory("gs://test/photos/") == {"ash": None}, storage.list_directory("gs://test/photos/")
    assert storage.is_directory("gs://test/empty") and not storage.list_directory("gs://test/empty")
    for _ in range(2):
        records = tpu_training.records("gs://test/photos/", "gs://test/out/")
    assert (records.path, records.items["label"].tolist()) == ("gs://test/out", ["ash"])
    assert not any("//" in name for name in filesystem.find("test"))
    assert storage.create_file("gs://test/once", b"1") and not storage.create_file("gs://test/once", b"2")

    handle, stalls = server.Router.handle, [3]

    def handle_after_a_stall(router, method):  # The first request is never answered.
        return time.sleep(stalls.pop()) if stalls else handle(router, method)

    server.Router.handle = handle_after_a_stall
    assert filesystem.requests_timeout.sock_read == 1 and storage.read_bytes("gs://test/once") == b"1" and not stalls
print(gcsfs.__version__)
"""


@pytest.mark.parametrize("is_oldest", [False, True])
def test_placeholders_trailing_slashes_and_stalls(photos, is_oldest):
    directories = [REPOSITORY_ROOT / "tests", *[REPOSITORY_ROOT / ".venv-gcsfs"] * is_oldest]
    if not directories[-1].exists():
        pytest.skip("needs `make .venv-gcsfs`")
    version = run_python(USE_BUCKET, photos / "images/0000.jpg", PYTHONPATH=os.pathsep.join(map(str, directories)))
    assert version.startswith("2024.12") == is_oldest
