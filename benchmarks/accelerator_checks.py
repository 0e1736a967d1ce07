"""Correctness checks of the JAX engine on a GPU, on generated images. It needs neither TensorFlow nor a network.

usage: KERAS_BACKEND=jax [PEER_PYTHON=…] python benchmarks/accelerator_checks.py [small] [STAGE]…

The stages are `families`, `memory`, `tests`, `busy` and `speed`, which is accelerator.py.
`small` tries all but `busy` on a CPU.
The exit status is 1 if a check fails. A missed speed target is not a failure.
"""

import hashlib
import itertools
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from common import HERE, print_row, run_job_process, serve_job

BACKBONES = ["efficientnet-b0", "efficientnetv2-b0", "eca-nfnet-l0", "resnet-18", "convnext-tiny", "swin-tiny"]
BACKBONES += ["dinov2-s"]
LARGE = {"backbones": BACKBONES, "family": {"image_size": 224, "batch_size": 16}, "memory_bytes": 15 * 10**9}
LARGE |= {"memory": {"backbone": "efficientnet-b7", "image_size": 768, "batch_size": 64}}
SMALL = {"backbones": ["efficientnetv2-tiny"], "family": {"image_size": 32, "batch_size": 16}, "memory_bytes": None}
SMALL |= {"memory": {"backbone": "efficientnetv2-tiny", "image_size": 32, "batch_size": 64}}
IMAGE_COUNT, CLASS_COUNT, COMPARED_IMAGE_COUNT = 256, 8, 16
MIN_COSINES = {"float32": 0.99999, "auto": 0.999}
"""By `precision`: between a vector from the device and the CPU's float32 one."""
CORES_PER_PROCESS = 2
BUSY_SETTINGS = {"backbone": "efficientnetv2-s", "image_size": 384, "batch_size": 64}
BUSY_IMAGE_COUNT, BUSY_CORE_COUNT, MIN_BUSY_FRACTION = 8192, 4, 0.9


