"""What this machine has, without starting a device, and the settings that must precede any framework import."""

import functools
import glob
import importlib
import importlib.util
import json
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PCI_DEVICES_DIRECTORY = "/sys/bus/pci/devices"
GOOGLE_VENDOR_ID = "0x1ae0"
TPU_MEMORY_GIB = {
    "0x0027": 7.48,
    "0x0056": 7.48,
    "0x005e": 30.75,
    "0x0062": 95.74,
    "0x0063": 15.75,
    "0x006f": 31.25,
    "0x0076": 94.75,
}
"""Each kind of chip by its PCI id, with the memory of one of its devices. v2 and v3 share an id, and get v2's."""
PRODUCT_NAME_PATH, GCE_PRODUCT_NAME = "/sys/class/dmi/id/product_name", "Google Compute Engine"
METADATA_TIMEOUT_SECONDS = 5
OTHER_GPU_DEVICES = ("/dev/dxg", "/dev/kfd")
"""Under Windows's Linux, and AMD's."""
TENSORFLOW_PACKAGES = ("tensorflow", "tensorflow-cpu", "tensorflow-tpu")


def list_tpu_device_ids() -> list[str]:
    directories = [
        vendor.parent
        for vendor in Path(PCI_DEVICES_DIRECTORY).glob("*/vendor")
        if vendor.read_text().strip() == GOOGLE_VENDOR_ID
    ]
    return [id_ for directory in directories if (id_ := (directory / "device").read_text().strip()) in TPU_MEMORY_GIB]


def count_tpu_chips() -> int:
    return len(list_tpu_device_ids())


def is_cpu_requested() -> bool:
    return os.environ.get("TPU_TRAINING_DEVICE", "").lower() == "cpu"


def should_use_tpu() -> bool:
    return not is_cpu_requested() and count_tpu_chips() > 0


def count_pod_hosts() -> int:
    """How many hosts share this host's TPU slice. None of them can start its chips until all do."""
    if not should_use_tpu():
        return 1
    # GKE and Kaggle list the hosts in the environment, and a Cloud TPU VM in its metadata, as JAX reads them.
    listed = (
        os.environ.get("TPU_PROCESS_ADDRESSES") or os.environ.get("TPU_WORKER_HOSTNAMES") or _fetch_worker_endpoints()
    )
    return len(listed.split(","))


@functools.cache
def _fetch_worker_endpoints() -> str:
    import urllib.request

    machine = Path(PRODUCT_NAME_PATH)
    if "TPU_SKIP_MDS_QUERY" in os.environ or not machine.exists() or machine.read_text().strip() != GCE_PRODUCT_NAME:
        return ""
    server = os.environ.get("GCE_METADATA_IP", "metadata.google.internal")
    url = f"http://{server}/computeMetadata/v1/instance/attributes/worker-network-endpoints"
    request = urllib.request.Request(url, headers={"Metadata-Flavor": "Google"})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            request, timeout=METADATA_TIMEOUT_SECONDS
        ) as reply:
            return reply.read().decode()
    except OSError:  # A machine that is no TPU VM has no such entry.
        return ""


def count_hosts() -> int:
    """How many hosts must start the engine together."""
    return max(len(read_cluster_spec()[0]), count_pod_hosts())


@functools.cache
def has_cpu_bfloat16() -> bool:
    description = Path("/proc/cpuinfo")
    return description.exists() and any(flag in description.read_text() for flag in ("avx512_bf16", "amx_bf16"))


def get_cpu_memory_bytes() -> int | None:
    """What this process may use: the machine's memory, or its container's limit."""
    if not hasattr(os, "sysconf"):
        return None
    limit = Path("/sys/fs/cgroup/memory.max")
    stated = limit.read_text().strip() if limit.exists() else ""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(physical, int(stated)) if stated.isdigit() else physical


def has_accelerator() -> bool:
    return should_use_tpu() or (not is_cpu_requested() and bool(glob.glob("/dev/nvidia[0-9]*")))


def is_single_accelerator_host() -> bool:
    """Whether a search can use an accelerator without waiting for other hosts."""
    return has_accelerator() and count_hosts() == 1


