import json
import re

import numpy as np
import pytest
from helpers import (
    compute_calibration_error,
    make_burst_vectors,
    read_csv,
    run_cli,
    write_csv,
    write_external_embeddings,
)
from hypothesis import given
from hypothesis import strategies as st

import tpu_training
from tfrecords_tools.common.errors import InputError
from tpu_training.data.vectors import l2_normalize
from tpu_training.formats import embeddings_writer
from tpu_training.formats.items import Items
from tpu_training.identification.matching import IdentityMatcher
from tpu_training.identification.probes import build_probes
from tpu_training.identification.season import BIN_COUNT, UNREVIEWED_BIN, DifficultyGrid, SeasonPosterior
from tpu_training.identification.significance import NullDistribution
from tpu_training.search import per_label

CENTRES, NEW = np.random.default_rng(7).normal(size=(1000, 48)), "new_individual"


def write_season(directory, new_share, query_std=0.9, gallery_std=0.9, encounter_count=3, query_count=500):
    """Returns the queries, a gallery of 200 individuals, and the correct answers."""
    random = np.random.default_rng(0)
    vectors, labels, _ = make_burst_vectors(random, CENTRES, np.repeat(np.arange(200), encounter_count), 1, gallery_std)
    gallery = write_external_embeddings(directory / "g", vectors, labels)
    who = random.permutation(
        np.where(
            np.arange(query_count) < new_share * query_count, 200 + np.arange(query_count), np.arange(query_count) % 200
        )
    )
    queries = write_external_embeddings(directory / "q", make_burst_vectors(random, CENTRES, who, 1, query_std)[0], who)
    return queries, gallery, np.where(who < 200, who.astype(str), NEW)


def read_sheet(path):
    header, *rows = read_csv(path)
    return dict(zip(header, map(list, zip(*rows, strict=True)), strict=True))


def read_cases(page):
    return json.loads(re.search(r'id="data">(.*?)</script>', page.read_text())[1])["cases"]


@pytest.mark.parametrize("options", [{}, {"new_share": 0.3}, {"threshold": 0.5}], ids=str)
def test_every_output_gives_the_same_answers(tmp_path, options):
    queries, gallery, _ = write_season(tmp_path, 0.5, query_std=1.3)
    outputs = {"out": tmp_path / "out.csv", "sheet": tmp_path / "sheet.csv", "review": tmp_path / "page.html"}
    result, sheet = tpu_training.identify(queries, gallery, **outputs, **options), read_sheet(outputs["sheet"])
    suggestions = {case["photos"][0]: case["suggestion"] or NEW for case in read_cases(outputs["review"])}
    assert [row[1].split()[0] for row in read_csv(outputs["out"])[1:]] == sheet["answer"] == result.answers
    assert [suggestions[row] for row in range(500)] == result.answers
    assert f"{result.answers.count(NEW) / 500:.1%} called new" in repr(result)
    assert tpu_training.identify(queries, gallery, tmp_path / "alone.csv", **options).predictions == result.predictions
    probabilities = np.array([sheet[f"probability_{rank}"] for rank in range(1, 6)], float).T
    assert all(sheet["candidate_1"]) and (np.diff(probabilities) <= 0).all()
    if "new_share" in options:
        assert result.answers.count(NEW) == 150
    elif not options:
        new_probabilities = np.array(sheet["probability_new"], float)[:, None]
        new_ranks = np.array([[*labels, NEW].index(NEW) for labels in result.predictions])
        assert ((probabilities > new_probabilities).sum(axis=1) <= new_ranks).all()
        assert ((probabilities >= new_probabilities).sum(axis=1) >= new_ranks).all()


def test_evaluate_scores_the_answers_of_identify(tmp_path):
    queries, gallery, truth = write_season(tmp_path, 0.6, query_std=1.1)
    is_correct = tpu_training.identify(queries, gallery, tmp_path / "out.csv").answers == truth
    expected = np.sqrt(is_correct[truth == NEW].mean() * is_correct[truth != NEW].mean())
    assert tpu_training.evaluate(queries, gallery).scores["open_set"] == pytest.approx(expected)


@pytest.mark.parametrize("query_std", [2.0, 3.5])
def test_a_harder_season_is_not_confidently_called_new(tmp_path, query_std):
    queries, gallery, truth = write_season(tmp_path, 0.2, query_std, gallery_std=0.7)
    result = tpu_training.identify(queries, gallery, sheet=tmp_path / "a.csv")
    (low, high), is_confident = result.new_share_interval, result.probabilities >= 0.9
    assert low <= 0.2 <= high and f"{low:.0%} to {high:.0%}" in repr(result) and "--decisions" in repr(result)
    assert (result.answers == truth)[is_confident].sum() >= 0.85 * is_confident.sum()


