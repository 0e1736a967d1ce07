"""A run's validation score: its held-out images search the training set, never their own encounter."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd

from tpu_training.evaluation.encounters import Encounters
from tpu_training.evaluation.metrics import ConfidenceInterval, compute_bootstrap_interval, compute_ratio
from tpu_training.evaluation.retrieval import GroundTruth
from tpu_training.formats.items import Items
from tpu_training.formats.label_codes import encode_labels

MIN_QUERY_COUNT, MIN_ENCOUNTER_COUNT = 20, 8
MAX_GALLERY_SIZE = 100_000
"""A larger gallery is a fixed sample of this size, plus one image of each class that the sample lacks."""


@dataclass
class ValidationScore:
    value: float
    """mAP@100 over all queries."""
    interval: ConfidenceInterval
    seen: float | None
    """The same for the queries whose class was trained on."""
    unseen: float | None

    def __str__(self) -> str:
        if self.seen is None or self.unseen is None:
            classes = "unseen classes" if self.seen is None else "seen classes"
        else:
            classes = f"seen classes {self.seen:.4f}, unseen {self.unseen:.4f}"
        low, high = self.interval
        return f"validation mAP@100 {self.value:.4f} ({classes}; 95% within {low:.2f} to {high:.2f})"

    def as_dict(self) -> dict[str, Any]:
        return {**asdict(self), "summary": str(self)}


class ValidationSet:
    """`items.held_out` are kept out of this training. `items.trained` were trained on before it, by any model."""

    def __init__(self, items: Items, encounters: Encounters) -> None:
        (labels,), (codes,) = encode_labels(items.labels), encounters.codes
        is_trained = (~items.held_out & (labels >= 0)) | items.trained
        is_unseen = ~np.isin(labels, labels[is_trained]) & (labels >= 0)
        # An unseen class has no training images, so its queries look for one another.
        self.gallery_rows = np.union1d(
            _sample_gallery_rows(np.flatnonzero(~items.held_out & (labels >= 0)), labels), np.flatnonzero(is_unseen)
        )
        candidates = np.flatnonzero(~np.isin(codes, codes[is_trained]))
        candidate_truth = GroundTruth(
            labels[candidates], labels[self.gallery_rows], codes[candidates], codes[self.gallery_rows]
        )
        self.query_rows = candidates[candidate_truth.relevant_counts > 0]
        self.ground_truth = GroundTruth(
            labels[self.query_rows], labels[self.gallery_rows], codes[self.query_rows], codes[self.gallery_rows]
        )
        self._is_unseen = is_unseen[self.query_rows]

        encounter_count = len(np.unique(codes[self.query_rows]))
        self.can_score = len(self.query_rows) >= MIN_QUERY_COUNT and encounter_count >= MIN_ENCOUNTER_COUNT
        self.rows = np.union1d(self.query_rows, self.gallery_rows) if self.can_score else np.zeros(0, int)
        """The rows to embed, ascending."""
        if self.can_score:
            self.description = (
                f"{len(self.query_rows):,} held-out queries search a gallery of {len(self.gallery_rows):,}, "
                f"never their own encounter ({encounters})"
            )
        elif not items.held_out.any():
            self.description = "no score, as no image is held out"
        else:
            self.description = (
                f"no score. It takes {MIN_QUERY_COUNT} queries from {MIN_ENCOUNTER_COUNT} encounters that no model "
                f"trained on and whose class has another encounter. There are {len(self.query_rows):,} from "
                f"{encounter_count:,} ({encounters}). Raise validation.share, or add images"
            )

    def as_dict(self) -> dict[str, Any]:
        return {"description": self.description, "queries": len(self.query_rows), "gallery": len(self.gallery_rows)}

    def score_vectors(self, vectors: np.ndarray) -> ValidationScore:
        """`vectors` holds one embedding for each of `self.rows`, in that order."""
        queries, gallery = (vectors[np.searchsorted(self.rows, rows)] for rows in (self.query_rows, self.gallery_rows))
        query_metrics, _ = self.ground_truth.evaluate_knn(queries, gallery, "numpy")
        precisions = query_metrics.average_precisions
        interval = compute_bootstrap_interval(
            lambda weights: compute_ratio(weights @ precisions, weights.sum()), self.ground_truth.query_labels
        )
        seen, unseen = (
            query_metrics.compute_mean_average_precision(~self._is_unseen),
            query_metrics.compute_mean_average_precision(self._is_unseen),
        )
        return ValidationScore(float(precisions.mean()), interval, seen, unseen)


def _sample_gallery_rows(rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    if len(rows) <= MAX_GALLERY_SIZE:
        return rows
    shuffled = np.random.default_rng(0).permutation(rows)
    is_first_of_its_class = ~pd.Series(labels[shuffled]).duplicated().to_numpy()
    return shuffled[is_first_of_its_class | (np.arange(len(rows)) < MAX_GALLERY_SIZE)]
