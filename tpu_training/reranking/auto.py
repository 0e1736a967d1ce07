"""`--rerank auto`: local matching, then diffusion over the neighbour graph, and label propagation.

docs/reranking.md explains the method. No query or index label reaches this module, and no query affects another.
"""

from collections.abc import Iterator

import numpy as np

from tpu_training.evaluation.encounters import COPY_COSINE
from tpu_training.reranking.local import rerank_local_adaptive
from tpu_training.reranking.task import SearchTask
from tpu_training.search.knn import find_nearest_neighbours
from tpu_training.search.ranking import Ranking

MIN_GRAPH_INDEX_SIZE, MAX_UNSTORED_GRAPH_SIZE = 64, 50_000
MIN_DIFFUSION_STRENGTH, COPY_SAMPLE_SIZE = 0.02, 32
BACKGROUND_RANK = 20
"""A query's score range is its best score minus the score at this rank."""
DIFFUSION_WEIGHT, FULL_WEIGHT_CLUSTERING_COEFFICIENT = 14.0, 0.4
"""The boost of the highest diffusion score, in the vectors' score ranges, and the coefficient that it requires."""
VECTOR_FRACTION_EXPONENT = 1.5
"""The graph knows only the vectors, so the boost shrinks with their share of the range after local matching."""


def rerank_auto(task: SearchTask, ranking: Ranking) -> Ranking:
    vector_scores, ranking = ranking.scores, rerank_local_adaptive(task, ranking)
    has_labels = task.labels is not None and task.labels.max() > 0
    if len(task.index) < MIN_GRAPH_INDEX_SIZE:
        task.remarks.append(f"No diffusion: the index has under {MIN_GRAPH_INDEX_SIZE} images, too few for a graph.")
        return ranking
    if len(task.index) > MAX_UNSTORED_GRAPH_SIZE and task.graph is None and not has_labels:
        task.remarks.append(
            f"No diffusion: the index has over {MAX_UNSTORED_GRAPH_SIZE:,} images and no stored graph. "
            "For better rankings, run `index` on it once."
        )
        return ranking
    if not has_labels and _is_mostly_copies(task.index):
        task.remarks.append("No diffusion: the index mainly holds copies of the same images.")
        return ranking
    from tpu_training.reranking.diffusion import Diffusion
    from tpu_training.reranking.label_propagation import compute_label_terms
    from tpu_training.reranking.sparse import add_sparse_rows

    diffusion = Diffusion(task, ranking)
    if diffusion.graph.is_dominated_by_bursts() and not has_labels:
        task.remarks.append("No diffusion: the index's graph mainly joins near-identical frames.")
        return ranking
    strength = min(1.0, diffusion.graph.compute_clustering_coefficient() / FULL_WEIGHT_CLUSTERING_COEFFICIENT) ** 2
    if strength < MIN_DIFFUSION_STRENGTH and not has_labels:
        task.remarks.append("No diffusion: the index's graph has no clusters.")
        return ranking
    task.remarks.append(f"Chose diffusion over the index's neighbour graph, at {strength:.0%} of full strength.")
    diffusion_scores = (
        map(add_sparse_rows, diffusion.diffuse_seeds(), compute_label_terms(task, diffusion))
        if has_labels
        else diffusion.diffuse_seeds()
    )
    return task.select_top_k(
        _add_diffusion_scores(ranking, vector_scores, diffusion_scores, DIFFUSION_WEIGHT * strength),
        ranking.rows.shape[1],
    )


def _is_mostly_copies(index: np.ndarray) -> bool:
    """By a sample, as ties make such an index's graph slow to build."""
    sample = index[np.arange(len(index))[:: len(index) // COPY_SAMPLE_SIZE + 1]]
    return bool(np.mean(find_nearest_neighbours(sample, index, 2, "numpy").scores[:, 1] >= COPY_COSINE) > 0.5)


def _compute_score_range(scores: np.ndarray) -> float:
    """`scores` descend, and end with −∞ where there is no candidate."""
    leading = scores[: BACKGROUND_RANK + 1]
    return float(leading[0] - leading[np.isfinite(leading)][-1])


def _add_diffusion_scores(
    ranking: Ranking,
    vector_scores: np.ndarray,
    diffusion_scores: Iterator[tuple[np.ndarray, np.ndarray]],
    max_weight: float,
) -> Iterator[tuple[np.ndarray, ...]]:
    for scores, rows, cosines, (diffused_rows, diffused_scores) in zip(
        ranking.scores, ranking.rows, vector_scores, diffusion_scores, strict=True
    ):
        scores, rows = scores[rows >= 0].astype(np.float64), rows[rows >= 0]
        if not len(rows):
            yield rows, scores
            continue
        all_rows, inverse = np.unique(np.concatenate([rows, diffused_rows]), return_inverse=True)
        ranked_indices, diffused_indices = inverse[: len(rows)], inverse[len(rows) :]
        base_scores, boosts = np.full(len(all_rows), scores[-1]), np.zeros(len(all_rows))
        base_scores[ranked_indices] = scores
        boosts[diffused_indices] = np.sqrt(diffused_scores / diffused_scores.max())
        boosts[ranked_indices[0]] = 1  # The graph is no more reliable than the best match, so that stays first.
        vector_range, score_range = _compute_score_range(cosines[: len(rows)]), _compute_score_range(scores)
        vector_fraction = vector_range / score_range if score_range > vector_range else 1
        weight = max_weight * vector_range * vector_fraction**VECTOR_FRACTION_EXPONENT
        is_ranked = np.bincount(ranked_indices, minlength=len(all_rows))
        yield all_rows, base_scores + weight * boosts, is_ranked