@pytest.mark.parametrize("new_share", [0.1, 0.9])
def test_twenty_reviewed_answers_tell_a_hard_season_from_new_individuals(tmp_path, new_share):
    queries, gallery, truth = write_season(tmp_path, new_share, query_std=3.5, gallery_std=0.7)
    before = tpu_training.identify(queries, gallery, review=tmp_path / "page.html")
    rows = [case["photos"][0] for case in read_cases(tmp_path / "page.html")]
    assert (np.diff(before.probabilities[rows[20:]]) >= 0).all() and (
        np.diff(before.probabilities[rows[:20]]) < 0
    ).any()
    decisions = write_csv(
        tmp_path / "decisions.csv", ["image", "answer"], [(f"q{row}", truth[row]) for row in rows[:20]]
    )
    after = tpu_training.identify(queries, gallery, sheet=tmp_path / "a.csv", decisions=decisions)
    is_correct = after.answers == truth
    assert is_correct[rows[:20]].all() and (after.probabilities[rows[:20]] == 1).all()
    assert compute_calibration_error(after.probabilities[rows[20:]], is_correct[rows[20:]]) < 0.15
    assert np.ptp(after.new_share_interval) < np.ptp(before.new_share_interval) / 2
    assert "over 480 labelled queries" in repr(after)


def test_decisions_are_read_as_confirm_reads_them(tmp_path):
    queries, gallery, _ = write_season(tmp_path, 0.3)
    before = tpu_training.identify(queries, gallery, sheet=tmp_path / "a.csv")
    with pytest.raises(InputError, match="no reviewed answer"):
        tpu_training.identify(queries, gallery, tmp_path / "out.csv", decisions=tmp_path / "a.csv")
    sheet = read_sheet(tmp_path / "a.csv")
    sheet["answer"][:3], sheet["new"][1] = ["199", "Newcomer", "unsure"], "x"
    edited = write_csv(tmp_path / "edited.csv", list(sheet), zip(*sheet.values(), strict=True))
    printed = run_cli(
        "identify", "--query", queries, "--gallery", gallery, "--out", tmp_path / "out.csv", "--decisions", edited
    )
    assert "Kept 2 reviewed answers, and learnt from 0" in printed.stdout
    assert [row[1].split()[0] for row in read_csv(tmp_path / "out.csv")[1:]] == ["199", NEW, *before.answers[2:]]
    assert {"q1"} <= set(tpu_training.cluster(queries, tmp_path / "clusters.csv", new_in=edited).ids)
    misspelt = write_csv(tmp_path / "misspelt.csv", ["image", "answer"], [("q0", "19x")])
    with pytest.raises(InputError, match=r"row 2: '19x'.* is not in the gallery"):
        tpu_training.identify(queries, gallery, tmp_path / "out.csv", decisions=misspelt)
    with pytest.raises(InputError):
        tpu_training.identify(queries, gallery, sheet=edited, decisions=edited)


@pytest.mark.parametrize("new_share", [0.1, 0.3, 0.7])
def test_a_gallery_of_one_image_an_individual_finds_the_new_ones(tmp_path, new_share):
    queries, gallery, truth = write_season(tmp_path, new_share, 0.7, 0.7, encounter_count=1)
    result = tpu_training.identify(queries, gallery, sheet=tmp_path / "a.csv")
    (low, high), is_correct = result.new_share_interval, result.answers == truth
    assert is_correct.mean() > 0.9 and is_correct[result.probabilities >= 0.9].mean() > 0.9
    assert low <= new_share <= high


@pytest.mark.parametrize("individual_count", [2, 3, 6, 10])
def test_a_few_individuals_with_many_images_are_told_from_new_ones(tmp_path, individual_count):
    random, who = np.random.default_rng(0), np.r_[np.arange(140) % individual_count, 100 + np.arange(60)]
    vectors, labels, _ = make_burst_vectors(random, CENTRES, np.arange(900) % individual_count, 1, 0.7)
    gallery = write_external_embeddings(tmp_path / "g", vectors, labels)
    queries = write_external_embeddings(tmp_path / "q", make_burst_vectors(random, CENTRES, who, 1, 0.7)[0])
    answers = tpu_training.identify(queries, gallery, tmp_path / "out.csv").answers
    assert np.mean(answers == np.where(who < 100, who.astype(str), NEW)) > 0.9


