import shutil
from pathlib import Path

import numpy as np
import oracles
import pytest
from helpers import (
    TINY_SETTINGS,
    assert_same_tensors,
    get_engine,
    load_final_state,
    read_csv,
    simulate_full_disk_after,
    write_csv,
    write_external_embeddings,
)

import tpu_training
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.records.reader import Records
from tpu_training import config, engines
from tpu_training.data.pseudo import add_pseudo_labelled_images
from tpu_training.formats import checkpoints
from tpu_training.inference import embedding_job
from tpu_training.training.planning import plan_training_job

pytestmark = pytest.mark.engine


def test_a_run_learns_and_logs(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert run.finished and run.history[-1]["step"] == 21
    assert np.mean([row["loss"] for row in run.history[-7:]]) < 0.6 * run.history[0]["loss"]
    logged = EventAccumulator(f"{run.path}/tensorboard").Reload().Scalars("loss")
    assert [event.value for event in logged] == pytest.approx([row["loss"] for row in run.history])


@pytest.mark.parametrize(("batch_size", "replicas"), [(7, 1), (1000, 1), (20, 8)])
def test_every_image_is_embedded_once_in_the_tables_order(
    run, records, embedded, photos, tmp_path, monkeypatch, batch_size, replicas
):
    monkeypatch.setattr(engines, "get_engine", lambda: get_engine(replicas))
    monkeypatch.setattr(embedding_job, "ROWS_PER_PART", 25)
    embeddings = tpu_training.embed(run, records, out=tmp_path, batch_size=batch_size)
    assert [row[:2] for row in read_csv(tmp_path / "items.csv")[1:]] == [
        row[:2] for row in read_csv(photos / "train.csv")[1:]
    ]
    np.testing.assert_allclose(embeddings.vectors, embedded.vectors, atol=1e-5)


def test_embedding_a_directory_with_scale_and_flip_equals_the_keras_model(run, photos, tmp_path):
    from test_images import load_pixels

    from tfrecords_tools.sources.file_dataset import open_images

    embeddings = tpu_training.embed(run, photos / "images", out=tmp_path, scale=2**0.5, flip=True)
    images, model = np.stack(list(load_pixels(open_images(photos / "images"), 45).values())).astype("f"), run.model()
    both = sum(
        vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        for vectors in (np.array(model(x)) for x in (images, images[:, :, ::-1]))
    )
    np.testing.assert_allclose(embeddings.vectors, both / np.linalg.norm(both, axis=1, keepdims=True), atol=1e-5)


def test_embed_keeps_finished_parts(run, records, embedded, tmp_path, monkeypatch):
    monkeypatch.setattr(embedding_job, "ROWS_PER_PART", 20)
    read, asked = Records.read_images, []

    def raise_once(self, rows, crops):
        asked.append(rows.min())
        if asked == [0, 20, 40]:
            raise OSError("gone")
        return read(self, rows, crops)

    monkeypatch.setattr(Records, "read_images", raise_once)
    with pytest.raises(OSError, match="gone"):
        tpu_training.embed(run, records, out=tmp_path)
    assert not (tmp_path / "vectors.npy").exists()
    np.testing.assert_allclose(tpu_training.embed(run, records, out=tmp_path).vectors, embedded.vectors, atol=1e-5)
    tpu_training.embed(run, records, out=tmp_path)
    assert asked == [0, 20, 40, 40] and not list(tmp_path.glob("part-*"))


@pytest.mark.slow
@pytest.mark.jax_too
def test_a_time_limit_and_a_damaged_checkpoint_change_nothing(run, records, tmp_path, capsys):
    for step in (1, 2):
        stopped = tpu_training.train(records, tmp_path, **TINY_SETTINGS, time_limit_hours=1e-9)
        assert not stopped.finished and checkpoints.list_checkpoint_steps(stopped.path)[0] == step
    newest = max(tmp_path.glob("checkpoints/*.safetensors"))
    newest.write_bytes(newest.read_bytes()[:-1] + b"!")
    assert tpu_training.train(records, tmp_path, **TINY_SETTINGS, checkpoint_steps=5).finished
    assert "step 2 is damaged" in capsys.readouterr().err
    assert_same_tensors(load_final_state(tmp_path), load_final_state(run))


@pytest.mark.slow
@pytest.mark.jax_too
def test_a_run_continues_from_a_directory_that_it_cannot_write_to(run, records, tmp_path):
    tpu_training.train(records, tmp_path / "earlier", **TINY_SETTINGS, time_limit_hours=1e-9)
    before = {path: path.stat().st_ctime_ns for path in (tmp_path / "earlier").rglob("*")}
    later = tpu_training.train(records, tmp_path / "later", continue_from=tmp_path / "earlier", **TINY_SETTINGS)
    assert_same_tensors(load_final_state(later), load_final_state(run))
    assert before == {path: path.stat().st_ctime_ns for path in (tmp_path / "earlier").rglob("*")}


def test_damaged_final_weights_are_named_and_made_again(run, records, tmp_path):
    shutil.copytree(run, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").write_bytes(b"")
    with pytest.raises(InputError, match=r"model\.safetensors is missing or damaged"):
        tpu_training.Run.open(tmp_path).model()
    assert_same_tensors(tpu_training.train(records, tmp_path, **TINY_SETTINGS).load_weights()[0], run.load_weights()[0])


@pytest.mark.parametrize("writes_that_fit", [2, 3])
def test_a_full_disk_keeps_the_earlier_checkpoint(tmp_path, monkeypatch, writes_that_fit):
    simulate_full_disk_after(writes_that_fit, monkeypatch)
    checkpoints.save_checkpoint(str(tmp_path), checkpoints.Checkpoint({"step": np.array(1)}, []))
    with pytest.raises(OSError, match="No space"):
        checkpoints.save_checkpoint(str(tmp_path), checkpoints.Checkpoint({"step": np.array(2)}, []))
    assert checkpoints.load_latest_checkpoint(str(tmp_path)).state["step"] == 1


def test_a_changed_setting_gets_a_diff(run, records, photos, tmp_path):
    with pytest.raises(InputError, match=r"epochs: 3 → 4\n  head.margin: 0.3 → 0.1"):
        tpu_training.train(records, run, **{**TINY_SETTINGS, "epochs": 4, "head.margin": 0.1})
    with pytest.raises(InputError, match="training data"):
        tpu_training.train(tpu_training.records(photos / "train.csv", tmp_path, max_side=20), run, **TINY_SETTINGS)
    assert tpu_training.train(records, run, **TINY_SETTINGS).history == run.history


@pytest.mark.slow
@pytest.mark.jax_too
def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(records, tmp_path):
    with pytest.raises(InputError, match=r"not finite at step \d+. The checkpoint at step \d+ is kept"):
        tpu_training.train(records, tmp_path, **{**TINY_SETTINGS, "learning_rate": 1e30}, checkpoint_steps=1)
    assert all(np.isfinite(value).all() for value in load_final_state(tmp_path).values())


@pytest.mark.slow
@pytest.mark.jax_too
def test_the_winners_settings_together_from_an_earlier_run(run, records, tmp_path):
    settings = {
        "weights": run,
        "seed": 5,
        "crops": {"fin": 0.7, "body": 0.3},
        "early_image_sizes": [16],
        "epochs": 2,
        "ema_momentum": 0.9,
        "dropout": 0.2,
        "refit_projection": False,
        "steps_per_call": 3,
        "head": {"kind": "arcface", "sub_centres": 2, "margin_by_class_size": True, "learning_rate_factor": 10},
        "second_head": {"column": "Species"},
        "validation": {"group": "encounter"},
    }
    second = tpu_training.train(records, tmp_path / "run", **{**TINY_SETTINGS, **settings})
    state = load_final_state(second)
    assert state["weights/centres"].shape == (6, 2, 16) and state["weights/second_centres"].shape == (2, 1, 16)
    assert np.corrcoef([each.load_weights()[0]["conv_head/kernel"].ravel() for each in (run, second)])[0, 1] > 0.9
    np.testing.assert_array_equal(second.load_weights()[0]["projection/kernel"], state["average/projection/kernel"])
    assert tpu_training.embed(second, records, out=tmp_path / "vectors").manifest.crop == "fin"


def test_sizes_margins_and_pseudo_labels_in_the_plan(records, photos, tmp_path):
    shutil.copytree(photos / "images", tmp_path / "new")
    for name in ("0001.jpg", "0002.jpg"):
        (tmp_path / "new" / name).write_bytes((photos / "images" / name).read_bytes() + b"\0")
    extra = tpu_training.records(tmp_path / "new", tmp_path / "extra")
    table = write_csv(
        tmp_path / "sure.csv", ["id", "label"], [("0001.jpg", "class1"), ("0002.jpg", "class1"), ("0003.jpg", "class3")]
    )
    settings = {"epochs": 5, "early_image_sizes": [16, 24], "validation.share": 0, "head.margin_by_class_size": True}
    chosen = config.load_settings(
        config.TrainConfig, TINY_SETTINGS, settings, {"pseudo_labels": {"records": extra, "table": table}}
    )
    images = add_pseudo_labelled_images(records, chosen.pseudo_labels)
    for held_out_label, expected_count in [("class1", 60), ("class2", 62)]:
        held_out = (records.items["label"] == held_out_label).to_numpy()
        assert len(images.exclude_unseen_classes(held_out).items) == expected_count
    job = plan_training_job(images, chosen)
    assert [job.inputs.make_training_loader(epoch).preprocessing.image_size for epoch in range(5)] == [
        16,
        24,
        24,
        32,
        32,
    ]
    assert job.class_sizes.tolist() == [10, 12, 10, 10, 10, 10]  # The copy of a labelled image is left out.
    assert job.build_objectives()[0].class_margins == pytest.approx([0.5, 0.05, 0.5, 0.5, 0.5, 0.5])
    assert [content[-1] for content, _ in job.inputs.images.read_images(np.array([60, 0, 61]), ["whole"] * 3)] == [
        0,
        0xD9,
        0,
    ]


def test_the_refitted_projection_plays_down_what_varies_within_a_class():
    from tpu_training.models.projection import Projection

    random, labels = np.random.default_rng(0), np.arange(800) // 8
    spread = np.r_[[4.0] * 2, [0.5] * 30]  # Two loud directions that say nothing of the class.
    features = (5 + random.normal(size=(100, 32))[labels] + spread * random.normal(size=(800, 32))).astype("f")
    means = features[:400].reshape(50, 8, 32).mean(axis=1).repeat(8, axis=0)
    unseen = Projection.fit_discriminant(features[:400], means, 24, 1.0)(features[400:])
    before, after = (
        oracles.evaluate_retrieval(*[each, labels[400:], range(400)] * 2)[0]["map@100"]
        for each in (features[400:] - 5, unseen)
    )
    assert after > before + 0.15


def test_a_dry_run_writes_nothing(records, tmp_path):
    estimate = tpu_training.train(records, tmp_path / "run", dry_run=True, **TINY_SETTINGS, accum_steps=2)
    assert (estimate.steps, estimate.effective_batch) == (12, 16) and "GiB" in repr(estimate)
    assert not (tmp_path / "run").exists()
    with pytest.raises(InputError, match="Did you mean 'fin'"):
        tpu_training.train(records, tmp_path / "run", dry_run=True, **TINY_SETTINGS, crops={"fins": 1})


def test_fusion_learns_which_part_to_trust(tmp_path):
    random, labels = np.random.default_rng(0), np.arange(600) % 20
    useful = random.normal(size=(20, 12))[labels] + 0.4 * random.normal(size=(600, 12))
    ids = [f"x{n}" for n in range(600)]
    parts = [
        write_external_embeddings(tmp_path / name, vectors, labels, ids)
        for name, vectors in (("a", useful), ("b", random.normal(size=(600, 6))))
    ]
    fusion = tpu_training.fuse(
        *parts, out=tmp_path / "run", epochs=8, batch_size=64, embedding_size=64, learning_rate=0.01
    )
    fused, joined = (
        tpu_training.embed(fusion, *parts, out=tmp_path / "fused"),
        tpu_training.concat(*parts, out=tmp_path / "joined"),
    )
    after, before = (
        tpu_training.search(each, each, tmp_path / "out.csv", rerank="none").scores["none"] for each in (fused, joined)
    )
    assert after > before + 0.3
    with pytest.raises(InputError, match="in their order"):
        tpu_training.embed(fusion, *parts[::-1], out=tmp_path / "wrong")


def test_fusion_of_memorised_vectors_beats_concatenation_on_other_classes(tmp_path):
    random, noise_profile = np.random.default_rng(0), np.geomspace(0.3, 2.5, 24)

    def write_parts(name, class_count, noise):
        labels = np.arange(3 * class_count) // 3
        signal, ids = random.normal(size=(class_count, 24))[labels], [f"{name}{n}" for n in range(len(labels))]
        return [
            write_external_embeddings(
                tmp_path / f"{name}-{part}",
                signal + noise * noise_profile * random.normal(size=signal.shape),
                labels,
                ids,
            )
            for part in range(2)
        ]

    trained, unseen = write_parts("trained", 60, 0.2), write_parts("unseen", 200, 1.0)
    scores = {}
    for residual in (False, True):
        settings = {"epochs": 10, "batch_size": 32, "embedding_size": 64, "residual": residual}
        fusion = tpu_training.fuse(*trained, out=tmp_path / f"run-{residual}", **settings)
        fused = tpu_training.embed(fusion, *unseen, out=tmp_path / f"fused-{residual}")
        scores[residual] = tpu_training.evaluate(fused).scores["map@100"]
    joined = tpu_training.evaluate(tpu_training.concat(*unseen, out=tmp_path / "joined")).scores["map@100"]
    assert scores[True] > max(joined, scores[False])


def test_a_gallery_finds_and_learns_photos(run, embedded, photos, tmp_path):
    from helpers import make_image

    gallery = tpu_training.Gallery(run, embedded)
    assert gallery.look_up(photos / "images/0007.jpg")[0] == ("0007.jpg", "class1", pytest.approx(1, abs=1e-5))
    added = gallery.add(make_image(99, 0), "Old Tom")
    assert gallery.look_up(make_image(99, 0), k=100)[0].label == "Old Tom"
    with pytest.raises(InputError, match="taken"):
        gallery.add(photos / "images/0007.jpg", "x")
    gallery.save(tmp_path)
    assert tpu_training.Gallery(run, tmp_path).look_up(make_image(99, 0))[0].id == added


def test_what_format_version_1_stored_still_opens(tmp_path):
    stored = Path(__file__).parent / "stored" / "v1"
    records, earlier = Records.open(stored / "records"), tpu_training.Embeddings.open(stored / "embeddings")
    again = tpu_training.embed(stored / "run", records, out=tmp_path)
    assert (again.ids, again.labels, again.model) == (earlier.ids, earlier.labels, earlier.model)
    np.testing.assert_allclose(again.vectors, earlier.vectors, atol=1e-3)
