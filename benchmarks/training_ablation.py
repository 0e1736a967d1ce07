"""The effect of training settings, on splits of the training tables. Prints rows for docs/results.md.

usage: TPU_TRAINING_DATA=… python benchmarks/training_ablation.py WORK SET ["KEY=VALUE KEY=VALUE"]...

Some of a set's training classes are trained on. The images of its other classes search each other, across encounters.
"""

import sys
from pathlib import Path

import pandas as pd
from common import get_data_directory, print_row

import tpu_training as tt
from tfrecords_tools.common.names import compute_stable_hash
from tpu_training.config import parse_overrides

SETS = {
    "whales": (0.3, {"backbone": "efficientnetv2-b0", "image_size": 96, "epochs": 6}),
    "nyala": (0.5, {"backbone": "dinov2-s", "image_size": 224, "epochs": 6}),
    "grocery": (0.5, {"backbone": "dinov2-s", "image_size": 98, "epochs": 2}),
    "omniglot": (0.25, {"backbone": "efficientnetv2-b0", "image_size": 64, "epochs": 3}),
}
"""The fraction of the classes that is trained on, and the settings of every run."""
MAX_SCORED_IMAGE_COUNT = 3000


def split_table(name):
    """Returns the training table's rows that are trained on, those that are scored, and the others."""
    table = pd.read_csv(get_data_directory() / name / "train.csv", dtype=str).sort_values("label")
    is_trained = table["label"].map(compute_stable_hash) % 1000 < 1000 * SETS[name][0]
    scored = table[~is_trained & table["label"].duplicated(keep=False)].head(MAX_SCORED_IMAGE_COUNT)
    return table[is_trained], scored, table[~is_trained & ~table["label"].isin(scored["label"])]


def write_records(work, name, part_name, table):
    return tt.records(table, work / name / part_name, get_data_directory() / name / "images", max_side=448)


def write_split(work, name):
    trained, scored, _ = split_table(name)
    return write_records(work, name, "trained", trained), write_records(work, name, "scored", scored)


def train_variant(work, name, variant, trained, scored):
    """Returns the run, and its embeddings of the `scored` images."""
    settings = {**SETS[name][1], "validation.share": 0, **parse_overrides(variant.split())}
    directory = work / name / f"{compute_stable_hash(variant):x}"
    run = tt.train(trained, directory / "run", **settings)
    if not run.finished:
        sys.exit(repr(run))
    return run, tt.embed(run, scored, out=directory / "vectors")


def print_scores(name, title, *vectors, **options):
    scores = tt.evaluate(*vectors, **options).scores
    print_row(name, title, f"{scores['map@100']:.3f}", f"{scores['top1']:.3f}")


def main(work, name, variants):
    split = write_split(work, name)
    for variant in variants:
        run, vectors = train_variant(work, name, variant, *split)
        print_scores(name, variant, vectors)
        if (score := run.get_validation_score(run.config.epochs)) is not None:
            print_row(name, "its held-out images of trained classes", f"{score:.3f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:] or [""])
