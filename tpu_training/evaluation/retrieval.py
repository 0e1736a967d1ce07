"""Scoring rankings by labels: an image is relevant if it has the query's label and is from another encounter."""

from dataclasses import dataclass

import numpy as np

from tfrecords_tools.common.labels import collect_individuals, count_placeholders
from tpu_training.evaluation.encounters import Encounters
from tpu_training.evaluation.metrics import RETRIEVAL_DEPTH, compute_average_precisions
from tpu_training.formats.items import Items
from tpu_training.formats.label_codes import encode_labels
from tpu_training.formats.rows import select_rows_lazily
from tpu_training.search.exact import split_query_batches
from tpu_training.search.index import search_excluding_groups
from tpu_training.search.ranking import compact_rows

NO_HIT_RANK = RETRIEVAL_DEPTH + 1


@dataclass
class PerQueryMetrics:
    """Arrays of shape (queries,)."""

    average_precisions: np.ndarray
    """NaN for a query with no relevant image."""
    first_hit_ranks: np.ndarray
    """The rank of the first relevant image, from 1, or `NO_HIT_RANK`."""

    @property
    def is_scored(self) -> np.ndarray:
        return ~np.isnan(self.average_precisions)

    def compute_mean_average_precision(self, mask: np.ndarray | bool = True) -> float | None:
        """Returns mAP@100 over the queries in `mask`, or None if none has a relevant image."""
        counted = self.average_precisions[self.is_scored & mask]
        return float(counted.mean()) if len(counted) else None


@dataclass
class GroundTruth:
    """Labels and encounters as codes. A label of −1 is none.

    An encounter is split by label: other individuals in it are a query's hardest wrong matches, and must count.
    """

    query_labels: np.ndarray
    gallery_labels: np.ndarray
    query_encounters: np.ndarray
    gallery_encounters: np.ndarray

    def __post_init__(self) -> None:
        self.query_encounters, self.gallery_encounters = np.split(
            _split_encounters_by_label(
                np.concatenate([self.query_encounters, self.gallery_encounters]),
                np.concatenate([self.query_labels, self.gallery_labels]),
            ),
            [len(self.query_labels)],
        )
        label_count = max(self.query_labels.max(initial=0), self.gallery_labels.max(initial=0)) + 2
        same_label = _count_occurrences(self.query_labels, self.gallery_labels)
        same_both = _count_occurrences(
            self.query_encounters * label_count + self.query_labels,
            self.gallery_encounters * label_count + self.gallery_labels,
        )
        self.relevant_counts = np.where(self.query_labels >= 0, same_label - same_both, 0)
        self.excluded_counts = np.where(self.query_labels >= 0, same_both, 0)

    @classmethod
    def from_items(cls, query: Items, gallery: Items, encounters: Encounters) -> "GroundTruth":
        gallery_labels, query_labels = encode_labels(gallery.labels, query.labels)
        return cls(query_labels, gallery_labels, *encounters.codes)

    def evaluate_rankings(self, rankings: np.ndarray, queries: np.ndarray | slice = slice(None)) -> PerQueryMetrics:
        """`rankings` holds gallery rows, and −1 for none. Rows of a query's own encounter are skipped."""
        is_counted = (rankings >= 0) & (self.gallery_encounters[rankings] != self.query_encounters[queries, None])
        rankings = compact_rows(rankings, is_counted, RETRIEVAL_DEPTH, -1)
        hits = (self.gallery_labels[rankings] == self.query_labels[queries, None]) & (rankings >= 0)
        relevant = self.relevant_counts[queries]
        precisions = np.where(relevant > 0, compute_average_precisions(hits, relevant), np.nan)
        return PerQueryMetrics(
            precisions, np.where(hits.any(axis=1) & (relevant > 0), hits.argmax(axis=1) + 1, NO_HIT_RANK)
        )

    def evaluate_knn(
        self, queries: np.ndarray, gallery: np.ndarray, knn_backend: str = "auto"
    ) -> tuple[PerQueryMetrics, np.ndarray]:
        """Evaluates kNN in batches. Returns the metrics and each query's best score.

        `queries` is (Q, width) and `gallery` (N, width). Every result has one value per query.
        """
        query_metrics = PerQueryMetrics(np.empty(len(queries)), np.empty(len(queries), int))
        best_cosines = np.empty(len(queries), np.float32)
        for batch in split_query_batches(np.arange(len(queries)), 4 * RETRIEVAL_DEPTH):
            encounters = self.query_encounters[batch], self.gallery_encounters
            neighbours = search_excluding_groups(
                select_rows_lazily(queries, batch), gallery, RETRIEVAL_DEPTH, *encounters, knn_backend
            )
            batch_metrics = self.evaluate_rankings(neighbours.rows, batch)
            query_metrics.average_precisions[batch] = batch_metrics.average_precisions
            query_metrics.first_hit_ranks[batch] = batch_metrics.first_hit_ranks
            best_cosines[batch] = neighbours.scores[:, 0]
        return query_metrics, best_cosines


def describe_missing_matches(query: Items, gallery: Items) -> str:
    """Explains why no query has a relevant gallery image."""
    query_labels, gallery_labels = collect_individuals(query.labels), collect_individuals(gallery.labels)
    if query_labels.isdisjoint(gallery_labels):
        query_example, gallery_example = min(query_labels, default=""), min(gallery_labels, default="")
        return f"the two sides share no label (one has {query_example!r}, the other {gallery_example!r})"
    return "no query's label occurs outside its own encounter"


def describe_placeholder_labels(**sides: Items) -> list[str]:
    counts = {name: count_placeholders(items.labels) for name, items in sides.items()}
    return [
        f"{count:,} {name} images have no label, or one such as 'unknown', and count as no individual"
        for name, count in counts.items()
        if 0 < count < len(sides[name])
    ]


def _split_encounters_by_label(encounters: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """An encounter of one individual stays whole, as its unlabelled images probably show that one too."""
    pair_codes = encounters.astype(np.int64) * (labels.max(initial=0) + 2) + labels + 1
    _, first_rows, pair_indices = np.unique(pair_codes, return_index=True, return_inverse=True)
    labelled_encounters = encounters[first_rows[labels[first_rows] >= 0]]
    is_shared = _count_occurrences(encounters, labelled_encounters) > 1
    return np.where(is_shared, encounters.max(initial=0) + 1 + pair_indices, encounters)


def _count_occurrences(values: np.ndarray, reference: np.ndarray) -> np.ndarray:
    ordered = np.sort(reference)
    return np.searchsorted(ordered, values, "right") - np.searchsorted(ordered, values, "left")
