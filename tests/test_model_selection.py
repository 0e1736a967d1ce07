import math

import pytest
from helpers import TINY_SETTINGS, assert_same_tensors
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import tpu_training
from tfrecords_tools.common.errors import InputError
from tpu_training.evaluation.validation import ValidationScore, ValidationSet
from tpu_training.formats import checkpoints
from tpu_training.pipelines import halving
from tpu_training.run import app

SCORED_SETTINGS = TINY_SETTINGS | {"validation.share": 0.4, "refit_projection": False}


def replay_scores(monkeypatch, values):
    scores = (ValidationScore(value, (0, 1), value, None) for value in values)
    monkeypatch.setattr(ValidationSet, "score_vectors", lambda *_: next(scores))


@pytest.mark.slow
@pytest.mark.jax_too
@pytest.mark.engine
def test_early_stopping_keeps_the_best_epoch_also_when_resumed(records, tmp_path, monkeypatch):
    replay_scores(monkeypatch, [0.2, 0.6, 0.5, 0.6, 0.3, 0.4])
    settings = SCORED_SETTINGS | {"epochs": 9, "validation.early_stop_epochs": 4}
    paused = tpu_training.train(records, tmp_path, **settings, epoch_limit=5)
    steps_per_epoch = paused.history[-1]["step"] // 5
    assert not paused.finished and paused.history[-1]["epoch"] == 5
    expected = checkpoints.get_inference_weights(checkpoints.load_checkpoint(paused.path, 2 * steps_per_epoch).state)
    run = tpu_training.train(records, tmp_path, **settings)
    assert run.finished and run.history[-1]["epoch"] == 6 and run.validation["value"] == 0.6
    assert f"kept update {2 * steps_per_epoch}" in repr(tpu_training.Run.open(tmp_path))
    assert_same_tensors(run.load_weights()[0], expected)


@pytest.mark.slow
@pytest.mark.engine
def test_the_best_weights_are_kept_without_resuming(records, tmp_path, monkeypatch):
    replay_scores(monkeypatch, [0.7, 0.6, 0.5])
    run = tpu_training.train(records, tmp_path, **SCORED_SETTINGS, **{"validation.keep_best": True})
    best = checkpoints.load_checkpoint(run.path, run.history[-1]["step"] // 3)
    assert run.validation["value"] == 0.7 and run.history[-1]["validation"] == 0.5
    assert_same_tensors(run.load_weights()[0], checkpoints.get_inference_weights(best.state))


@pytest.mark.slow
@pytest.mark.engine
def test_a_callback_finishes_the_run(records, tmp_path):
    callbacks = [lambda point: 1, lambda point: point["step"] >= 6]
    run = tpu_training.train(records, tmp_path, **SCORED_SETTINGS, callbacks=callbacks)
    assert (
        run.finished and 6 <= run.history[-1]["step"] <= 8 and run.validation["value"] == run.history[-1]["validation"]
    )


def test_what_cannot_work_is_refused_before_training(records, tmp_path):
    import keras

    with pytest.raises(InputError, match=r"not a EarlyStopping.*early_stop_epochs"):
        tpu_training.train(records, tmp_path, **TINY_SETTINGS, callbacks=[keras.callbacks.EarlyStopping()])
    with pytest.raises(InputError, match="need validation"):
        tpu_training.train(records, tmp_path, **TINY_SETTINGS, **{"validation.keep_best": True})
    for vary, message in [
        ({"seed": [0, 1]}, "needs a validation score"),
        ({"learning_rat": [1, 2]}, "Did you mean 'learning_rate'"),
        ({"validation": {"share": [0.1, 0.2]}}, "must share"),
        ({"seed": [1, 1]}, "different values"),
    ]:
        with pytest.raises(InputError, match=message):
            tpu_training.sweep(records, tmp_path, vary, **TINY_SETTINGS)
    assert not list(tmp_path.iterdir())


@given(st.integers(2, 60), st.integers(1, 40))
def test_halving_finds_the_best_of_consistent_trials_within_its_budget(trial_count, epoch_count):
    trials = halving.sample_trials({"a": range(8), "b": range(9)}, trial_count)

    def train_until(trial, epoch):
        trial.score = 9 * trial.settings["a"] + trial.settings["b"] + epoch

    ranked, rounds = halving.run_rounds(trials, epoch_count, train_until), halving.plan_rounds(trial_count, epoch_count)
    assert len({trial.describe_settings() for trial in trials}) == trial_count and rounds == sorted(set(rounds))
    assert [trial.settings for trial in ranked] == sorted(
        (each.settings for each in trials), key=lambda each: [*each.values()], reverse=True
    )
    assert (
        2
        <= sum(trial.epoch_count == epoch_count for trial in trials)
        == math.ceil(trial_count / 3 ** (len(rounds) - 1))
    )


@pytest.mark.slow
def test_a_sweep_resumes_and_trains_only_the_best_to_the_end(records, tmp_path):
    vary = {"learning_rate": [1e-9, 0.005, 0.002, 1e30]}
    assert tpu_training.sweep(records, tmp_path, vary, **SCORED_SETTINGS, time_limit_hours=1e-9).best is None
    result = tpu_training.sweep(records, tmp_path, vary, **SCORED_SETTINGS)
    assert [trial.epoch_count for trial in result.trials] == [3, 3, 1, 1] and result.trials[-1].run is None
    assert result.best.finished and result.best.validation["value"] == max(trial.score for trial in result.trials[:2])
    assert "<th>learning_rate</th>" in (tmp_path / "report.html").read_text() and "diverged" in repr(result)
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("runs/*/checkpoints/*")}
    words = [records.path, "--out", str(tmp_path), "--vary", "learning_rate=1e-09,0.005,0.002,1e+30"]
    again = CliRunner().invoke(app, ["sweep", *words, *(f"{key}={value}" for key, value in SCORED_SETTINGS.items())])
    assert repr(result) in again.stdout
    assert written == {path: path.stat().st_mtime_ns for path in tmp_path.glob("runs/*/checkpoints/*")}
