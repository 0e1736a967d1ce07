"""Computes the results of a report: rankings, scores, label errors and the open-set curve."""

import re
import shlex
from contextlib import suppress

import numpy as np

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.labels import NEW_INDIVIDUAL
from tfrecords_tools.common.names import escape_whitespace
from tfrecords_tools.images.boxes import SUBJECT_CROP
from tfrecords_tools.records.reader import Records
from tpu_training.data.vectors import l2_normalize
from tpu_training.evaluation.encounters import find_copy_rows, find_self_rows
from tpu_training.evaluation.label_errors import find_likely_label_errors
from tpu_training.evaluation.metrics import RETRIEVAL_DEPTH, compute_hit_mask, compute_reciprocal_ranks
from tpu_training.evaluation.ranking_scores import build_submission_ground_truth
from tpu_training.evaluation.retrieval import GroundTruth
from tpu_training.evaluation.solutions import score_submission
from tpu_training.evaluation.summary import Evaluation, build_statistics, summarise_queries
from tpu_training.formats import pipelines
from tpu_training.formats.embeddings import Embeddings
from tpu_training.formats.items import build_items
from tpu_training.formats.label_codes import encode_labels
from tpu_training.formats.manifests import EmbeddingsManifest
from tpu_training.formats.run import StoredRun
from tpu_training.formats.submissions import Submission
from tpu_training.identification.candidates import NEW_INDIVIDUAL_CODE
from tpu_training.identification.matching import IdentityMatcher
from tpu_training.identification.open_set import OpenSetModel
from tpu_training.identification.open_set_evaluation import evaluate_embeddings
from tpu_training.identification.probes import InsufficientProbesError, build_probes
from tpu_training.identification.report_advice import find_worst_slices, list_advice, select_slice_columns
from tpu_training.identification.report_results import (
    LabelAnalysis,
    ModelQuality,
    RecognitionCurve,
    ReportRanking,
    ReportResults,
)
from tpu_training.inference.embedder import Embedder
from tpu_training.inference.subjects import add_subject_boxes_to_records
from tpu_training.search.index import search_excluding_groups
from tpu_training.search.knn import find_nearest_neighbours
from tpu_training.training.planning import plan_validation

FALLBACK_SAMPLE_SIZE = 3000
MAX_LABEL_ERROR_COUNT = 18
MAX_EVALUATED_QUERY_COUNT = 20_000
_SCORE_LINE_PATTERN = re.compile("(Against the solution: )?(mAP@100|MAP@5) ")
MAX_IMAGES_FOR_PROBES = 200_000
FALSE_MATCH_RATES, QUOTED_FALSE_MATCH_RATE = np.geomspace(0.01, 1, 41), 0.1


def compute_pipeline_results(directory: str) -> ReportResults:
    manifest = pipelines.read_pipeline(directory)
    runs = {name: StoredRun.open(storage.join_path(directory, path)) for name, path in manifest.runs.items()}
    sets = {name: Embeddings.open(storage.join_path(directory, path)) for name, path in manifest.embeddings.items()}
    query, path = sets["query"], storage.join_path(directory, pipelines.SUBMISSION_FILE)
    labelled = sets["labelled"].select_labelled_rows() if "labelled" in sets else None
    ranked = Submission.read(path).rankings
    if manifest.task == "retrieval" or labelled is None:
        ranking = _build_retrieval_ranking(query, sets["index"], ranked)
    else:
        ranking = _build_identification_ranking(query, labelled, ranked)
    summary = [*map(repr, runs.values()), *manifest.notes, *manifest.ranking]
    if manifest.solution and storage.exists(manifest.solution):
        scored = score_submission(path, manifest.solution)
        summary.append(f"Against the solution: {scored}")
        answers = ranking.index.ids if manifest.task == "retrieval" else ranking.index.labels
        ranking.scores = np.array([scored.by_id.get(id_, np.nan) for id_ in query.ids])
        ranking.is_relevant = lambda row, match: (
            (NEW_INDIVIDUAL if match < 0 else escape_whitespace(answers[match])) in truth.split()
            if (truth := scored.truths.get(query.ids[row]))
            else None
        )
    results = ReportResults(runs, summary, ranking, _evaluate_pipeline(query, ranking.index, labelled, runs))
    printed_lines = (line.strip() for text in summary[len(runs) :] for line in text.splitlines())
    results.findings = [f"The submission: {line}" for line in printed_lines if _SCORE_LINE_PATTERN.match(line)]
    if labelled is not None:
        results.labels, results.label_analysis = (
            labelled.labels,
            _compute_label_analysis(labelled, manifest.centre_weight),
        )
    return results


