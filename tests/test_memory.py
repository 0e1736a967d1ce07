import numpy as np
import pytest
from helpers import TINY_SETTINGS, assert_same_tensors, get_engine, load_final_state, skip_random_initializers
from stepping import iterate_batches, make_step, run_updates
from test_step import make_image_batch, make_image_step, skip_unless_engine

import tpu_training
from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError
from tpu_training import config
from tpu_training.engines.base import CompiledProgram, select_fastest_gpu_dtype
from tpu_training.training.planning import plan_training_job

pytestmark = pytest.mark.engine


@skip_random_initializers()
def make_memory_model(records, dtype="float32", engine=None, **settings):
    from tpu_training.models.networks import build_image_network
    from tpu_training.training.memory import MemoryEstimator

    chosen = config.load_settings(config.TrainConfig, TINY_SETTINGS, settings)
    return MemoryEstimator(
        engine or get_engine(1), build_image_network(chosen, dtype), plan_training_job(records, chosen), dtype
    )


def test_a_batch_is_split_to_fit_and_then_rematerialised(records, monkeypatch):
    model, chosen = make_memory_model(records, batch_size=32, image_size=512), []
    whole = sum(model.estimate_bytes_by_component(model.list_feasible_plans()[0]).values()) / 2**30
    for share in (2, 0.7, 0.35, 0.2, 0.01):
        monkeypatch.setenv("TPU_TRAINING_MEMORY_GIB", str(share * whole))
        chosen.append(tuple(model.list_feasible_plans()[0]))
    assert chosen[:3] == [(1, 32, False), (2, 16, False), (4, 8, False)] and chosen[3][2] and chosen[4] == (16, 2, True)
    assert make_memory_model(
        records, batch_size=32, image_size=512, micro_batches=1, rematerialise=False
    ).list_feasible_plans() == [(1, 32, False)]
    monkeypatch.setenv("TPU_TRAINING_MEMORY_GIB", "0.0001")
    with pytest.raises(InputError, match="whatever the batch"):
        model.list_feasible_plans()


def test_a_tpus_padding_is_counted(records, monkeypatch):
    model = make_memory_model(records, batch_size=4)
    plain = model.estimate_bytes_by_component(model.list_feasible_plans()[0])["activations"]
    monkeypatch.setattr(model.engine, "device_kind", "tpu")
    assert (
        model._compute_padded_size((4, 5, 5, 16)) == 8 * 25 * 128
        and model._estimate_activation_bytes(type("Plan", (), {"rows_per_replica": 4, "uses_rematerialisation": False}))
        > 4 * plain
    )


def limit_batch_rows(rows, monkeypatch):
    """The engine runs out of memory on more images than this at a time."""
    engine = get_engine(1)
    compile_ = engine.compile_program

    def compile_with_limit(*arguments, **options):
        compiled = compile_(*arguments, **options)

        def start(batch):
            if batch["inputs"].shape[-4] > rows:
                if engine.name == "jax":
                    raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")
                import tensorflow as tf

                raise tf.errors.ResourceExhaustedError(None, None, "OOM")
            return compiled.start_call(batch)

        return CompiledProgram(start)

    monkeypatch.setattr(engine, "compile_program", compile_with_limit)


@pytest.mark.slow
@pytest.mark.jax_too
def test_training_and_embedding_try_again_smaller(run, records, embedded, tmp_path, monkeypatch, capsys):
    settings = {**TINY_SETTINGS, "epochs": 1, "batch_size": 16}
    expected = tpu_training.train(records, tmp_path / "told", **{**settings, "batch_size": 8, "accum_steps": 2})
    limit_batch_rows(8, monkeypatch)
    result = tpu_training.train(records, tmp_path / "run", **settings)
    assert "Out of memory. Trying again in 2 micro-batches of 8" in capsys.readouterr().err
    assert_same_tensors(load_final_state(result), load_final_state(expected))
    np.testing.assert_allclose(
        tpu_training.embed(run, records, out=tmp_path / "e").vectors, embedded.vectors, atol=1e-5
    )


@pytest.mark.slow
@pytest.mark.jax_too
def test_rematerialising_changes_no_result():
    states = []
    for again in (False, True):
        import keras

        keras.utils.set_random_seed(0)
        step, engine = make_image_step("float32", learning_rate=1e-4), get_engine(1)
        step.uses_rematerialisation, state = again, engine.create_device_state(step.build_initial_state(), step.layout)
        engine.compile_program(step, state)(make_image_batch(step, 1))
        states.append(engine.fetch_state(state))
    assert_same_tensors(*states, 1e-3)
    assert np.abs(states[1]["statistics/conv_head/moving_mean"]).max() > 0


