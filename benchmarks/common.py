"""Timing and reporting that the benchmarks share."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent
COMMAND = sys.executable, "-m", "tpu_training.run"
HEAD_BATCH, WIDTH, STEADY_IMAGES = 256, 512, 640
INPUT_BATCH_SIZE = 32


def measure_best_seconds(function, repeats=3):
    function()
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
    return min(times)


def get_peak_bytes():
    """Not `getrusage`'s figure, which starts at the parent process's."""
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def time_command(*command, **environment):
    """A whole command's seconds and output."""
    started = time.perf_counter()
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=os.environ | environment)
    if result.returncode:
        sys.exit(result.stderr)
    return time.perf_counter() - started, result.stdout


def time_verb(*words, **environment):
    return time_command(*COMMAND, *words, **environment)


def measure_verb(*words):
    """A verb's seconds, and its peak resident bytes without the mapped files."""
    started, peak = time.perf_counter(), 0
    with subprocess.Popen([*COMMAND, *map(str, words)], stdout=sys.stderr) as process:
        while process.poll() is None:
            match = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = max(peak, int(match[1]) * 1024 if match else 0)
            time.sleep(0.02)
    if process.returncode:
        sys.exit(f"{words[0]} failed.")
    return time.perf_counter() - started, peak


def run_job_process(side, name, *arguments, **environment):
    """Runs a function of the script `side` in a process of its own; returns its seconds and its result."""
    python = os.environ["PEER_PYTHON"] if side.endswith("peers") else sys.executable
    seconds, output = time_command(python, HERE / f"{side}.py", name, json.dumps(arguments, default=str), **environment)
    return seconds, json.loads(output.splitlines()[-1])


def serve_job(functions):
    print(json.dumps(functions[sys.argv[1]](*json.loads(sys.argv[2]))))


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_comparison(stage, ours, peer, unit="s", note=""):
    ratio = peer / ours if unit in ("s", "ms") else ours / peer
    print_row(
        stage,
        f"{ours:.3g} {unit}" if ours < 100 else f"{ours:,.0f} {unit}",
        f"{peer:.3g} {unit}" if peer < 100 else f"{peer:,.0f} {unit}",
        f"{ratio:.2f}×",
        note,
    )


def make_train_step(network, config, classes, total_steps):
    import numpy as np

    from tpu_training.models.objectives import TrainingTask, make_objective
    from tpu_training.training.step import TrainStep

    objective = make_objective(TrainingTask(config, np.ones(classes, int), total_steps))
    return TrainStep(network, config, [objective], total_steps)


def get_data_directory():
    return Path(os.environ["TPU_TRAINING_DATA"])


def write_embeddings(directory, blocks, count, width, classes=0):
    import numpy as np

    directory.mkdir(parents=True, exist_ok=True)
    vectors, start = np.lib.format.open_memmap(directory / "vectors.npy", "w+", np.float32, (count, width)), 0
    for block in blocks:
        vectors[start : start + len(block)] = block
        start += len(block)
    vectors.flush()
    lines = (f"{directory.name}{n:012x}" + (f",{n % classes}" if classes else "") + "\n" for n in range(count))
    (directory / "items.csv").write_text(("id,label\n" if classes else "id\n") + "".join(lines))
    return directory


def generate_embeddings(directory, count, width, kind="clustered", clusters=5000, labelled=False):
    """Row n of a clustered set lies near centre n mod `clusters`."""
    import zlib

    import numpy as np

    clusters = 1 if kind == "all alike" else clusters
    centres = np.random.default_rng(0).standard_normal((clusters, width), np.float32)
    random = np.random.default_rng(zlib.crc32(directory.name.encode()))
    noise = {"near-duplicate": 1e-3, "all alike": 0.05}.get(kind, 1)

    def iter_blocks():
        for start in range(0, count, 8192):
            rows = np.arange(start, min(count, start + 8192))
            values = (random.random((len(rows), width), np.float32) - 0.5) * np.float32(noise * 12**0.5)
            yield values if kind == "random" else values + centres[rows % clusters]

    return write_embeddings(directory, iter_blocks(), count, width, clusters if labelled else 0)
