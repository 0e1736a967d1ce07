"""The scores that `search` reports when both sides have labels."""

from collections.abc import Mapping

import numpy as np

from tpu_training.evaluation.encounters import NO_GROUP, find_encounters
from tpu_training.evaluation.retrieval import GroundTruth, describe_missing_matches, describe_placeholder_labels
from tpu_training.formats.embeddings import Embeddings


def build_submission_ground_truth(queries: Embeddings, index: Embeddings) -> GroundTruth:
    """Uses competition rules: every image with the query's label is relevant, except the query and its copies."""
    return GroundTruth.from_items(queries, index, find_encounters([queries, index], NO_GROUP))


def score_rankings(
    queries: Embeddings, index: Embeddings, rankings: Mapping[str, np.ndarray], knn_backend: str
) -> tuple[dict[str, float], list[str]]:
    """Returns each ranking's mAP@100, and messages that qualify those scores."""
    ground_truth = build_submission_ground_truth(queries, index)
    scored_count = np.count_nonzero(ground_truth.relevant_counts)
    if not scored_count:
        return {}, [f"No score: {describe_missing_matches(queries, index)}."]
    scores = {
        name: float(np.nanmean(ground_truth.evaluate_rankings(rows).average_precisions))
        for name, rows in rankings.items()
    }
    messages = describe_placeholder_labels(query=queries, index=index)
    if scored_count < len(queries):
        messages.append(f"Scored on the {scored_count:,} queries that have something to find")
    if copy_count := np.count_nonzero(ground_truth.excluded_counts):
        messages.append(f"{copy_count:,} queries are in the index too; neither they nor their copies count as matches")
    encounters = find_encounters([queries, index])
    cross_encounter = GroundTruth.from_items(queries, index, encounters)
    if (cross_encounter.excluded_counts > ground_truth.excluded_counts).any():
        value = cross_encounter.evaluate_knn(queries.vectors, index.vectors, knn_backend)[
            0
        ].compute_mean_average_precision()
        summary = "no query has a match" if value is None else f"plain kNN has mAP@100 {value:.4f}"
        messages.append(f"Some matches are from a query's own encounter. Without those, {summary} ({encounters})")
    if trained_count := np.count_nonzero(queries.trained):
        messages.append(f"The model trained on {trained_count:,} of the queries, so new images will score lower")
    return scores, messages
