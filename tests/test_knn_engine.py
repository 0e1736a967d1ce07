"""The kNN on the engine, with the bfloat16 prefilter that an accelerator uses."""

import numpy as np
import oracles
import pytest
from helpers import get_engine
from test_knn import make_vectors
from test_step import skip_unless_engine

from tpu_training import engines
from tpu_training.data.vectors import l2_normalize
from tpu_training.formats.rows import concatenate_lazily
from tpu_training.search import knn, knn_engine
from tpu_training.search.index import build_index

pytestmark = pytest.mark.engine


def enable_prefilter(monkeypatch, replica_count=1):
    """Returns the engine, and a list that receives the candidate count and query count of each pass over the index."""
    engine, passes, search_blocks = get_engine(replica_count), [], knn_engine.DeviceIndex._search_blocks

    def record_pass(self, queries, k, candidate_count, advance):
        passes.append((candidate_count, len(queries)))
        return search_blocks(self, queries, k, candidate_count, advance)

    monkeypatch.setattr(engines, "get_engine", lambda: engine)
    monkeypatch.setattr(engine, "fast_dtype", "bfloat16")
    monkeypatch.setattr(knn_engine, "QUERY_TILE_ROWS", 16)
    monkeypatch.setattr(knn_engine, "INDEX_ROWS_PER_REPLICA", 700)
    monkeypatch.setattr(knn_engine.DeviceIndex, "_search_blocks", record_pass)
    return engine, passes


def record_index_transfers(monkeypatch, engine):
    row_counts, put_on_devices = [], engine.put_on_devices

    def record_transfer(parts):
        if parts[0].ndim == 2:  # Queries have three axes.
            row_counts.append(len(parts[0]))
        return put_on_devices(parts)

    monkeypatch.setattr(engine, "put_on_devices", record_transfer)
    return row_counts


def make_random_vectors(row_count):
    return np.random.default_rng(row_count).normal(size=(row_count, 48)).astype(np.float32)


@pytest.mark.parametrize("replica_count", [1, 2])
@pytest.mark.parametrize("kind", ["clusters", "ties", "near copies", "spiky", "signs"])
def test_prefiltered_search_equals_brute_force(monkeypatch, replica_count, kind):
    _, passes = enable_prefilter(monkeypatch, replica_count)
    both = make_vectors(np.random.default_rng(0), 2731, 48, kind)
    both[::97] = 0
    queries, index = both[:32], both[32:]
    result = knn.find_nearest_neighbours(queries, index, 10, "engine")
    assert passes[0] == (32, 32)
    oracles.assert_exact_neighbours(result.rows, queries, index, 10)
    cosines = np.take_along_axis(oracles.normalize_rows(queries) @ oracles.normalize_rows(index).T, result.rows, 1)
    np.testing.assert_allclose(result.scores, cosines, atol=2e-6)
    np.testing.assert_array_equal(result.rows, knn.find_nearest_neighbours(queries, index, 10, "numpy").rows)


def test_only_queries_that_fail_the_error_bound_are_repeated_in_float32(monkeypatch):
    _, passes = enable_prefilter(monkeypatch)
    queries, index = make_random_vectors(32), make_random_vectors(2699)
    # 200 cosines within 1e-3, which bfloat16 cannot order.
    index[100:300] = queries[5] + np.linspace(0.02, 0.05, 200)[:, None] * make_random_vectors(200)
    rows = knn.find_nearest_neighbours(queries[5:6], index, 10, "engine").rows
    oracles.assert_exact_neighbours(rows, queries[5:6], index, 10)
    assert passes == [(32, 1), (None, 1)]
    passes.clear()
    knn.find_nearest_neighbours(queries, make_random_vectors(2699), 10, "engine")
    assert passes == [(32, 32)]


def test_the_bound_includes_the_rounding_error_of_the_index(monkeypatch):
    enable_prefilter(monkeypatch)
    # The query is exact in bfloat16. All cosines round down to 0.75, and the last row's is the largest.
    cosines, index = 0.75 + np.linspace(1e-4, 1.9e-3, 600), np.zeros((600, 64), np.float32)
    index[:, 0], index[:, 1] = cosines, np.sqrt(1 - cosines**2)
    assert knn.find_nearest_neighbours(np.eye(1, 64), index, 1, "engine").rows.tolist() == [[599]]


