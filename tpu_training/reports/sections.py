"""The sections of a report."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from tpu_training.evaluation.summary import METRIC_TITLES
from tpu_training.identification.report_results import LabelAnalysis, ModelQuality, ReportRanking
from tpu_training.reports import charts
from tpu_training.reports.grids import MatchGrid, Tile, select_evenly_spaced_indices
from tpu_training.reports.pages import Html, render_macro
from tpu_training.reports.thumbnails import ThumbnailLoader

DISPLAYED_QUERY_COUNT, DISPLAYED_MATCH_COUNT = 6, 8
DISPLAYED_CLASS_COUNT = 5
METRIC_EXPLANATIONS = {
    "top1": "The share of queries whose best match shows the correct individual.",
    "top5": "The share with a correct image among the first five, which a reviewer would see.",
    "map@100": "How early all of a query's correct images are ranked. It is 1 if they all come first.",
}


class Section(NamedTuple):
    title: str
    text: str
    body: Html = Html()


def build_quality_sections(quality: ModelQuality, findings: Sequence[str]) -> Iterator[Section]:
    evaluation = quality.evaluation
    score_rows = [
        [
            METRIC_TITLES[name],
            f"{evaluation.scores[name]:.4f}",
            "{:.2f} to {:.2f}".format(*evaluation.intervals[name]) if name in evaluation.intervals else "",
            explanation,
        ]
        for name, explanation in METRIC_EXPLANATIONS.items()
    ]
    scores = render_macro("table", headings=["Metric", "Score", "95% interval", "Meaning"], rows=score_rows)
    yield Section("How good the model is", quality.method, Html(scores + render_macro("bullets", lines=findings)))

    def render_failures(heading: str, table: pd.DataFrame) -> Html:
        rows = [
            [": ".join(name) if isinstance(name, tuple) else name, f"{row['queries']:.0f}"]
            + [f"{row[metric]:.3f}" for metric in METRIC_EXPLANATIONS]
            for name, row in table.iterrows()
        ]
        headings = [heading, "Queries", *map(METRIC_TITLES.get, METRIC_EXPLANATIONS)]
        return render_macro("table", headings=headings, rows=rows) if rows else Html()

    classes = evaluation.worst_classes[evaluation.worst_classes["map@100"] < 1][:DISPLAYED_CLASS_COUNT]
    tables = Html(render_failures("Slice", quality.worst_slices) + render_failures("Class", classes))
    text = "The slices of the data, and the classes, with the lowest scores." if tables else "No query fails."
    yield Section("Where it fails", text, tables)
    yield Section("What to try next", "", render_macro("bullets", lines=quality.advice))


def select_displayed_queries(ranking: ReportRanking) -> tuple[list[int], list[int]]:
    """Returns evenly spaced query rows, and the rows with the lowest scores below 1."""
    lowest_rows = np.argsort(ranking.scores, kind="stable")[:DISPLAYED_QUERY_COUNT].tolist()
    sample_rows = select_evenly_spaced_indices(len(ranking.query), DISPLAYED_QUERY_COUNT)
    return sample_rows, [row for row in lowest_rows if ranking.scores[row] < 1]


def build_match_sections(ranking: ReportRanking) -> Iterator[Section]:
    sample_rows, worst = select_displayed_queries(ranking)
    grid = MatchGrid(ranking.inspector, ranking.is_relevant)

    def render_rows(rows: list[int]) -> Html:
        rankings = {row: {ranking.title: ranking.get_ranked_rows(row)[:DISPLAYED_MATCH_COUNT]} for row in rows}
        if ranking.should_show_knn_baseline:
            rankings = {row: {"plain kNN": ranking.baseline_rows[row], **rankings[row]} for row in rows}
        return grid(
            rankings, {row: f"score {ranking.scores[row]:.2f}" for row in rows if not np.isnan(ranking.scores[row])}
        )

    text = "Each query, in blue, beside its best matches and their cosines. Where it is known, ✓ is right and ✗ wrong."
    yield Section("Matches", text, render_rows(sample_rows))
    if not np.isnan(ranking.scores).all():
        yield (
            Section("Worst failures", "The queries with the lowest scores.", render_rows(worst))
            if worst
            else Section("Worst failures", "Every query is answered perfectly.")
        )


def build_class_size_section(labels: Sequence[str]) -> Section:
    sizes = Counter(labels)
    (largest, largest_size), singles = sizes.most_common(1)[0], sum(size == 1 for size in sizes.values())
    text = (
        f"{len(labels):,} images in {len(sizes):,} classes. The largest, {largest}, has {largest_size:,}; "
        f"{singles:,} have one."
    )
    return Section("Class sizes", text, charts.plot_class_sizes(labels))


def build_label_sections(analysis: LabelAnalysis) -> Iterator[Section]:
    labelled, load_thumbnail = analysis.labelled, ThumbnailLoader(analysis.labelled)
    tiles = [
        Tile(labelled.ids[row], load_thumbnail(row), labelled.labels[row], f"→ {nearer_label}")
        for row, nearer_label in analysis.label_errors
    ]
    if tiles:
        text = "Each one's label, and the class that the model finds nearer. Point at an image for its id."
        yield Section("Likely mislabelled", text, render_macro("grid", groups=[[("", tiles)]], wrap=True))
    curve = analysis.recognition_curve
    yield Section(
        "New individuals", analysis.open_set_summary, *([charts.plot_recognition_curve(curve)] if curve else [])
    )
