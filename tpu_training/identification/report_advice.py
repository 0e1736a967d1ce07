"""Where a model fails, and what to try next, from one run's own figures."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from tfrecords_tools.common.columns import ENCOUNTER_COLUMNS, find_column
from tpu_training.evaluation.summary import Evaluation
from tpu_training.formats.embeddings import Embeddings
from tpu_training.formats.label_codes import encode_labels
from tpu_training.formats.run import StoredRun

CLASS_SIZE_SLICE = "gallery images of the class"
CLASS_SIZE_BOUNDS, CLASS_SIZE_NAMES = (3, 10), ("1 or 2", "3 to 9", "10 or more")
MAX_SLICE_VALUE_COUNT, MIN_SLICE_QUERY_COUNT, WORST_SLICE_COUNT = 12, 10, 5
NOTABLE_SCORE_GAP, NOTABLE_TREND, WIDE_INTERVAL, HIGH_TOP_1 = 0.1, 0.02, 0.15, 0.95


def select_slice_columns(queries: Embeddings, gallery: Embeddings) -> dict[str, list[str]]:
    """The queries' columns that have few values, such as a species, and the size of each query's class."""
    columns = {name: cells for name, cells in queries.columns.items() if 1 < len(set(cells)) <= MAX_SLICE_VALUE_COUNT}
    gallery_labels, query_labels = encode_labels(gallery.labels, queries.labels)
    sizes = np.bincount(gallery_labels[gallery_labels >= 0], minlength=query_labels.max() + 1)[query_labels]
    return columns | {CLASS_SIZE_SLICE: [CLASS_SIZE_NAMES[index] for index in np.digitize(sizes, CLASS_SIZE_BOUNDS)]}


def find_worst_slices(evaluation: Evaluation) -> pd.DataFrame:
    """Those below the overall top-1, worst first. The index holds a column and one of its values."""
    slices = pd.concat(evaluation.breakdowns)
    is_worse = (slices["queries"] >= MIN_SLICE_QUERY_COUNT) & (slices["top1"] < evaluation.scores["top1"] - 1e-9)
    return slices[is_worse].sort_values("top1", kind="stable")[:WORST_SLICE_COUNT]


def list_advice(evaluation: Evaluation, gallery: Embeddings, runs: Mapping[str, StoredRun]) -> list[str]:
    advice = [*_advise_on_evaluation(evaluation, gallery), *_advise_on_errors(evaluation, gallery, bool(runs))]
    advice += [sentence for name, run in runs.items() for sentence in _advise_on_training(name, run)]
    return advice or ["No figure points to one change. Compare a larger image_size or backbone with `sweep`."]


def _advise_on_evaluation(evaluation: Evaluation, gallery: Embeddings) -> Iterator[str]:
    top_1, (low, high) = evaluation.scores["top1"], evaluation.intervals.get("top1", (0, 1))
    if high - low > WIDE_INTERVAL:
        yield (
            f"Test on more images. With {evaluation.queries:,} queries, top-1 may be anywhere from {low:.0%} to "
            f"{high:.0%}, so small gains will not show. Raise validation.share, or use folds."
        )
    if top_1 >= HIGH_TOP_1 and not find_column(gallery.columns, ENCOUNTER_COLUMNS):
        yield (
            f"Check for a leak. Top-1 is {top_1:.0%} and the table has no encounter column, so images from one "
            "sighting may be finding each other."
        )


def _advise_on_errors(evaluation: Evaluation, gallery: Embeddings, is_trained: bool) -> Iterator[str]:
    top_1, top_5 = evaluation.scores["top1"], evaluation.scores["top5"]
    if gallery.local_features is None and top_1 < 1 - NOTABLE_SCORE_GAP:
        yield (
            f"Compare fine markings with `embed --local`. The vectors alone miss {1 - top_1:.0%} of the queries, "
            f"and for {top_5 - top_1:.0%} the correct image is ranked 2 to 5."
        )
    if not is_trained and top_1 < HIGH_TOP_1:
        yield f"Fine-tune with `train`. This backbone has seen none of your images, and its top-1 is {top_1:.0%}."
    for (column, value), row in find_worst_slices(evaluation).iterrows():
        if row["top1"] < top_1 - NOTABLE_SCORE_GAP:
            yield (
                f"Add labelled images where {column} is {value or 'empty'}. Those {row['queries']:.0f} queries have "
                f"a top-1 of {row['top1']:.0%}, against {top_1:.0%} overall."
            )


def _advise_on_training(name: str, run: StoredRun) -> Iterator[str]:
    scored = [row for row in run.comparable_history if "validation" in row]
    if len(scored) < 2:
        return
    best, (previous, last) = max(scored, key=lambda row: row["validation"]), scored[-2:]
    if best["validation"] > last["validation"] + NOTABLE_TREND and not run.config.validation.selects_best:
        yield (
            f"Set validation.keep_best=true for {name}. Its mAP@100 was {best['validation']:.3f} at epoch "
            f"{best['epoch']:g}, and {last['validation']:.3f} at the end."
        )
    elif last["validation"] > previous["validation"] + NOTABLE_TREND:
        yield (
            f"Train {name} for more epochs. Its mAP@100 still rose from {previous['validation']:.3f} to "
            f"{last['validation']:.3f} after epoch {previous['epoch']:g}."
        )
