"""Runs the matchers: keypoints find candidates in the whole index, and patches compare the best of all candidates."""

import numpy as np

from tfrecords_tools.common.parallel import map_in_threads
from tfrecords_tools.common.progress import track_progress
from tpu_training.data.vectors import compute_paired_cosines
from tpu_training.reranking.fusion import FusionWeights, MatchScores
from tpu_training.reranking.patch_shortlists import score_shortlists
from tpu_training.reranking.task import SearchTask
from tpu_training.search.keypoint_index import VERIFIED_CANDIDATE_COUNT
from tpu_training.search.keypoints import Keypoints
from tpu_training.search.local_features import get_keypoint_features, get_patch_features
from tpu_training.search.ranking import Ranking

PATCH_SHORTLIST_SIZE = 50


def collect_match_scores(task: SearchTask, ranking: Ranking) -> MatchScores:
    """The candidates are those of `ranking`, followed by those that only keypoints find."""
    assert task.query_local_features is not None and task.local_index is not None
    rows, keypoint_scores = _match_keypoints(task, ranking)
    queries, columns = np.nonzero(rows[:, ranking.rows.shape[1] :] >= 0)
    columns += ranking.rows.shape[1]
    global_scores = np.pad(ranking.scores, [(0, 0), (0, VERIFIED_CANDIDATE_COUNT)])
    # An earlier stage's scores need not be cosines, so a further candidate scores at most as its last one.
    lowest = ranking.scores.min(axis=1, where=ranking.rows >= 0, initial=np.inf)
    cosines = compute_paired_cosines(task.queries, queries, task.index, rows[queries, columns])
    global_scores[queries, columns] = np.minimum(cosines, lowest[queries])

    scores = MatchScores(rows, global_scores, keypoint_scores, np.zeros(rows.shape, np.float32))
    by_score = np.argsort(np.where(rows >= 0, -scores.fuse_scores(FusionWeights()), np.inf), axis=1, kind="stable")
    best_columns = by_score[:, : min(PATCH_SHORTLIST_SIZE, len(task.index))]
    patch_scores = score_shortlists(
        get_patch_features(task.query_local_features),
        task.local_index.patch_features,
        np.take_along_axis(rows, best_columns, axis=1),
        task.knn_backend,
    )
    np.put_along_axis(scores.patch_scores, best_columns, patch_scores, axis=1)
    return scores


def _match_keypoints(task: SearchTask, ranking: Ranking) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows of `ranking` with `VERIFIED_CANDIDATE_COUNT` further columns, and their keypoint scores."""
    assert task.query_local_features is not None and task.local_index is not None
    features, index, candidate_filter = (
        get_keypoint_features(task.query_local_features),
        task.local_index,
        task.candidate_filter,
    )
    rows = np.pad(ranking.rows, [(0, 0), (0, VERIFIED_CANDIDATE_COUNT)], constant_values=-1)
    scores = np.zeros(rows.shape, np.float32)
    if features is None or index.keypoint_features is None:
        return rows, scores

    def match_query(query: int) -> None:
        def is_allowed(candidates: np.ndarray) -> np.ndarray:
            assert candidate_filter
            return candidate_filter(np.array([query]), candidates.reshape(1, -1)).reshape(candidates.shape)

        keypoints, listed = Keypoints.from_bytes(features[query : query + 1]), ranking.rows[query]
        matches = index.match_keypoints(keypoints, listed, candidate_filter and is_allowed)
        scores_by_row = {row: each.score for row, each in matches.items() if each.score}
        further = sorted(scores_by_row.keys() - set(listed.tolist()), key=lambda row: (-scores_by_row[row], row))
        further = further[:VERIFIED_CANDIDATE_COUNT]
        rows[query, len(listed) : len(listed) + len(further)] = further
        scores[query] = [scores_by_row.get(row, 0) for row in rows[query].tolist()]

    index.prepare_index()
    map_queries = map if index.is_on_engine else map_in_threads  # An engine runs one program at a time.
    with track_progress("matching keypoints", len(rows)) as advance:
        for _ in map_queries(match_query, range(len(rows))):
            advance(1)
    return rows, scores
