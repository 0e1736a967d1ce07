"""Probes: gallery images that are used as queries, so that their correct answers are known.

A mated probe is matched with its individual's other encounters. A non-mated probe is matched without its individual,
and so stands for a new one. The model has trained on neither.
"""

from dataclasses import dataclass

import numpy as np

from tfrecords_tools.common.errors import InputError
from tpu_training.data.components import find_connected_components
from tpu_training.evaluation.encounters import find_encounters, link_equal_codes
from tpu_training.evaluation.metrics import compute_balancing_weights
from tpu_training.evaluation.retrieval import GroundTruth
from tpu_training.formats.embeddings import Embeddings
from tpu_training.formats.label_codes import encode_labels
from tpu_training.formats.sightings import read_days
from tpu_training.identification.candidates import Candidates
from tpu_training.identification.matching import IdentityMatcher

MAX_PROBE_COUNT, MAX_RERANKED_PROBE_COUNT = 2000, 250
MIN_ENCOUNTERS_FOR_DECISIONS, MIN_ENCOUNTERS_FOR_PROBABILITIES = 3, 20
MAX_EXCLUDED_FRACTION = 0.25
INSUFFICIENT_PROBES_HINT = (
    "Pass --threshold or --new-share, add individuals, or train with more held out, such as validation.share=0.15"
)


class InsufficientProbesError(InputError):
    pass


@dataclass
class ProbeSet:
    candidates: Candidates
    labels: np.ndarray
    encounters: np.ndarray
    """Both are (probes,)."""

    @property
    def encounter_count(self) -> int:
        return len(np.unique(self.encounters))

    @property
    def weights(self) -> np.ndarray:
        """Each encounter counts once, however long its burst."""
        return compute_balancing_weights(self.encounters)

    @property
    def is_correct(self) -> np.ndarray:
        """(probes, ranks)"""
        return self.candidates.labels == self.labels[:, None]

    def select_probes(self, is_selected: np.ndarray) -> "ProbeSet":
        return ProbeSet(
            self.candidates.select_queries(is_selected), self.labels[is_selected], self.encounters[is_selected]
        )


@dataclass
class Probes:
    mated: ProbeSet
    """It is empty if no individual has two encounters."""
    non_mated: ProbeSet
    label_count: int
    separation: str
    """What lies between a mated probe and its matches: "dates" or "encounters"."""

    def select_labels(self, is_selected: np.ndarray) -> "Probes":
        """`is_selected` is indexed by label code."""
        mated, non_mated = (each.select_probes(is_selected[each.labels]) for each in (self.mated, self.non_mated))
        return Probes(mated, non_mated, self.label_count, self.separation)

    def require_enough(self, gallery_path: str) -> None:
        count = self.non_mated.select_probes(self.non_mated.candidates.is_listed[:, 0]).encounter_count
        if count < MIN_ENCOUNTERS_FOR_DECISIONS:
            raise InsufficientProbesError(
                f"{gallery_path} has too little to tune on. It takes {MIN_ENCOUNTERS_FOR_DECISIONS} encounters that "
                f"the model never trained on, each with another individual to compare with. There are {count}. "
                f"{INSUFFICIENT_PROBES_HINT}."
            )


def build_probes(gallery: Embeddings, matcher: IdentityMatcher, group: str | None, is_pooled: bool = False) -> Probes:
    """With `is_pooled`, an individual's images of one encounter are one probe, as the queries' are."""
    (labels,), (codes,) = encode_labels(gallery.labels), find_encounters([gallery], group).codes
    is_usable = (labels >= 0) & ~np.isin(codes, codes[gallery.trained])
    encounters = np.unique(codes * (labels.max() + 2) + labels, return_inverse=True)[1]
    # Individuals of one encounter share its background, so it is excluded whole, unless little else would be left.
    is_small = np.bincount(codes)[codes] <= MAX_EXCLUDED_FRACTION * len(codes)
    excluded_codes = np.where(is_small, codes, len(codes) + encounters)
    max_count = MAX_RERANKED_PROBE_COUNT if matcher.is_reranking else MAX_PROBE_COUNT

    def count_encounters(is_selected: np.ndarray) -> int:
        return len(np.unique(encounters[is_selected]))

    def has_match_outside(groups: np.ndarray) -> np.ndarray:
        return is_usable & (GroundTruth(labels, labels, groups, groups).relevant_counts > 0)

    def match_probes(is_eligible: np.ndarray, groups: np.ndarray, is_mated: bool) -> ProbeSet:
        rows = _sample_rows(np.flatnonzero(is_eligible), encounters, max_count, is_pooled)
        if not len(rows):
            return non_mated.select_probes(np.zeros(0, int))
        excluded_groups, excluded_labels = (groups[rows], groups), None if is_mated else labels[rows]
        candidates = matcher.find_candidates(
            gallery.select_rows(rows), gallery, labels, excluded_groups, excluded_labels
        )
        if is_pooled:
            candidates = candidates.pool_by_group(encounters[rows])
        return ProbeSet(candidates, labels[rows], encounters[rows])

    if not is_usable.any() or labels.max() < 1:
        raise InsufficientProbesError(
            f"{gallery.path} has too little to tune on. It takes two individuals, and images that the model never "
            f"trained on. {INSUFFICIENT_PROBES_HINT}."
        )
    # A model places an individual that it knows unlike one that it does not, so unseen ones are preferred.
    is_unseen = is_usable & ~np.isin(labels, labels[gallery.trained])
    has_enough_unseen = count_encounters(is_unseen) >= MIN_ENCOUNTERS_FOR_PROBABILITIES
    non_mated = match_probes(is_unseen if has_enough_unseen else is_usable, excluded_codes, is_mated=False)

    days = read_days(gallery)
    same_day_edges = link_equal_codes(np.where(days >= 0, days * (labels.max() + 2) + labels + 1, -1))
    visits = find_connected_components(len(gallery), [link_equal_codes(excluded_codes), same_day_edges])
    uses_dates = (days >= 0).any() and count_encounters(has_match_outside(visits)) >= MIN_ENCOUNTERS_FOR_PROBABILITIES
    groups = visits if uses_dates else excluded_codes
    mated = match_probes(has_match_outside(groups), groups, is_mated=True)
    probes = Probes(mated, non_mated, int(labels.max()) + 1, "dates" if uses_dates else "encounters")
    probes.require_enough(gallery.path)
    return probes


def _sample_rows(rows: np.ndarray, encounters: np.ndarray, count: int, keeps_encounters_whole: bool) -> np.ndarray:
    """Unless encounters stay whole, every encounter gives one row before any gives a second."""
    random = np.random.default_rng(0)
    rows = random.permutation(rows)
    keys = random.permutation(len(encounters))[encounters[rows]]
    order = np.argsort(keys, kind="stable")
    if not keeps_encounters_whole:
        ranks_in_encounter = np.arange(len(rows)) - np.searchsorted(keys[order], keys[order])
        order = order[np.argsort(ranks_in_encounter, kind="stable")]
    return np.sort(rows[order[:count]])
