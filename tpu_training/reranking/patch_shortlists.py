"""The patch scores of each query with its shortlist, on the CPU or on the engine."""

import itertools
from collections.abc import Iterator

import numpy as np

from tfrecords_tools.common.parallel import map_in_threads
from tfrecords_tools.common.progress import track_progress
from tpu_training.engines import host
from tpu_training.search.patches import (
    compute_patch_scores,
    compute_sign_products_float32,
    compute_sign_products_int8,
    match_patches,
)

PAIR_BATCH_SIZE, QUERIES_PER_REPLICA, MIN_PAIRS_FOR_ACCELERATOR = 25, 16, 100_000


def score_shortlists(queries: np.ndarray, index: np.ndarray, rows: np.ndarray, knn_backend: str = "auto") -> np.ndarray:
    """Returns the patch score of each query with each of its index `rows`, shaped like `rows`. Row −1 scores 0."""

    def match_query(query: int) -> np.ndarray:
        batches = np.array_split(rows[query].clip(0), -(-rows.shape[1] // PAIR_BATCH_SIZE))  # Each fits the CPU cache.
        features = queries[query : query + 1]
        products = (compute_sign_products_int8(features, index[batch]) for batch in batches)
        return np.concatenate([match_patches(np, features, each) for each in products], axis=1)

    prefers_engine = rows.size >= MIN_PAIRS_FOR_ACCELERATOR and host.is_single_accelerator_host()
    if knn_backend == "engine" or (knn_backend == "auto" and prefers_engine):
        matches = _match_shortlists_on_engine(queries, index, rows.clip(0))
    else:
        matches = map_in_threads(match_query, range(len(rows)))
    scores = np.zeros(rows.shape, np.float32)
    with track_progress("matching patches", len(rows)) as advance:
        for query, (is_valid, query_matches) in enumerate(zip(rows >= 0, matches, strict=True)):
            if is_valid.any():
                pair = queries[query : query + 1], index[rows[query, is_valid]]
                scores[query, is_valid] = compute_patch_scores(*pair, *query_matches[:, is_valid])
            advance(1)
    return scores


def _match_shortlists_on_engine(queries: np.ndarray, index: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Yields each query's `match_patches`, as (2, candidates, patches)."""
    from tpu_training import engines

    engine = engines.get_engine()
    from keras import ops  # Once the engine has loaded Keras quietly.

    from tpu_training.inference.engine_runner import EngineRunner

    def match_batch(_: object, features: np.ndarray, replicas: object) -> np.ndarray:
        features = ops.cast(features, "int32")
        query_features, candidate_features = features[:, :1], features[:, 1:]
        products = compute_sign_products_float32(ops, query_features, candidate_features)
        return ops.stack([ops.cast(each, "float32") for each in match_patches(ops, query_features, products)], axis=1)

    runner = EngineRunner(engine, engine.create_device_state({}), match_batch, min(QUERIES_PER_REPLICA, len(rows)))
    batches = np.resize(np.arange(len(rows)), (-(-len(rows) // runner.batch_size), runner.batch_size))
    features = (np.concatenate([queries[batch][:, None], index[rows[batch]]], axis=1) for batch in batches)
    matches = itertools.chain.from_iterable(map(runner.predict_batch, features))
    return (each.reshape(2, rows.shape[1], -1) for each in itertools.islice(matches, len(rows)))
