import numpy as np
import oracles
import pytest
from helpers import compute_mean_average_precision, make_burst_vectors, read_csv, write_external_embeddings
from hypothesis import given
from hypothesis import strategies as st

import tpu_training
from tpu_training.reranking import auto, sparse
from tpu_training.reranking.soft_labels import sum_cosines_by_label
from tpu_training.reranking.stages import RERANK_METHODS as ALL_METHODS
from tpu_training.reranking.stages import search_and_rerank
from tpu_training.reranking.task import SearchTask
from tpu_training.search.graph import NeighbourGraph
from tpu_training.search.ranking import Ranking

METHODS = [method for method in ALL_METHODS if method != "local"]


def test_the_worked_example():
    neighbours = Ranking(np.array([[0.9, 0.7, 0.5, 0.47, 0.45]]), np.arange(5)[None])
    scores = sum_cosines_by_label(neighbours, np.array([121, 10, 121, 10, 199])).toarray()[0]
    assert {label: scores[label] for label in np.flatnonzero(scores)} == pytest.approx({121: 1.4, 10: 1.17, 199: 0.45})


def make_random_task(seed, labelled_count=60, classes=20):
    random = np.random.default_rng(seed)
    queries, index, labelled = (random.normal(size=(count, 6)).astype(np.float32) for count in (7, 70, labelled_count))
    return SearchTask(queries, index, labelled, random.integers(classes, size=labelled_count))


@given(st.integers(0, 999), st.integers(1, 80), st.integers(1, 60), st.integers(1, 90))
def test_soft_labels_equal_the_dense_oracle(seed, labelled_count, classes, k):
    task = make_random_task(seed, labelled_count, classes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sparse, "PAIR_BATCH_SIZE", 100)
        rows = search_and_rerank(task, "soft-label", k).rows
    assert rows.tolist() == oracles.rank_by_soft_labels(task.queries, task.index, task.labelled_vectors, task.labels, k)


def test_soft_label_ties_go_to_the_higher_cosine_then_index_order():
    task = SearchTask(
        np.array([[1.0, 1]]), np.array([[1.0, -1], [1, 1], [1, 1], [-1, 0]]), np.array([[1.0, 0]]), np.array([0])
    )
    assert search_and_rerank(task, "soft-label", 4).rows.tolist() == [[1, 2, 0, 3]]


def test_label_term_equals_the_dense_oracle():
    task = make_random_task(0)
    totals = (
        oracles.normalize_rows(task.queries) @ oracles.normalize_rows(task.index).T
        + oracles.compute_label_similarities(task.queries, task.index, task.labelled_vectors, task.labels).clip(0) / 25
    )
    assert search_and_rerank(task, "label-term", 10).rows.tolist() == np.argsort(-totals)[:, :10].tolist()


def test_expansion_equals_the_dense_oracle():
    def sum_neighbours(vectors, index):
        cosines = vectors @ index.T
        return np.where(cosines >= np.sort(cosines)[:, [-10]], cosines.clip(0) ** 3, 0) @ index

    task = make_random_task(1)
    queries, index = (
        oracles.normalize_rows(task.queries),
        oracles.normalize_rows(sum_neighbours(*[oracles.normalize_rows(task.index)] * 2)),
    )
    oracles.assert_exact_neighbours(
        search_and_rerank(task, "expansion", 10).rows, queries + sum_neighbours(queries, index), index, 10
    )


def test_diffusion_equals_the_dense_oracle():
    task = make_random_task(2)
    result = search_and_rerank(task, "diffusion", 70)
    expected = oracles.compute_diffusion_scores(task.queries, task.index)
    np.testing.assert_allclose(result.scores, np.take_along_axis(expected, result.rows, axis=1), atol=0.01)


def make_multi_view_task(views, labelled_fraction, memorised=False, distractors=0):
    """Classes of `views` dissimilar clusters each. The labelled set has `labelled_fraction` of the clusters."""
    random = np.random.default_rng(0)
    centres, noise_shape = random.normal(size=(120, 32)), np.linspace(1.7, 0.3, 32)

    def sample_vectors(clusters, count, noise=0.75):
        clusters = np.repeat(clusters, count)
        return (centres[clusters] + noise * noise_shape * random.normal(size=(len(clusters), 32))).astype(
            "f"
        ), clusters // views

    searched = np.arange(80)
    (queries, query_labels), (index, index_labels) = sample_vectors(searched, 3), sample_vectors(searched, 9)
    labelled, labels = sample_vectors(
        np.r_[searched[: round(80 * labelled_fraction)], 80:120], 9, 0.2 if memorised else 0.75
    )
    index = np.concatenate([index, 1.2 * random.normal(size=(distractors, 32)).astype("f")])
    return (
        SearchTask(queries, index, labelled, labels),
        query_labels,
        np.r_[index_labels, [-1] * distractors].astype(int),
    )


