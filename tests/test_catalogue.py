import shutil

import numpy as np
import pytest
from browsers import launch_browser
from helpers import (
    compute_calibration_error,
    make_burst_vectors,
    make_image,
    read_csv,
    run_cli,
    write_external_embeddings,
)

import tpu_training
from tpu_training.identification.matching import IdentityMatcher
from tpu_training.identification.open_set import OpenSetModel
from tpu_training.identification.probes import build_probes

HOSTILE = "=1+1 </script><img src=x onerror='window.ran=1'>"


def make_open_set_split(directory, new_share, spread=1.2, frames=1, count=1500):
    random = np.random.default_rng(0)
    centres = random.normal(size=(2000, 48))
    vectors, labels, encounters = make_burst_vectors(
        random, centres, np.repeat(np.arange(200), 5), frames, spread, 0.8 * (frames > 1)
    )
    gallery = write_external_embeddings(directory / "g", vectors, labels, encounter=encounters)
    who = np.where(random.random(count) < new_share, 200 + np.arange(count), random.integers(200, size=count))
    vectors, labels, encounters = make_burst_vectors(random, centres, who, frames, spread, 0.8 * (frames > 1))
    truth = np.where(labels < 200, labels.astype(str), "new_individual")
    return write_external_embeddings(directory / "q", vectors, encounter=encounters), gallery, truth


@pytest.mark.parametrize("new_share", [0.1, 0.8])
def test_probabilities_hold_at_any_share_of_new_animals(tmp_path, new_share):
    query, gallery, truth = make_open_set_split(tmp_path, new_share)
    result = tpu_training.identify(
        query, gallery, sheet=tmp_path / "a.csv", confident=tmp_path / "sure.csv", precision=0.9
    )
    assert compute_calibration_error(result.probabilities, result.answers == truth) < 0.07
    is_correct = [label == truth[int(id_[1:])] for id_, label in read_csv(tmp_path / "sure.csv")[1:]]
    assert len(is_correct) > 10 and np.mean(is_correct) >= 0.9


def test_doubles_in_the_gallery_do_not_hide_the_new_animals(tmp_path):
    random = np.random.default_rng(0)
    centres = random.normal(size=(1000, 48))
    centres[:10], centres[200:240] = centres[10:20], centres[20:60]  # A tenth on each side have a double.
    vectors, labels, encounters = make_burst_vectors(random, centres, np.repeat(np.arange(200), 5), encounter_std=0.7)
    gallery = write_external_embeddings(tmp_path / "g", vectors, labels, encounter=encounters)
    who = np.concatenate([200 + np.arange(400), random.integers(200, size=400)])
    query = write_external_embeddings(tmp_path / "q", make_burst_vectors(random, centres, who, encounter_std=0.7)[0])
    result = tpu_training.identify(query, gallery, sheet=tmp_path / "a.csv")
    assert (
        compute_calibration_error(result.probabilities, result.answers == np.where(who < 200, who, "new_individual"))
        < 0.04
    )
    model = OpenSetModel.fit(build_probes(tpu_training.Embeddings.open(gallery), IdentityMatcher(), None))
    # A true likelihood ratio averages 1 over unknown individuals, and their fraction is estimated from that.
    bins = model.grid.find_bins(model.compute_significances(model.probes.non_mated.candidates))
    ratios = model.grid.likelihood_ratios
    assert np.median(ratios[:, bins].sum(axis=2).mean(axis=1) + ratios[:, -1]) == pytest.approx(1, abs=0.15)


def test_random_labels_give_no_confident_answers(tmp_path):
    query, gallery, _ = make_open_set_split(tmp_path, 0, spread=100)
    result = tpu_training.identify(query, gallery, sheet=tmp_path / "a.csv", confident=tmp_path / "sure.csv")
    assert len(read_csv(tmp_path / "sure.csv")) == 1 and "0 answers are sure" in repr(result)


def test_an_encounter_gets_one_better_answer(tmp_path):
    query, gallery, truth = make_open_set_split(tmp_path, 0.2, spread=0.9, frames=3, count=600)
    alone, pooled = (
        tpu_training.identify(query, gallery, sheet=tmp_path / "a.csv", group=g) for g in (None, "encounter")
    )
    assert pooled.answers[::3] == pooled.answers[2::3] and np.mean(pooled.answers == truth) > np.mean(
        alone.answers == truth
    )
    assert compute_calibration_error(pooled.probabilities, pooled.answers == truth) < 0.06


def write_animal_images(directory, animals, seeds, name="animal {}"):
    for animal in animals:
        (directory / name.format(animal)).mkdir(parents=True, exist_ok=True)
        for seed in seeds:
            make_image(animal, 100 * animal + seed).save(
                directory / name.format(animal) / f"{animal}-{seed}.jpg", quality=95
            )
    return directory


@pytest.mark.slow
def test_two_seasons_with_a_review_in_a_browser(run, tmp_path):
    def identify_season(season_name):
        tpu_training.embed(run, tmp_path / season_name, out=tmp_path / f"e-{season_name}", local=True, label_level=0)
        outputs = "--sheet", f"{season_name}.csv", "--review", f"{season_name}.html"
        run_cli("identify", "--query", f"e-{season_name}", "--gallery", "g", *outputs, cwd=tmp_path)
        return [row[1].lstrip("'") for row in read_csv(tmp_path / f"{season_name}.csv")[1:]]

    tpu_training.gallery("add", tmp_path / "g", write_animal_images(tmp_path / "known", range(5), range(6)), run=run)
    write_animal_images(tmp_path / "first", [5], range(3))
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    assert HOSTILE not in identify_season("first")
    with launch_browser("chromium", tmp_path) as browser:
        browser.open_page(tmp_path / "first.html")
        assert len(browser.get_texts("#candidates .tile")) == 5 and browser.get_texts(".dot")
        assert browser.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        for _ in range(2):
            browser.press_keys("t", HOSTILE + "\n")
        browser.driver.refresh()
        assert (
            browser.get_text("#verdict").startswith("Case 3 of 3") and browser.get_text("#progress") == "2 of 3 decided"
        )
        browser.press_keys("s")
        browser.download_rows()
        assert (
            "2 images, with 1 new individuals"
            in run_cli("gallery", "confirm", "g", "decisions.csv", cwd=tmp_path).stdout
        )
        assert identify_season("second").count(HOSTILE) >= 2
        write_animal_images(tmp_path / "first", [5], [7]).joinpath("animal 5/5-7.jpg").replace(
            tmp_path / "first" / read_csv(tmp_path / "decisions.csv")[1][0]  # The model decides which was skipped.
        )
        identify_season("first")
        run_cli("gallery", "undo", "g", cwd=tmp_path)
        assert (
            "another image now" in run_cli("gallery", "confirm", "g", "decisions.csv", cwd=tmp_path, check=False).stderr
        )
        browser.open_page(tmp_path / "second.html")
        assert browser.evaluate("window.ran") is None and HOSTILE in browser.get_text("#candidates")
