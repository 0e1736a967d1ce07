"""Renders the report of a run or of a pipeline."""

from collections.abc import Sequence

from tfrecords_tools.common import storage
from tpu_training import config
from tpu_training.formats.run import StoredRun
from tpu_training.identification.report_results import ReportRanking, ReportResults
from tpu_training.reports import charts
from tpu_training.reports.pages import render_macro
from tpu_training.reports.sections import (
    Section,
    build_class_size_section,
    build_label_sections,
    build_match_sections,
    build_quality_sections,
)


def render_report(directory: str, summary: list[str], sections: list[Section], findings: Sequence[str] = ()) -> str:
    title = f"Report: {storage.get_base_name(directory)}"
    return render_macro("report", title=title, findings=findings, summary=summary, sections=sections).strip()


def _build_training_section(runs: dict[str, StoredRun]) -> Section:
    text = "Judge by the score. The loss can rise while the model improves, as its task gets harder."
    return Section(
        "Training", text, charts.plot_training_curves({name: run.comparable_history for name, run in runs.items()})
    )


def _build_sections(results: ReportResults, ranking: ReportRanking) -> list[Section]:
    sections = list(build_quality_sections(results.quality, results.findings)) if results.quality else []
    sections += build_match_sections(ranking)
    if results.label_analysis is not None:
        sections += [build_class_size_section(results.labels), *build_label_sections(results.label_analysis)]
    return [*sections, _build_training_section(results.runs)] if results.runs else sections


def render_results_report(directory: str, results: ReportResults) -> str:
    """For a run or a pipeline."""
    if results.ranking is None:
        absent = Section("Matches", "This run's training images are not at hand, so there are no images.")
        return render_report(directory, results.summary, [_build_training_section(results.runs), absent])
    unscored = ["No labelled image has a match in another encounter, so the model has no score.", *results.findings]
    findings = [] if results.quality else unscored
    return render_report(directory, results.summary, _build_sections(results, results.ranking), findings)


def render_comparison_report(runs: list[StoredRun]) -> str:
    """Several runs side by side: their scores, the settings in which they differ, and their curves."""
    names = [storage.get_base_name(run.path) for run in runs]
    named = dict(zip(names if len(set(names)) == len(names) else [run.path for run in runs], runs, strict=True))
    settings = [config.flatten_settings(run.config.model_dump()) for run in runs]
    differing = [
        key
        for key in dict.fromkeys(key for each in settings for key in each)
        if len({str(each.get(key)) for each in settings}) > 1
    ]
    rows = [
        [
            name,
            (run.validation or {}).get("summary", "no score").removeprefix("validation "),
            *(each.get(key) for key in differing),
        ]
        for (name, run), each in zip(named.items(), settings, strict=True)
    ]
    is_same_test = len({(run.manifest.data.fingerprint, *sorted(run.held_out())) for run in runs}) == 1
    text = "All were validated on the same images." if is_same_test else "They were validated on different images."
    table = Section("Scores", text, render_macro("table", headings=["Run", "Validation", *differing], rows=rows))
    return render_report(f"{len(runs)} runs", [], [table, _build_training_section(named)])
