"""The metrics that `evaluate` reports, aggregated from per-query results."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from tpu_training.evaluation import metrics
from tpu_training.evaluation.metrics import ConfidenceInterval, compute_ratio
from tpu_training.evaluation.retrieval import PerQueryMetrics

MIN_INDIVIDUALS_FOR_INTERVAL = 2
WORST_CLASS_COUNT, MAX_PRINTED_ROWS = 10, 20
METRIC_TITLES = {"map@100": "mAP@100", "top1": "top-1", "top5": "top-5", "gap": "GAP", "open_set": "open-set score"}

Statistic = Callable[[np.ndarray], float]
"""Computes a metric from query weights of shape (queries,)."""


@dataclass(repr=False)
class Evaluation:
    scores: dict[str, float]
    intervals: dict[str, ConfidenceInterval]
    """95% bootstrap intervals, over individuals."""
    queries: int
    """The number of queries with a relevant gallery image."""
    gallery: int
    unmatched_queries: int
    """Labelled queries with no relevant image. They count only in GAP and the open-set score, as new individuals."""
    remarks: list[str]
    worst_classes: pd.DataFrame
    breakdowns: dict[str, pd.DataFrame] = field(default_factory=dict)

    def as_dict(self) -> dict[str, Any]:
        return {
            **dict.fromkeys(METRIC_TITLES),
            **self.scores,
            "queries": self.queries,
            "gallery": self.gallery,
            "unmatched_queries": self.unmatched_queries,
            "intervals": self.intervals,
            "by": {name: table.to_dict("index") for name, table in self.breakdowns.items()},
            "worst_classes": self.worst_classes.to_dict("index"),
            "remarks": self.remarks,
        }

    def __repr__(self) -> str:
        lines = [f"{self.queries:,} queries, a gallery of {self.gallery:,}"]
        for name, value in self.scores.items():
            interval = " (95% within {:.3f} to {:.3f})".format(*self.intervals[name]) if name in self.intervals else ""
            lines.append(f"  {METRIC_TITLES[name]:<15}{value:.4f}{interval}")
        lines += self.remarks
        tables = {f"By {name}": table for name, table in self.breakdowns.items()} | {
            "Worst classes": self.worst_classes
        }
        for title, table in tables.items():
            text = table.rename(columns=METRIC_TITLES).to_string(
                float_format="{:.3f}".format, max_rows=MAX_PRINTED_ROWS
            )
            lines += [f"{title}:", *(f"  {line}" for line in text.splitlines())]
        return "\n".join(lines)


def summarise_queries(
    query_metrics: PerQueryMetrics,
    statistics: dict[str, Statistic],
    labels: list[str],
    gallery_size: int,
    remarks: list[str],
    columns: dict[str, list[str]],
    label_codes: np.ndarray,
) -> Evaluation:
    """`labels`, their `label_codes` and each of `columns` have one value per query."""
    return Evaluation(
        {name: statistic(np.ones(len(labels))) for name, statistic in statistics.items()},
        compute_confidence_intervals(statistics, label_codes),
        int(query_metrics.is_scored.sum()),
        gallery_size,
        int(np.sum(~query_metrics.is_scored)),
        remarks,
        find_worst_classes(query_metrics, labels),
        {name: compute_breakdown(query_metrics, cells) for name, cells in columns.items()},
    )


def compute_query_scores(query_metrics: PerQueryMetrics) -> dict[str, np.ndarray]:
    """Returns the per-query values of the metrics that are unweighted means."""
    return {
        "map@100": query_metrics.average_precisions,
        "top1": query_metrics.first_hit_ranks == 1,
        "top5": query_metrics.first_hit_ranks <= 5,
    }


def build_statistics(
    query_metrics: PerQueryMetrics, confidences: np.ndarray, labels: np.ndarray, is_answer_correct: np.ndarray | None
) -> dict[str, Statistic]:
    """`is_answer_correct` is about the one open-set answer, a name or a new individual. Each array is (queries,)."""
    is_known, is_correct = query_metrics.is_scored, query_metrics.first_hit_ranks == 1

    def make_weighted_mean(values: np.ndarray, base_weights: np.ndarray) -> Statistic:
        weighted_values = np.where(base_weights > 0, values * base_weights, 0)
        return lambda weights: compute_ratio(weights @ weighted_values, weights @ base_weights)

    statistics = {
        name: make_weighted_mean(values, is_known.astype(float))
        for name, values in compute_query_scores(query_metrics).items()
    }
    order = np.argsort(-confidences, kind="stable")
    sorted_correct, sorted_known = is_correct[order], is_known[order]
    statistics["gap"] = lambda weights: metrics.compute_global_average_precision(
        sorted_correct, sorted_known, weights[order]
    )
    if is_answer_correct is not None:
        balance = metrics.compute_balancing_weights(2 * labels + is_known)
        known_accuracy = make_weighted_mean(is_answer_correct, balance * is_known)
        new_accuracy = make_weighted_mean(is_answer_correct, balance * ~is_known)
        statistics["open_set"] = lambda weights: float(
            metrics.compute_open_set_score(known_accuracy(weights), new_accuracy(weights))
        )
    return statistics


def compute_confidence_intervals(statistics: dict[str, Statistic], labels: np.ndarray) -> dict[str, ConfidenceInterval]:
    if len(np.unique(labels)) < MIN_INDIVIDUALS_FOR_INTERVAL:
        return {}
    return {name: metrics.compute_bootstrap_interval(statistic, labels) for name, statistic in statistics.items()}


def compute_breakdown(query_metrics: PerQueryMetrics, cells: list[str]) -> pd.DataFrame:
    groups = pd.DataFrame(compute_query_scores(query_metrics))[query_metrics.is_scored].groupby(
        np.array(cells, object)[query_metrics.is_scored]
    )
    return groups.mean().assign(queries=groups.size())


def find_worst_classes(query_metrics: PerQueryMetrics, labels: list[str]) -> pd.DataFrame:
    return compute_breakdown(query_metrics, labels).sort_values(["map@100", "queries"], ascending=[True, False])[
        :WORST_CLASS_COUNT
    ]
