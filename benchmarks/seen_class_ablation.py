"""The effect of training settings on other shots of the trained classes. Prints rows for docs/results.md.

usage: TPU_TRAINING_DATA=… python benchmarks/seen_class_ablation.py WORK SET ["KEY=VALUE KEY=VALUE"]...

The pretrained backbone clusters each class's training images. Half of the clusters are trained on.
The others search each other, and matches within a cluster are not counted.
"""

import sys
from pathlib import Path

import pandas as pd
from common import get_data_directory
from scipy.cluster.hierarchy import fclusterdata
from training_ablation import SETS, print_scores, train_variant, write_records

import tpu_training as tt

CLUSTERS_PER_CLASS = 6


def write_split(work, name):
    path, settings = get_data_directory() / name / "train.csv", SETS[name][1]
    embedded = tt.embed(settings["backbone"], path, out=work / name / "pretrained", size=settings["image_size"])
    table = pd.DataFrame({"image": embedded.ids, "label": embedded.labels, "cluster": 0})
    for rows in table.groupby("label").indices.values():
        table.loc[rows, "cluster"] = fclusterdata(embedded.vectors[rows], CLUSTERS_PER_CLASS, "maxclust", method="ward")
    table["encounter"] = table["label"] + table["cluster"].astype(str)
    is_trained = table.pop("cluster") % 2 == 0
    parts = {"trained": table[is_trained], "scored": table[~is_trained]}
    return [write_records(work, name, part_name, part) for part_name, part in parts.items()]


if __name__ == "__main__":
    work_directory, set_name = Path(sys.argv[1]) / "seen-classes", sys.argv[2]
    split = write_split(work_directory, set_name)
    for variant in sys.argv[3:] or [""]:
        print_scores(set_name, variant, train_variant(work_directory, set_name, variant, *split)[1])