@pytest.mark.parametrize(
    "case", [(1, 0), (1, 1), (4, 1), (4, 0.5), (1, 0.5), (1, 0, True), (1, 1, True), (4, 1, False, 700)], ids=str
)
def test_auto_map_is_within_tolerance_of_best_method(case):
    task, query_labels, index_labels = make_multi_view_task(*case)
    scores = {
        method: compute_mean_average_precision(search_and_rerank(task, method, 100).rows, query_labels, index_labels)
        for method in METHODS
    }
    assert scores["auto"] >= max(scores.values()) - 0.01 and scores["auto"] > scores["none"], scores


def test_auto_never_reads_query_or_index_labels(tmp_path):
    task, query_labels, index_labels = make_multi_view_task(4, 0.5)
    train = write_external_embeddings(tmp_path / "t", task.labelled_vectors, task.labels)
    for name, labels in {"with": (query_labels, index_labels), "without": (None, None)}.items():
        query, index = (
            write_external_embeddings(tmp_path / "q", task.queries, labels[0]),
            write_external_embeddings(tmp_path / "i", task.index, labels[1]),
        )
        result = tpu_training.search(query, index, tmp_path / f"{name}.csv", train)
    assert read_csv(tmp_path / "with.csv") == read_csv(tmp_path / "without.csv") and "Chose diffusion" in repr(result)


