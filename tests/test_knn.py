import os
import sys

import numpy as np
import oracles
import pytest
from helpers import get_engine
from hypothesis import given
from hypothesis import strategies as st

from tpu_training import engines
from tpu_training.data.vectors import l2_normalize
from tpu_training.search import exact, int8_matmul, int8_prefilter, knn, knn_cpu
from tpu_training.search import index as indexes


def make_vectors(random, count, width, kind):
    if kind == "ties":
        return random.integers(-1, 2, (count, width)).astype(np.float32)
    if kind == "spiky":
        return random.standard_cauchy((count, width)).astype(np.float32)
    if kind == "signs":  # Every code at its extreme, where a 16-bit sum could saturate.
        return np.where(random.random((count, width)) < 0.9, 1, -1).astype(np.float32)
    noise_std = 1e-4 if kind == "near copies" else 1
    return (
        random.normal(size=(3, width))[random.integers(3, size=count)] + noise_std * random.normal(size=(count, width))
    ).astype(np.float32)


@given(
    st.integers(0, 999),
    st.integers(1, 200),
    st.integers(1, 700),
    st.integers(1, 20),
    st.integers(1, 120),
    st.sampled_from(["clusters", "ties", "near copies"]),
)
def test_equals_brute_force(seed, query_count, index_count, width, k, kind):
    random = np.random.default_rng(seed)
    queries, index = make_vectors(random, query_count, width, kind), make_vectors(random, index_count, width, kind)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exact, "QUERY_CHUNK_VALUES", 1500)
        for name, size in {"QUERY_TILE_ROWS": 16, "INDEX_TILE_ROWS": 32, "INDEX_BLOCK_VALUES": 2000}.items():
            patch.setattr(knn_cpu, name, size)
        neighbours = knn.find_nearest_neighbours(queries, index, k)
    oracles.assert_exact_neighbours(neighbours.rows, queries, index, k)
    np.testing.assert_allclose(
        neighbours.scores,
        np.take_along_axis(oracles.normalize_rows(queries) @ oracles.normalize_rows(index).T, neighbours.rows, 1),
        atol=2e-6,
    )


KINDS = st.sampled_from(["clusters", "ties", "near copies", "spiky", "signs"])


def enable_prefilter(patch, max_fraction):
    for name in ("MIN_QUERIES_FOR_PREFILTER", "MIN_MULTIPLICATIONS_FOR_PREFILTER"):
        patch.setattr(indexes, name, 0)
    for name, value in {"QUERY_TILE_ROWS": 16, "INDEX_TILE_ROWS": 32, "MAX_CANDIDATE_FRACTION": max_fraction}.items():
        patch.setattr(knn_cpu, name, value)


