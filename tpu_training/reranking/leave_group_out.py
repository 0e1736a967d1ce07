"""Leave-group-out re-ranking, which prevents label leakage when the labelled set contains the queries.

Excluding a query's own vote is not enough: it also votes for its neighbours, and so would retrieve those with its
label. Such queries are therefore ranked in groups, each without the labelled images of its own encounters.
"""

import math

import numpy as np

from tpu_training.evaluation.encounters import COPY_COSINE, find_copy_rows, find_encounters
from tpu_training.formats.embeddings import Embeddings, has_compatible_local_features
from tpu_training.formats.label_codes import encode_labels
from tpu_training.reranking.fusion_weights import fit_fusion_weights
from tpu_training.reranking.stages import RerankMethod, search_and_rerank
from tpu_training.reranking.task import SearchTask, build_local_index
from tpu_training.search.index import build_index
from tpu_training.search.ranking import Ranking

MAX_EXCLUDED_FRACTION = 0.2
"""The fraction of the labelled set that one group may exclude."""


def rank_with_labels(
    task: SearchTask, queries: Embeddings, index: Embeddings, labelled: Embeddings, method: RerankMethod, k: int
) -> Ranking:
    """As `search_and_rerank`, with `labelled` as the labelled set. `task` must be that of `queries` and `index`."""

    def set_labelled_set(task: SearchTask, subset: Embeddings) -> SearchTask:
        task.labelled_vectors, (task.labels,) = subset.vectors, encode_labels(subset.labels)
        task.index_copy_rows = find_copy_rows(index, subset)
        return task

    cosines, rows = build_index(labelled.vectors, task.knn_backend).search(queries.vectors, 1)
    copy_rows = np.where(cosines[:, 0] >= COPY_COSINE, rows[:, 0], find_copy_rows(queries, labelled))
    if (copy_rows < 0).all():
        if task.local_index and has_compatible_local_features(index, labelled):
            labelled_index = build_local_index(labelled, None, task.knn_backend)
            assert labelled_index
            task.fusion_weights = fit_fusion_weights(labelled, labelled_index)
        return search_and_rerank(set_labelled_set(task, labelled), method, k)

    (encounters,) = find_encounters([labelled]).codes
    query_encounters = np.unique(encounters[copy_rows[copy_rows >= 0]])
    group_count = min(
        len(query_encounters), math.ceil(np.isin(encounters, query_encounters).mean() / MAX_EXCLUDED_FRACTION)
    )
    group_of_encounter = np.full(encounters.max() + 1, -1)
    group_of_encounter[np.random.default_rng(0).permutation(query_encounters)] = (
        np.arange(len(query_encounters)) % group_count
    )
    # The other queries form a last group, which uses the entire labelled set.
    query_groups = np.where(copy_rows >= 0, group_of_encounter[encounters[copy_rows]], group_count)

    ranking = Ranking.allocate_empty(len(queries), min(k, len(index)))
    for group in np.unique(query_groups):
        query_indices, labelled_rows = (
            np.flatnonzero(query_groups == group),
            np.flatnonzero(group_of_encounter[encounters] != group),
        )
        group_task = task.select_queries(query_indices)
        ranking.scores[query_indices], ranking.rows[query_indices] = (
            search_and_rerank(set_labelled_set(group_task, labelled.select_rows(labelled_rows)), method, k)
            if len(labelled_rows)
            else group_task.search_knn(k)
        )
        task.graph, task.remarks = group_task.graph, group_task.remarks
    task.remarks.append(
        f"{np.sum(copy_rows >= 0):,} queries are in --train too, and were ranked without their own encounter's labels."
    )
    return ranking