@pytest.mark.parametrize("options", [{}, {"group": "encounter"}, {"threshold": 0.3}], ids=str)
def test_two_boxes_in_one_image_are_two_individuals(tmp_path, options):
    _, gallery, _ = write_season(tmp_path, 0, gallery_std=0.5)
    vectors = CENTRES[[0, 1, 2, 2, 3, 3]] + np.array([[0.5], [0.5], [0.8], [0.1], [0.5], [0.5]]) * CENTRES[900:906]
    keys = [f"sha256:{digest * 24}@{box}_0_9_9" for digest, box in zip("aabbcd", range(6), strict=True)]
    items = Items(list("uvwxyz"), [""] * 6, columns={"encounter": list("112233")}, keys=np.array(keys, bytes))
    queries = embeddings_writer.write_embeddings(tmp_path / "boxes", items, [vectors])
    answers = tpu_training.identify(queries, gallery, tmp_path / "out.csv", **options).answers
    assert answers[:2] == ["0", "1"] and answers[2] != "2" and answers[3:] == ["2", "3", "3"]


def test_probes_are_matched_across_dates(tmp_path):
    vectors, labels, days = make_burst_vectors(np.random.default_rng(0), CENTRES, np.arange(80) // 2, 3, 1.0, 0.5)
    dates = [f"2024-05-{1 + day % 2:02d} {row % 24:02d}:00" for row, day in enumerate(days)]
    gallery = tpu_training.Embeddings.open(write_external_embeddings(tmp_path / "g", vectors, labels, date=dates))
    probes = build_probes(gallery, IdentityMatcher(), None)
    rows = probes.mated.candidates.rows
    assert probes.separation == "dates" and (days[rows] != days[:, None]).all()
    assert not probes.non_mated.is_correct.any()


@given(st.integers(0, 999), st.integers(1, 60), st.integers(1, 12), st.booleans())
def test_the_nearest_image_of_each_label_equals_a_loop(seed, row_count, count, is_filtered):
    random = np.random.default_rng(seed)
    queries, index = random.normal(size=(5, 4)), np.eye(4)[random.integers(4, size=row_count)]
    labels, is_allowed = (
        np.r_[0, random.integers(-1, 9, row_count - 1)],
        random.random((5, row_count)) > 0.3 * is_filtered,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(per_label, "MAX_QUERIES_PER_BATCH", 2)
        patch.setattr(per_label, "PAIRS_PER_BLOCK", 14)
        actual = per_label.find_nearest_labels(
            queries, index, labels, count, lambda each, rows: is_allowed[each[:, None], rows]
        )
    for query, cosines in enumerate(l2_normalize(queries) @ index.T):
        best_rows = {}
        for row in np.argsort(-cosines, kind="stable"):
            if labels[row] >= 0 and is_allowed[query, row]:
                best_rows.setdefault(labels[row], row)
        assert actual.rows[query].tolist() == [*best_rows.values(), *[-1] * count][:count]


def test_a_significance_is_the_logarithm_of_the_chance_count():
    fitted, held_out = -np.sort(-np.random.default_rng(0).exponential(size=(2, 3000, 200)))[..., :10]
    significances = NullDistribution.fit(fitted, 201).compute_significances(held_out)
    for level in (-1, 0, 2, 4):
        assert (significances > level).sum(axis=1).mean() == pytest.approx(np.exp(-level), rel=0.25)


def test_the_posterior_equals_a_sum_over_all_seasons():
    grid, random = DifficultyGrid(-2, 8, 100), np.random.default_rng(0)
    prior = grid.compute_prior(random.integers(20, 100, 30), np.ones(30))
    counts = np.column_stack([np.eye(BIN_COUNT)[[5, 40, 110]], np.ones(3)])
    posterior = SeasonPosterior.fit(grid, prior, counts, np.ones(3), np.full(3, UNREVIEWED_BIN), 0.3)
    totals = 0.3 + 0.7 * grid.likelihood_ratios @ counts.T
    weights = prior * totals.prod(axis=1)
    expected = (weights[:, None] * 0.7 * grid.likelihood_ratios[:, [5, 40, 110]] / totals).sum(axis=0) / weights.sum()
    np.testing.assert_allclose(posterior.predict_bins(counts)[range(3), [5, 40, 110]], expected, rtol=0.03)
