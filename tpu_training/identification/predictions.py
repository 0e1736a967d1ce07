"""Each query's ranked answers. The submission, the sheet, the review page and every score read these."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfrecords_tools.common.columns import find_columns
from tfrecords_tools.common.labels import NEW_INDIVIDUAL
from tfrecords_tools.common.output_files import FileKind
from tpu_training.evaluation.metrics import IDENTIFICATION_DEPTH, compute_reciprocal_ranks
from tpu_training.formats import sheets
from tpu_training.formats.embeddings import Embeddings
from tpu_training.identification.candidates import NEW_INDIVIDUAL_CODE, NO_CANDIDATE, Candidates

SHEET_FILE_KIND = FileKind("sheet of answers")


@dataclass
class Predictions:
    candidates: Candidates
    new_ranks: np.ndarray
    """(queries,) how many candidates precede `new_individual`."""
    priorities: np.ndarray
    """(queries,) by these, the first candidates are ordered from the least to the most certain."""
    probabilities: np.ndarray
    """(queries, ranks). These and the next are NaN where the gallery is too small to tell."""
    new_probabilities: np.ndarray
    """(queries,)"""
    new_fraction_interval: tuple[float, float] | None

    @property
    def is_new(self) -> np.ndarray:
        return self.new_ranks == 0

    @property
    def confidences(self) -> np.ndarray:
        """The probability that each first answer is correct."""
        return np.where(self.is_new, self.new_probabilities, self.probabilities[:, 0])

    def rank_label_codes(self) -> np.ndarray:
        """(queries, 5), among which is `NEW_INDIVIDUAL_CODE` unless five candidates precede it."""
        labels, ranks = self.candidates.labels[:, :IDENTIFICATION_DEPTH], np.arange(IDENTIFICATION_DEPTH)
        new_ranks, moved_down = self.new_ranks[:, None], np.roll(labels, 1, axis=1)
        return np.select([ranks < new_ranks, ranks == new_ranks], [labels, NEW_INDIVIDUAL_CODE], moved_down)

    def compute_reciprocal_ranks(self, correct_codes: np.ndarray) -> np.ndarray:
        return compute_reciprocal_ranks(self.rank_label_codes() == correct_codes[:, None])

    def list_ranked_labels(self, label_names: list[str]) -> list[list[str]]:
        return [
            [
                NEW_INDIVIDUAL if code == NEW_INDIVIDUAL_CODE else label_names[code]
                for code in row
                if code != NO_CANDIDATE
            ]
            for row in self.rank_label_codes().tolist()
        ]

    def select_confident_rows(self, precision: float, fraction: float | None) -> np.ndarray:
        """The named queries with a probability of at least `precision`, or else in the most certain `fraction`."""
        if fraction is None:
            return np.flatnonzero(~self.is_new & (self.confidences >= precision))
        top_rows = np.argsort(-self.priorities, kind="stable")[: round(fraction * len(self.priorities))]
        return np.sort(top_rows[~self.is_new[top_rows]])

    def build_sheet_columns(
        self, queries: Embeddings, gallery: Embeddings, label_names: list[str], metadata: Iterable[str]
    ) -> dict[str, list[Any]]:
        """By column, with those of the `metadata` columns that the queries have. The last serve `gallery confirm`."""

        def format_numbers(values: np.ndarray) -> list[Any]:
            return [value if np.isfinite(value) else "" for value in values.tolist()]

        answers = [labels[0] for labels in self.list_ranked_labels(label_names)]
        columns: dict[str, list[Any]] = {"answer": answers, "probability": format_numbers(self.confidences)}
        for rank in range(min(IDENTIFICATION_DEPTH, len(label_names))):
            codes, rows = self.candidates.labels[:, rank].tolist(), self.candidates.rows[:, rank].tolist()
            columns[f"candidate_{rank + 1}"] = ["" if code == NO_CANDIDATE else label_names[code] for code in codes]
            columns[f"probability_{rank + 1}"] = format_numbers(self.probabilities[:, rank])
            columns[f"photo_{rank + 1}"] = ["" if row == NO_CANDIDATE else gallery.ids[row] for row in rows]
        columns["probability_new"] = format_numbers(self.new_probabilities)
        columns |= {sheets.REVIEWED_COLUMN: [""] * len(queries), sheets.NEW_COLUMN: [""] * len(queries)}
        columns |= {
            name: queries.columns[name] for name in find_columns(queries.columns, metadata) if name not in columns
        }
        columns[sheets.SUGGESTED_COLUMN] = answers  # It shows which answers were corrected.
        columns[sheets.DIGEST_COLUMN] = queries.get_keys()
        ids, unread = queries.ids + queries.skipped, [""] * len(queries.skipped)
        padded = {name: cells + unread for name, cells in columns.items()}
        return {
            "image": ids,
            **padded,
            sheets.GALLERY_VERSION_COLUMN: [gallery.labels_checksum] * len(ids),
            sheets.EMBEDDINGS_COLUMN: [queries.path] * len(ids),
        }
