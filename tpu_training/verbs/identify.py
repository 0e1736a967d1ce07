"""The `identify` verb."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfrecords_tools.common import storage
from tfrecords_tools.common.arguments import check_argument_types
from tfrecords_tools.common.columns import normalize_column_name
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.labels import NEW_INDIVIDUAL
from tfrecords_tools.common.output_files import OutputFile
from tfrecords_tools.images.boxes import WHOLE_IMAGE_CROP
from tpu_training.evaluation.metrics import IDENTIFICATION_DEPTH
from tpu_training.evaluation.retrieval import describe_placeholder_labels
from tpu_training.formats import submissions
from tpu_training.formats.embeddings import Embeddings, EmbeddingsSource, require_same_model
from tpu_training.formats.sheets import write_sheet
from tpu_training.formats.sightings import SIGHTING_COLUMNS
from tpu_training.gallery.compatibility import get_settings, require_compatible
from tpu_training.gallery.reviewed_answers import read_reviewed_answers
from tpu_training.identification.candidates import NO_CANDIDATE
from tpu_training.identification.decision import ReviewedAnswers
from tpu_training.identification.identifying import IdentificationOptions, identify_queries
from tpu_training.identification.predictions import SHEET_FILE_KIND
from tpu_training.reports.pages import make_page_file_kind
from tpu_training.reports.review import render_identification_review, require_reviewable
from tpu_training.reranking.stages import RerankMethod, validate_rerank_method
from tpu_training.verbs.results import Identities


@check_argument_types
def identify(
    query: EmbeddingsSource,
    gallery: EmbeddingsSource,
    out: storage.PathLike | None = None,
    threshold: float | None = None,
    new_share: float | None = None,
    centre_weight: float = 0.0,
    confident: storage.PathLike | None = None,
    confident_share: float | None = None,
    group: str | None = None,
    sheet: storage.PathLike | None = None,
    review: storage.PathLike | None = None,
    precision: float = 0.95,
    rerank: RerankMethod = "auto",
    same: Sequence[str] = (),
    other: Sequence[str] = (),
    decisions: storage.PathLike | None = None,
) -> Identities:
    """Predicts each query's individual among the gallery's, or `new_individual`.

    Args:
        out: A submission with five labels per query.
        threshold: The score up to which a query is called new. By default the most probable answer is given.
        new_share: The fraction of queries to call new, in place of `threshold`.
        centre_weight: The fraction of a score that comes from the cosine to the individual's mean vector.
        confident: A table of pseudo labels: the answers with a probability of at least `precision`, or else the
            fraction `confident_share` that is most certain.
        group: The column of encounters. Each encounter gets one answer.
        sheet: A .csv or .xlsx file with each query's answer, its probability and the candidates.
        review: An HTML page on which to check the answers.
        rerank: "auto", which matches any local features; "none"; or a method of `search`.
        same: Columns in which a candidate's image must equal the query.
        other: Columns in which it must differ.
        decisions: A review page's download or an edited sheet. Its answers are kept, and improve the others.
    """
    _validate_arguments(
        threshold,
        new_share=new_share,
        centre_weight=centre_weight,
        confident_share=confident_share,
        precision=precision,
    )
    validate_rerank_method(rerank, has_labels=False)
    outputs = _open_outputs(out, sheet, review, confident, decisions=decisions)
    queries, whole_gallery = Embeddings.open(query), Embeddings.open(gallery)
    known = whole_gallery.select_labelled_rows()
    require_same_model(queries, known)
    if sheet or review or known.gallery_version:  # Now, and not at `gallery confirm`, after the review.
        require_compatible(known.path, get_settings(known), queries)
    if review:
        require_reviewable(queries)

    needs_probabilities = bool(sheet or review or (confident and confident_share is None))
    options = IdentificationOptions(
        threshold,
        new_share,
        centre_weight,
        group,
        rerank,
        same,
        other,
        bool(out) or not (sheet or review),
        needs_probabilities,
    )
    reviewed = read_reviewed_answers(decisions, queries, known) if decisions else None
    result = identify_queries(queries, known, options, reviewed)
    predictions, names = result.predictions, result.label_names
    ranked_labels = predictions.list_ranked_labels(names)

    messages = [result.probability_description] if needs_probabilities else []
    messages += _describe_reviewed_answers(reviewed) if reviewed else []
    if outputs.submission:
        _write_submission(outputs.submission, queries, known, ranked_labels)
    if outputs.sheet:
        metadata = _list_sheet_metadata(same, other)
        write_sheet(outputs.sheet, predictions.build_sheet_columns(queries, known, names, metadata))
    if outputs.review:
        outputs.review.write_text(render_identification_review(result))
    if outputs.confident:
        rows, codes = predictions.select_confident_rows(precision, confident_share), predictions.candidates.labels[:, 0]
        submissions.write_pseudo_labels(outputs.confident, ((queries.ids[row], names[codes[row]]) for row in rows))
        messages.append(f"{len(rows):,} answers are sure enough for {outputs.confident.path}")
    messages += _describe_feature_differences(queries, known)
    messages += [*describe_placeholder_labels(gallery=whole_gallery), *result.score.messages]
    return Identities(
        path=next((output.path for output in outputs if output), ""),
        query=queries,
        index=known,
        rows=predictions.candidates.rows[:, :IDENTIFICATION_DEPTH],
        match_scores=predictions.candidates.scores[:, :IDENTIFICATION_DEPTH],
        predictions=ranked_labels,
        answers=[labels[0] for labels in ranked_labels],
        probabilities=predictions.confidences if threshold is None or needs_probabilities else None,
        new_share_interval=predictions.new_fraction_interval,
        threshold=result.threshold,
        reason=result.rule_description,
        score=result.score.value,
        remarks=messages,
    )


class _Outputs(NamedTuple):
    submission: OutputFile | None
    sheet: OutputFile | None
    review: OutputFile | None
    confident: OutputFile | None


def _open_outputs(*paths: storage.PathLike | None, decisions: storage.PathLike | None) -> _Outputs:
    kinds = (
        submissions.PREDICTIONS_FILE_KIND,
        SHEET_FILE_KIND,
        make_page_file_kind("Review"),
        submissions.PSEUDO_LABELS_FILE_KIND,
    )
    return _Outputs(
        *(OutputFile(path, kinds[n], [*paths[n + 1 :], decisions]) if path else None for n, path in enumerate(paths))
    )


def _write_submission(output: OutputFile, queries: Embeddings, gallery: Embeddings, labels: list[list[str]]) -> None:
    names = list(dict.fromkeys(gallery.labels))
    escaped = dict(zip(names, submissions.escape_submission_names(names, gallery.path), strict=True))
    rows = [[escaped.get(name, name) for name in row] for row in labels] + [[NEW_INDIVIDUAL]] * len(queries.skipped)
    submissions.write_submission(output, submissions.IDENTIFICATION_HEADER, queries.ids + queries.skipped, rows)


def _list_sheet_metadata(*filters: Sequence[str]) -> list[str]:
    names = [name for each in filters for name in ([each] if isinstance(each, str) else each)]
    return [*(name for names in SIGHTING_COLUMNS.values() for name in names), *map(normalize_column_name, names)]


def _describe_reviewed_answers(reviewed: ReviewedAnswers) -> list[str]:
    count, learnt_count = np.count_nonzero(reviewed.labels != NO_CANDIDATE), reviewed.is_representative.sum()
    messages = [f"Kept {count:,} reviewed answers, and learnt from {learnt_count:,}"]
    if learnt_count < count:
        messages.append("Corrections alone would mislead. Put x under `reviewed` in every row that you checked")
    return messages


def _describe_feature_differences(queries: Embeddings, gallery: Embeddings) -> list[str]:
    messages = []
    if gallery.local_features is not None and queries.local_features is None:
        messages.append("The queries have no local features. `embed --local` gives better answers")
    if gallery.manifest.crop_name != WHOLE_IMAGE_CROP and queries.manifest.crop == WHOLE_IMAGE_CROP:
        messages.append(
            f"The gallery holds {gallery.manifest.crop} crops. "
            "Unless the queries are crops too, pass --boxes to `embed`"
        )
    return messages


def _validate_arguments(threshold: float | None, **shares: float | None) -> None:
    if threshold is not None and (shares["new_share"] is not None or not math.isfinite(threshold)):
        raise InputError("Pass either --threshold, as a finite number, or --new-share.")
    for name, share in shares.items():
        if share is not None and not 0 <= share <= 1:
            raise InputError(f"--{name.replace('_', '-')} must be between 0 and 1, not {share}.")
