import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import REPOSITORY_ROOT, TINY_SETTINGS, assert_same_tensors, get_engine, load_final_state, read_csv

import tpu_training
from tpu_training import engines

pytestmark = [pytest.mark.slow, pytest.mark.engine, pytest.mark.jax_too]
# The frameworks' servers listen on every interface, so the workers get a network that has only 127.0.0.1.
ISOLATED = ["unshare", "--map-root-user", "--net", "--uts"]


def test_two_hosts_equal_one_host_with_two_replicas(records, tmp_path, monkeypatch):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs network namespaces")
    settings = {
        **TINY_SETTINGS,
        "epochs": 2,
        "batch_size": 6,
        "accum_steps": 2,
        "steps_per_call": 2,
        "validation.share": 0.2,
        "learning_rate": 1e-4,
    }
    launcher = [
        *ISOLATED,
        sys.executable,
        REPOSITORY_ROOT / "tests/workers.py",
        records.path,
        tmp_path,
        json.dumps(settings),
    ]
    result = subprocess.run(
        launcher, capture_output=True, text=True, env={**os.environ, "KERAS_BACKEND": get_engine(1).name}
    )
    assert result.returncode == 0, result.stderr[-4000:]

    monkeypatch.setattr(engines, "get_engine", lambda: get_engine(2))
    alone = tpu_training.train(records, tmp_path / "alone", **settings)
    assert_same_tensors(load_final_state(tmp_path / "run"), load_final_state(alone), 1e-4)
    expected = tpu_training.embed(alone, records, out=tmp_path / "alone-vectors").vectors
    np.testing.assert_allclose(np.load(tmp_path / "vectors/vectors.npy"), expected, atol=1e-3)

    first, second = (np.reshape(json.loads((tmp_path / f"read-{host}.json").read_text()), (2, 24)) for host in range(2))
    training_rows = np.flatnonzero(~records.items["id"].isin(alone.held_out())).tolist()
    assert [sorted([*first[epoch], *second[epoch]]) for epoch in range(2)] == [training_rows] * 2


def test_a_pipeline_on_two_hosts(photos, tmp_path):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs network namespaces")
    sets = "{train: {source: train.csv}, index: {source: train.csv}, query: {source: images}}"
    (tmp_path / "r.yaml").write_text(f"{{sets: {sets}, models: {{a: {{}}, b: {{seed: 1}}}}}}")
    settings = json.dumps({**TINY_SETTINGS, "epochs": 1, "data": str(photos)})
    launcher = [
        *ISOLATED,
        sys.executable,
        REPOSITORY_ROOT / "tests/workers.py",
        tmp_path / "r.yaml",
        tmp_path,
        settings,
    ]
    result = subprocess.run(
        launcher, capture_output=True, text=True, env={**os.environ, "KERAS_BACKEND": get_engine(1).name}
    )
    assert result.returncode == 0 and "on 2 hosts" in result.stderr, result.stderr[-4000:]
    assert len(read_csv(tmp_path / "job/submission.csv")) == 61 and (tmp_path / "job/report.html").exists()
    assert tpu_training.Embeddings.open(tmp_path / "job/joined/query").vectors.shape == (60, 32)
