"""What earlier releases stored keeps its meaning, and is used again."""

import copy
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from gallery_helpers import read_labels, update_sheet
from helpers import TINY_SETTINGS, read_csv

import tpu_training
from tfrecords_tools.records.reader import Records
from tpu_training import config
from tpu_training.formats import migrations
from tpu_training.formats.embeddings import read_embeddings_manifest

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize(
    ("kind", "run"), [(config.TrainConfig, "model-ea2142e6"), (config.FuseConfig, "fusion-cb79d1ed")]
)
def test_version_1s_defaults_are_still_known(kind, run):
    """If this fails, a new setting or default is missing from migrations.py."""
    recipe = config.read_yaml(STORED / "v1/pipeline/data/recipe.yaml")
    stored = json.loads((STORED / "v1/pipeline/job/runs" / run / "run.json").read_text())["config"]
    expected = {
        key: value for key, value in config.flatten_settings(stored).items() if key not in config.OPERATIONAL_KEYS
    }
    given = recipe["train" if kind is config.TrainConfig else "fuse"]
    assert migrations.get_result_affecting_settings(migrations.load_versioned_settings(1, kind, given)) == expected


@pytest.mark.engine
def test_a_version_1_pipeline_is_reused_after_a_move(tmp_path, capsys):
    shutil.copytree(STORED / "v1/pipeline", tmp_path, dirs_exist_ok=True)
    job, earlier = tmp_path / "job", STORED / "v1/pipeline/job"
    outcome = tpu_training.pipeline(tmp_path / "data/recipe.yaml", job, data=tmp_path / "data")
    assert "Training" not in capsys.readouterr().err
    assert sorted(os.listdir(job / "runs")) == sorted(os.listdir(earlier / "runs"))
    assert read_csv(outcome.submission) == read_csv(earlier / "submission.csv")
    assert tpu_training.Embeddings.open(job / "joined/train").columns["encounter"][2] == "day1"
    job.rename(tmp_path / "moved")
    for directory in (tmp_path / "moved", tmp_path / "moved/runs/model-ea2142e6"):
        assert "data:image/jpeg" in Path(tpu_training.report(directory)).read_text()


@pytest.mark.engine
def test_a_version_1_run_keeps_its_split_and_hides_its_easy_score(tmp_path):
    stored = STORED / "v1"
    embeddings = tpu_training.embed(stored / "run", Records.open(stored / "records"), out=tmp_path)
    assert embeddings.get_split_names() == tpu_training.Embeddings.open(stored / "embeddings").get_split_names()
    assert "mAP" not in repr(tpu_training.Run.open(stored / "run"))


@pytest.mark.engine
@pytest.mark.slow
@pytest.mark.jax_too
def test_an_unfinished_version_1_run_resumes_with_its_own_split_and_defaults(records, tmp_path):
    settings = {key: value for key, value in TINY_SETTINGS.items() if key != "validation.share"}
    run = tpu_training.train(
        records, tmp_path, **settings, validation={"share": 0.03, "fold": 0}, time_limit_hours=1e-9
    )
    held_out = records.items["id"][:2].tolist()
    (tmp_path / "validation.json").write_text(json.dumps(held_out))
    (tmp_path / "images.npy").unlink()
    run.update_manifest(format_version=1, validation=None)
    resumed = tpu_training.train(records, tmp_path, **settings)
    assert (
        resumed.finished
        and resumed.held_out() == held_out
        and np.sum(~resumed.load_training_digests()["is_trained"]) == 2
    )


@pytest.mark.engine
def test_what_format_version_2_stored_still_opens(tmp_path):
    shutil.copytree(STORED / "v2", tmp_path / "v2")
    earlier = tpu_training.Embeddings.open(tmp_path / "v2/embeddings")
    again = tpu_training.embed(tmp_path / "v2/run", STORED / "v1/records", out=tmp_path / "again", local=True)
    assert (again.ids, again.labels, again.model) == (earlier.ids, earlier.labels, earlier.model)
    assert again.get_split_names() == earlier.get_split_names() and (again.signatures == earlier.signatures).all()
    np.testing.assert_allclose(again.vectors, earlier.vectors, atol=1e-3)
    for now, before in zip(again.local_features, earlier.local_features, strict=True):
        # Today's patches are those of the foreground, so each must be among the stored ones.
        current, stored = (np.unpackbits(each[:8000].reshape(160, 50), axis=1) for each in (now, before))
        differing_bits = (current[current.any(axis=1), None] != stored).sum(axis=2).min(axis=1)
        assert len(differing_bits) and differing_bits.mean() < 0.02 * 384
    assert "patches only" in tpu_training.search(again, earlier, tmp_path / "out.csv").reason
    assert "undid: renamed" in repr(tpu_training.gallery("undo", tmp_path / "v2/gallery"))
    gallery = tpu_training.Embeddings.open(tmp_path / "v2/gallery")
    assert gallery.labels == ["Old Tom"] and gallery.files["path"].tolist() == [b"/stored/photos/a.jpg"]