def make_search_task(seed, relevant, count, width=64, noise=1.1, family=0, distractors=0, frames=1, labels=None):
    random, classes = np.random.default_rng(seed), max(2, count // relevant)
    centres, families = random.normal(size=(classes, width)), np.arange(classes) // max(1, family)
    if family:
        centres = 0.6 * centres + 0.8 * random.normal(size=(classes, width))[families]
    query_labels, indexed = random.integers(classes, size=300), np.repeat(np.arange(classes), relevant)
    queries = make_burst_vectors(random, centres, query_labels, 1, noise)[0]
    index, index_labels, _ = make_burst_vectors(random, centres, indexed, frames, noise, 0.15)
    task = SearchTask(queries.astype("f"), np.r_[index, 1.5 * random.normal(size=(distractors, width))].astype("f"))
    if labels:
        labelled_classes = np.repeat(np.arange(classes // 2 if labels == "partial" else classes), 4)
        task.labelled_vectors, task.labels = (
            make_burst_vectors(random, centres, labelled_classes, 1, noise)[0].astype("f"),
            labelled_classes,
        )
        if labels == "coarse":
            task.labels = families[labelled_classes]
        elif labels == "noisy":
            task.labels = np.where(
                random.random(len(labelled_classes)) < 0.4, random.permutation(labelled_classes), labelled_classes
            )
    return task, query_labels, np.r_[index_labels, [-1] * distractors].astype(int)


KINDS = [
    {},
    {"width": 16, "noise": 0.45},
    {"family": 10, "noise": 0.8},
    {"frames": 3, "distractors": 100},
    {"family": 10, "noise": 0.7, "labels": "coarse"},
    {"labels": "noisy"},
    {"labels": "partial"},
]


@pytest.mark.parametrize(
    ("relevant", "count"),
    [
        (1, 33),
        (2, 34),
        (5, 35),
        (50, 200),
        (1, 600),
        (2, 600),
        (5, 600),
        pytest.param(1, 20_000, marks=pytest.mark.slow),
    ],
)
def test_auto_map_is_not_below_plain_knn(relevant, count):
    for seed, kind in enumerate(KINDS if count < 10_000 else KINDS[:3]):
        task, *labels = make_search_task(seed, relevant, count, **kind)
        plain, default = (search_and_rerank(task, method, 100).rows for method in ("none", "auto"))
        assert (
            compute_mean_average_precision(default, *labels) >= compute_mean_average_precision(plain, *labels) - 0.005
        ), kind
        assert (default[:, 0] == plain[:, 0]).all()


@pytest.mark.parametrize("method", METHODS)
def test_single_query_ranking_equals_batched_ranking_and_scores_descend(method):
    task, _, _ = make_multi_view_task(4, 0.5)
    batched = search_and_rerank(task, method, 20)
    single = search_and_rerank(SearchTask(task.queries[7:8], task.index, task.labelled_vectors, task.labels), method, 5)
    assert single.rows[0].tolist() == batched.rows[7, :5].tolist() and (np.diff(batched.scores) <= 0).all()


def test_a_large_index_is_reranked_once_its_graph_is_stored(tmp_path, monkeypatch):
    task, query_labels, index_labels = make_multi_view_task(1, 0)
    query = write_external_embeddings(tmp_path / "q", task.queries, query_labels)
    index = write_external_embeddings(tmp_path / "i", task.index, index_labels)
    expected = tpu_training.search(query, index, tmp_path / "out.csv").rows
    monkeypatch.setattr(auto, "MAX_UNSTORED_GRAPH_SIZE", 100)
    assert "run `index`" in tpu_training.search(query, index, tmp_path / "out.csv").reason
    tpu_training.index(index)
    assert (tpu_training.search(query, index, tmp_path / "out.csv").rows == expected).all()
    np.save(index / "vectors.npy", task.index[::-1])
    assert "run `index`" in tpu_training.search(query, index, tmp_path / "out.csv").reason


def test_approximate_search_has_high_recall(tmp_path):
    task, _, _ = make_search_task(0, 20, 4000, noise=0.7)
    query, index = (
        write_external_embeddings(tmp_path / "q", task.queries),
        write_external_embeddings(tmp_path / "i", task.index),
    )
    assert tpu_training.index(index, approximate=True).recall >= 0.95
    result = tpu_training.search(query, index, tmp_path / "out.csv", k=10, rerank="none")
    assert (
        "approximate" in result.reason
        and (result.rows[:, :, None] == task.search_knn(10).rows[:, None]).any(2).mean() > 0.9
    )
    assert (tpu_training.search(query, index, tmp_path / "out.csv", k=3000, rerank="none").rows >= 0).all()


@pytest.mark.parametrize("method", METHODS)
def test_filters_by_columns(tmp_path, method):
    random = np.random.default_rng(0)
    sides, days = ["rare", "rare", "", *random.choice(["left", "right"], 147)], random.integers(9, size=150)
    both = write_external_embeddings(tmp_path / "e", random.normal(size=(150, 8)), days % 5, side=sides, day=days)
    options = {"k": 10, "rerank": method, "same": ["side"], "other": ["Day"], "table": tmp_path / "long.csv"}
    for _ in range(2):  # Its own files may be replaced.
        result = tpu_training.search(both, both, tmp_path / "out.csv", both, **options)
    for query, rows in enumerate(result.rows):
        allowed = {n for n in range(150) if days[n] != days[query] and len({sides[n], sides[query]} - {""}) < 2}
        assert set(rows) - {-1} <= allowed and np.sum(rows >= 0) == min(10, len(allowed))
    header, *rows = read_csv(tmp_path / "long.csv")
    assert header[2:] == ["rank", "match", "match_label", "cosine", "score"] and len(rows) == np.sum(result.rows >= 0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("method", METHODS)
@given(
    st.integers(0, 99),
    st.sampled_from([1, 2, 33, 90]),
    st.sampled_from([1, 2, 40]),
    st.integers(1, 3),
    st.sampled_from([1, 2, 1000]),
)
def test_degenerate_input_still_gives_full_rankings(method, seed, index_count, labelled_count, width, classes):
    random = np.random.default_rng(seed)
    queries, index, labelled = (
        random.integers(-(seed % 2), 2, (count, width)).astype("f") for count in (3, index_count, labelled_count)
    )
    labels = np.unique(random.integers(classes, size=labelled_count), return_inverse=True)[1]
    rows = search_and_rerank(SearchTask(queries, index, labelled, labels), method, 50).rows
    assert rows.min() >= 0 and all(len(set(ranked_rows)) == min(50, index_count) for ranked_rows in rows.tolist())


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_whitening_the_query_twice_equals_whitening_both_sides(dtype):
    random = np.random.default_rng(0)
    queries, index = (3 + 9 * random.normal(size=(count, 24)).astype(dtype) for count in (5, 80))
    graph, rows = NeighbourGraph.from_vectors(index), random.integers(80, size=(5, 7))
    for cosines, transform in zip(
        graph.compute_raw_and_whitened_cosines(queries, index, rows), (np.asarray, graph.whiten_vectors), strict=True
    ):
        expected = oracles.normalize_rows(transform(queries)) @ oracles.normalize_rows(transform(index)).T
        np.testing.assert_allclose(cosines, np.take_along_axis(expected, rows, 1), atol=1e-5)
