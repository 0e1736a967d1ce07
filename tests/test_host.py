import http.server
import json
import ntpath
import os
import threading

import numpy as np
import pytest
from helpers import REPOSITORY_ROOT, run_cli, run_python, write_csv

import tpu_training
from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError
from tpu_training import engines
from tpu_training.engines import host
from tpu_training.search import index, knn

FIND_ENGINE = engines.get_engine.__wrapped__


@pytest.fixture
def tpu_host(tmp_path, monkeypatch):
    """Two v5e chips and Google's network card, as the kernel would list them."""
    for slot, device in enumerate(["0x0063", "0x0063", "0x0042"]):
        (tmp_path / str(slot)).mkdir()
        (tmp_path / f"{slot}/vendor").write_text("0x1ae0\n")
        (tmp_path / f"{slot}/device").write_text(f"{device}\n")
    monkeypatch.setattr(host, "PCI_DEVICES_DIRECTORY", str(tmp_path))
    monkeypatch.delenv("TPU_TRAINING_DEVICE")


@pytest.mark.parametrize(
    ("build", "engine"), [("tensorflow-cpu", "jax"), ("tensorflow", "jax"), ("tensorflow-tpu", "tensorflow")]
)
def test_the_engine_that_reaches_the_tpu_is_picked(tpu_host, monkeypatch, build, engine):
    monkeypatch.setattr(host, "get_package_version", lambda name: "2.19.1" if name == build else None)
    monkeypatch.setattr(host.importlib.util, "find_spec", lambda name: True)
    assert (host.count_tpu_chips(), host.select_default_engine()) == (2, engine)


@pytest.mark.engine
def test_an_unusable_tpu_stops_the_job_with_the_fix(tpu_host, monkeypatch):
    assert not host.get_package_version("tensorflow-tpu") and not host.get_package_version(
        "libtpu"
    )  # So no resolver is reached.
    with pytest.raises(InputError, match=r"has a TPU that \w+ cannot use.*[Ii]nstall.*TPU_TRAINING_DEVICE=cpu"):
        FIND_ENGINE()
    monkeypatch.setenv("TPU_TRAINING_DEVICE", "cpu")
    assert not host.should_use_tpu()


def test_tensorflow_is_pointed_at_libtpu_before_it_is_imported(tpu_host, tmp_path, monkeypatch):
    (tmp_path / "libtpu.py").write_text("def get_library_path(): return '/lib/libtpu.so'")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(host, "get_package_version", lambda name: "2.19.1")
    monkeypatch.setattr(os, "environ", {"KERAS_BACKEND": "tensorflow", "TF_XLA_FLAGS": "--mine"})
    host.prepare_environment()
    del host.sys.modules["libtpu"]
    assert os.environ["TF_PLUGGABLE_DEVICE_LIBRARY_PATH"] == "/lib/libtpu.so" and os.environ["PJRT_DEVICE"] == "TPU"
    assert os.environ["TF_XLA_FLAGS"].startswith("--mine --tf_mlir_enable_mlir_bridge=true")


def test_the_chief_is_the_first_host(monkeypatch):
    monkeypatch.setenv(
        "TF_CONFIG", json.dumps({"cluster": {"worker": ["b"], "chief": ["a"]}, "task": {"type": "worker", "index": 0}})
    )
    assert host.read_cluster_spec() == (["a", "b"], 1)


def test_light_verbs_import_no_framework(tmp_path):
    table = write_csv(tmp_path / "a.csv", ["image", "predictions"], [("x", "a")])
    code = """
import sys, tpu_training.run
assert not {"numpy", "pandas", "pydantic"} & sys.modules.keys()
tpu_training.score(sys.argv[1], sys.argv[1]), tpu_training.balance(sys.argv[1], sys.argv[1] + "2")
tpu_training.records, tpu_training.search, tpu_training.identify, tpu_training.concat
print(sorted({"tensorflow", "jax", "keras"} & sys.modules.keys()))
"""
    assert run_python(code, table).strip() == "[]"
    assert json.loads(run_cli("score", table, table, "--json").stdout)["map@5"] == 1


