"""The `evaluate` verb."""

import datetime
from collections.abc import Sequence
from dataclasses import replace

from tfrecords_tools.common.arguments import check_argument_types
from tfrecords_tools.common.columns import normalize_column_name
from tfrecords_tools.common.errors import InputError, make_unknown_name_error
from tpu_training.evaluation.dates import split_by_date
from tpu_training.evaluation.folds import make_folds_orthogonal
from tpu_training.evaluation.retrieval import describe_placeholder_labels
from tpu_training.evaluation.summary import Evaluation
from tpu_training.formats.embeddings import Embeddings, EmbeddingsSource, require_same_model
from tpu_training.identification.open_set_evaluation import evaluate_embeddings


@check_argument_types
def evaluate(
    embeddings: EmbeddingsSource,
    gallery: EmbeddingsSource | None = None,
    group: str | None = None,
    time: str | None = None,
    since: str | int | datetime.date | None = None,
    by: str | Sequence[str] = (),
    threshold: float | None = None,
    rerank: str = "auto",
) -> Evaluation:
    """Scores the nearest neighbours by labels, never matching within an encounter.

    Args:
        gallery: The embeddings to search. Without it, each image searches all the others.
        group: The column of encounters.
        time: A column of dates. The images from `since` on, by default the median day, search the earlier ones.
        by: Columns for whose values the metrics are also given separately.
        threshold: The score up to which a query is called new. By default the answers are those of `identify`.
        rerank: "auto", which matches any local features, or "none".
    """
    if rerank not in ("auto", "none"):
        raise make_unknown_name_error("rerank method", rerank, ("auto", "none"))
    everything = Embeddings.open(embeddings)
    messages = [f"{message}." for message in describe_placeholder_labels(query=everything)]
    if everything.manifest.is_out_of_fold and gallery is None:
        everything = make_folds_orthogonal(everything)
        messages.append("Each image searches only its own fold, which is easier than the whole gallery would be.")
    queries = everything.select_labelled_rows()
    searched = everything if gallery is None else Embeddings.open(gallery)
    require_same_model(queries, searched)
    searched.select_labelled_rows()
    if time:
        queries, searched, date_messages = split_by_date(queries, searched, time, since)
        messages += date_messages
    elif since:
        raise InputError("--since needs --time, the column of dates.")
    columns = {
        normalize_column_name(name): queries.get_column(name, "--by") for name in ([by] if isinstance(by, str) else by)
    }

    is_leave_one_out = gallery is None and not time
    evaluation = evaluate_embeddings(queries, searched, group, columns, threshold, is_leave_one_out, rerank == "auto")
    return replace(evaluation, remarks=messages + evaluation.remarks)
