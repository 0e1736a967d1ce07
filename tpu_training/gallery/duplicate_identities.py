"""Individuals that were probably catalogued twice."""

from typing import NamedTuple

import numpy as np

from tpu_training.data.vectors import MIN_COSINE_DISTANCE, compute_class_sums, compute_paired_cosines, l2_normalize
from tpu_training.evaluation.encounters import find_encounters
from tpu_training.formats.embeddings import Embeddings
from tpu_training.formats.label_codes import encode_labels
from tpu_training.search.index import search_excluding_groups

MIN_EXAMPLE_COUNT, TYPICAL_PERCENTILE = 5, 50
MAX_CHANCE_PAIR_COUNT = 0.1


class DuplicateIdentity(NamedTuple):
    first: str
    second: str
    cosine: float
    """Between their mean vectors."""
    next_cosine: float
    """The highest of either with a third individual."""


def find_duplicate_identities(gallery: Embeddings) -> list[DuplicateIdentity]:
    """Returns the pairs, likeliest first, that are as similar as one individual's encounters, and not by chance."""
    if not gallery.get_labelled_mask().any():
        return []
    gallery = gallery.select_labelled_rows()
    names, (labels,) = list(dict.fromkeys(gallery.labels)), encode_labels(gallery.labels)
    (encounters,) = find_encounters([gallery]).codes
    # Each individual's encounters go alternately to one of two halves.
    _, encounter_ranks = np.unique(labels * (encounters.max() + 1) + encounters, return_inverse=True)
    halves = compute_class_sums(gallery.vectors, 2 * labels + encounter_ranks % 2, 2 * len(names), l2_normalize)
    has_both = np.flatnonzero(halves.any(axis=1).reshape(-1, 2).all(axis=1))
    if len(has_both) < MIN_EXAMPLE_COUNT:
        return []
    typical = np.percentile(compute_paired_cosines(halves, 2 * has_both, halves, 2 * has_both + 1), TYPICAL_PERCENTILE)
    centres, own = halves[::2] + halves[1::2], np.arange(len(names))
    cosines, neighbours = search_excluding_groups(centres, centres, 2, own, own)
    nearest, distances = neighbours[:, 0], (1 - cosines).clip(MIN_COSINE_DISTANCE)
    # By chance, the nearest individual's lead over the next is about exponentially distributed.
    leads = np.log(distances[:, 1] / distances[:, 0])
    min_lead = np.median(leads) * np.log2(len(names) / MAX_CHANCE_PAIR_COUNT)
    pair_leads, next_cosines = np.minimum(leads, leads[nearest]), np.maximum(cosines[:, 1], cosines[nearest, 1])
    is_pair = (nearest[nearest] == own) & (own < nearest) & (cosines[:, 0] >= typical) & (pair_leads > min_lead)
    return [
        DuplicateIdentity(names[code], names[nearest[code]], float(cosines[code, 0]), float(next_cosines[code]))
        for code in sorted(np.flatnonzero(is_pair), key=lambda code: -pair_leads[code])
    ]
