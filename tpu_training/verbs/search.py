"""The `search` verb."""

import itertools
from collections.abc import Sequence

import numpy as np

from tfrecords_tools.common import storage
from tfrecords_tools.common.arguments import check_argument_types
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.output_files import FileKind, OutputFile
from tpu_training.evaluation.ranking_scores import score_rankings
from tpu_training.formats.embeddings import Embeddings, EmbeddingsSource, require_same_model
from tpu_training.formats.sheets import write_sheet
from tpu_training.formats.submissions import (
    RANKING_FILE_KIND,
    RETRIEVAL_HEADER,
    escape_submission_names,
    write_submission,
)
from tpu_training.reranking.filters import make_match_filter
from tpu_training.reranking.stages import (
    RerankMethod,
    can_use_labels,
    format_method_name,
    search_and_rerank,
    validate_rerank_method,
)
from tpu_training.reranking.task import SearchTask
from tpu_training.verbs.results import SearchResults

MATCHES_FILE_KIND = FileKind("table of matches")


@check_argument_types
def search(
    query: EmbeddingsSource,
    index: EmbeddingsSource,
    out: storage.PathLike | None = None,
    train: EmbeddingsSource | None = None,
    k: int = 100,
    rerank: RerankMethod = "auto",
    knn: str = "auto",
    same: Sequence[str] = (),
    other: Sequence[str] = (),
    table: storage.PathLike | None = None,
) -> SearchResults:
    """Ranks the index for each query. An image that is in both is left out of its own results.

    Args:
        out: A CSV with each query's `k` index ids, best first.
        train: Labelled embeddings, which re-ranking takes labels from.
        rerank: A method's name, several joined by "+", or functions. See docs/reranking.md.
        knn: Where the search runs: "auto", "engine" or "numpy".
        same: Columns in which a match must equal its query.
        other: Columns in which it must differ.
        table: A further output, with one row per match.
    """
    if k < 1:
        raise InputError(f"--k must be at least 1, not {k}.")
    validate_rerank_method(rerank, has_labels=train is not None)
    output = OutputFile(out, RANKING_FILE_KIND, [table]) if out else None
    table_output = OutputFile(table, MATCHES_FILE_KIND) if table else None
    queries, indexed = Embeddings.open(query), Embeddings.open(index)
    require_same_model(queries, indexed)
    task = SearchTask.from_embeddings(queries, indexed, knn)
    task.candidate_filter = make_match_filter(queries, indexed, same, other)
    if task.approximate_index:
        task.remarks.append("The search is approximate, as `index --approximate` set it up.")
    if train is not None and can_use_labels(rerank):
        from tpu_training.reranking.leave_group_out import rank_with_labels

        labelled = Embeddings.open(train).select_labelled_rows()
        require_same_model(queries, indexed, labelled)
        ranking = rank_with_labels(task, queries, indexed, labelled, rerank, k)
    else:
        ranking = search_and_rerank(task, rerank, k)
    method = format_method_name(rerank)
    scores: dict[str, float] = {}
    remarks: list[str] = []
    if any(queries.labels) and any(indexed.labels):
        scores, remarks = score_rankings(queries, indexed, {"none": task.search_knn(k).rows, method: ranking.rows}, knn)
        remarks += ["Matches that --same or --other left out count as missed"] if scores and (same or other) else []
    if output:
        ids = np.array(escape_submission_names(indexed.ids, indexed.path), object)
        lists = itertools.chain((ids[rows[rows >= 0]].tolist() for rows in ranking.rows), [()] * len(queries.skipped))
        write_submission(output, RETRIEVAL_HEADER, queries.ids + queries.skipped, lists, is_ragged=bool(same or other))
    reason = " ".join(task.remarks)
    results = SearchResults(
        output.path if output else "", queries, indexed, ranking.rows, ranking.scores, method, reason, scores, remarks
    )
    if table_output:
        write_sheet(table_output, results.to_dataframe().to_dict("list"))
    return results
