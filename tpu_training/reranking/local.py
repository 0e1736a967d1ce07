"""The re-ranking stages of local matching. docs/local-matching.md explains the method."""

from tfrecords_tools.common.errors import InputError
from tpu_training.reranking.fusion import FusionWeights
from tpu_training.reranking.fusion_weights import select_unlabelled_weights
from tpu_training.reranking.match_scores import collect_match_scores
from tpu_training.reranking.task import SearchTask
from tpu_training.search.local_features import get_keypoint_features
from tpu_training.search.local_index import MAX_WHOLE_INDEX_SIZE, SHORTLIST_SIZE, LocalIndex
from tpu_training.search.ranking import Ranking


def rerank_local_adaptive(task: SearchTask, ranking: Ranking) -> Ranking:
    """As `rerank_local`, but only where it applies and only as strongly as suits the index."""
    if task.local_index is None:
        return ranking
    weights = task.fusion_weights = task.fusion_weights or select_unlabelled_weights(task.index, task.local_index)
    if not any(weights):
        task.remarks.append("No local matching: the vectors alone separate these classes. --rerank local applies it.")
        return ranking
    return rerank_local(task, ranking)


def rerank_local(task: SearchTask, ranking: Ranking) -> Ranking:
    if task.local_index is None:
        raise InputError("--rerank local needs local features on both sides, from one model: `embed --local`.")
    scores = task.match_scores = collect_match_scores(task, ranking)
    task.remarks.append(_describe_matching(task, task.local_index))
    fused_scores = scores.fuse_scores(task.fusion_weights or FusionWeights())
    return Ranking.ordered(fused_scores, scores.rows).truncate(ranking.rows.shape[1])


def _describe_matching(task: SearchTask, index: LocalIndex) -> str:
    assert task.query_local_features is not None
    if index.keypoint_features is None or get_keypoint_features(task.query_local_features) is None:
        return "Matched patches only. To add keypoints, run `embed --local` or `gallery refresh` again."
    if index.uses_shortlists:
        return (
            f"Matched keypoints and patches with each query's best {SHORTLIST_SIZE}, "
            f"as the index has over {MAX_WHOLE_INDEX_SIZE:,} images."
        )
    return "Matched keypoints and patches."
