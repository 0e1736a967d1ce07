"""What `search` and `identify` return."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tfrecords_tools.common.labels import NEW_INDIVIDUAL
from tfrecords_tools.common.path_like import PathLikeResult
from tpu_training.data.vectors import compute_paired_cosines
from tpu_training.formats.embeddings import Embeddings
from tpu_training.search.inspection import MatchInspector

if TYPE_CHECKING:
    import pandas as pd

    from tpu_training.reports.pages import Html


@dataclass(repr=False)
class RankedLists(PathLikeResult):
    path: str
    query: Embeddings
    index: Embeddings
    rows: np.ndarray
    """(queries, k) index rows, best first; −1 where there are no more."""
    match_scores: np.ndarray
    """The scores that put them in that order."""

    def to_dataframe(self) -> "pd.DataFrame":
        """A row a match."""
        import pandas as pd

        queries, ranks = np.nonzero(self.rows >= 0)
        rows = self.rows[queries, ranks]
        return pd.DataFrame(
            {
                "query": pd.array(self.query.ids)[queries],
                "query_label": pd.array(self.query.labels)[queries],
                "rank": ranks + 1,
                "match": pd.array(self.index.ids)[rows],
                "match_label": pd.array(self.index.labels)[rows],
                "cosine": compute_paired_cosines(self.query.vectors, queries, self.index.vectors, rows),
                "score": self.match_scores[queries, ranks],
            }
        )

    def show(self, queries: int = 8, matches: int = 8) -> "Html":
        """In a notebook: queries beside their top matches."""
        from tpu_training.reports.grids import MatchGrid, select_evenly_spaced_indices

        return MatchGrid(MatchInspector(self.query, self.index))(
            {
                row: {"": self.rows[row, :matches].tolist()}
                for row in select_evenly_spaced_indices(len(self.query), queries)
            },
            self._get_captions(),
        )

    def _get_captions(self) -> dict[int, str]:
        """What to write under each query's image."""
        return {}

    def _repr_html_(self) -> str:
        from tpu_training.reports.pages import render_macro

        return str(render_macro("with_text", text=repr(self), body=self.show()))


@dataclass(repr=False)
class SearchResults(RankedLists):
    method: str
    reason: str
    scores: dict[str, float]
    """mAP@100 by method, where query and index have labels."""
    remarks: list[str]
    """What a reader of the scores must know."""

    def __repr__(self) -> str:
        lines = [f"{self.prefix}{len(self.query):,} queries, {self.rows.shape[1]} matches each, rerank {self.method}"]
        lines += [f"  {self.reason}"] if self.reason else []
        lines += [
            f"  mAP@100 {value:.4f} {'plain kNN' if name == 'none' else f'with {name}'}"
            for name, value in self.scores.items()
        ]
        return "\n".join([*lines, *(f"  {remark}" for remark in self.remarks)])


@dataclass(repr=False)
class Identities(RankedLists):
    predictions: list[list[str]]
    answers: list[str]
    """The first of each query's predictions."""
    probabilities: np.ndarray | None
    """That each answer is right, or NaN where the gallery is too small to tell. With a threshold, it takes a sheet."""
    new_share_interval: tuple[float, float] | None
    """The 90% credible interval of the fraction of queries that show new individuals, where it was estimated."""
    threshold: float
    """As given, or else the score that would call as many queries new."""
    reason: str
    score: float | None
    """MAP@5, where the queries have labels."""
    remarks: list[str]

    def to_dataframe(self) -> "pd.DataFrame":
        """A row a candidate, with its query's `answer`: the first name, or `new_individual`."""
        table, is_listed = super().to_dataframe(), self.rows >= 0
        queries = np.nonzero(is_listed)[0]
        answers = np.array(self.answers, object)[queries]
        table = table.assign(answer=answers, is_new=answers == NEW_INDIVIDUAL)
        return table if self.probabilities is None else table.assign(probability=self.probabilities[queries])

    def _get_captions(self) -> dict[int, str]:
        return {row: f"→ {answer}" for row, answer in enumerate(self.answers)}

    def __repr__(self) -> str:
        new = np.mean([answer == NEW_INDIVIDUAL for answer in self.answers])
        lines = [
            f"{self.prefix}{len(self.query):,} queries, {new:.1%} called new",
            f"  {self.reason}",
        ]
        return "\n".join([*lines, *(f"  {remark}" for remark in self.remarks)])
