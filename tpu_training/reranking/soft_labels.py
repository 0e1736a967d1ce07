"""Soft labels: images are similar if their nearest labelled images have the same labels."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array

from tpu_training.data.vectors import l2_normalize
from tpu_training.reranking.sparse import build_sparse_matrix, iterate_sparse_products
from tpu_training.reranking.task import SearchTask
from tpu_training.search.ranking import Ranking, pad_ranking

LABELLED_NEIGHBOUR_COUNT = 5


def sum_cosines_by_label(neighbours: Ranking, labels: np.ndarray) -> csr_array:
    """Returns (images, labels): the summed cosines of the labelled `neighbours` that have each label."""
    return build_sparse_matrix(neighbours.scores.astype(np.float64), labels[neighbours.rows], labels.max() + 1)


def compute_soft_labels(task: SearchTask, source: str) -> csr_array:
    assert task.labels is not None
    return sum_cosines_by_label(task.find_labelled_neighbours(source, LABELLED_NEIGHBOUR_COUNT), task.labels)


def rerank_soft_label(task: SearchTask, ranking: Ranking) -> Ranking:
    """As published: by label similarity, then cosine, then index order; the earlier candidates fill the rest."""
    k = ranking.rows.shape[1]

    def iterate_candidates() -> Iterator[tuple[np.ndarray, ...]]:
        for query, (rows, similarities) in enumerate(
            iterate_sparse_products(compute_soft_labels(task, "queries"), compute_soft_labels(task, "index"))
        ):
            if len(rows) > k and not task.candidate_filter:  # Skip cosines outside the top k.
                is_top_k = similarities >= np.partition(similarities, -k)[-k]
                rows, similarities = rows[is_top_k], similarities[is_top_k]
            has_ties = len(np.unique(similarities)) < len(rows)
            yield (rows, similarities, _compute_query_cosines(task, query, rows)) if has_ties else (rows, similarities)

    return pad_ranking(task.select_top_k(iterate_candidates(), k), ranking.rows)


def rerank_label_term(task: SearchTask, ranking: Ranking) -> Ranking:
    """Ranks by cosine plus label similarity, with each side's soft labels divided by the neighbour count."""
    knn_ranking = task.search_knn(ranking.rows.shape[1])

    def iterate_candidates() -> Iterator[tuple[np.ndarray, ...]]:
        # Exact over the whole index: a row with no label term can only rank if it is a plain neighbour.
        for query, (rows, terms) in enumerate(
            iterate_sparse_products(
                compute_soft_labels(task, "queries") / LABELLED_NEIGHBOUR_COUNT,
                compute_soft_labels(task, "index") / LABELLED_NEIGHBOUR_COUNT,
            )
        ):
            is_knn_only = ~np.isin(knn_ranking.rows[query], rows) & (knn_ranking.rows[query] >= 0)
            totals = np.concatenate(
                [_compute_query_cosines(task, query, rows) + terms, knn_ranking.scores[query, is_knn_only]]
            )
            yield np.concatenate([rows, knn_ranking.rows[query, is_knn_only]]), totals

    return task.select_top_k(iterate_candidates(), ranking.rows.shape[1])


def _compute_query_cosines(task: SearchTask, query: int, rows: np.ndarray) -> np.ndarray:
    return np.einsum("nd,d->n", l2_normalize(task.index[rows]), l2_normalize(task.queries[query : query + 1])[0])