@pytest.mark.parametrize(
    "words",
    [
        ("records", "nowhere.csv"),
        ("train", "nowhere", "epoch=1"),
        ("embed", "nowhere", "x"),
        ("search", "--query", "a", "--index", "b"),
        ("pipeline", "nowhere.yaml"),
    ],
)
def test_a_mistake_gives_one_line_and_no_output(tmp_path, words):
    result = run_cli(*words, "--out", "out", check=False, cwd=tmp_path)
    assert result.returncode == 1 and result.stderr.startswith("Error: ") and result.stderr.count("\n") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_everything_can_be_placed_on_a_gpu():
    cuda_build = os.environ.get("TPU_TRAINING_CUDA_BUILD")
    if not cuda_build:
        pytest.skip("TPU_TRAINING_CUDA_BUILD does not name a directory with TensorFlow's CUDA build")
    path = os.pathsep.join([cuda_build, str(REPOSITORY_ROOT / "tests")])
    report = json.loads(run_python("import gpu_placement", PYTHONPATH=path, KERAS_BACKEND="tensorflow"))
    assert report["faults"] == [] and report["checked"] > 10_000


def test_kaggles_tpu_image_has_no_conflict(tpu_host, monkeypatch):
    monkeypatch.setattr(
        host, "get_package_version", lambda name: "2.20" if name in ("tensorflow", "tensorflow-cpu") else None
    )
    monkeypatch.setattr(engines, "get_engine", lambda: type("Engine", (), {"device_kind": "tpu"})())
    assert tpu_training.doctor().conflicts == []


@pytest.fixture
def cloud_pod(tpu_host, tmp_path, monkeypatch):
    """A stand-in for the metadata server, on this machine, that lists four hosts."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path.endswith("/worker-network-endpoints") else 404)
            self.end_headers()
            self.wfile.write(b",".join([b"w:0:127.0.0.1"] * 4))

    (tmp_path / "machine").write_text("Google Compute Engine\n")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        monkeypatch.setenv("GCE_METADATA_IP", f"127.0.0.1:{server.server_port}")
        monkeypatch.delenv("TPU_SKIP_MDS_QUERY")
        monkeypatch.setattr(host, "PRODUCT_NAME_PATH", str(tmp_path / "machine"))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        host._fetch_worker_endpoints.cache_clear()
        yield
        server.shutdown()
    host._fetch_worker_endpoints.cache_clear()


def test_one_host_of_a_pod_never_waits_for_the_others(cloud_pod, monkeypatch):
    monkeypatch.setattr(engines, "get_engine", lambda: pytest.fail("the engine was started"))
    monkeypatch.setattr(index, "MIN_MULTIPLICATIONS_FOR_ACCELERATOR", 0)
    assert "4 hosts" in repr(tpu_training.doctor()) and knn.find_nearest_neighbours(
        np.eye(2), np.eye(2), 1
    ).rows.tolist() == [[0], [1]]
    monkeypatch.setenv("TPU_PROCESS_ADDRESSES", "local")  # As on Kaggle.
    assert host.count_hosts() == 1


def test_windows_paths(monkeypatch):
    monkeypatch.setattr(storage, "LOCAL_PATH_MODULE", ntpath)
    path = storage.join_path("C:\\work", "runs", "a")
    assert (storage.get_parent_directory(path), storage.get_base_name(path)) == ("C:\\work\\runs", "a")
    assert storage.to_relative_path(path, "C:\\work") == "runs/a" and storage.join_path("C:\\work", "D:\\x") == "D:\\x"
    assert storage.get_parent_directory(storage.join_path("gs://bucket", "a", "b")) == "gs://bucket/a"


def test_doctor_sees_a_libtpu_that_jax_replaced(monkeypatch):
    versions = {"tensorflow-tpu": "2.19.1", "libtpu": "0.0.10"}
    monkeypatch.setattr(host, "get_package_version", versions.get)
    monkeypatch.setattr(host, "get_package_requirements", lambda name: ["numpy", "libtpu==0.0.10"])
    assert tpu_training.doctor().conflicts == []
    versions["libtpu"] = "0.0.32"
    assert "Uninstall any tensorflow-tpu" in tpu_training.doctor().conflicts[0]


def test_only_an_extra_installs_tensorflow():
    requirements = [each for each in host.get_package_requirements("tpu-training") if "extra ==" not in each]
    assert "jax>=0.7" in requirements and not any(each.startswith("tensorflow") for each in requirements)