def compute_run_results(run: StoredRun) -> ReportResults:
    """Embeds and ranks the validation images. Without the training records, `ranking` is None."""
    summary, records = [repr(run)], run.find_training_records()
    if records is None:
        return ReportResults({"run": run}, summary)
    items, encounters, validation = plan_validation(records, run)
    if run.image_config.main_crop == SUBJECT_CROP:
        records = add_subject_boxes_to_records(records)
        items.files = build_items(records, SUBJECT_CROP).files
    rows = (
        validation.rows
        if validation.can_score
        else np.union1d(validation.query_rows, np.arange(len(items))[:FALLBACK_SAMPLE_SIZE])
    )
    manifest = EmbeddingsManifest(source=records.path, crop=run.image_config.main_crop)
    sample = Embeddings(
        **vars(items.select_items(rows)), vectors=_embed_rows(run, records, rows), path=run.path, manifest=manifest
    )
    if run.validation is None:
        summary += [f"  {validation.score_vectors(sample.vectors)}"] if validation.can_score else []
        summary.append(f"  Validation: {validation.description}.")
    # Without a validation, training images show what the matches look like.
    sides = validation.query_rows if len(validation.query_rows) else rows, np.intersect1d(validation.gallery_rows, rows)
    query, gallery = (sample.select_rows(np.searchsorted(rows, side)) for side in sides)
    encounters.codes = [encounters.codes[0][side] for side in sides]
    ranking, evaluation = _rank_validation_queries(query, gallery, GroundTruth.from_items(query, gallery, encounters))
    method = (
        f"{validation.description[0].upper()}{validation.description[1:]}. `train` printed this mAP@100."
        if validation.can_score
        else "Too few images were held out for a reliable score."
        if len(validation.query_rows)
        else "These images were trained on, so new ones will do worse."
    )
    return ReportResults(
        {"run": run},
        summary,
        ranking,
        _assess_quality(evaluation, method, gallery, {"this run": run}) if evaluation else None,
        labels=items.labels,
        label_analysis=_compute_label_analysis(sample.select_labelled_rows()),
    )


def add_knn_baseline(ranking: ReportRanking, query_rows: list[int], match_count: int) -> None:
    """Fills `ranking.baseline_rows` for `query_rows`, excluding each query itself."""
    if not ranking.should_show_knn_baseline or not query_rows:
        return
    neighbours = find_nearest_neighbours(
        ranking.query.vectors[np.array(query_rows)], ranking.index.vectors, match_count + 1
    )
    for row, index_rows in zip(query_rows, neighbours.rows, strict=True):
        self_row = -1 if ranking.self_rows is None else ranking.self_rows[row]
        ranking.baseline_rows[row] = index_rows[index_rows != self_row][:match_count].tolist()


