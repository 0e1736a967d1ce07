"""MAP@5 of `identify`'s answers, for queries that have labels."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tfrecords_tools.common.labels import collect_individuals, is_new_individual
from tpu_training.evaluation.encounters import NO_GROUP, find_encounters
from tpu_training.evaluation.retrieval import GroundTruth, describe_missing_matches
from tpu_training.formats.embeddings import Embeddings
from tpu_training.identification.candidates import NEW_INDIVIDUAL_CODE, NO_CANDIDATE, GroupIds
from tpu_training.identification.decision import ReviewedAnswers
from tpu_training.identification.predictions import Predictions


class IdentificationScore(NamedTuple):
    value: float | None
    messages: list[str]


def score_predictions(
    queries: Embeddings,
    gallery: Embeddings,
    predictions: Predictions,
    predict_answers: Callable[[GroupIds], Predictions],
    group: str | None,
    reviewed: ReviewedAnswers | None,
) -> IdentificationScore:
    """`predict_answers` answers again without each query's own encounter. Reviewed queries are not scored."""
    individuals = collect_individuals(queries.labels)
    if individuals and individuals.isdisjoint(collect_individuals(gallery.labels)):
        return IdentificationScore(None, [f"No score: {describe_missing_matches(queries, gallery)}."])
    is_scored = queries.get_labelled_mask() | np.array(list(map(is_new_individual, queries.labels)))
    if reviewed:
        is_scored &= reviewed.labels == NO_CANDIDATE
    if not is_scored.any():
        return IdentificationScore(None, [])

    def compute_map_at_5(truth: GroundTruth) -> float:
        excluded_groups = truth.query_encounters, truth.gallery_encounters
        answers = predict_answers(excluded_groups) if np.isin(*excluded_groups).any() else predictions
        correct_codes = np.where(truth.relevant_counts > 0, truth.query_labels, NEW_INDIVIDUAL_CODE)
        return float(answers.compute_reciprocal_ranks(correct_codes)[is_scored].mean())

    plain = GroundTruth.from_items(queries, gallery, find_encounters([queries, gallery], NO_GROUP))
    value = compute_map_at_5(plain)
    lines = [
        f"MAP@5 {value:.4f} over {is_scored.sum():,} labelled queries{' that were not reviewed' if reviewed else ''}"
    ]
    if copied := np.count_nonzero(plain.excluded_counts):
        lines.append(f"{copied:,} queries are in the gallery too, and are scored as if they were not")
    encounters = find_encounters([queries, gallery], group)
    strict = GroundTruth.from_items(queries, gallery, encounters)
    if (strict.excluded_counts > plain.excluded_counts).any():
        lines.append(
            f"MAP@5 {compute_map_at_5(strict):.4f} without matches from a query's own encounter ({encounters})"
        )
    if trained := np.count_nonzero(queries.trained):
        lines.append(f"The model trained on {trained:,} of the queries, so new images will score lower")
    return IdentificationScore(value, lines)
