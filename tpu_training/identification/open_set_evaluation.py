"""Retrieval metrics of labelled queries, and the open-set score of those that have no match."""

import numpy as np

from tfrecords_tools.common.errors import InputError
from tpu_training.evaluation import summary
from tpu_training.evaluation.encounters import find_encounters
from tpu_training.evaluation.retrieval import GroundTruth, PerQueryMetrics, describe_missing_matches
from tpu_training.evaluation.summary import Evaluation
from tpu_training.formats.embeddings import Embeddings
from tpu_training.identification.candidates import NEW_INDIVIDUAL_CODE, Candidates
from tpu_training.identification.decision import decide_answers
from tpu_training.identification.matching import IdentityMatcher
from tpu_training.identification.open_set import OpenSetModel
from tpu_training.identification.probes import InsufficientProbesError, build_probes
from tpu_training.identification.significance import EvidenceModel
from tpu_training.search.ranking import Ranking


def evaluate_embeddings(
    queries: Embeddings,
    searched: Embeddings,
    group: str | None,
    breakdown_columns: dict[str, list[str]],
    threshold: float | None,
    is_leave_one_out: bool,
    uses_local_features: bool,
) -> Evaluation:
    """Scores the kNN of `queries` in `searched`.

    Args:
        group: The column of encounters. A query is never matched within its own.
        breakdown_columns: By column name, one cell per query. The metrics are also given for each distinct cell.
        threshold: The score up to which a query is called new. With None, the open-set model decides.
        is_leave_one_out: Whether the queries are the labelled rows of `searched`.
        uses_local_features: Whether those that both sides have are matched, as `identify` does.
    """
    columns = dict(breakdown_columns)
    encounters = find_encounters([queries, searched], group)
    truth = GroundTruth.from_items(queries, searched, encounters)
    is_known = truth.relevant_counts > 0
    if not is_known.any():
        raise InputError(f"No score: {describe_missing_matches(queries, searched)} ({encounters}).")
    messages = [f"No query is matched within its own encounter ({encounters})."]
    # Weights that were fitted to the queries' own labels would inflate the score.
    can_read_labels = not np.isin(truth.query_encounters, truth.gallery_encounters).any()
    matcher = IdentityMatcher(stages="auto" if uses_local_features else "none")
    matcher = matcher.with_local_features(queries, searched, group, can_read_labels)
    if matcher.is_reranking:
        messages.append("Local features are matched. --rerank none scores the vectors alone.")
    outcomes, confidences, candidates = _match_queries(queries, searched, truth, matcher)

    is_answer_correct = None
    if candidates and not is_known.all():
        answers, origin = _predict_answers(candidates, truth, searched, matcher, group, threshold, is_leave_one_out)
        messages.append(f"{np.sum(~is_known):,} more queries have nothing to find, and count as new in GAP. {origin}")
        if answers is not None:
            is_answer_correct = answers == np.where(is_known, truth.query_labels, NEW_INDIVIDUAL_CODE)
    if queries.trained.any():
        messages.append(
            f"The model trained on {queries.trained.sum():,} of the queries. Only the others show what to expect."
        )
        columns["training"] = np.where(queries.trained, "trained on", "never trained on").tolist()
    statistics = summary.build_statistics(outcomes, confidences, truth.query_labels, is_answer_correct)
    return summary.summarise_queries(
        outcomes, statistics, queries.labels, len(searched), messages, columns, truth.query_labels
    )


def _match_queries(
    queries: Embeddings, searched: Embeddings, truth: GroundTruth, matcher: IdentityMatcher
) -> tuple[PerQueryMetrics, np.ndarray, Candidates | None]:
    """Returns the metrics, the confidence in each best match, and the candidates if some query is new."""
    if not matcher.is_reranking and truth.relevant_counts.all():
        return *truth.evaluate_knn(queries.vectors, searched.vectors), None
    outcomes = PerQueryMetrics(np.empty(len(queries)), np.empty(len(queries), int))
    confidences = np.empty(len(queries))

    def score_ranking(batch: np.ndarray, ranking: Ranking) -> None:
        metrics, confidences[batch] = truth.evaluate_rankings(ranking.rows, batch), ranking.scores[:, 0]
        outcomes.average_precisions[batch] = metrics.average_precisions
        outcomes.first_hit_ranks[batch] = metrics.first_hit_ranks

    encounters = truth.query_encounters, truth.gallery_encounters
    candidates = matcher.find_candidates(queries, searched, truth.gallery_labels, encounters, on_ranking=score_ranking)
    if matcher.is_reranking:  # Fused scores cannot be compared between queries.
        confidences = EvidenceModel.from_defaults(candidates).compute_evidence(candidates)[:, 0]
    return outcomes, confidences, candidates


def _predict_answers(
    candidates: Candidates,
    truth: GroundTruth,
    gallery: Embeddings,
    matcher: IdentityMatcher,
    group: str | None,
    threshold: float | None,
    is_leave_one_out: bool,
) -> tuple[np.ndarray | None, str]:
    """Each query's first label code, by a model that was not fitted to that query, and a sentence on its origin."""
    if threshold is not None:
        answers = decide_answers(candidates, None, threshold=threshold).rank_label_codes()[:, 0]
        return answers, f"The open-set score is at the threshold {threshold:g}."
    try:
        probes = build_probes(gallery, matcher, group)
        if not is_leave_one_out:
            answers = decide_answers(candidates, OpenSetModel.fit(probes)).rank_label_codes()[:, 0]
            return answers, "The open-set score is that of the answers of `identify`."
        halves, answers = np.random.default_rng(0).permutation(probes.label_count) % 2, np.empty(len(candidates), int)
        for half in (0, 1):
            other_probes, is_in_half = probes.select_labels(halves != half), halves[truth.query_labels] == half
            other_probes.require_enough(gallery.path)
            predictions = decide_answers(candidates, OpenSetModel.fit(other_probes))
            answers[is_in_half] = predictions.rank_label_codes()[is_in_half, 0]
    except InsufficientProbesError:
        return None, "There is too little to tune on, so pass --threshold for an open-set score."
    return answers, "For the open-set score, each half of the individuals is answered by a model fitted to the other."
