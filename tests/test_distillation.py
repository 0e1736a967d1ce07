"""Training from a teacher's vectors, and from no labels."""

import numpy as np
import oracles
import pandas as pd
import pytest
from helpers import TINY_SETTINGS, read_csv

import tpu_training as tt
from tpu_training.config import TrainConfig, load_settings
from tpu_training.formats.items import build_items
from tpu_training.training.planning import plan_training_job
from tpu_training.training.teacher import TeacherTargets


def write_teacher(directory, ids, vectors):
    return tt.save_embeddings(tt.Embeddings.from_arrays(vectors, ids=ids), directory)


@pytest.mark.parametrize("teacher_width", [5, 40])
def test_targets_are_joined_by_id_and_keep_the_cosines(records, tmp_path, teacher_width):
    items, random = build_items(records), np.random.default_rng(0)
    vectors, order = random.normal(size=(60, 5)) @ random.normal(size=(5, teacher_width)), random.permutation(60)
    teacher = write_teacher(tmp_path / "all", np.array(items.ids)[order], vectors[order])
    config = load_settings(TrainConfig, TINY_SETTINGS, {"teacher.embeddings": teacher})
    targets = TeacherTargets.load(config, items).compute_targets(np.arange(60).reshape(3, 20)).reshape(60, 16)
    expected = oracles.normalize_rows(vectors)
    np.testing.assert_allclose(targets @ targets.T, expected @ expected.T, atol=1e-4)
    config.teacher.embeddings = write_teacher(tmp_path / "part", items.ids[1:], vectors[1:]).path
    with pytest.raises(tt.InputError, match=f"lacks these training ids:\\s+{items.ids[0]}"):
        TeacherTargets.load(config, items)


@pytest.mark.slow
@pytest.mark.engine
def test_a_student_takes_on_its_teachers_similarities(records, embedded, tmp_path):
    classes = np.array([int(label[-1]) for label in embedded.labels])
    vectors = np.eye(9)[classes] * 0.3 + np.eye(9)[6 + classes % 2]  # Two families, which the labels do not show.
    teacher = write_teacher(tmp_path / "teacher", embedded.ids, vectors)
    settings = TINY_SETTINGS | {"teacher.embeddings": teacher, "refit_projection": False, "epochs": 8}
    student = tt.embed(tt.train(records, tmp_path / "run", **settings), records, out=tmp_path / "student")

    def correlate_with_teacher(embeddings):
        return np.corrcoef((embeddings.vectors @ embeddings.vectors.T).ravel(), (vectors @ vectors.T).ravel())[0, 1]

    assert correlate_with_teacher(student) > max(0.8, correlate_with_teacher(embedded) + 0.2)
    write_teacher(tmp_path / "teacher", embedded.ids, vectors[::-1])
    with pytest.raises(tt.InputError, match="training data"):
        tt.train(records, tmp_path / "run", **settings)


@pytest.mark.parametrize("images_per_class", [None, 2])
def test_unlabelled_images_are_sampled_where_the_teacher_has_their_vectors(photos, tmp_path, images_per_class):
    table = pd.DataFrame({"image": [f"{n:04d}.jpg" for n in range(40)], "label": [*"ab" * 10, *[""] * 20]})
    records = tt.records(table, tmp_path / "records", photos / "images")
    teacher = write_teacher(tmp_path / "teacher", table["image"][:32].tolist(), np.eye(32))
    settings = {"teacher.embeddings": teacher, "validation.share": 0, "images_per_class": images_per_class}
    job = plan_training_job(records, load_settings(TrainConfig, TINY_SETTINGS, settings))
    sampled_ids = {job.items.ids[row] for epoch in range(20) for row in job.sample_epoch(epoch)[0].ravel()}
    assert sampled_ids == set(teacher.ids) and len(job.training_digests) == 32
    assert job.class_sizes.tolist() == [10, 10]


@pytest.mark.slow
@pytest.mark.engine
def test_a_student_learns_classes_that_only_unlabelled_images_show(photos, embedded, tmp_path):
    classes = np.array([int(label[-1]) for label in embedded.labels])
    table = pd.DataFrame({"image": embedded.ids, "label": np.where(classes < 2, embedded.labels, "")})
    records, vectors = tt.records(table, tmp_path / "records", photos / "images"), np.eye(6)[classes.clip(max=3)]
    teacher = write_teacher(tmp_path / "teacher", embedded.ids, vectors)
    settings = TINY_SETTINGS | {"teacher.embeddings": teacher, "refit_projection": False, "epochs": 8}
    run = tt.train(records, tmp_path / "run", **settings)
    student = tt.embed(run, table, out=tmp_path / "student", images=photos / "images")
    is_unlabelled = classes >= 2
    cosines = [(each[is_unlabelled] @ each[is_unlabelled].T).ravel() for each in (student.vectors, vectors)]
    assert student.ids == embedded.ids and student.trained[is_unlabelled].all()
    assert np.corrcoef(*cosines)[0, 1] > 0.8
    assert max(row.get("loss", 0) for row in run.history) < 200


@pytest.mark.slow
def test_adapt_trains_on_its_own_groups_and_resumes(run, photos, tmp_path):
    unlabelled = tt.records(photos / "images", tmp_path / "records")
    settings = TINY_SETTINGS | {"weights": run, "epochs": 1, "validation.share": 0}
    assert not tt.adapt(unlabelled, tmp_path / "out", **settings, time_limit_hours=1e-9).finished
    result = tt.adapt(unlabelled, tmp_path / "out", **settings)
    assert result.finished and result.path == str(tmp_path / "out/round-2/run") and "Round 2: " in repr(result)
    clusters = [row[1] for row in read_csv(tmp_path / "out/round-2/clusters.csv")[1:]]
    assert len(result.run.load_training_digests()) == sum(clusters.count(each) > 1 for each in clusters) > 40
    assert tt.adapt(unlabelled, tmp_path / "out", **settings).run.manifest.weights == result.run.manifest.weights