@pytest.mark.slow
@pytest.mark.jax_too
def test_loss_scaling_changes_no_result_and_skips_an_overflow():
    step, engine = make_step(2), get_engine(1)
    expected = run_updates(step)[1]
    step.uses_loss_scaling = True
    result = run_updates(step)[1]
    assert result.pop("loss_scale") > 1024
    assert_same_tensors(result, expected, 1e-5)
    start = step.build_initial_state() | {"loss_scale": np.float32(3e38)[...]}
    state = engine.create_device_state(start, step.layout)
    assert np.isfinite(engine.compile_program(step, state)(next(iterate_batches(step, 1)))["gradient_norm"])
    after = engine.fetch_state(state)
    assert after["loss_scale"] == np.float32(1.5e38) and (after["weights/centres"] == start["weights/centres"]).all()
    assert [select_fastest_gpu_dtype(each) for each in (6.0, 7.0, 7.5, 8.0)] == [
        "float32",
        "float16",
        "float16",
        "bfloat16",
    ]


@pytest.mark.slow
def test_a_run_trains_in_float16_and_resumes_in_float32(records, tmp_path, monkeypatch):
    monkeypatch.setattr(get_engine(1), "fast_dtype", "float16")
    tpu_training.train(records, tmp_path, **TINY_SETTINGS, time_limit_hours=1e-9)
    assert (
        "loss_scale" in load_final_state(tmp_path)
        and np.abs(load_final_state(tmp_path)["momentum/conv_stem/kernel"]).max() > 0
    )
    monkeypatch.undo()
    assert tpu_training.train(records, tmp_path, **TINY_SETTINGS).finished


@pytest.mark.slow
@pytest.mark.jax_too
def test_float32_means_float32_on_a_tpu(records, tmp_path, monkeypatch):
    engine, asked = get_engine(1), []
    compile_ = engine.compile_program
    monkeypatch.setattr(
        engine,
        "compile_program",
        lambda program, state, exact, **rest: asked.append(exact) or compile_(program, state, exact, **rest),
    )
    run = tpu_training.train(records, tmp_path / "run", **TINY_SETTINGS, precision="float32", time_limit_hours=1e-9)
    tpu_training.embed(run, records, out=tmp_path / "vectors")
    assert len(asked) == 3 and all(asked)


@pytest.mark.slow
@pytest.mark.jax_too
@pytest.mark.parametrize(("backbone", "side"), [("efficientnetv2-b0", 224), ("dinov2-s", 224), ("resnet-18", 224)])
def test_the_estimate_is_near_xlas_own_analysis(records, backbone, side):
    skip_unless_engine("jax")
    from tpu_training.training.memory import MemoryPlan
    from tpu_training.training.step import TrainStep

    model, engine = make_memory_model(records, backbone=backbone, image_size=side, batch_size=32), get_engine(1)
    step = TrainStep(model.model, model.job.config, model.job.build_objectives(), 4)
    state, shape = engine.create_device_state(step.build_initial_state(), step.layout), (1, 1, 1, 32)
    batch = {"labels": np.zeros(shape, "i"), "margins": np.zeros(shape, "f"), "is_real": np.ones(shape, "f")}
    batch |= {"inputs": np.zeros((*shape, side, side, 3), np.uint8), "count": np.ones(1, "i"), "stop": np.zeros(1, "i")}
    analysis = engine.build_jitted_function(step, state).lower(state.tensors, batch).compile().memory_analysis()
    ratio = sum(model.estimate_bytes_by_component(MemoryPlan(1, 32, False)).values()) / (
        analysis.temp_size_in_bytes + analysis.argument_size_in_bytes
    )
    print(f"{backbone}: the estimate is {ratio:.2f} times XLA's")
    assert 0.8 < ratio < 1.6


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"models.b.backbone": "resnet-19"}, "resnet-18"),
        ({"models.b.micro_batches": 3}, "Model b"),
        ({}, "GB are free"),
    ],
)
def test_a_pipeline_checks_everything_before_it_trains(photos, tmp_path, monkeypatch, mistake, message):
    (tmp_path / "r.yaml").write_text(
        "{task: identification, sets: {train: {source: train.csv}, query: {source: train.csv}}, models: {a: {}, b: {}}}"
    )
    monkeypatch.setattr(storage, "get_free_bytes", lambda _: 1000)
    with pytest.raises(InputError, match=message):
        tpu_training.pipeline(tmp_path / "r.yaml", tmp_path / "out", data=photos, **TINY_SETTINGS, **mistake)
    assert not (tmp_path / "out/runs").exists()