@pytest.fixture
def catalogue(tmp_path):
    """Version 2's gallery after a confirmation, a merge, a removal and a rename; a season; and its unedited sheet."""
    shutil.copytree(STORED / "v2", tmp_path, dirs_exist_ok=True)
    directory = tmp_path / "catalogue"
    update_sheet(directory / "answers.csv", embeddings=[directory / "season"] * 4)
    return directory


def test_a_version_2_gallery_migrates_with_its_undo_states(catalogue):
    directory, run = catalogue / "gallery", catalogue.parent / "run"
    latest = tpu_training.Embeddings.open(directory)
    manifests = [
        read_embeddings_manifest(directory, f"{step['prefix']}embeddings.json") for step in latest.manifest.undo
    ]
    expected_states = [
        copy.deepcopy(each)
        for each in (*(tpu_training.Embeddings.from_manifest(directory, m) for m in manifests), latest)
    ]
    assert len(tpu_training.gallery("history", directory).rows) == 5 and not (directory / "log").exists()
    with pytest.raises(tpu_training.InputError, match="is a gallery"):
        tpu_training.embed(run, catalogue / "images", out=directory)

    change = tpu_training.gallery("add", directory, catalogue / "images", run=run).change
    assert change == "added 0 images; 6 were there already; 2 stay removed" and not list(directory.glob("undo-*"))
    for name in ("images", "may"):
        shutil.rmtree(catalogue / name)
    for expected in reversed(expected_states):
        tpu_training.gallery("undo", directory)
        actual = tpu_training.Embeddings.open(directory)
        assert (actual.ids, actual.labels, actual.model) == (expected.ids, expected.labels, expected.model)
        assert (actual.vectors == expected.vectors).all() and (actual.signatures == expected.signatures).all()
        assert len(tpu_training.records(directory, catalogue / "records")) == len(expected)


def test_a_version_2_gallery_of_crops_gets_exact_keys(catalogue):
    directory, boxes = catalogue / "boxed-gallery", catalogue / "frames/boxes.csv"
    before = copy.deepcopy(tpu_training.Embeddings.open(directory))
    (catalogue / "frames/one.png").rename(catalogue / "one.png")
    tpu_training.gallery("rename", directory, "Ada", "Eve")
    assert (tpu_training.Embeddings.open(directory).local_features == before.local_features).all()
    (catalogue / "one.png").rename(catalogue / "frames/one.png")
    assert "added 0" in tpu_training.gallery("add", directory, boxes, boxes={"body": boxes}).change
    tpu_training.gallery("refresh", directory, catalogue.parent / "run")
    after = tpu_training.Embeddings.open(directory)
    assert [key.partition("@")[2] for key in after.get_keys()] == ["0_0_48_40", "48_0_96_40", "12_10_36_30"]
    np.testing.assert_allclose(after.vectors, before.vectors, atol=1e-3)


def test_a_version_2_sheet_is_confirmed_only_against_its_own_season(catalogue):
    directory, sheet = catalogue / "gallery", catalogue / "answers.csv"
    shutil.copytree(directory, catalogue / "second")
    tpu_training.gallery("confirm", directory, sheet, reviewed=True)
    assert list(read_labels(directory).items())[-2:] == [("IMG_1.jpg", "Ada"), ("IMG_3.jpg", "Dot")]
    # Version 2 replaced a season without a trace, and the sheet was edited afterwards.
    np.save(catalogue / "season/vectors.npy", np.load(catalogue / "season/vectors.npy")[[0, 1, 2, 2]])
    with pytest.raises(tpu_training.InputError, match="may have been embedded again"):
        tpu_training.gallery("confirm", catalogue / "second", update_sheet(sheet, reviewed="xxxx"))


def test_a_version_1_gallery_finds_its_images_by_their_vectors(tmp_path):
    directory, run, records = tmp_path / "gallery", STORED / "v1/run", STORED / "v1/records"
    expected = tpu_training.Embeddings.open(STORED / "v1/embeddings")
    tpu_training.Gallery(run, expected).save(directory)
    with pytest.raises(tpu_training.InputError, match="gallery add"):
        tpu_training.gallery("refresh", directory, run)
    assert "added 0" in tpu_training.gallery("add", directory, records).change
    tpu_training.gallery("refresh", directory, run)
    actual = tpu_training.Embeddings.open(directory)
    assert (actual.ids, actual.labels) == (expected.ids, expected.labels)
    np.testing.assert_allclose(actual.vectors, expected.vectors, atol=1e-3)
