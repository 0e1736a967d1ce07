"""From queries and a gallery to predictions: matching, the open-set model, and the decision."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tfrecords_tools.common.columns import normalize_column_name
from tpu_training.evaluation.encounters import NO_GROUP, find_copy_rows, find_frames
from tpu_training.formats.embeddings import Embeddings
from tpu_training.formats.label_codes import encode_groups, encode_labels
from tpu_training.identification.candidates import SCORE_LOWER_BOUND, GroupIds
from tpu_training.identification.decision import QueryGroups, ReviewedAnswers, decide_answers, find_cut_for_fraction
from tpu_training.identification.matching import IdentityMatcher
from tpu_training.identification.open_set import OpenSetModel
from tpu_training.identification.predictions import Predictions
from tpu_training.identification.probes import (
    INSUFFICIENT_PROBES_HINT,
    MIN_ENCOUNTERS_FOR_PROBABILITIES,
    InsufficientProbesError,
    build_probes,
)
from tpu_training.identification.scoring import IdentificationScore, score_predictions
from tpu_training.reranking.stages import RerankMethod
from tpu_training.search.inspection import MatchInspector

REVIEW_SAMPLE_SIZE, WIDE_INTERVAL = 20, 0.25


@dataclass(frozen=True)
class IdentificationOptions:
    """The arguments of `identify` that affect its result."""

    threshold: float | None = None
    new_share: float | None = None
    centre_weight: float = 0.0
    group: str | None = None
    rerank: RerankMethod = "auto"
    same_columns: Sequence[str] = ()
    different_columns: Sequence[str] = ()
    needs_decisions: bool = True
    """Whether it is an error if neither the arguments nor the gallery tell which queries are new."""
    needs_probabilities: bool = False


@dataclass
class Identification:
    predictions: Predictions
    label_names: list[str]
    """By label code."""
    pools: np.ndarray
    """(queries,) the queries with one code share an answer."""
    threshold: float
    """As given, or else the score that would call as many queries new."""
    rule_description: str
    probability_description: str
    score: IdentificationScore
    inspector: MatchInspector


def identify_queries(
    queries: Embeddings, gallery: Embeddings, options: IdentificationOptions, reviewed: ReviewedAnswers | None = None
) -> Identification:
    """Every row of `gallery` must have a label."""
    group, (labels,) = options.group, encode_labels(gallery.labels)
    groups = _group_queries(queries, gallery, group)
    is_pooled = group not in (None, NO_GROUP)
    if is_pooled and normalize_column_name(group or "") not in gallery.columns:
        group = None  # The gallery's encounters are then detected as by default.
    matcher = IdentityMatcher(
        options.centre_weight, options.rerank, options.same_columns, options.different_columns
    ).with_local_features(queries, gallery, group)
    candidates = matcher.find_candidates(queries, gallery, labels)
    model = _fit_model_if_needed(gallery, matcher, group, is_pooled, options)

    def predict_answers(excluded_groups: GroupIds | None, reviewed: ReviewedAnswers | None = None) -> Predictions:
        matched = matcher.find_candidates(queries, gallery, labels, excluded_groups) if excluded_groups else candidates
        pooled = matched.pool_by_group(groups.pools) if is_pooled else matched
        query_groups = replace(groups, is_informative=np.ones(len(queries), bool)) if excluded_groups else groups
        return decide_answers(pooled, model, query_groups, options.threshold, options.new_share, reviewed)

    predictions = predict_answers(None, reviewed)
    best_scores = predictions.candidates.scores.max(axis=1).clip(SCORE_LOWER_BOUND)
    return Identification(
        predictions,
        list(dict.fromkeys(gallery.labels)),
        groups.pools,
        find_cut_for_fraction(best_scores, predictions.is_new.mean())
        if options.threshold is None
        else options.threshold,
        _describe_rule(predictions, model, options),
        _describe_probabilities(model),
        score_predictions(queries, gallery, predictions, predict_answers, group, reviewed),
        MatchInspector(queries, gallery, matcher.local_index),
    )


def _group_queries(queries: Embeddings, gallery: Embeddings, group: str | None) -> QueryGroups:
    frames, pools = find_frames(queries), np.arange(len(queries))
    if group and group != NO_GROUP:
        encounters = encode_groups(queries.get_column(group, "--group"))
        has_several_individuals = np.isin(encounters, encounters[np.bincount(frames)[frames] > 1])
        pools = np.where(has_several_individuals, encounters.max() + 1 + pools, encounters)
    return QueryGroups(pools, frames, find_copy_rows(queries, gallery) < 0)


def _fit_model_if_needed(
    gallery: Embeddings, matcher: IdentityMatcher, group: str | None, is_pooled: bool, options: IdentificationOptions
) -> OpenSetModel | None:
    if options.threshold is not None and not options.needs_probabilities:
        return None
    try:
        return OpenSetModel.fit(build_probes(gallery, matcher, group, is_pooled))
    except InsufficientProbesError:
        if options.needs_decisions and options.threshold is None and options.new_share is None:
            raise
        return None


def _describe_rule(predictions: Predictions, model: OpenSetModel | None, options: IdentificationOptions) -> str:
    if options.threshold is not None:
        return f"Scores up to {options.threshold:g} are called new, as given"
    if options.new_share is not None:
        return f"The {options.new_share:.0%} that match least are called new, as given"
    if model is None or predictions.new_fraction_interval is None:
        return "Nothing is called new: the gallery has too little to tune on"
    if not model.has_reliable_probabilities:
        count = model.probes.non_mated.encounter_count
        return (
            f"The answers are rough, as there is too little to tune on: {count} encounters. {INSUFFICIENT_PROBES_HINT}"
        )
    low, high = predictions.new_fraction_interval
    description = f"Each answer is the most probable one. {low:.0%} to {high:.0%} of the queries show new individuals"
    if high - low > WIDE_INTERVAL:
        description += (
            ", as a hard season and new individuals look alike. To narrow this, review "
            f"{REVIEW_SAMPLE_SIZE} random queries, such as the first cases of --review, and pass --decisions"
        )
    return description


def _describe_probabilities(model: OpenSetModel | None) -> str:
    if model and model.has_reliable_probabilities:
        return f"Probabilities are estimated from {model.describe_probes()}"
    return (
        "No probabilities: the gallery is too small to tell. It takes two individuals, "
        f"and {MIN_ENCOUNTERS_FOR_PROBABILITIES} encounters that the model never trained on"
    )
