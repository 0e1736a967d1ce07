import atexit
import gc
import os
import shutil
import tempfile

# Whatever a test does, it cannot reach a real bucket or the metadata server: port 9 is closed.
os.environ.update(
    STORAGE_EMULATOR_HOST="http://127.0.0.1:9",
    FSSPEC_GS='{"token": "anon", "project": "test"}',
    GCSFS_NO_TELEMETRY="true",
    NO_GCE_CHECK="true",
    TPU_SKIP_MDS_QUERY="1",
    TFDS_DISABLE_GCS="true",
    TPU_TRAINING_DEVICE="cpu",
)
# benchmarks/accelerator_checks.py sets this. Then JAX's first replica is the accelerator, at the tolerances of float32.
if "TPU_TRAINING_TEST_ACCELERATOR" in os.environ:
    os.environ.update(TPU_TRAINING_DEVICE="", JAX_DEFAULT_MATMUL_PRECISION="highest", HF_HUB_OFFLINE="1")
    os.environ.setdefault("XLA_FLAGS", "")
# The tests' models are tiny, so compiling them takes far longer than running them.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true")
# Workers and subprocesses take fewer page faults with huge pages, and if freed memory is not returned at once.
os.environ.setdefault(
    "GLIBC_TUNABLES", f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold={2**25}:glibc.malloc.trim_threshold={2**28}"
)
if "PYTEST_XDIST_WORKER" in os.environ:  # Each worker has about one core, and idle threads spin on the others'.
    os.environ.update(TF_NUM_INTRAOP_THREADS="1", OPENBLAS_NUM_THREADS="1")
else:
    os.environ["TPU_TRAINING_CACHE"] = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, os.environ["TPU_TRAINING_CACHE"], ignore_errors=True)

import hypothesis
import pytest
from helpers import TINY_SETTINGS, get_engine, write_image_dataset

import tpu_training
from tpu_training import engines
from tpu_training.engines import host

gc.set_threshold(100_000)  # As in the CLI: imports and tracing allocate millions of long-lived objects.
hypothesis.settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
hypothesis.settings.register_profile("fuzz", max_examples=8000, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def one_device():
    """The process has 8 virtual devices for `get_engine`; the verbs get one of them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engines, "get_engine", lambda: get_engine(1))
        yield


@pytest.fixture(autouse=True)
def embeds_on_the_engine(request, monkeypatch):
    """As on an accelerator. The other tests embed with LiteRT, as a CPU does."""
    if request.node.get_closest_marker("engine"):
        monkeypatch.setattr(host, "is_single_cpu_device", lambda: False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """An accelerator's host may have neither TensorFlow nor the pretrained checkpoints."""
    report = yield
    if "TPU_TRAINING_TEST_ACCELERATOR" in os.environ and call.excinfo:
        error = call.excinfo.value
        lacks_tensorflow = isinstance(error, ModuleNotFoundError) and error.name == "tensorflow"
        if lacks_tensorflow or "Could not download" in str(error):
            report.outcome, report.longrepr = "skipped", (str(item.path), 0, str(error))
    return report


def pytest_collection_modifyitems(items):
    """Runs the slow tests first, so that no worker is left alone with a long test at the end."""
    items.sort(key=lambda item: not item.get_closest_marker("slow"))


def pytest_collection_finish(session):
    if any(item.get_closest_marker("engine") for item in session.items):
        get_engine(1)  # Virtual devices must be set up before any op runs.


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """A table of 60 images in 6 classes, with `species` and `encounter` columns, and two box tables."""
    return write_image_dataset(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="session")
def records(photos, tmp_path_factory):
    boxes = {name: photos / f"{name}.csv" for name in ("fin", "body")}
    return tpu_training.records(photos / "train.csv", tmp_path_factory.mktemp("records"), boxes=boxes)


@pytest.fixture(scope="session")
def run(records, tmp_path_factory):
    return tpu_training.train(records, tmp_path_factory.mktemp("run"), **TINY_SETTINGS)


@pytest.fixture(scope="session")
def embedded(run, records, tmp_path_factory):
    return tpu_training.embed(run, records, out=tmp_path_factory.mktemp("embedded"))
