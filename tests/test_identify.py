import numpy as np
import oracles
import pytest
from helpers import make_burst_vectors, read_csv, write_csv, write_external_embeddings
from hypothesis import given
from hypothesis import strategies as st

import tpu_training
from tfrecords_tools.common.errors import InputError
from tpu_training.formats import embeddings_writer
from tpu_training.formats.items import Items
from tpu_training.identification.candidates import NEW_INDIVIDUAL_CODE
from tpu_training.identification.decision import decide_answers
from tpu_training.identification.matching import IdentityMatcher


@given(st.integers(0, 999), st.integers(1, 130), st.integers(1, 30), st.floats(-1, 1), st.sampled_from([0, 0.5]))
def test_predictions_equal_the_oracle(tmp_path_factory, seed, count, classes, threshold, centre_weight):
    random, directory = np.random.default_rng(seed), tmp_path_factory.getbasetemp()
    queries, gallery, labels = (
        random.normal(size=(3, 5)),
        random.normal(size=(count, 5)),
        [f"0{n}" for n in random.integers(classes, size=count)],
    )
    result = tpu_training.identify(
        write_external_embeddings(directory / "q", queries),
        write_external_embeddings(directory / "g", gallery, labels),
        directory / "out.csv",
        threshold,
        centre_weight=centre_weight,
    )
    expected = [
        [f"q{n}", " ".join(oracles.identify_query(query, gallery, labels, threshold, centre_weight))]
        for n, query in enumerate(queries)
    ]
    assert read_csv(result) == [["image", "predictions"], *expected]


@pytest.fixture
def whales(tmp_path):
    """Queries, of which a fifth are new, and a gallery."""
    random = np.random.default_rng(0)
    centres = random.normal(size=(250, 48))
    sets = {"q": np.arange(250), "g": np.repeat(np.arange(200), 4)}
    return [
        write_external_embeddings(tmp_path / name, centres[who] + 0.8 * random.normal(size=(len(who), 48)), who)
        for name, who in sets.items()
    ]


def test_the_tuned_threshold_is_nearly_the_best(whales, tmp_path):
    tuned = tpu_training.identify(*whales, tmp_path / "out.csv")
    others = [
        tpu_training.identify(*whales, tmp_path / "other.csv", threshold).score for threshold in np.linspace(0, 1, 21)
    ]
    assert tuned.score > max(others) - 0.015 > others[0]
    solution = write_csv(
        tmp_path / "truth.csv",
        ["image", "individual_id"],
        [(f"q{n}", n if n < 200 else "new_individual") for n in range(250)],
    )
    assert tpu_training.score(tuned, solution).as_dict()["map@5"] == pytest.approx(tuned.score)


def make_open_set_split(seed, frames, spread, singletons, trained_spread=None, has_column=False):
    """A gallery of 300 individuals, and queries of which a sixth are new."""
    random = np.random.default_rng(seed)
    centres = random.normal(size=(1300, 64)) + 0.5 * random.normal(size=64)
    sightings = np.where(random.random(300) < singletons, 1, random.integers(2, 7, size=300))
    who = np.repeat(np.arange(300), sightings)
    is_trained = random.random(len(who)) < (0.85 if trained_spread else 0)
    spreads = np.where(is_trained, trained_spread or 0, spread * random.uniform(0.7, 1.3, len(who)))
    vectors, labels, encounters = make_burst_vectors(random, centres, who, frames, spreads[:, None])
    trained = is_trained[encounters]
    columns = {"encounter": list(map(str, encounters))} if has_column else {}
    items = Items(
        [f"g{n}" for n in range(len(labels))], list(map(str, labels)), ~trained & trained.any(), trained, columns
    )
    asked = np.r_[random.choice(who, 1000), 300 + np.arange(200)]
    return (
        items,
        vectors,
        make_burst_vectors(random, centres, asked, 1, spread * random.uniform(0.7, 1.3, (1200, 1)))[:2],
    )


@pytest.mark.parametrize("spread", [0.6, 1.0, 1.3])
@pytest.mark.parametrize(
    "kind",
    [
        {"frames": 6, "singletons": 0.2},
        {"frames": 6, "singletons": 0.2, "has_column": True},
        {"frames": 1, "singletons": 0.7},
        {"frames": 1, "singletons": 0.3, "trained_spread": 0.3},
        {"frames": 4, "singletons": 0.5, "trained_spread": 0.5, "has_column": True},
    ],
    ids=str,
)
def test_the_threshold_holds_with_bursts_singletons_and_trained_images(tmp_path, kind, spread):
    items, vectors, (queries, who) = make_open_set_split(0, spread=spread, **kind)
    gallery = embeddings_writer.write_embeddings(tmp_path / "g", items, [vectors])
    tuned = tpu_training.identify(
        write_external_embeddings(tmp_path / "q", queries, who), gallery, tmp_path / "out.csv"
    )
    candidates = IdentityMatcher().find_candidates(tuned.query, gallery, np.array(items.labels, int))
    truth = np.where(who < 300, who, NEW_INDIVIDUAL_CODE)
    by_threshold = (decide_answers(candidates, None, threshold=each) for each in np.linspace(0, 1, 101))
    assert tuned.score > max(each.compute_reciprocal_ranks(truth).mean() for each in by_threshold) - 0.01


