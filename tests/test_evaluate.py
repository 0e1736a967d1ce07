import json

import numpy as np
import oracles
import pytest
from helpers import make_burst_vectors, run_cli, write_csv, write_external_embeddings
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tpu_training
from tfrecords_tools.common.errors import InputError
from tpu_training.evaluation import metrics
from tpu_training.search import exact


def make_catalogue_vectors(seed=0, count=300, classes=40, frames=1):
    random = np.random.default_rng(seed)
    return make_burst_vectors(
        random, random.normal(size=(classes, 24)), random.integers(classes, size=count), frames, 1.2
    )


@settings(max_examples=25)
@given(st.integers(0, 999), st.integers(5, 250), st.integers(2, 60), st.sampled_from([3, 30, 999]), st.booleans())
def test_scores_equal_the_dense_oracle(tmp_path_factory, seed, count, classes, group_count, is_self_search):
    directory = tmp_path_factory.getbasetemp()
    vectors, labels, _ = make_catalogue_vectors(seed, count + 20, classes)
    groups = np.random.default_rng(seed).integers(group_count, size=count + 20)
    sides = [[part[rows] for part in (vectors, labels, groups)] for rows in (slice(20), slice(20, None))]
    sides = [sides[1]] * 2 if is_self_search else sides
    assume(len(set(sides[1][2])) > 1)
    assume(((sides[0][1][:, None] == sides[1][1]) & (sides[0][2][:, None] != sides[1][2])).any())
    query, gallery = (
        write_external_embeddings(directory / name, *side[:2], trip=side[2])
        for name, side in zip("qg", sides, strict=True)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exact, "MAX_PAIRS_PER_BATCH", 20_000)
        patch.setattr(metrics, "MAX_RESAMPLE_COUNT", 20)
        evaluation = tpu_training.evaluate(query, None if is_self_search else gallery, group="Trip", threshold=0.5)
    expected, queries = oracles.evaluate_retrieval(*sides[0], *sides[1], 0.5)
    # Two images that find each other tie in confidence, and rounding then decides their order.
    assert evaluation.scores == pytest.approx(expected, abs=1e-9 + 0.01 * is_self_search)
    assert evaluation.scores["map@100"] == pytest.approx(expected["map@100"])
    assert (evaluation.queries, evaluation.gallery) == (queries, count)


@pytest.mark.parametrize("has_column", [True, False])
def test_bursts_under_random_labels_score_at_chance(tmp_path, has_column):
    vectors, _, encounters = make_catalogue_vectors(count=200, classes=1000, frames=5)
    evaluation = tpu_training.evaluate(
        write_external_embeddings(
            tmp_path, vectors, encounters % 50, **({"encounter": encounters} if has_column else {})
        )
    )
    assert evaluation.scores["top1"] < 0.05 and evaluation.intervals["map@100"][1] < 0.06
    assert tpu_training.evaluate(tmp_path, group="none").scores["top1"] == 1


def test_tight_classes_are_not_taken_for_bursts(tmp_path):
    random = np.random.default_rng(0)
    vectors, labels, _ = make_burst_vectors(random, random.normal(size=(20, 8)), np.arange(200) % 20, encounter_std=0.1)
    assert tpu_training.evaluate(write_external_embeddings(tmp_path, vectors, labels)).queries == 200


def test_intervals_follow_individuals_not_images(tmp_path):
    widths = []
    for frames in (1, 10):
        vectors, labels, encounters = make_catalogue_vectors(frames=frames)
        evaluation = tpu_training.evaluate(write_external_embeddings(tmp_path, vectors, labels, encounter=encounters))
        assert all(low <= evaluation.scores[name] <= high for name, (low, high) in evaluation.intervals.items())
        widths.append(np.ptp(evaluation.intervals["top1"]))
    assert widths[1] > 0.7 * widths[0] > 0.05


@pytest.mark.parametrize("spelling", ["{}-06-01", "{}:06:01 12:00:00", "{}/6/1", "{}"])
def test_later_images_search_earlier_ones(tmp_path, spelling):
    vectors, labels, rows = make_catalogue_vectors()
    years = 2020 + rows % 4
    write_external_embeddings(tmp_path, vectors, labels, date=[spelling.format(year) for year in years])
    for since, first_year in ((None, 2022), ("2023-01-01", 2023)):
        sides = [part[side] for side in (years >= first_year, years < first_year) for part in (vectors, labels, rows)]
        evaluation = tpu_training.evaluate(tmp_path, time="date", since=since)
        assert evaluation.scores["map@100"] == pytest.approx(oracles.evaluate_retrieval(*sides)[0]["map@100"])


