"""What a recipe's folds give together: a score with its spread, out-of-fold embeddings, and a new share."""

from collections.abc import Sequence

import numpy as np

from tfrecords_tools.common import storage
from tpu_training.formats import embeddings_writer
from tpu_training.formats.embeddings import FOLD_COLUMN, Embeddings
from tpu_training.formats.rows import make_block_slices
from tpu_training.formats.run import StoredRun
from tpu_training.identification.identifying import IdentificationOptions, identify_queries


def describe_folds(model: str, runs: Sequence[StoredRun]) -> str:
    scores = [run.validation["value"] for run in runs if run.validation and "value" in run.validation]
    if len(scores) < len(runs):
        return f"{model}: the folds are too small to be scored."
    return f"{model}: mAP@100 {np.mean(scores):.4f} ± {np.std(scores, ddof=1):.4f} over {len(runs)} folds"


def write_out_of_fold_embeddings(directories: Sequence[str], runs: Sequence[StoredRun], out: str) -> None:
    """Each training image's vector, from the one fold's model that did not train on it."""
    parts = [Embeddings.open(directory) for directory in directories]
    made_from = storage.compute_fingerprint("out of fold", [part.content_key for part in parts])
    if embeddings_writer.load_if_up_to_date(out, made_from):
        return
    fold_of = {id_: fold for fold, run in enumerate(runs) for id_ in run.held_out()}
    rows = np.flatnonzero([id_ in fold_of for id_ in parts[0].ids])
    items = parts[0].select_items(rows)
    folds = np.array([fold_of[id_] for id_ in items.ids])
    items.held_out, items.trained = np.ones(len(items), bool), np.zeros(len(items), bool)
    items.columns[FOLD_COLUMN] = list(map(str, folds))

    def read_block(span: slice) -> np.ndarray:
        return np.stack([part.vectors[rows[span]] for part in parts])[folds[span], np.arange(len(rows[span]))]

    spans = make_block_slices(parts[0].select_rows(rows).vectors)
    about = {"source": parts[0].manifest.source, "crop": parts[0].manifest.crop}
    embeddings_writer.write_embeddings(
        out, items, map(read_block, spans), made_from=made_from, is_out_of_fold=True, **about
    )


def estimate_new_share(
    query_directories: Sequence[str], gallery_directories: Sequence[str], options: IdentificationOptions
) -> float:
    """The mean fraction that the members call new. Joined vectors have no probes: some member trained on each image."""
    results = (
        identify_queries(Embeddings.open(query), Embeddings.open(gallery).select_labelled_rows(), options)
        for query, gallery in zip(query_directories, gallery_directories, strict=True)
    )
    return float(np.mean([result.predictions.is_new.mean() for result in results]))
