"""The published recipes, scaled down by overrides, on files laid out as the competitions lay them out."""

import os

import numpy as np
import pytest
from helpers import TINY_SETTINGS, make_image, read_csv, write_csv

import tpu_training

pytestmark = pytest.mark.slow
SMALL = {**TINY_SETTINGS, "epochs": 2, "accum_steps": 1, "validation.share": 0.25}


def write_landmark_dataset(directory):
    ids = {}
    for part, (name, count) in enumerate({"train": 48, "index": 24, "test": 8}.items()):
        ids[name] = [f"{(100 * part + n) * 0x9E3779B97F4A7C15 % 2**64:016x}" for n in range(count)]
        for n, id_ in enumerate(ids[name]):
            directory.joinpath(name, *id_[:3]).mkdir(parents=True, exist_ok=True)
            make_image(n % 4, 100 * part + n).save(directory.joinpath(name, *id_[:3], f"{id_}.jpg"))
    write_csv(
        directory / "train.csv",
        ["id", "url", "landmark_id"],
        [(id_, "https://example.org/a,b.jpg", n % 4) for n, id_ in enumerate(ids["train"])],
    )
    rows = [
        (id_, " ".join(ids["index"][n % 4 :: 4]), ("Public", "Private")[n % 2])
        for n, id_ in enumerate(ids["test"][:-1])
    ]
    write_csv(directory / "solution.csv", ["id", "images", "Usage"], [*rows, (ids["test"][-1], "None", "Ignored")])
    return ids


def test_landmark(tmp_path):
    ids, out = write_landmark_dataset(tmp_path), tmp_path / "out"
    settings = {**SMALL, "data": tmp_path, "solution": "solution.csv"}
    outcome = tpu_training.pipeline("landmark", out, **settings)
    header, *rows = read_csv(outcome.submission)
    assert header == ["id", "images"] and sorted(row[0] for row in rows) == sorted(ids["test"])
    assert all(sorted(row[1].split()) == sorted(ids["index"]) for row in rows)
    assert tpu_training.score(outcome.submission, tmp_path / "solution.csv").value > 0.7
    assert tpu_training.Embeddings.open(out / "joined/query").vectors.shape == (8, 5 * 16)

    def list_rewritten_outputs(**changes):
        def get_modification_times():
            return {
                (path.relative_to(out), path.stat().st_mtime_ns)
                for name in ("vectors.npy", "run.json", "submission.csv")
                for path in out.rglob(name)
            }

        before = get_modification_times()
        tpu_training.pipeline("landmark", out, **settings, **changes)
        return sorted(str(path) for path, _ in get_modification_times() - before)

    assert list_rewritten_outputs() == []
    assert list_rewritten_outputs(search={"k": 5}) == ["submission.csv"]
    make_image(0, 999).save(tmp_path.joinpath("test", *ids["test"][0][:3], f"{ids['test'][0]}.jpg"))
    fewer = {"models": dict.fromkeys(["b6", "v2-s", "v2-m", "v2-xl"])}
    assert list_rewritten_outputs(**fewer) == ["embeddings/b4/query/vectors.npy", "submission.csv"]
    assert len(list_rewritten_outputs(**fewer, seed=1)) == 5 and len(os.listdir(out / "runs")) == 6


def test_an_ensemble_extracts_local_features_once(tmp_path):
    write_landmark_dataset(tmp_path)
    settings = {**SMALL, "epochs": 1, "data": tmp_path, "models": dict.fromkeys(["v2-s", "v2-m", "v2-xl"])}
    tpu_training.pipeline("landmark", tmp_path / "out", **settings, embed={"local": True})
    has_local_features = {
        name: tpu_training.Embeddings.open(tmp_path / "out" / name / "query").local_features is not None
        for name in ("embeddings/b4", "embeddings/b6", "joined")
    }
    assert has_local_features == {"embeddings/b4": True, "embeddings/b6": False, "joined": True}


