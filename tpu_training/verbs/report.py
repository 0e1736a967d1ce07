"""The `report` verb."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from tfrecords_tools.common import storage
from tfrecords_tools.common.arguments import check_argument_types
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.output_files import OutputFile
from tfrecords_tools.common.path_like import PathLikeResult
from tpu_training.formats.embeddings import Embeddings, is_gallery
from tpu_training.formats.pipelines import is_pipeline
from tpu_training.formats.run import RUN_MANIFEST_FILE, StoredRun
from tpu_training.gallery.transaction import read_gallery
from tpu_training.identification.report_analysis import add_knn_baseline, compute_pipeline_results, compute_run_results
from tpu_training.reports.gallery_report import render_gallery_report
from tpu_training.reports.pages import make_page_file_kind
from tpu_training.reports.reports import render_comparison_report, render_results_report
from tpu_training.reports.sections import DISPLAYED_MATCH_COUNT, select_displayed_queries


@dataclass(repr=False)
class Report(PathLikeResult):
    path: str

    def __repr__(self) -> str:
        return f"Report: {self.path}"


@check_argument_types
def report(folder: storage.PathLike | Sequence[storage.PathLike], out: storage.PathLike | None = None) -> Report:
    """One self-contained HTML page for a run, a pipeline, a gallery or the demo; or a comparison of several runs."""
    directories = [folder] if isinstance(folder, str | os.PathLike) else list(folder)
    if len(directories) > 1:
        if out is None:
            raise InputError("A comparison of several runs needs --out.")
        output = OutputFile(out, make_page_file_kind("Report"))
        output.write_text(render_comparison_report([StoredRun.open(each) for each in directories]))
        return Report(output.path)
    folder = storage.to_absolute_path(directories[0])
    if is_gallery(folder):
        output = OutputFile(out or storage.join_path(folder, "report.html"), make_page_file_kind("Report"))
        log, state = read_gallery(folder)
        embeddings = Embeddings.from_gallery(log, state) if log.commit_count else Embeddings.open(folder)
        output.write_text(render_gallery_report(log, state, embeddings))
        return Report(output.path)
    if is_pipeline(storage.join_path(folder, "results")):
        folder = storage.join_path(folder, "results")
    if not is_pipeline(folder) and not storage.exists(storage.join_path(folder, RUN_MANIFEST_FILE)):
        raise InputError(f"{folder} is not a run, a finished pipeline or a gallery.")
    output = OutputFile(out or storage.join_path(folder, "report.html"), make_page_file_kind("Report"))
    results = compute_pipeline_results(folder) if is_pipeline(folder) else compute_run_results(StoredRun.open(folder))
    if results.ranking is not None:
        for query_rows in select_displayed_queries(results.ranking):
            add_knn_baseline(results.ranking, query_rows, DISPLAYED_MATCH_COUNT)
    output.write_text(render_results_report(folder, results))
    return Report(output.path)
