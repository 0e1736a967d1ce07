"""The one decision rule: where `new_individual` goes among a query's candidates, which are in order of probability."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tpu_training.evaluation.metrics import compute_balancing_weights
from tpu_training.formats.label_codes import group_indices
from tpu_training.identification.candidates import NEW_INDIVIDUAL_CODE, NO_CANDIDATE, SCORE_LOWER_BOUND, Candidates
from tpu_training.identification.open_set import AnswerProbabilities, OpenSetModel
from tpu_training.identification.predictions import Predictions

TIE_BREAKING_WEIGHT, MIN_PROBABILITY = 1e-7, 1e-12


class ReviewedAnswers(NamedTuple):
    """What a person decided. Each array is (queries,)."""

    labels: np.ndarray
    """A label code, `NEW_INDIVIDUAL_CODE`, or −1 for a query that was not reviewed."""
    gallery_rows: np.ndarray
    """An image of that individual."""
    is_representative: np.ndarray
    """False for a correction among unmarked rows. Learning from errors alone would make the season look harder."""


@dataclass
class QueryGroups:
    """Each array is (queries,)."""

    pools: np.ndarray
    """The queries with one code get one answer."""
    frames: np.ndarray
    """The queries with one code are boxes in one image, and so are different individuals."""
    is_informative: np.ndarray
    """False for a copy of a gallery image, which says nothing about the season."""

    @classmethod
    def make_singleton_groups(cls, query_count: int) -> "QueryGroups":
        return cls(np.arange(query_count), np.arange(query_count), np.ones(query_count, bool))


def decide_answers(
    candidates: Candidates,
    model: OpenSetModel | None,
    groups: QueryGroups | None = None,
    threshold: float | None = None,
    new_fraction: float | None = None,
    reviewed: ReviewedAnswers | None = None,
) -> Predictions:
    """`new_individual` follows the candidates that are more probable than it.

    With a `threshold` it follows those that score higher. With `new_fraction`, it is first for that fraction of the
    queries. With neither, and without a `model`, it is last.
    """
    groups = groups or QueryGroups.make_singleton_groups(len(candidates))
    frames = [members for members in group_indices(groups.frames) if len(members) > 1]
    estimate = model and _estimate_probabilities(candidates, model, groups, frames, new_fraction, reviewed)

    priorities, cut = candidates.scores.copy(), SCORE_LOWER_BOUND if threshold is None else threshold
    if estimate and threshold is None:
        log_odds = np.log(estimate.candidates.clip(MIN_PROBABILITY) / estimate.new.clip(MIN_PROBABILITY)[:, None])
        priorities, cut = log_odds + TIE_BREAKING_WEIGHT * np.arcsinh(estimate.evidence), 0.0

    # The last column is for a new individual.
    probabilities = np.full((len(candidates), priorities.shape[1] + 1), np.nan)
    if model and estimate and model.has_reliable_probabilities:
        probabilities = np.column_stack([estimate.candidates, estimate.new])
    candidates = candidates.select_queries(np.arange(len(candidates)))
    if reviewed:
        _apply_reviewed_answers(reviewed, groups.pools, candidates, priorities, probabilities)
    if new_fraction is not None:
        cut = find_cut_for_fraction(priorities.max(axis=1), new_fraction)
    evidence = estimate.evidence if estimate and threshold is None else candidates.scores
    for members in frames:
        _remove_claimed_candidates(members, candidates, evidence, priorities, cut)

    order = np.lexsort((-priorities, ~candidates.is_listed))
    candidates, priorities = candidates.reorder_ranks(order), np.take_along_axis(priorities, order, axis=1)
    return Predictions(
        candidates,
        (priorities > cut).sum(axis=1),
        priorities[:, 0],
        np.take_along_axis(probabilities, order, axis=1) * candidates.is_listed,
        probabilities[:, -1],
        estimate.new_fraction_interval if estimate and new_fraction is None else None,
    )


def find_cut_for_fraction(values: np.ndarray, fraction: float) -> float:
    """The value that `fraction` of `values` do not exceed."""
    ascending, count = np.sort(values), round(fraction * len(values))
    cut = ascending[count - 1] if count else np.nextafter(ascending[0], -np.inf)
    return float(min(cut, np.finfo(np.float32).max))  # A reviewed name stays first.


def _estimate_probabilities(
    candidates: Candidates,
    model: OpenSetModel,
    groups: QueryGroups,
    frames: list[np.ndarray],
    new_fraction: float | None,
    reviewed: ReviewedAnswers | None,
) -> AnswerProbabilities:
    weights = compute_balancing_weights(groups.pools) * groups.is_informative
    labels = None if reviewed is None else np.where(reviewed.is_representative, reviewed.labels, NO_CANDIDATE)
    estimate = model.predict_probabilities(candidates, weights, labels, new_fraction)
    for members in frames:
        # A box shows an individual only if no other box does. This is exact for two boxes.
        labels, probabilities = candidates.labels[members], estimate.candidates[members]
        is_rival = (labels[:, :, None, None] == labels) & ~np.eye(len(members), dtype=bool)[:, None, :, None]
        remaining = probabilities * np.prod(1 - is_rival * probabilities, axis=(2, 3))
        totals = (1 - (probabilities - remaining).sum(axis=1)).clip(MIN_PROBABILITY)
        estimate.candidates[members], estimate.new[members] = (
            remaining / totals[:, None],
            estimate.new[members] / totals,
        )
    return estimate


def _apply_reviewed_answers(
    reviewed: ReviewedAnswers,
    pools: np.ndarray,
    candidates: Candidates,
    priorities: np.ndarray,
    probabilities: np.ndarray,
) -> None:
    """Makes each answer certain, in place. It also holds for the unreviewed queries of its pool."""
    reviewed_rows = np.flatnonzero(reviewed.labels != NO_CANDIDATE)
    source_by_pool = dict(zip(pools[reviewed_rows].tolist(), reviewed_rows.tolist(), strict=True))
    for query in np.flatnonzero(np.isin(pools, pools[reviewed_rows])).tolist():
        source = query if reviewed.labels[query] != NO_CANDIDATE else source_by_pool[pools[query]]
        label, probabilities[query] = reviewed.labels[source], 0
        if label == NEW_INDIVIDUAL_CODE:
            priorities[query], probabilities[query, -1] = -np.inf, 1
            continue
        if label not in candidates.labels[query]:
            candidates.labels[query, -1], candidates.rows[query, -1] = label, reviewed.gallery_rows[source]
        rank = np.argmax(candidates.labels[query] == label)
        priorities[query, rank], probabilities[query, rank] = np.inf, 1


def _remove_claimed_candidates(
    members: np.ndarray, candidates: Candidates, evidence: np.ndarray, priorities: np.ndarray, cut: float
) -> None:
    """From the strongest match on, each box takes one individual from the other boxes' lists, in place."""
    is_undecided = np.ones(len(members), bool)
    strengths = np.where(priorities[members] == np.inf, np.inf, np.nan_to_num(evidence[members]))  # Reviewed first.
    while (can_claim := is_undecided[:, None] & (priorities[members] > cut)).any():
        box, rank = np.unravel_index(np.where(can_claim, strengths, -np.inf).argmax(), can_claim.shape)
        is_claimed = candidates.labels[members] == candidates.labels[members[box], rank]
        is_claimed[box], is_undecided[box] = False, False
        boxes, ranks = np.nonzero(is_claimed)
        removed = members[boxes], ranks
        candidates.labels[removed] = candidates.rows[removed] = NO_CANDIDATE
        candidates.scores[removed] = priorities[removed] = -np.inf