def is_single_cpu_device() -> bool:
    """Whether the engine would be TensorFlow on one CPU device."""
    may_have_gpu = any(map(os.path.exists, OTHER_GPU_DEVICES)) or get_package_version("tensorflow-metal")
    is_cpu = is_cpu_requested() or not (has_accelerator() or may_have_gpu)
    return is_cpu and os.environ.get("KERAS_BACKEND") == "tensorflow" and count_hosts() == get_cpu_replica_count() == 1


def get_cpu_replica_count() -> int:
    """How many devices the CPU pretends to be, to try a distributed set-up."""
    return int(os.environ.get("TPU_TRAINING_CPU_REPLICAS", "1"))


def read_cluster_spec() -> tuple[list[str], int]:
    """All hosts' addresses from TF_CONFIG, the writer first, and this host's place among them."""
    config = json.loads(os.environ.get("TF_CONFIG") or "{}")
    chiefs, workers = (config.get("cluster", {}).get(role, []) for role in ("chief", "worker"))
    task = config.get("task", {})
    return chiefs + workers, int(task.get("index", 0)) + (len(chiefs) if task.get("type") == "worker" else 0)


def get_package_version(package: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def get_package_requirements(package: str) -> list[str]:
    from importlib import metadata

    return [line for each in metadata.distributions(name=package) for line in each.requires or ()]


def select_default_engine() -> str:
    """TensorFlow wherever it reaches the accelerator."""
    if not importlib.util.find_spec("tensorflow"):
        return "jax"
    if importlib.util.find_spec("jax") and has_accelerator():
        reaches = get_package_version("tensorflow-tpu") if should_use_tpu() else get_package_version("tensorflow")
        return "tensorflow" if reaches and count_pod_hosts() == 1 else "jax"
    return "tensorflow"


def prepare_environment() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if "keras" not in sys.modules:
        os.environ.setdefault("KERAS_BACKEND", select_default_engine())
    uses_tensorflow = os.environ.get("KERAS_BACKEND") == "tensorflow"
    if platform.machine() in ("x86_64", "AMD64"):
        # oneDNN speeds convolutions up on CPUs without AVX-512 too. Under JAX it would only log a notice.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", str(int(uses_tensorflow)))
    if (
        uses_tensorflow
        and should_use_tpu()
        and get_package_version("tensorflow-tpu")
        and importlib.util.find_spec("libtpu")
    ):
        _configure_tensorflow_for_tpu()


def _configure_tensorflow_for_tpu() -> None:
    os.environ.setdefault("PJRT_DEVICE", "TPU")
    os.environ.setdefault("NEXT_PLUGGABLE_DEVICE_USE_C_API", "true")
    os.environ.setdefault("TF_PLUGGABLE_DEVICE_LIBRARY_PATH", importlib.import_module("libtpu").get_library_path())
    passes = ("mlir_bridge", "convert_control_to_data_outputs_pass", "merge_control_flow_pass")
    flags = os.environ.get("TF_XLA_FLAGS", "")
    missing = [f"--tf_mlir_enable_{name}=true" for name in passes if f"tf_mlir_enable_{name}" not in flags]
    os.environ["TF_XLA_FLAGS"] = " ".join([flags, *missing]).strip()


def import_quietly(module: str) -> None:
    if module not in sys.modules:
        with suppress_stderr():
            importlib.import_module(module)


def import_tensorflow_for_reading() -> None:
    """For TFDS. Under JAX, TensorFlow is kept off the GPU."""
    if not importlib.util.find_spec("tensorflow"):
        return
    import_quietly("tensorflow")
    if os.environ.get("KERAS_BACKEND") == "jax":
        with suppress(RuntimeError):  # The user has already started TensorFlow.
            sys.modules["tensorflow"].config.set_visible_devices([], "GPU")


@contextmanager
def suppress_stderr() -> Iterator[None]:
    """TensorFlow's C++ logs some things to the terminal whatever the log level."""
    sys.stderr.flush()
    terminal = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(terminal, 2)
        os.close(terminal)
