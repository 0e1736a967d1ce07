"""The computed results that a report displays."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from tpu_training.evaluation.summary import Evaluation
from tpu_training.formats.embeddings import Embeddings
from tpu_training.formats.run import StoredRun
from tpu_training.search.inspection import MatchInspector


@dataclass
class ReportRanking:
    query: Embeddings
    index: Embeddings
    title: str
    get_ranked_rows: Callable[[int], Sequence[int]]
    """A query's index rows, with `NEW_INDIVIDUAL_CODE` where the answer is a new individual."""
    scores: np.ndarray
    """Each query's score; NaN where it is not known."""
    is_relevant: Callable[[int, int], bool | None] | None = None
    self_rows: np.ndarray | None = None
    should_show_knn_baseline: bool = True
    """Whether to show plain kNN's matches too."""
    baseline_rows: dict[int, list[int]] = field(default_factory=dict)
    """Plain kNN's index rows, by query row."""

    @functools.cached_property
    def inspector(self) -> MatchInspector:
        return MatchInspector(self.query, self.index)


@dataclass
class RecognitionCurve:
    false_match_rates: np.ndarray
    """The fraction of non-mated probes whose best candidate reaches some significance."""
    recognition_rates: np.ndarray
    """The fraction of mated probes whose best candidate reaches it, and is correct."""


@dataclass
class LabelAnalysis:
    labelled: Embeddings
    label_errors: list[tuple[int, str]]
    """The row of each suspect image, and the label of the nearer class."""
    open_set_summary: str
    recognition_curve: RecognitionCurve | None = None


@dataclass
class ModelQuality:
    evaluation: Evaluation
    method: str
    """What searched what, and the command that prints the same numbers."""
    worst_slices: pd.DataFrame
    advice: list[str]


@dataclass
class ReportResults:
    runs: dict[str, StoredRun]
    summary: list[str]
    ranking: ReportRanking | None = None
    quality: ModelQuality | None = None
    findings: list[str] = field(default_factory=list)
    labels: Sequence[str] = ()
    label_analysis: LabelAnalysis | None = None
