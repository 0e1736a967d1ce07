"""Training in processes of its own, killed and resumed. `KILLS=20` makes the thorough version."""

import os
import random
import signal
import subprocess
import time

import numpy as np
import pytest
from helpers import TINY_SETTINGS, assert_same_tensors, build_cli_command, format_overrides, load_final_state, run_cli

import tpu_training
from tpu_training.formats import checkpoints

pytestmark = pytest.mark.slow
KILLS = int(os.environ.get("KILLS", "2"))


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, "the run ended before it could be interrupted"
        time.sleep(0.0002)


def test_kills_do_not_change_the_result(records, tmp_path):
    settings = {
        **TINY_SETTINGS,
        "epochs": 3 * KILLS + 4,
        "checkpoint_steps": 3,
        "dropout": 0.2,
        "ema_momentum": 0.9,
        "crops.fin": 1,
        "crops.body": 1,
    }
    out, moments, partial_write_count = tmp_path / "killed", random.Random(0), 0
    words = ("train", records.path, "--out", out, *format_overrides(settings))

    def is_writing():
        return any(name.startswith(".") for name in os.listdir(out / "checkpoints"))

    for attempt in range(KILLS + 1):
        before = checkpoints.list_checkpoint_steps(str(out))
        with subprocess.Popen(
            build_cli_command(*words), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        ) as process:
            wait_for(lambda before=before: checkpoints.list_checkpoint_steps(str(out))[:1] > before[:1], process)
            time.sleep(moments.uniform(0, 0.08))
            if attempt == KILLS:
                process.send_signal(signal.SIGTERM)
                assert "carries on" in process.communicate()[0] and process.returncode == 0
                break
            if attempt % 2:
                wait_for(is_writing, process)
            process.kill()
        partial_write_count += is_writing()
    print(f"{partial_write_count} of {KILLS} kills left a half-written checkpoint")
    resumed = tpu_training.train(records, out, **settings)
    assert_same_tensors(
        load_final_state(resumed), load_final_state(tpu_training.train(records, tmp_path / "unbroken", **settings))
    )


def test_a_second_fold_in_one_process_equals_a_fresh_process(run, records, tmp_path):
    settings = {**TINY_SETTINGS, "validation.fold": 1, "dropout": 0.2}
    here = tpu_training.train(records, tmp_path / "here", **settings)
    fresh = run_cli("train", records.path, "--out", tmp_path / "fresh", *format_overrides(settings))
    assert_same_tensors(load_final_state(tmp_path / "fresh"), load_final_state(here))
    assert not set(here.held_out()) & set(run.held_out())
    assert all(
        line.startswith(("Training", "Validation", "Epoch", "With", "train:")) for line in fresh.stderr.splitlines()
    ), "framework noise"


def test_a_run_moves_between_engines_and_replica_counts(run, records, tmp_path):
    pytest.importorskip("jax")
    elsewhere = {"KERAS_BACKEND": "jax", "TF_ENABLE_ONEDNN_OPTS": "0", "TPU_TRAINING_CPU_REPLICAS": "4"}
    tpu_training.train(records, tmp_path / "run", **TINY_SETTINGS, time_limit_hours=1e-9)
    result = run_cli("train", records.path, "--out", tmp_path / "run", *format_overrides(TINY_SETTINGS), **elsewhere)
    assert result.stderr.startswith("Resuming at step 1 of 21 on jax, 4 × CPU")
    assert load_final_state(tmp_path / "run")["weights/centres"].shape == (6, 1, 16)
    run_cli("embed", tmp_path / "run", records.path, "--out", tmp_path / "jax", **elsewhere)
    here = tpu_training.embed(tmp_path / "run", records, out=tmp_path / "tensorflow")
    np.testing.assert_allclose(np.load(tmp_path / "jax/vectors.npy"), here.vectors, atol=1e-4)