def write_records(directory, count, size):
    """Noisy JPEGs, each with its class's pattern."""
    from PIL import Image

    import tpu_training

    random = np.random.default_rng(0)
    patterns, grain = random.random((CLASS_COUNT, 4, 4, 3)), random.integers(16, size=(size[1], size[0], 1), dtype="u1")

    def write_image(number):
        cells = 180 * patterns[number % CLASS_COUNT] + 40 * np.random.default_rng(number).random((4, 4, 3))
        path = Path(directory, "images", str(number % CLASS_COUNT), f"{number}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.asarray(Image.fromarray(cells.astype("u1")).resize(size)) + grain).save(path, quality=85)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write_image, range(count)))
    return tpu_training.records(Path(directory, "images"), Path(directory, "records"))


def train_run(directory, settings, records=None):
    """`train` from random weights. Returns the run and its records."""
    import tpu_training

    records = records or write_records(directory, IMAGE_COUNT, (320, 240))
    defaults = {"weights": "none", "validation.share": 0, "refit_projection": False, "learning_rate": 3e-4}
    return tpu_training.train(records, Path(directory, "run"), **defaults | settings), records


def compute_vectors(engine, run, precision, pixels):
    from tpu_training.inference.engine_runner import (
        EngineRunner,
        make_embedding_function,
        put_weights_on_devices,
        select_dtype_policy,
    )
    from tpu_training.models.networks import get_parameter_values

    config = run.config.model_copy(update={"precision": precision})
    function = make_embedding_function(run.build_network(select_dtype_policy(config, engine)), None)
    state = put_weights_on_devices(engine, get_parameter_values(run.model()))
    return EngineRunner(engine, state, function, len(pixels) // engine.replica_count, config).predict_batch(pixels)


def measure_family(directory, settings, compares_vectors):
    import jax

    from tpu_training import engines
    from tpu_training.inference.embedder import Embedder

    run, records = train_run(directory, {"epochs": 4, **settings})
    result = {
        "losses": [point["loss"] for point in run.history],
        "digest": hashlib.sha256((Path(run.path) / "model.safetensors").read_bytes()).hexdigest(),
    }
    if compares_vectors:
        engine, loader = engines.get_engine(), Embedder.open(run).make_loader(records)
        (pixels,) = loader.iter_batches([np.arange(COMPARED_IMAGE_COUNT)], COMPARED_IMAGE_COUNT)
        expected = compute_vectors(type(engine)(jax.devices("cpu")), run, "float32", pixels)
        for precision in MIN_COSINES:
            result[precision] = float((compute_vectors(engine, run, precision, pixels) * expected).sum(axis=1).min())
        result["between_images"] = float((expected @ expected.T).mean())
    return result


def measure_memory(directory, settings):
    import jax

    run, _ = train_run(directory, {"epochs": 2, **settings})
    statistics = jax.local_devices()[0].memory_stats() or {}
    return {
        "losses": [point["loss"] for point in run.history],
        "peak_bytes": statistics.get("peak_bytes_in_use", 0),
        "limit_bytes": statistics.get("bytes_limit", 0),
    }


def measure_utilisation(directory, settings, image_count, core_count):
    """For each epoch: images a second, and the mean of nvidia-smi's utilisation. The first includes compiling."""
    records = write_records(directory, image_count, (800, 600))
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), sorted(os.sched_getaffinity(0))[:core_count])
    samples, epoch_ends = [], [time.monotonic()]

    def record_epoch_end(point):
        if point["epoch"] == len(epoch_ends):
            epoch_ends.append(time.monotonic())

    command = ["nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "-lms", "100"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as monitor, ThreadPoolExecutor(1) as reader:
        reader.submit(lambda: samples.extend((time.monotonic(), int(line)) for line in monitor.stdout))
        try:
            train_run(directory, {"epochs": 3, "callbacks": [record_epoch_end], **settings}, records)
        finally:
            monitor.terminate()
    return [
        (image_count / (end - start), np.mean([value for moment, value in samples if start < moment <= end]) / 100)
        for start, end in itertools.pairwise(epoch_ends)
    ]


def get_device():
    """Its name, and its memory in bytes."""
    import jax

    device = jax.local_devices()[0]
    return device.device_kind, (device.memory_stats() or {}).get("bytes_limit")


def run_job(function, *arguments, **environment):
    """In a new process with an empty cache, so that it compiles and autotunes by itself."""
    with tempfile.TemporaryDirectory() as directory:
        environment |= {"TPU_TRAINING_CACHE": directory, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        return run_job_process("accelerator_checks", function.__name__, directory, *arguments, **environment)[1]


def report_check(name, figures, has_passed):
    print_row(name, figures, "passed" if has_passed else "FAILED")
    return has_passed


def report_losses(name, losses):
    return report_check(f"{name}: loss", f"{losses[0]:.2f} → {losses[-1]:.2f}", losses[-1] < losses[0])


def check_family(backbone, sizes):
    settings = {"backbone": backbone, **sizes["family"]}
    first, second = (run_job(measure_family, settings, compares_vectors) for compares_vectors in (True, False))
    difference = np.abs(np.subtract(first["losses"], second["losses"])).max()
    cosines = ", ".join(f"{name} {first[name]:.7f}" for name in (*MIN_COSINES, "between_images"))
    results = [
        report_losses(backbone, first["losses"]),
        report_check(
            f"{backbone}: cosine to the CPU", cosines, all(first[name] >= MIN_COSINES[name] for name in MIN_COSINES)
        ),
        report_check(
            f"{backbone}: bit-equal runs", f"losses within {difference:.1e}", first["digest"] == second["digest"]
        ),
    ]
    return all(results)


def check_memory(sizes, device_bytes):
    fraction = min(0.95, sizes["memory_bytes"] / device_bytes) if device_bytes and sizes["memory_bytes"] else 0.95
    result = run_job(measure_memory, sizes["memory"], XLA_PYTHON_CLIENT_MEM_FRACTION=str(fraction))
    peak, limit = result["peak_bytes"] / 1e9, result["limit_bytes"] / 1e9
    name = "{backbone} at {image_size} px".format(**sizes["memory"])
    return report_losses(f"{name}, peak {peak:.1f} of {limit:.1f} GB", result["losses"])


def check_utilisation():
    _, *epochs = run_job(measure_utilisation, BUSY_SETTINGS, BUSY_IMAGE_COUNT, BUSY_CORE_COUNT)
    figures = "; ".join(f"{busy:.0%} at {rate:,.0f} images/s" for rate, busy in epochs)
    name = f"busy with {BUSY_CORE_COUNT} host cores, epochs 2 and 3"
    return report_check(name, figures, min(busy for _, busy in epochs) >= MIN_BUSY_FRACTION)


def check_tests():
    environment = {"TPU_TRAINING_TEST_ACCELERATOR": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-n",
        "3",
        "-m",
        "(engine and not slow) or (slow and jax_too)",
        "--tb=short",
        "-rfE",
    ]
    result = subprocess.run(command, cwd=HERE.parent, env=os.environ | environment, capture_output=True, text=True)
    if result.returncode:
        print(result.stdout, result.stderr, file=sys.stderr)
    return report_check("engine tests", result.stdout.strip().splitlines()[-1], not result.returncode)


def run_check(check, *arguments):
    try:
        return check(*arguments)
    except SystemExit as error:  # `run_job_process` exits with the standard error of a process that failed.
        print(error, file=sys.stderr)
        return report_check(check.__name__, arguments[:1], False)


def main(words):
    sizes = SMALL if "small" in words else LARGE
    stages = set(words) - {"small"} or {"families", "memory", "tests", "busy", "speed"}
    whole_device = {"XLA_PYTHON_CLIENT_MEM_FRACTION": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    name, device_bytes = run_job_process("accelerator_checks", "get_device", **whole_device)[1]
    print_row("device", name)
    checks = [(check_memory, sizes, device_bytes)] if "memory" in stages else []
    checks += [(check_tests,)] if "tests" in stages else []
    checks += [(check_family, backbone, sizes) for backbone in sizes["backbones"] if "families" in stages]
    # Most of the time is compilation, so the checks share a device that has room for them.
    has_room = (device_bytes or 0) > 4 * LARGE["memory_bytes"]
    with ThreadPoolExecutor(os.cpu_count() // CORES_PER_PROCESS + 1 if has_room else 1) as pool:
        results = list(pool.map(lambda check: run_check(*check), checks))
    if "busy" in stages and sizes is LARGE:
        results.append(run_check(check_utilisation))
    if "speed" in stages:
        subprocess.run([sys.executable, HERE / "accelerator.py", *(["small"] if sizes is SMALL else [])], check=True)
    return all(results)


if __name__ == "__main__":
    if len(sys.argv) == 3 and sys.argv[2].startswith("["):
        serve_job(globals())
    else:
        sys.exit(not main(sys.argv[1:]))
