"""Whether an optional step helps, judged on the labelled images that no model trained on."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tfrecords_tools.common.labels import NEW_INDIVIDUAL
from tpu_training.evaluation.metrics import compute_hit_mask, compute_reciprocal_ranks
from tpu_training.formats.embeddings import Embeddings
from tpu_training.formats.label_codes import encode_labels
from tpu_training.identification.balancing import balance_predictions
from tpu_training.identification.probes import InsufficientProbesError

MIN_QUERY_COUNT, MIN_STANDARD_ERRORS = 20, 2


class Verdict(NamedTuple):
    is_applied: bool
    summary: str


def validate_balancing(labelled: Embeddings, predict: Callable[[Embeddings, Embeddings], list[list[str]]]) -> Verdict:
    """`predict` maps queries and a gallery to each query's ranked labels. The gain must be beyond chance."""
    is_query = labelled.held_out & labelled.get_labelled_mask()
    if is_query.sum() < MIN_QUERY_COUNT:
        return Verdict(False, f"Balancing is not applied: testing it takes {MIN_QUERY_COUNT} held-out images.")
    # Half of the labels are queried at a time, as `identify` calibrates itself on the gallery's held-out images.
    halves = encode_labels(labelled.labels)[0] % 2
    predictions, truths = [], []
    for mask in (is_query & (halves == half) for half in np.unique(halves[is_query])):
        queries, gallery = (labelled.select_rows(np.flatnonzero(each)) for each in (mask, ~mask))
        known_labels = set(gallery.labels)
        truths += [label if label in known_labels else NEW_INDIVIDUAL for label in queries.labels]
        try:
            predictions += predict(queries, gallery)
        except InsufficientProbesError:
            return Verdict(False, "Balancing is not applied: the held-out images are too few to test it.")

    def score_predictions() -> np.ndarray:
        hits = [compute_hit_mask(labels, [truth]) for labels, truth in zip(predictions, truths, strict=True)]
        return compute_reciprocal_ranks(np.array(hits))

    before = score_predictions()
    balance_predictions(predictions)
    gains = score_predictions() - before
    min_gain = MIN_STANDARD_ERRORS * gains.std() / np.sqrt(len(gains))
    is_applied = bool(gains.mean() > min_gain)
    return Verdict(
        is_applied,
        f"Balancing is {'applied' if is_applied else 'not applied'}: it takes the MAP@5 of {len(gains):,} held-out "
        f"images from {before.mean():.4f} to {(before + gains).mean():.4f}, and needs a gain above {min_gain:.4f}.",
    )