def test_the_bound_includes_the_rounding_error_of_the_query(monkeypatch):
    enable_prefilter(monkeypatch)
    # The index is exact in bfloat16. The query's values all round to 0.125, so all rounded scores are 0.5.
    random = np.random.default_rng(0)
    query = 0.125 * (1 + np.linspace(-0.9, 0.9, 64)[None] * 2**-9)
    index = random.permuted(np.tile(np.float32(0.25) * (np.arange(64) < 16), (600, 1)), axis=1)
    index[-1] = 0.25 * (np.arange(64) >= 48)
    assert knn.find_nearest_neighbours(query, index, 1, "engine").rows.tolist() == [[599]]


def test_duplicates_are_listed_in_index_order_across_replicas_and_blocks(monkeypatch):
    enable_prefilter(monkeypatch, 2)
    originals = make_random_vectors(540)
    rows = knn.find_nearest_neighbours(originals[:32], np.tile(originals, (5, 1)), 3, "engine").rows
    np.testing.assert_array_equal(rows, np.arange(32)[:, None] + 540 * np.arange(3))


@pytest.mark.parametrize(("resident_fraction", "expected_transfers"), [(0.5, 4), (0, 8)])
def test_an_index_is_transferred_once_if_it_fits(monkeypatch, resident_fraction, expected_transfers):
    transfers = record_index_transfers(monkeypatch, enable_prefilter(monkeypatch)[0])
    monkeypatch.setattr(knn_engine, "RESIDENT_MEMORY_FRACTION", resident_fraction)
    queries, stored = make_random_vectors(64), make_random_vectors(2699).astype(np.float16)
    index = build_index(concatenate_lazily([stored[:1000], stored[1000:]]), "engine")
    rows = np.vstack([index.find_nearest(half, 10).rows for half in np.split(queries, 2)])
    oracles.assert_exact_neighbours(rows, queries, stored, 10)
    assert transfers == [675] * expected_transfers


def test_an_index_is_streamed_after_running_out_of_memory(monkeypatch):
    engine, _ = enable_prefilter(monkeypatch)
    queries, index = make_random_vectors(32), build_index(make_random_vectors(2699), "engine")
    put_on_devices = engine.put_on_devices

    def raise_on_third_block(parts):
        if len(index._device_index._resident_blocks) == 2:
            raise MemoryError
        return put_on_devices(parts)

    monkeypatch.setattr(engine, "put_on_devices", raise_on_third_block)
    monkeypatch.setattr(engine, "is_out_of_memory", lambda error: isinstance(error, MemoryError))
    rows = index.find_nearest(queries, 10).rows
    oracles.assert_exact_neighbours(rows, queries, index.vectors, 10)


def test_the_measured_rounding_error_is_that_of_the_compiled_values():
    from keras import ops

    from tpu_training.search.knn_program import round_to_bfloat16

    def round_vectors(state, batch, replicas):
        rounded, errors = round_to_bfloat16(batch["vectors"])
        return {}, {"rounded": ops.cast(rounded, "float32"), "errors": errors}

    engine, unit_vectors = get_engine(1), l2_normalize(make_random_vectors(50))
    outputs = engine.compile_program(round_vectors, engine.create_device_state({}), changes_state=False)(
        {"vectors": unit_vectors[None]}
    )
    assert not (outputs["rounded"].view(np.int32) & 0xFFFF).any()
    np.testing.assert_allclose(outputs["errors"], np.linalg.norm(unit_vectors - outputs["rounded"], axis=1), rtol=1e-5)
    assert outputs["errors"].max() <= 2**-8


def test_the_search_lowers_for_a_tpu():
    skip_unless_engine("jax")
    import jax

    from tpu_training.search.knn_program import SearchProgram

    engine, zeros = get_engine(8), np.zeros(8, np.int32)
    batch = {"queries": np.zeros((8, 2, 16, 48), "f"), "index": np.zeros((8, 5001, 48), "f")}
    jitted = engine.build_jitted_function(SearchProgram(10, 32), engine.create_device_state({}), changes_state=False)
    exported = jax.export.export(jitted, platforms=["tpu"])({}, batch | {"first_row": zeros, "skipped_rows": zeros})
    assert exported.platforms == ("tpu",) and exported.nr_devices == 8 and "bf16" in exported.mlir_module()