def test_too_little_to_tune_on_is_said(tmp_path):
    random = np.random.default_rng(0)
    singles = write_external_embeddings(tmp_path / "singles", random.normal(size=(30, 16)), range(30))
    pair = write_external_embeddings(tmp_path / "pair", random.normal(size=(2, 16)), "ab")
    with pytest.raises(InputError, match=r"too little to tune.*--threshold"):
        tpu_training.identify(singles, pair, tmp_path / "out.csv")
    few = write_external_embeddings(tmp_path / "few", random.normal(size=(8, 16)), "aabbccdd")
    assert "too little to tune on: 8 encounters" in tpu_training.identify(singles, few, tmp_path / "out.csv").reason


def test_a_much_photographed_individual_leaves_room_for_others(tmp_path):
    random = np.random.default_rng(0)
    vectors = np.r_[1 + 0.1 * random.normal(size=(900, 8)), random.normal(size=(5, 8))]
    gallery = write_external_embeddings(tmp_path / "g", vectors, ["star"] * 900 + list("abcde"))
    result = tpu_training.identify(
        write_external_embeddings(tmp_path / "q", np.ones((1, 8))), gallery, tmp_path / "o.csv", -1
    )
    assert len(set(result.predictions[0]) - {"new_individual"}) == 5


def test_tables_and_images_show_the_prediction(whales, tmp_path):
    result = tpu_training.identify(*whales, tmp_path / "out.csv", new_share=0.2)
    firsts = result.to_dataframe().query("rank == 1")
    assert firsts["answer"].tolist() == [labels[0] for labels in result.predictions] and firsts["is_new"].sum() == 50
    assert result.show(queries=250, matches=1).count("→ new_individual") == 50


@pytest.mark.parametrize("share", [0, 0.2, 1])
def test_a_threshold_by_share(whales, tmp_path, share):
    result = tpu_training.identify(*whales, tmp_path / "out.csv", new_share=share)
    assert sum(labels[0] == "new_individual" for labels in result.predictions) == 250 * share


def test_confident_predictions_are_right(whales, tmp_path):
    tpu_training.identify(*whales, tmp_path / "out.csv", confident=tmp_path / "sure.csv", confident_share=0.4)
    rows = read_csv(tmp_path / "sure.csv")[1:]
    assert len(rows) == 100 and all(id_ == f"q{label}" for id_, label in rows)


def test_a_space_is_escaped_in_a_submission_alone(tmp_path):
    gallery = write_external_embeddings(tmp_path / "g", np.eye(2), ["Old Tom", "b"], ["a (2).jpg", "b.jpg"])
    result = tpu_training.identify(gallery, gallery, tmp_path / "out.csv", 0.5)
    assert result.predictions[0][0] == "Old Tom" and read_csv(result)[1] == ["a (2).jpg", "Old%20Tom new_individual b"]
    assert tpu_training.score(result, gallery / "items.csv").value == 1


@given(st.permutations("abcdefg"), st.sampled_from("abcdefg"))
def test_map_at_5(tmp_path_factory, ranked, truth):
    directory = tmp_path_factory.getbasetemp()
    submission = write_csv(directory / "a.csv", ["image", "predictions"], [("x", " ".join(ranked))])
    expected = sum(1 / rank for rank in range(1, 6) if ranked[rank - 1] == truth)
    assert (
        tpu_training.score(submission, write_csv(directory / "b.csv", ["image", "label"], [("x", truth)])).value
        == expected
    )


def test_balancing(tmp_path):
    cases = [
        *[("crowded often", "crowded often")] * 10,
        *[("crowded rare z", "rare crowded z")] * 2,  # First in 11 other rows; counts do not change with a swap.
        *[("often lone", "often lone")] * 11,  # First in only 10 others.
        ("new_individual lone", "lone new_individual"),
        ("new_individual often", "new_individual often"),
        ("solo", "solo"),
    ]
    submission = write_csv(
        tmp_path / "in.csv", ["image", "predictions"], [(n, before) for n, (before, _) in enumerate(cases)]
    )
    assert [row[1] for row in read_csv(tpu_training.balance(submission, tmp_path / "out.csv"))[1:]] == [
        after for _, after in cases
    ]
    write_csv(submission, ["image", "predictions"], [(n, "crowded new_individual") for n in range(20)])
    assert tpu_training.balance(submission, tmp_path / "out.csv").swapped == 0