@pytest.mark.parametrize(
    "extra",
    [
        {},
        {
            "models": dict.fromkeys(
                ["b6-backfin", "b6-fullbody", "b7-mix", "b7-fullbody", "b7-whole", "nfnet-mix", "nfnet-fullbody"]
            ),
            "fuse": None,
            "identify.pseudo_share": 0.5,
        },
    ],
    ids=["published", "pseudo labels"],
)
def test_happywhale(tmp_path, extra):
    for name, count in {"train": 64, "test": 10}.items():
        (tmp_path / f"{name}_images").mkdir()
        images = [f"{name[1]}{n:013x}.jpg" for n in range(count)]
        for n, image in enumerate(images):
            make_image(n % 16, n + count).save(tmp_path / f"{name}_images" / image)
        write_csv(
            tmp_path / f"backfin_{name}.csv",
            ["filename", "x", "y", "w", "h"],
            [(image, 4, 4, 36, 30) for image in images[1:]],
        )
        write_csv(
            tmp_path / f"fullbody_{name}.csv",
            ["image", "bbox", "conf"],
            [(image, "[[0  2  46  38]]", "[0.83]") for image in images],
        )
        if name == "train":
            write_csv(
                tmp_path / "train.csv",
                ["image", "species", "individual_id"],
                [(image, "orca", f"{n % 16:012d}") for n, image in enumerate(images)],
            )
    write_csv(
        tmp_path / "sample_submission.csv",
        ["image", "predictions"],
        [(image, "a b c d new_individual") for image in images],
    )
    settings = {**SMALL, "data": tmp_path, "fuse": {"epochs": 3, "batch_size": 16, "embedding_size": 32}, **extra}
    header, *rows = read_csv(tpu_training.pipeline("happywhale", tmp_path / "out", **settings).submission)
    assert header == ["image", "predictions"] and [row[0] for row in rows] == images
    labels = {"new_individual", *(f"{n:012d}" for n in range(16))}
    assert all(len(set(row[1].split()) & labels) == 5 for row in rows)
    assert sum(f"{n:012d}" in row[1].split()[:2] for n, row in enumerate(rows)) >= 6
    assert len(os.listdir(tmp_path / "out/runs")) == (2 if extra else 9)
    assert (
        len(
            tpu_training.Embeddings.open(
                tmp_path / "out" / ("embeddings/b6-mix-pseudo/train" if extra else "joined/train")
            )
        )
        == 64
    )


@pytest.mark.parametrize("is_second_correct", [False, True])
def test_balancing_is_applied_only_where_held_out_images_gain(is_second_correct):
    from tpu_training.pipelines.step_validation import validate_balancing

    labelled = tpu_training.Embeddings.from_arrays(np.eye(60), np.arange(60) % 30)
    labelled.held_out[30:] = True

    def predict_labels(queries, gallery):
        assert queries.held_out.all() and not set(queries.ids) & set(gallery.ids)
        return [["new_individual", label] for label in queries.labels]

    if not is_second_correct:
        labelled.labels[30:] = [f"unseen {number}" for number in range(30)]
    verdict = validate_balancing(labelled, predict_labels)
    assert verdict.is_applied == is_second_correct
    assert ("0.5000 to 1.0000" if is_second_correct else "1.0000 to 0.5000") in verdict.summary


def test_balancing_is_validated_with_the_default_decision_rule():
    from tpu_training.pipelines.step_validation import validate_balancing

    random, labels = np.random.default_rng(0), np.arange(300) % 100
    vectors = random.normal(size=(100, 32))[labels] + random.normal(size=(300, 32))
    labelled = tpu_training.Embeddings.from_arrays(vectors, labels)
    labelled.trained[:200], labelled.held_out[200:] = True, True
    verdict = validate_balancing(labelled, lambda *sides: tpu_training.identify(*sides).predictions)
    assert "the MAP@5 of 100 held-out images" in verdict.summary