def test_an_ambiguous_date_is_rejected(tmp_path):
    with pytest.raises(InputError, match="'01/02/2024' is not a date, or its day and month could be either way"):
        tpu_training.evaluate(
            write_external_embeddings(tmp_path, np.eye(2), "aa", date=["01/02/2024"] * 2), time="date"
        )


def test_a_breakdown_and_the_worst_classes_on_the_command_line(tmp_path):
    vectors, labels, rows = make_catalogue_vectors(classes=100)
    write_external_embeddings(tmp_path, vectors, labels, species=labels % 2)
    evaluation = json.loads(run_cli("evaluate", tmp_path, "--by", "Species", "--json").stdout)
    odd = labels % 2 == 1
    expected, count = oracles.evaluate_retrieval(vectors[odd], labels[odd], rows[odd], vectors, labels, rows)
    assert evaluation["by"]["species"]["1"] == pytest.approx(
        {name: expected[name] for name in ("map@100", "top1", "top5")} | {"queries": count}
    )
    assert max(row["map@100"] for row in evaluation["worst_classes"].values()) < evaluation["map@100"]
    assert 0 < evaluation["open_set"] < 1 and "Worst classes" in run_cli("evaluate", tmp_path).stdout


@pytest.mark.parametrize("rerank", ["auto", "soft-label", "label-term"])
@pytest.mark.parametrize("train_ids", ["same", "other"])
def test_no_image_votes_for_itself(tmp_path, rerank, train_ids):
    vectors, labels = np.random.default_rng(0).normal(size=(400, 32)), np.arange(400) % 20
    both = write_external_embeddings(tmp_path / "e", vectors, labels)
    train = (
        both if train_ids == "same" else write_external_embeddings(tmp_path / "copy", vectors[::-1] * 2, labels[::-1])
    )
    scores = tpu_training.search(both, both, tmp_path / "out.csv", train, rerank=rerank).scores
    assert scores[rerank] < scores["none"] + 0.01 < 0.04


def test_labels_still_help_where_the_queries_are_labelled_too(tmp_path):
    vectors, views, _ = make_burst_vectors(
        np.random.default_rng(0), np.eye(40), np.arange(400) % 40, encounter_std=0.09, frame_std=0
    )
    both = write_external_embeddings(tmp_path / "e", vectors, views // 4)
    scores = tpu_training.search(both, both, tmp_path / "out.csv", both, rerank="soft-label").scores
    assert scores["none"] < 0.5 and scores["soft-label"] > 0.95


def test_a_copy_is_no_match(tmp_path):
    vectors, labels = np.random.default_rng(0).normal(size=(200, 32)), np.arange(200) % 50
    query, index = (write_external_embeddings(tmp_path / name, vectors, labels) for name in "qi")
    assert tpu_training.search(query, index, tmp_path / "a.csv").scores["none"] < 0.06
    assert tpu_training.identify(query, index, tmp_path / "b.csv", 0.0).score < 0.06
    assert tpu_training.evaluate(query, index).scores["top1"] < 0.06


def test_search_also_scores_across_encounters(tmp_path):
    vectors, labels, encounters = make_catalogue_vectors(frames=3)
    both = write_external_embeddings(tmp_path / "e", vectors, labels, encounter=encounters)
    expected = tpu_training.evaluate(both).scores["map@100"]
    assert f"{expected:.4f}" in repr(tpu_training.search(both, both, tmp_path / "out.csv", rerank="none"))


def test_sides_that_share_no_label_get_no_score(tmp_path):
    query, gallery = (
        write_external_embeddings(tmp_path / "q", np.eye(2), ["day1", "day2"]),
        write_external_embeddings(tmp_path / "g", [[1, 1], [1, 2]], "ab"),
    )
    identification, retrieval = (
        tpu_training.identify(query, gallery, tmp_path / "a.csv", 0.9),
        tpu_training.search(query, gallery, tmp_path / "b.csv"),
    )
    assert identification.score is None and retrieval.scores == {}
    assert all("share no label" in repr(result) for result in (identification, retrieval))
    with pytest.raises(InputError, match="share no label"):
        tpu_training.evaluate(query, gallery)
    for submission, header in ((identification, ["image", "label"]), (retrieval, ["id", "images"])):
        with pytest.raises(InputError, match="no true answer"):
            tpu_training.score(
                submission, write_csv(tmp_path / "c.csv", header, [("q0", "x"), ("q1", "new_individual")])
            )
