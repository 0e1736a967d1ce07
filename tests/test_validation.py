import re

import numpy as np
import oracles
import pytest
from helpers import TINY_SETTINGS, read_csv, write_csv, write_image_dataset
from PIL import Image

import tpu_training
from tpu_training import config
from tpu_training.evaluation import validation
from tpu_training.training.planning import plan_training_job


def plan_job(records, **settings):
    return plan_training_job(records, config.load_settings(config.TrainConfig, TINY_SETTINGS, settings))


@pytest.fixture(scope="module")
def catalogue(tmp_path_factory):
    """120 images of 10 classes, in encounters of two."""
    directory = write_image_dataset(tmp_path_factory.mktemp("catalogue"), 120, 10)
    return tpu_training.records(directory / "train.csv", directory / "records")


@pytest.mark.engine
@pytest.mark.slow
@pytest.mark.jax_too
def test_the_printed_score_is_the_stored_models_against_the_whole_training_set(catalogue, tmp_path):
    run = tpu_training.train(catalogue, tmp_path / "run", **{**TINY_SETTINGS, "epochs": 2, "validation.share": 0.25})
    embeddings = tpu_training.embed(run, catalogue, out=tmp_path / "vectors")
    sides = [
        (embeddings.vectors[rows], np.array(embeddings.labels)[rows], np.array(embeddings.columns["encounter"])[rows])
        for rows in (embeddings.held_out, embeddings.trained)
    ]
    expected = oracles.evaluate_retrieval(*sides[0], *sides[1])[0]["map@100"]
    assert [row["step"] for row in run.history if "validation" in row] == [12, 24]
    assert run.history[-1]["validation"] == pytest.approx(expected, abs=1e-3)
    for phrase in ("seen classes", "30 held-out queries search a gallery of 90", "column encounter"):
        assert phrase in repr(run)
    with open(tpu_training.report(run), encoding="utf-8") as page:
        html = page.read()
    assert html.count("validation mAP@100") == 1  # The run's own score, and no second one.
    (opening_score,) = re.findall(r"<td>mAP@100</td><td>([\d.]+)", html)
    assert float(opening_score) == pytest.approx(run.history[-1]["validation"], abs=1e-3)


def test_unseen_classes_search_one_another_and_the_training_set(catalogue):
    job = plan_job(catalogue, **{"validation.share": 0.4, "validation.unseen_share": 0.5})
    labels, groups = np.array(job.items.labels), np.array(job.items.columns["encounter"])
    vectors, is_held_out = np.random.default_rng(0).normal(size=(120, 8)), job.items.held_out
    unseen = ~np.isin(labels, labels[~is_held_out])
    score = job.validation.score_vectors(vectors[job.validation.rows])
    for value, rows in ((score.seen, is_held_out & ~unseen), (score.unseen, unseen)):
        sides = [part[side] for side in (rows, ~is_held_out | unseen) for part in (vectors, labels, groups)]
        assert value == pytest.approx(oracles.evaluate_retrieval(*sides)[0]["map@100"])
    assert "unseen" in str(score)


def test_a_large_gallery_is_a_sample_of_all_classes(catalogue, monkeypatch):
    monkeypatch.setattr(validation, "MAX_GALLERY_SIZE", 5)
    job = plan_job(catalogue, **{"validation.share": 0.25})
    gallery = job.validation.gallery_rows
    assert len({job.items.labels[row] for row in gallery}) == 10 and len(gallery) < 15


@pytest.mark.parametrize("count", [17, 49])
def test_too_few_queries_give_no_score(tmp_path, count):
    records = tpu_training.records(write_image_dataset(tmp_path, count, 3) / "train.csv", tmp_path / "records")
    validation_set = plan_job(records, **{"validation.share": None}).validation
    assert not validation_set.can_score and "Raise validation.share" in validation_set.description


@pytest.mark.parametrize("has_column", [True, False])
def test_bursts_under_random_labels_score_at_chance(tmp_path, has_column):
    random, rows, pixels = np.random.default_rng(0), [], {}
    (tmp_path / "images").mkdir()
    for burst in range(80):
        scene = Image.fromarray(random.integers(256, size=(5, 5, 3), dtype=np.uint8)).resize((100, 100))
        for frame in range(4):
            left, top = random.integers(3, size=2)
            name = f"{burst}-{frame}.jpg"
            scene.crop((int(left), int(top), int(left) + 96, int(top) + 96)).save(tmp_path / "images" / name)
            pixels[name] = np.asarray(scene.resize((5, 5)), float).ravel() - 128 + random.normal(size=75)
            rows.append((name, burst % 16, burst)[: 2 + has_column])
    table = write_csv(tmp_path / "train.csv", ["image", "label", "sequence"][: 2 + has_column], rows)
    job = plan_job(tpu_training.records(table, tmp_path / "records"), **{"validation.share": 0.25})
    bursts = np.array([int(id_.split("-")[0]) for id_ in job.items.ids])
    assert not set(bursts[job.items.held_out]) & set(bursts[~job.items.held_out])
    vectors = np.array([pixels[job.items.ids[row]] for row in job.validation.rows])
    assert job.validation.score_vectors(vectors).value < 0.13  # Chance is about 0.07.
    assert ("column sequence" if has_column else "near-identical frames") in job.validation.description


def test_a_runs_images_are_recognised_wherever_they_come_from(run, embedded, photos, tmp_path):
    from helpers import make_image

    (tmp_path / "in").mkdir()
    for image, *_ in read_csv(photos / "train.csv")[1:]:
        (tmp_path / f"in/renamed-{image}").write_bytes((photos / "images" / image).read_bytes())
    make_image(0, 999).save(tmp_path / "in/z.jpg")
    embeddings = tpu_training.embed(run, tmp_path / "in", out=tmp_path / "vectors")
    assert (
        embeddings.get_split_names() == [*embedded.get_split_names(), ""]
        and embeddings.held_out.sum() == len(run.held_out()) > 0
    )
    assert tpu_training.Embeddings.open(embeddings.path).get_split_names() == embeddings.get_split_names()


def test_what_an_earlier_model_trained_on_is_never_validated_on(run, records, embedded, tmp_path):
    later = plan_job(records, weights=run, **{"validation.fold": 2})
    assert later.items.held_out.any() and not len(later.validation.query_rows)
    all_trained = tpu_training.Embeddings.open(embedded.path)
    all_trained.held_out, all_trained.trained = ~np.ones(60, bool), np.ones(60, bool)
    fusion = tpu_training.fuse(embedded, all_trained, out=tmp_path / "run", epochs=1, batch_size=8, embedding_size=8)
    assert tpu_training.embed(fusion, embedded, all_trained, out=tmp_path / "fused").trained.all()