@given(st.integers(0, 999), st.integers(1, 70), st.integers(32, 300), KINDS)
def test_prefilter_passes_every_pair_that_reaches_the_minimum_score(seed, count, width, kind):
    vectors = l2_normalize(make_vectors(np.random.default_rng(seed), count + 9, width, kind))
    queries, tile = vectors[:9], vectors[9:]
    cosines = tile.astype(np.float64) @ queries.astype(np.float64).T
    min_scores = np.sort(cosines, axis=0)[count // 2]
    passed = np.zeros(cosines.shape, bool)
    passed[
        int8_prefilter.find_candidate_pairs(
            int8_prefilter.quantize_queries(queries), int8_prefilter.quantize_index_tile(tile), min_scores, np.inf
        )
    ] = True
    assert passed[cosines >= min_scores].all()
    assert not passed[cosines < min_scores - 0.3].any()


@given(st.integers(0, 999), st.integers(32, 600), st.sampled_from([0, 1e-4, 0.01, 0.1, 3]), st.booleans())
def test_centring_keeps_the_prefilter_exact_and_makes_it_selective(seed, width, noise_std, has_outliers):
    random = np.random.default_rng(seed)
    vectors = l2_normalize(random.normal(size=width) + noise_std * random.normal(size=(209, width)))
    vectors[-20:] *= -1 if has_outliers else 1
    queries, tile = vectors[:9], vectors[9:]
    cosines = tile.astype(np.float64) @ queries.astype(np.float64).T
    min_scores, centring = np.sort(cosines, axis=0)[-5], int8_prefilter.CentringTransform(queries)
    centred, offsets = centring.transform_queries(queries)
    sides = int8_prefilter.quantize_queries(centred), int8_prefilter.quantize_index_tile(centring.transform_index(tile))
    passed = np.zeros(cosines.shape, bool)
    passed[int8_prefilter.find_candidate_pairs(*sides, min_scores - offsets, np.inf)] = True
    assert passed[cosines >= min_scores].all()
    if noise_std >= 0.1 and not has_outliers:
        assert passed.mean() < 0.15


@given(st.integers(0, 999), st.integers(32, 70), st.integers(1, 20), KINDS, st.sampled_from([0.1, 0.3, 1.0]))
def test_prefiltered_search_equals_brute_force(seed, width, k, kind, max_fraction):
    vectors = make_vectors(np.random.default_rng(seed), 1540, width, kind)
    vectors[::97] = 0
    queries, index = vectors[:40], np.asfortranarray(vectors[40:])
    with pytest.MonkeyPatch.context() as patch:
        enable_prefilter(patch, max_fraction)
        neighbours = knn.find_nearest_neighbours(queries, index, k)
    oracles.assert_exact_neighbours(neighbours.rows, queries, index, k)
    np.testing.assert_allclose(
        neighbours.scores,
        np.take_along_axis(oracles.normalize_rows(queries) @ oracles.normalize_rows(index).T, neighbours.rows, 1),
        atol=2e-6,
    )


@pytest.mark.parametrize("k", [1, 3])
def test_duplicates_are_in_index_order_with_the_prefilter(monkeypatch, k):
    enable_prefilter(monkeypatch, 0.5)
    random = np.random.default_rng(0)
    originals = random.normal(size=(200, 64)).astype(np.float32)
    neighbours = knn.find_nearest_neighbours(
        originals + 0.1 * random.normal(size=(200, 64)), np.tile(originals, (5, 1)), k
    )
    np.testing.assert_array_equal(neighbours.rows, np.arange(200)[:, None] + 200 * np.arange(k))


def test_telemetry_is_disabled_before_onnx_runtime_is_imported(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ImportError):
        int8_matmul.get_onnx_session.__wrapped__()
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


@given(st.integers(0, 999), st.integers(1, 70), st.sampled_from([7, 33, 384]), st.sampled_from([1, 5, 40]))
def test_identical_vectors_tie_at_any_position(seed, query_count, width, k):
    random = np.random.default_rng(seed)
    originals, original_rows = (
        random.normal(size=(9, width)).astype("f"),
        random.integers(9, size=random.integers(40, 300)),
    )
    queries = random.normal(size=(query_count, width)).astype("f")
    expected = np.argsort(
        -(oracles.normalize_rows(queries) @ oracles.normalize_rows(originals).T)[:, original_rows], kind="stable"
    )[:, :k]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(knn_cpu, "INDEX_BLOCK_VALUES", 23 * width)
        np.testing.assert_array_equal(knn.find_nearest_neighbours(queries, originals[original_rows], k).rows, expected)


def test_ties_go_in_index_order():
    assert knn.find_nearest_neighbours(np.array([[1.0, 0]]), np.tile([[0, 1], [2, 0]], (3000, 1)), 4).rows.tolist() == [
        [1, 3, 5, 7]
    ]


@pytest.mark.parametrize(
    ("dtype", "scale"), [("float16", 300), ("float32", 1e25), ("float32", 1e-25), ("float64", 1e100), ("int8", 30)]
)
def test_any_type_and_scale(dtype, scale):
    index = (np.random.default_rng(0).normal(size=(200, 16)) * scale).astype(dtype)
    oracles.assert_exact_neighbours(knn.find_nearest_neighbours(index[:9], index, 5).rows, index[:9], index, 5)


@pytest.mark.engine
@pytest.mark.parametrize(("replicas", "index_count"), [(1, 333), (8, 1001), (8, 5)])
def test_engine_search_equals_brute_force(monkeypatch, replicas, index_count):
    from tpu_training.search import knn_engine

    monkeypatch.setattr(engines, "get_engine", lambda: get_engine(replicas))
    monkeypatch.setattr(knn_engine, "QUERY_TILE_ROWS", 16)
    monkeypatch.setattr(knn_engine, "INDEX_ROWS_PER_REPLICA", 50)
    random = np.random.default_rng(0)
    queries, index = make_vectors(random, 37, 12, "clusters"), make_vectors(random, index_count, 12, "clusters")
    oracles.assert_exact_neighbours(knn.find_nearest_neighbours(queries, index, 20, "engine").rows, queries, index, 20)


@pytest.mark.engine
@pytest.mark.parametrize(("dtype", "scale"), [("float32", 1e25), ("float32", 1e-25), ("float64", 1e100)])
def test_the_engine_takes_any_scale_and_compiles_once(monkeypatch, dtype, scale):
    engine, index = engines.get_engine(), (np.random.default_rng(0).normal(size=(300, 16)) * scale).astype(dtype)
    index[70] = 0
    oracles.assert_exact_neighbours(
        knn.find_nearest_neighbours(index[:9], index, 3, "engine").rows, index[:9], index, 3
    )
    monkeypatch.setattr(engine, "compile_program", None)
    oracles.assert_exact_neighbours(
        knn.find_nearest_neighbours(index[9:18], index, 3, "engine").rows, index[9:18], index, 3
    )


@given(st.integers(0, 999), st.integers(32, 300), st.integers(1, 40), KINDS)
def test_single_query_index_equals_float32_search(seed, width, k, kind):
    vectors = make_vectors(np.random.default_rng(seed), 505, width, kind)
    vectors[::101] = 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(indexes, "QUANTIZED_SIZE_RANGE", range(2**32))
        patch.setattr(int8_prefilter, "PARTITION_VALUES", 7000)
        index = indexes.SingleQueryIndex(vectors[5:])
        rows = np.vstack([index.find_nearest(query[None], k).rows for query in vectors[:5]])
    oracles.assert_exact_neighbours(rows, vectors[:5], vectors[5:], k)
    np.testing.assert_array_equal(rows, knn.find_nearest_neighbours(vectors[:5], vectors[5:], k).rows)


@pytest.mark.parametrize("index_class", [indexes.FlatIndex, indexes.Int8PrefilterIndex, indexes.SingleQueryIndex])
def test_each_cpu_index_applies_a_candidate_filter(monkeypatch, index_class):
    enable_prefilter(monkeypatch, 0.5)
    vectors = make_vectors(np.random.default_rng(0), 940, 48, "clusters")
    queries, index = vectors[:40], vectors[40:]
    rows = index_class(index).search(queries, 5, lambda _, rows: rows % 3 == 0).rows
    assert not (rows % 3).any()
    oracles.assert_exact_neighbours(rows // 3, queries, index[::3], 5)
