"""The change in `auto`'s mAP@100 when one of its rules is turned off. Prints the rows of docs/results.md.

usage: python benchmarks/ablation.py WORK

WORK is the directory that benchmarks/accuracy.py has filled.
"""

import sys
from pathlib import Path
from unittest import mock

from common import print_row

import tpu_training as tt
from tpu_training.reranking import diffusion, label_propagation
from tpu_training.search import graph

RULES = {
    "Whitening": (graph, "WHITENING_SHRINKAGE", 1e9),
    "Weaker edges between non-mutual neighbours": (diffusion, "NON_MUTUAL_EDGE_WEIGHT", 1),
    "Propagation of labels": (label_propagation, "PROPAGATION_ITERATIONS", 0),
    "Label weight from the gap": (label_propagation, "GAP_WEIGHT_SCALE", 0),
    "Coverage by proximity": (label_propagation, "PROXIMITY_MIDPOINT", -1e3),
    "Coverage by labelled neighbours": (label_propagation, "LABELLED_FRACTION_MIDPOINT", 1e-9),
}
"""Each rule's constant, and the value that turns it off."""
SETS = {
    "grocery": ("grocery", "train"),
    "omniglot": ("omniglot", "train"),
    "views": ("views", "reference"),
    "views, half": ("views", "half"),
}


def score_sets(work):
    searches = ([work / directory / part for part in ("query", "index", train)] for directory, train in SETS.values())
    return [tt.search(query, index, work / "out.csv", train).scores["auto"] for query, index, train in searches]


def main(work):
    baseline = score_sets(work)
    print_row("Without", *SETS)
    for title, replacement in RULES.items():
        with mock.patch.object(*replacement):
            print_row(title, *(f"{score - full:+.3f}" for score, full in zip(score_sets(work), baseline, strict=True)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
