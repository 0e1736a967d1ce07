import numpy as np
import oracles
import pytest
from helpers import read_csv, simulate_full_disk_after, write_csv, write_external_embeddings
from hypothesis import assume, given
from hypothesis import strategies as st

import tpu_training
from tfrecords_tools.common.errors import InputError
from tpu_training.formats import embeddings_writer
from tpu_training.formats.items import Items

RANDOM = np.random.default_rng(0)
VECTORS, LABELS = RANDOM.normal(size=(50, 8)) * 7, [f"00{n % 5}" for n in range(50)]


def write_model_embeddings(directory, vectors, model, **metadata):
    items = Items([f"id{n}" for n in range(len(vectors))], [""] * len(vectors), np.zeros(len(vectors), bool))
    return embeddings_writer.write_embeddings(directory, items, [vectors], model=model, **metadata)


def test_search_prints_the_score_that_score_gives(tmp_path):
    query, index = (
        write_external_embeddings(tmp_path / "q", VECTORS[:9], LABELS[:9]),
        write_external_embeddings(tmp_path / "i", VECTORS[9:], LABELS[9:]),
    )
    rows = [(f"q{n}", " ".join(f"i{m}" for m in range(41) if LABELS[9 + m] == LABELS[n])) for n in range(9)]
    solution = write_csv(tmp_path / "solution.csv", ["id", "images"], rows)
    reranked = tpu_training.search(query, index, tmp_path / "a.csv", index, rerank="soft-label")
    plain = tpu_training.search(query, index, tmp_path / "b.csv", rerank="none")
    assert reranked.scores == pytest.approx(
        {"none": tpu_training.score(plain, solution).value, "soft-label": tpu_training.score(reranked, solution).value}
    )
    assert read_csv(plain)[0] == ["id", "images"]
    oracles.assert_exact_neighbours(plain.rows, VECTORS[:9], VECTORS[9:], 100)  # k is larger than the index.
    table = plain.to_dataframe()
    assert len(table) == 9 * 41 and table["cosine"][0] == pytest.approx(
        (oracles.normalize_rows(VECTORS[9:]) @ oracles.normalize_rows(VECTORS[0])).max()
    )


@pytest.mark.parametrize("rerank", ["none", "auto", "soft-label"])
@pytest.mark.parametrize("k", [3, 100])
def test_an_image_is_not_its_own_match(tmp_path, rerank, k):
    both = write_external_embeddings(tmp_path / "e", VECTORS, LABELS)
    for id_, matches in read_csv(tpu_training.search(both, both, tmp_path / "out.csv", both, k, rerank))[1:]:
        assert id_ not in matches.split() and len(matches.split()) == min(k, 49)


def test_another_image_under_the_same_id_is_a_match(tmp_path):
    query, index = (
        write_external_embeddings(tmp_path / "q", [[1.0, 0.2]], ids=["1.jpg"]),
        write_external_embeddings(tmp_path / "i", np.eye(2), ids=["1.jpg", "2.jpg"]),
    )
    assert read_csv(tpu_training.search(query, index, tmp_path / "out.csv"))[1] == ["1.jpg", "1.jpg 2.jpg"]


def test_a_skipped_query_still_gets_a_row(tmp_path):
    query, index = (
        write_model_embeddings(tmp_path / "q", VECTORS[:2], "m", skipped=["lost"]),
        write_external_embeddings(tmp_path / "i", VECTORS, LABELS),
    )
    assert read_csv(tpu_training.search(query, index, tmp_path / "a.csv"))[-1] == ["lost", ""]
    assert read_csv(tpu_training.identify(query, index, tmp_path / "b.csv", threshold=0.5))[-1] == [
        "lost",
        "new_individual",
    ]


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        (VECTORS[:, :4], "width 4"),
        (np.where(np.arange(50)[:, None] == 7, np.nan, VECTORS), r"NaN or infinity in the vectors of\s+q7"),
        (VECTORS[:, 0], "a row of numbers"),
        (np.array([[object()]] * 50), "not a whole .npy array"),
    ],
)
def test_bad_vectors_are_rejected_and_nothing_is_written(tmp_path, vectors, message):
    with pytest.raises(InputError, match=message):
        tpu_training.search(
            write_external_embeddings(tmp_path / "q", vectors),
            write_external_embeddings(tmp_path / "i", VECTORS),
            tmp_path / "out.csv",
        )
    assert not (tmp_path / "out.csv").exists()


