"""Training, embedding and kNN on a GPU or TPU, on made-up data. It needs JAX, but no TensorFlow.

usage: KERAS_BACKEND=jax [PEER_PYTHON=…] python benchmarks/accelerator.py [small]

With PEER_PYTHON, PyTorch runs the same jobs. `small` tries the script out on a CPU.
"""

import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from common import (
    WIDTH,
    generate_embeddings,
    make_train_step,
    measure_best_seconds,
    print_comparison,
    print_row,
    run_job_process,
    serve_job,
)

LARGE = {"backbone": "efficientnetv2-s", "timm_name": "tf_efficientnetv2_s", "image_size": 384, "batch_size": 64}
LARGE |= {"classes": 81_313, "steps": 8, "calls": 5, "queries": 10_000, "index": 400_000}
SMALL = {"backbone": "efficientnetv2-tiny", "timm_name": "test_efficientnet", "image_size": 32, "batch_size": 8}
SMALL |= {"classes": 100, "steps": 2, "calls": 2, "queries": 100, "index": 1000}
VERIFIED_QUERY_COUNT = 500


def _build_network(job):
    from tpu_training import config, engines

    engine = engines.get_engine()
    from tpu_training.inference.engine_runner import select_dtype_policy
    from tpu_training.models.networks import build_image_network

    chosen = config.load_settings(
        config.TrainConfig, {key: job[key] for key in ("backbone", "image_size", "batch_size")}
    )
    return engine, chosen, build_image_network(chosen, select_dtype_policy(chosen, engine))


def _make_pixels(side, *shape):
    cells = np.random.default_rng(0).integers(256, size=(*shape, 8, 8, 3), dtype=np.uint8)
    return cells.repeat(side // 8, -3).repeat(side // 8, -2)


def measure_training(job):
    """With augmentation, which the peer does not do."""
    from tpu_training.data.augment import compute_augmentation_parameters, make_canvas
    from tpu_training.data.loader import RANDOM_VALUES_PER_IMAGE
    from tpu_training.engines.base import prefetch_results
    from tpu_training.models.preprocessing import Preprocessing

    engine, chosen, network = _build_network(job)
    step, replicas = (
        make_train_step(network, chosen, job["classes"], 8 * job["calls"] * job["steps"]),
        engine.replica_count,
    )
    update = engine.compile_program(step, engine.create_device_state(step.build_initial_state(), step.layout))
    shape, losses = (replicas, job["steps"], 1, job["batch_size"] // replicas), []
    preprocessing = Preprocessing.from_size(job["image_size"])
    uniform_samples = np.random.default_rng(0).random((np.prod(shape), RANDOM_VALUES_PER_IMAGE))
    canvas = make_canvas(preprocessing, chosen.augment)
    augmentation = compute_augmentation_parameters(uniform_samples, chosen.augment, preprocessing)
    batch = {
        "inputs": _make_pixels(canvas.height, *shape),
        **{name: values.reshape(*shape, *values.shape[1:]) for name, values in augmentation.items()},
        "labels": np.random.default_rng(0).integers(job["classes"], size=shape, dtype=np.int32),
        "margins": np.full(shape, chosen.head.margin, np.float32),
        "is_real": np.ones(shape, np.float32),
        "count": np.full(replicas, job["steps"], np.int32),
        "stop": np.zeros(replicas, np.int32),
    }

    def run_updates():
        """As the training loop does: each call starts before the previous one's metrics are read."""
        losses.extend(
            metrics["loss"] for metrics in prefetch_results(update.start_call(batch) for _ in range(job["calls"]))
        )

    seconds = measure_best_seconds(run_updates)
    assert losses[-1] < losses[0], losses
    return job["calls"] * int(np.prod(shape)) / seconds


def measure_embedding(job):
    engine, _, network = _build_network(job)
    from tpu_training.inference.engine_runner import EngineRunner, make_embedding_function, put_weights_on_devices
    from tpu_training.models.networks import get_parameter_values

    state, pixels = (
        put_weights_on_devices(engine, get_parameter_values(network)),
        _make_pixels(job["image_size"], job["batch_size"]),
    )
    forward = EngineRunner(engine, state, make_embedding_function(network, None), len(pixels) // engine.replica_count)
    rows = np.arange(job["calls"] * job["steps"] * len(pixels))
    feed = SimpleNamespace(iter_batches=lambda *_: (pixels for _ in range(len(rows) // len(pixels))))
    return len(rows) / measure_best_seconds(lambda: forward(feed, rows))


def measure_search(query, index, k):
    """Seconds with the index in host memory, and with it already on the device."""
    from tpu_training.search.index import build_index

    queries, vectors = (np.load(f"{side}/vectors.npy") for side in (query, index))
    resident = build_index(vectors, "engine")
    expected = build_index(vectors, "numpy").find_nearest(queries[:VERIFIED_QUERY_COUNT], k).rows
    np.testing.assert_array_equal(resident.find_nearest(queries, k).rows[:VERIFIED_QUERY_COUNT], expected)
    return [
        measure_best_seconds(lambda: build_index(vectors, "engine").find_nearest(queries, k)),
        measure_best_seconds(lambda: resident.find_nearest(queries, k)),
    ]


def main(sizes, work):
    sides = [generate_embeddings(work / side, sizes[side], WIDTH) for side in ("queries", "index")]
    for name, arguments, titles, unit in [
        ("training", [sizes], ["training"], "images/s"),
        ("embedding", [sizes], ["embedding"], "images/s"),
        ("search", [*sides, 100], ["search, index on the host", "search, index on the device"], "s"),
    ]:
        # A process each, as JAX keeps the device's memory.
        ours = np.ravel(run_job_process("accelerator", f"measure_{name}", *arguments)[1])
        peer = (
            np.ravel(run_job_process("accelerator_peers", f"measure_{name}", *arguments)[1])
            if "PEER_PYTHON" in os.environ
            else None
        )
        for number, title in enumerate(titles):
            if peer is None:
                print_row(title, f"{ours[number]:,.3f} {unit}")
            else:
                print_comparison(title, ours[number], peer[number], unit)


if __name__ == "__main__":
    if len(sys.argv) > 2:
        serve_job(globals())
    else:
        with tempfile.TemporaryDirectory() as directory:
            main(SMALL if "small" in sys.argv else LARGE, Path(directory))