def _compute_label_analysis(labelled: Embeddings, centre_weight: float = 0.0) -> LabelAnalysis:
    names, (codes,) = list(dict.fromkeys(labelled.labels)), encode_labels(labelled.labels)
    suspects = find_likely_label_errors(labelled.vectors, codes, MAX_LABEL_ERROR_COUNT)
    label_errors = [(row, names[code]) for row, code, _ in suspects]
    sample = labelled
    if len(labelled) > MAX_IMAGES_FOR_PROBES:  # Whole classes, so that they keep their sizes.
        sample = labelled.select_rows(np.flatnonzero(codes % -(-len(labelled) // MAX_IMAGES_FOR_PROBES) == 0))
    try:
        model = OpenSetModel.fit(build_probes(sample, IdentityMatcher(centre_weight), None))
    except InsufficientProbesError as error:
        return LabelAnalysis(labelled, label_errors, str(error))
    summary = f"`identify` needs no threshold. It learns what a chance match scores from {model.describe_probes()}."
    if not model.probes.mated.encounter_count:
        return LabelAnalysis(labelled, label_errors, summary)
    curve = _compute_recognition_curve(model)
    rate = np.interp(QUOTED_FALSE_MATCH_RATE, curve.false_match_rates, curve.recognition_rates)
    summary += (
        f" By the vectors alone, {rate:.0%} of the known individuals' images are named correctly "
        f"when {QUOTED_FALSE_MATCH_RATE:.0%} of the new ones' are given a name."
    )
    return LabelAnalysis(labelled, label_errors, summary, curve)


def _compute_recognition_curve(model: OpenSetModel) -> RecognitionCurve:
    mated, non_mated = model.probes.mated, model.probes.non_mated
    cuts = np.quantile(model.compute_significances(non_mated.candidates)[:, 0], 1 - FALSE_MATCH_RATES)
    is_recognised = mated.is_correct[:, :1] & (model.compute_significances(mated.candidates)[:, :1] >= cuts)
    return RecognitionCurve(FALSE_MATCH_RATES, np.average(is_recognised, axis=0, weights=mated.weights))


def _build_retrieval_ranking(query: Embeddings, index: Embeddings, ranked: dict[str, str]) -> ReportRanking:
    row_by_id, self_rows = (
        {escape_whitespace(id_): row for row, id_ in enumerate(index.ids)},
        find_self_rows(query, index),
    )

    def get_ranked_rows(row: int) -> list[int]:
        return [row_by_id[id_] for id_ in ranked.get(query.ids[row], "").split()[:RETRIEVAL_DEPTH] if id_ in row_by_id]

    scores = np.full(len(query), np.nan)
    if any(query.labels) and any(index.labels):
        rows = np.array(
            [(get_ranked_rows(row) + [-1] * RETRIEVAL_DEPTH)[:RETRIEVAL_DEPTH] for row in range(len(query))]
        )
        scores = build_submission_ground_truth(query, index).evaluate_rankings(rows).average_precisions
    return ReportRanking(query, index, "submitted", get_ranked_rows, scores, self_rows=self_rows)


def _build_identification_ranking(query: Embeddings, gallery: Embeddings, ranked: dict[str, str]) -> ReportRanking:
    members: dict[str, list[int]] = {}
    for row, label in enumerate(gallery.labels):
        members.setdefault(escape_whitespace(label), []).append(row)

    def get_ranked_rows(row: int) -> list[int]:
        labels = ranked.get(query.ids[row], "").split()
        return [find_nearest_member(row, label) for label in labels if label in members or label == NEW_INDIVIDUAL]

    def find_nearest_member(row: int, label: str) -> int:
        if label == NEW_INDIVIDUAL:
            return NEW_INDIVIDUAL_CODE
        return members[label][
            int(np.argmax(l2_normalize(gallery.vectors[np.array(members[label])]) @ query.vectors[row]))
        ]

    truths = [label if label in members else NEW_INDIVIDUAL for label in map(escape_whitespace, query.labels)]
    hits = np.array(
        [compute_hit_mask(ranked.get(id_, "").split(), [truth]) for id_, truth in zip(query.ids, truths, strict=True)]
    )
    shares_a_label = not members.keys().isdisjoint(map(escape_whitespace, query.labels))
    is_scored = np.array([bool(label) and shares_a_label for label in query.labels]) & (
        find_copy_rows(query, gallery) < 0
    )
    return ReportRanking(
        query, gallery, "submitted", get_ranked_rows, np.where(is_scored, compute_reciprocal_ranks(hits), np.nan)
    )


def _embed_rows(run: StoredRun, records: Records, rows: np.ndarray) -> np.ndarray:
    embedder = Embedder.open(run)
    loader = embedder.make_loader(records, embedder.image_config.main_crop)
    return np.concatenate(list(embedder.make_runner(len(rows)).iter_output_batches(loader, rows)))


def _rank_validation_queries(
    query: Embeddings, gallery: Embeddings, truth: GroundTruth
) -> tuple[ReportRanking, Evaluation | None]:
    neighbours = search_excluding_groups(
        query.vectors, gallery.vectors, RETRIEVAL_DEPTH, truth.query_encounters, truth.gallery_encounters
    )
    metrics = truth.evaluate_rankings(neighbours.rows)
    ranking = ReportRanking(
        query,
        gallery,
        "",
        lambda row: neighbours.rows[row][neighbours.rows[row] >= 0].tolist(),
        metrics.average_precisions,
        should_show_knn_baseline=False,
    )
    if not metrics.is_scored.any():
        return ranking, None
    statistics = build_statistics(metrics, neighbours.scores[:, 0], truth.query_labels, None)
    columns = select_slice_columns(query, gallery)
    return ranking, summarise_queries(metrics, statistics, query.labels, len(gallery), [], columns, truth.query_labels)


def _evaluate_pipeline(
    query: Embeddings, index: Embeddings, labelled: Embeddings | None, runs: dict[str, StoredRun]
) -> ModelQuality | None:
    """By the queries if they have labels. Otherwise by the labelled images that no model trained on."""
    attempts = []
    if query.get_labelled_mask().any():
        command = shlex.join(["evaluate", query.path, "--gallery", index.path, "--rerank", "none"])
        attempts.append((query.select_labelled_rows(), index, f"`{command}` prints these numbers."))
    if labelled is not None and len(rows := np.flatnonzero(~labelled.trained)):
        sample = labelled.select_rows(rows[:: len(rows) // MAX_EVALUATED_QUERY_COUNT + 1])
        source = "The queries are labelled images that no model trained on"
        attempts.append((sample, labelled, f"{source}, as in `evaluate {shlex.quote(labelled.path)} --rerank none`."))
    for queries, gallery, method in attempts:
        with suppress(InputError):  # No query has a match outside its own encounter.
            # Any threshold spares fitting the open-set model, whose score is not shown.
            evaluation = evaluate_embeddings(
                queries, gallery, None, select_slice_columns(queries, gallery), 0, False, False
            )
            caveats = " ".join(remark for remark in evaluation.remarks if "open-set" not in remark)
            return _assess_quality(evaluation, f"By the vectors alone. {caveats} {method}", gallery, runs)
    return None


def _assess_quality(
    evaluation: Evaluation, method: str, gallery: Embeddings, runs: dict[str, StoredRun]
) -> ModelQuality:
    return ModelQuality(evaluation, method, find_worst_slices(evaluation), list_advice(evaluation, gallery, runs))