def test_vectors_of_different_runs_are_not_mixed(tmp_path):
    with pytest.raises(InputError, match="different models"):
        tpu_training.search(
            write_model_embeddings(tmp_path / "a", VECTORS, "a"),
            write_model_embeddings(tmp_path / "b", VECTORS, "b"),
            tmp_path / "out.csv",
        )
    one_way, other_way = (
        tpu_training.concat(*(tmp_path / name for name in order), out=tmp_path / order) for order in ("ab", "ba")
    )
    with pytest.raises(InputError, match="different models"):
        tpu_training.search(one_way, other_way, tmp_path / "out.csv")


def test_items_reordered_without_their_vectors_are_rejected(tmp_path):
    write_model_embeddings(tmp_path, VECTORS, "a")
    header, *rows = read_csv(tmp_path / "items.csv")
    write_csv(tmp_path / "items.csv", header, sorted(rows))
    with pytest.raises(InputError, match="order"):
        tpu_training.Embeddings.open(tmp_path)


def test_concat_joins_by_id_under_weights(tmp_path):
    ids, order, other = [f"x{n}" for n in range(50)], RANDOM.permutation(50), RANDOM.normal(size=(50, 3))
    first, second = (
        write_external_embeddings(tmp_path / "a", VECTORS, ids=ids),
        write_external_embeddings(tmp_path / "b", other[order], np.array(LABELS)[order], [ids[n] for n in order]),
    )
    joined = tpu_training.concat(first, second, out=tmp_path / "c", weights=[3, 1])
    expected = sum(
        weight * oracles.normalize_rows(part) @ oracles.normalize_rows(part).T
        for weight, part in ((0.75, VECTORS), (0.25, other))
    )
    np.testing.assert_allclose(joined.vectors @ joined.vectors.T, expected, atol=1e-6)
    assert (joined.ids, joined.labels) == (ids, LABELS)
    with pytest.raises(InputError, match=r"only one of(?s:.*)x49"):
        tpu_training.concat(
            first, write_external_embeddings(tmp_path / "d", other[:49], ids=ids[:49]), out=tmp_path / "e"
        )


@pytest.mark.parametrize("successful_write_count", range(7))
def test_an_interrupted_write_leaves_the_old_or_the_new_embeddings(tmp_path, monkeypatch, successful_write_count):
    write_model_embeddings(tmp_path, VECTORS[:5], "old")
    simulate_full_disk_after(successful_write_count, monkeypatch)
    with pytest.raises(OSError, match="No space"):
        write_model_embeddings(tmp_path, VECTORS[5:], "new")
    embeddings = tpu_training.Embeddings.open(tmp_path)
    np.testing.assert_allclose(embeddings.vectors, VECTORS[:5] if embeddings.model == "old" else VECTORS[5:], rtol=1e-6)


def test_a_full_disk_leaves_the_earlier_submission_intact(tmp_path, monkeypatch):
    both = write_external_embeddings(tmp_path / "e", VECTORS)
    before = read_csv(tpu_training.search(both, both, tmp_path / "out.csv", k=2))
    simulate_full_disk_after(0, monkeypatch)
    with pytest.raises(OSError, match=r"No space.*out\.csv"):
        tpu_training.search(both, both, tmp_path / "out.csv")
    assert read_csv(tmp_path / "out.csv") == before


images = st.integers(0, 150).map(str)


@given(
    st.lists(
        st.tuples(st.lists(images, max_size=130), st.sets(images, min_size=1, max_size=130)), min_size=1, max_size=5
    )
)
def test_map_at_100_equals_the_oracle(tmp_path_factory, rows):
    directory = tmp_path_factory.getbasetemp()
    submission = write_csv(
        directory / "a.csv", ["id", "images"], [(n, " ".join(ranked)) for n, (ranked, _) in enumerate(rows)]
    )
    solution = write_csv(
        directory / "b.csv", ["id", "images"], [(n, " ".join(relevant)) for n, (_, relevant) in enumerate(rows)]
    )
    assume({image for ranked, _ in rows for image in ranked} & {image for _, relevant in rows for image in relevant})
    assert tpu_training.score(submission, solution).value == pytest.approx(
        np.mean([oracles.compute_average_precision(*row) for row in rows])
    )


def test_usages_and_missing_rows(tmp_path):
    submission = write_csv(tmp_path / "a.csv", ["id", "images"], [("1", "a a b"), ("2", "c"), ("4", "z")])
    rows = [("1", "a b", "Public"), ("2", "c", "private"), ("3", "d", "Private"), ("4", "None", "Ignored")]
    result = tpu_training.score(submission, write_csv(tmp_path / "b.csv", ["id", "images", "Usage"], rows)).as_dict()
    assert result.pop("by_usage") == pytest.approx({"Public": 5 / 6, "Private": 0.5})
    assert result == pytest.approx({"map@100": (5 / 6 + 1) / 3, "rows": 3, "missing_rows": 1})
