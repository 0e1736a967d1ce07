"""Arrays in place of directories, subsets, and arguments of the wrong type."""

import numpy as np
import oracles
import pytest
from PIL import Image

import tpu_training as tt
from tpu_training import InputError

LABELS = np.arange(200) % 20
RANDOM = np.random.default_rng(0)
VECTORS = RANDOM.normal(size=(20, 16))[LABELS] + 0.2 * RANDOM.normal(size=(200, 16))


def test_the_verbs_take_arrays_and_write_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    queries, gallery = VECTORS[:40], (VECTORS[40:], LABELS[40:])
    results = tt.search(queries, gallery[0], k=3, rerank="none")
    cosines = oracles.normalize_rows(queries) @ oracles.normalize_rows(gallery[0]).T
    np.testing.assert_array_equal(results.rows, np.argsort(-cosines)[:, :3])
    assert repr(results).startswith("40 queries") and len(results.to_dataframe()) == 120
    assert tt.identify(queries, gallery).answers == list(map(str, LABELS[:40]))
    assert tt.evaluate((VECTORS, LABELS)).scores["top1"] == 1 and tt.cluster((VECTORS, LABELS)).score > 0.95
    assert not list(tmp_path.iterdir())
    with pytest.raises(InputError, match="not written"):
        tt.score(results, "solution.csv")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((VECTORS[0],), "a row of numbers"), ((VECTORS, LABELS[1:]), "label has 199"), ((VECTORS * np.nan,), "NaN")],
)
def test_bad_arrays_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        tt.Embeddings.from_arrays(*arguments)


def test_a_subset_keeps_its_rows_together_and_stands_for_no_directory(embedded, tmp_path):
    rows = np.arange(3, 60, 4)
    for selection in (rows, np.isin(np.arange(60), rows), slice(3, None, 4), [embedded.ids[row] for row in rows]):
        subset = embedded[selection]
        np.testing.assert_array_equal(subset.vectors, embedded.vectors[rows])
        assert subset.labels == [embedded.labels[row] for row in rows]
    with pytest.raises(InputError, match="only in memory"):
        tt.gallery("list", subset)
    saved = tt.save_embeddings(subset, tmp_path / "subset")
    assert (saved.ids, saved.model, saved.columns) == (subset.ids, embedded.model, subset.columns)
    assert saved.get_keys() == subset.get_keys()


def test_look_up_takes_an_array_or_a_batch(run, embedded, photos):
    gallery, names = tt.Gallery(run, embedded), ["0003.jpg", "0007.jpg"]
    pixels = np.stack([np.asarray(Image.open(photos / "images" / name)) for name in names])
    assert gallery.look_up(pixels[0])[0].id == names[0]
    for batch in (pixels, [photos / "images" / names[0], pixels[1]]):
        assert [matches[0].id for matches in gallery.look_up(batch, k=1)] == names
    with pytest.raises(InputError, match="uint8"):
        gallery.look_up(pixels[0] / 255)


@pytest.mark.parametrize(
    "call",
    [
        lambda out: tt.search(VECTORS, VECTORS, out, k="5"),
        lambda out: tt.search(5, VECTORS, out),
        lambda out: tt.identify(VECTORS, (VECTORS, LABELS), out, threshold="0.5"),
        lambda out: tt.records(["a.jpg"], out),
        lambda out: tt.records("train.csv", out, boxes="boxes.csv"),
        lambda out: tt.embed("dinov2-s", "photos", out=out, local="no"),
        lambda out: tt.embed("dinov2-s", "photos", out=out, where="split=train"),
        lambda out: tt.train(None, out),
        lambda out: tt.concat("a", 3, out=out),
        lambda out: tt.evaluate(VECTORS, by=[1]),
    ],
)
def test_a_wrong_type_is_refused_before_any_work(call, tmp_path):
    with pytest.raises(InputError, match=r"^\w+ must be"):
        call(tmp_path / "out")
    assert not list(tmp_path.iterdir())
