"""A pipeline's last step: from the joined vectors to the submission."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tfrecords_tools.common import storage
from tpu_training.formats import pipelines
from tpu_training.formats.embeddings import Embeddings
from tpu_training.formats.manifests import PipelineManifest
from tpu_training.identification.candidates import SCORE_LOWER_BOUND
from tpu_training.identification.probes import InsufficientProbesError
from tpu_training.pipelines.recipe import Recipe
from tpu_training.pipelines.step_validation import validate_balancing
from tpu_training.pipelines.steps import Verbs

SHEET_FILE_NAME, REVIEW_FILE_NAME = "answers.csv", "review.html"


def generate_submission(
    verbs: Verbs,
    recipe: Recipe,
    manifest: PipelineManifest,
    directories: Mapping[str, str],
    out: str,
    new_share: float | None,
) -> PipelineManifest:
    """Writes the submission, unless it is there from the same inputs. Returns `manifest` with its record of it."""
    vectors = {name: Embeddings.open(directory) for name, directory in directories.items()}
    settings = recipe.search if recipe.task == "retrieval" else recipe.identify
    inputs = storage.compute_fingerprint(
        {name: each.content_key for name, each in vectors.items()}, settings.model_dump()
    )
    submission = storage.join_path(out, pipelines.SUBMISSION_FILE)
    for_people = (
        {"sheet": storage.join_path(out, SHEET_FILE_NAME), "review": storage.join_path(out, REVIEW_FILE_NAME)}
        if recipe.identify.review
        else {}
    )
    earlier = pipelines.read_pipeline(out) if pipelines.is_pipeline(out) else manifest
    if earlier.task != recipe.task:
        storage.remove_file(submission)
    if (earlier.inputs, earlier.submission) == (inputs, storage.get_file_version(submission)):
        lines = earlier.ranking
    elif recipe.task == "retrieval":
        labelled = vectors.get(recipe.labelled_set or "")
        lines = [
            repr(verbs.search(vectors["query"], vectors["index"], submission, labelled, **recipe.search.model_dump()))
        ]
    else:
        is_balanced, messages = _decide_balancing(verbs, recipe, vectors)
        answers = storage.join_path(out, "unbalanced.csv") if is_balanced else submission
        lines = [identify_queries(verbs, recipe, vectors, answers, new_share, **for_people), *messages]
        if is_balanced:
            lines.append(repr(verbs.balance(answers, submission)))
            lines += [f"Before balancing: {verbs.score(answers, manifest.solution)}"] if manifest.solution else []
    return replace(manifest, inputs=inputs, submission=storage.get_file_version(submission), ranking=lines)


def _decide_balancing(verbs: Verbs, recipe: Recipe, vectors: Mapping[str, Embeddings]) -> tuple[bool, list[str]]:
    settings = recipe.identify
    if settings.balance != "auto":
        return settings.balance, []

    def predict_labels(queries: Embeddings, gallery: Embeddings) -> list[list[str]]:
        return verbs.identify(
            queries, gallery, None, settings.threshold, settings.new_share, settings.centre_weight
        ).predictions

    verdict = validate_balancing(vectors[recipe.labelled_set or ""], predict_labels)
    return verdict.is_applied, [verdict.summary]


def identify_queries(
    verbs: Verbs,
    recipe: Recipe,
    vectors: Mapping[str, storage.PathLike],
    out: str,
    new_share: float | None,
    **options: Any,
) -> str:
    settings = recipe.identify.model_dump(include={"centre_weight", "group"})
    query, gallery = vectors["query"], vectors[recipe.labelled_set or ""]
    try:
        return repr(verbs.identify(query, gallery, out, recipe.identify.threshold, new_share, **settings, **options))
    except InsufficientProbesError:
        if "review" not in options:
            raise
    # A small catalogue is still worth a review: its best candidates are shown, and none is called new.
    return repr(verbs.identify(query, gallery, out, SCORE_LOWER_BOUND, **settings, **options))
