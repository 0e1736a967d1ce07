import re

import numpy as np
import pytest
from browsers import launch_browser
from helpers import TINY_SETTINGS, read_csv, write_csv, write_external_embeddings, write_image_dataset

import tpu_training
from tpu_training.evaluation.label_errors import find_likely_label_errors
from tpu_training.identification.report_advice import list_advice, select_slice_columns

HOSTILE = "</title><script>window.ran=1</script><img src=x onerror='window.ran=1'>$\\frac{"


def test_notebook_views(records, run, embedded, tmp_path):
    assert records._repr_html_().count("data:image/jpeg") == 3 * 8  # The whole image and two crop sources.
    assert "data:image/png" in run._repr_html_()
    grid = tpu_training.search(embedded, embedded, tmp_path / "out.csv").show(queries=2, matches=3)
    assert grid.count("data:image/jpeg") == 2 * 4 and grid.count("✓") + grid.count("✗") == 6


@pytest.mark.slow
def test_reports_in_a_browser(tmp_path):
    header, *rows = read_csv(write_image_dataset(tmp_path) / "train.csv")
    for row in rows:
        row[1] = row[1].replace("class0", HOSTILE)
    rows[1][1] = "class2"  # It shows class1.
    write_csv(tmp_path / "train.csv", header, rows)
    (tmp_path / "recipe.yaml").write_text(
        "sets: {train: {source: train.csv}, index: {source: train.csv}, query: {source: train.csv}}"
    )
    outcome = tpu_training.pipeline(tmp_path / "recipe.yaml", tmp_path / "<b>out", data=tmp_path, **TINY_SETTINGS)
    (run,) = (tmp_path / "<b>out/runs").iterdir()

    with launch_browser("chromium", tmp_path) as browser:
        for path in (outcome.report, tpu_training.report(run).path):
            # The page's own policy forbids scripts; without it, only escaping protects.
            with open(path, encoding="utf-8") as file:
                (tmp_path / "page.html").write_text(re.sub("<meta http-equiv.*", "", file.read()), encoding="utf-8")
            browser.open_page(tmp_path / "page.html")
            assert browser.get_texts("h2") == [
                "How good the model is",
                "Where it fails",
                "What to try next",
                "Matches",
                "Worst failures",
                "Class sizes",
                "Likely mislabelled",
                "New individuals",
                "Training",
            ]
            assert browser.evaluate("window.ran") is None and not browser.get_texts("script, b")
            assert HOSTILE in browser.get_texts("figcaption > div")
            assert browser.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            assert len(browser.get_texts("figure.right")) > 10
            assert browser.get_texts("figure.wrong") or path != outcome.report
            assert len(browser.get_texts("section:nth-of-type(7) figure[title='0001.jpg']")) == 1
            assert all(url.startswith("data:") for url in browser.evaluate("[...document.images].map(i => i.src)"))
            assert not browser.get_texts("link, iframe, [href]:not(image)")
            if path == outcome.report:
                query, index = (tmp_path / "<b>out/embeddings/model" / name for name in ("query", "index"))
                scores = tpu_training.evaluate(query, index, rerank="none").scores
                expected = [f"{scores[name]:.4f}" for name in ("top1", "top5", "map@100")]
                assert browser.get_texts("section:first-of-type td:nth-child(2)") == expected


@pytest.mark.parametrize(("noise", "error_count"), [(0.5, 0), (0.5, 8), (3, 0), (3, 8)])
def test_suspects_are_trusted_only_where_planted_errors_stand_out(noise, error_count):
    random, labels = np.random.default_rng(0), np.arange(400) % 50
    vectors = random.normal(size=(50, 32))[labels] + noise * random.normal(size=(400, 32))
    labels[:error_count] += 1
    suspects = find_likely_label_errors(vectors, labels, 18)
    assert {suspect.row for suspect in suspects} == set(range(error_count) if noise < 1 else ())


def test_advice_names_the_weak_slice(tmp_path):
    random, labels = np.random.default_rng(0), np.arange(300) % 50
    is_dark = random.random(300) < 0.3
    vectors = random.normal(size=(50, 32))[labels] + np.where(is_dark, 3, 0.5)[:, None] * random.normal(size=(300, 32))
    light = np.where(is_dark, "night", "day")
    embeddings = tpu_training.Embeddings.open(write_external_embeddings(tmp_path / "e", vectors, labels, light=light))
    assert "light" in select_slice_columns(embeddings, embeddings)
    evaluation = tpu_training.evaluate(embeddings, by="light")
    top_1 = evaluation.breakdowns["light"]["top1"]["night"]
    expected = f"light is night. Those {is_dark.sum()} queries have a top-1 of {top_1:.0%}"
    assert expected in " ".join(list_advice(evaluation, embeddings, {}))


def test_the_submitted_row_shows_new_individual(tmp_path):
    from tpu_training.identification.report_analysis import _build_identification_ranking
    from tpu_training.reports.sections import build_match_sections

    gallery = tpu_training.Embeddings.from_arrays(np.eye(3), ["a", "b", "c"])
    query = tpu_training.Embeddings.from_arrays(np.ones((1, 3)), ["d"], ["q"])
    ranking = _build_identification_ranking(query, gallery, {"q": "a new_individual b"})
    ranking.should_show_knn_baseline = False
    tiles = re.findall(r'<figure class="(\w*)" title="(\w+)"', next(build_match_sections(ranking)).body)
    assert tiles == [("query", "q"), ("wrong", "0"), ("right", "new_individual"), ("wrong", "1")]
