"""mAP@100 on the real sets, with default settings. Prints the rows of docs/results.md.

usage: TPU_TRAINING_DATA=… python benchmarks/accuracy.py WORK_FOLDER
"""

import sys
from pathlib import Path

from common import get_data_directory, print_row, time_verb, write_embeddings

import tpu_training
from tfrecords_tools.common.names import compute_stable_hash
from tfrecords_tools.common.tables import read_table, write_table

METHODS = ("none", "soft-label", "label-term", "expansion", "diffusion", "auto")
SETTINGS = {
    "grocery": ("image_size=126", "epochs=3"),
    "omniglot": ("backbone=efficientnetv2-b0", "image_size=64", "epochs=3", "augment.flip=false"),
}


def print_scores(title, work, query, index, train):
    scores_by_method = {}
    for method in METHODS:
        scores = tpu_training.search(query, index, work / "out.csv", train, rerank=method).scores
        scores_by_method[method] = f"{scores[method]:.3f}"
    print_row(title, *scores_by_method.values())


def relabel_embeddings(directory, embeddings, table_path, keep=lambda label: True):
    """The omniglot vectors of the images in a `views` table, under that table's labels."""
    table, rows = read_table(table_path, ("image", "label")), {id_: n for n, id_ in enumerate(embeddings.ids)}
    ids, labels = zip(
        *(pair for pair in zip(table.columns["image"], table.columns["label"], strict=True) if keep(pair[1])),
        strict=True,
    )
    write_embeddings(directory, [embeddings.vectors[[rows[id_] for id_ in ids]]], len(ids), embeddings.vectors.shape[1])
    write_table(directory / "items.csv", {"id": ids, "label": labels})
    return directory


def main(work):
    print_row("Set", *METHODS)
    for name, settings in SETTINGS.items():
        directory = work / name
        for part in ("train", "index", "query"):
            time_verb("records", get_data_directory() / name / f"{part}.csv", "--out", directory / "records" / part)
        time_verb("train", directory / "records/train", "--out", directory / "run", *settings)
        for part in ("train", "index", "query"):
            time_verb("embed", directory / "run", directory / "records" / part, "--out", directory / part)
        print_scores(name, work, directory / "query", directory / "index", directory / "train")

    print_views_scores(work)


def print_views_scores(work):
    views, (query, index) = (
        get_data_directory() / "omniglot/views",
        (tpu_training.Embeddings.open(work / "omniglot" / part) for part in ("query", "index")),
    )
    sides = (
        relabel_embeddings(work / "views/query", query, views / "query.csv"),
        relabel_embeddings(work / "views/index", index, views / "index.csv"),
    )
    print_scores(
        "omniglot/views", work, *sides, relabel_embeddings(work / "views/reference", index, views / "reference.csv")
    )
    half = relabel_embeddings(
        work / "views/half", index, views / "reference.csv", lambda label: compute_stable_hash(label) % 2
    )
    print_scores("omniglot/views, half of the labels covered", work, *sides, half)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
