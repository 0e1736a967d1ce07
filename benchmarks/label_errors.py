"""The true precision of the report's list of likely mislabelled images. Prints rows for docs/results.md.

usage: python benchmarks/label_errors.py EMBEDDINGS...
"""

import sys

import numpy as np
from common import print_row

import tpu_training as tt
from tpu_training.evaluation.label_errors import find_likely_label_errors
from tpu_training.formats.label_codes import encode_labels
from tpu_training.identification.report_analysis import MAX_LABEL_ERROR_COUNT

ERROR_FRACTIONS, SEED_COUNT = (0, 0.02, 0.05), 5


def measure_lists(embeddings, error_fraction):
    """How many of the images that were listed, over all seeds, had been given a wrong label."""
    (labels,), are_errors = encode_labels(embeddings.labels), []
    for seed in range(1, 1 + (SEED_COUNT if error_fraction else 1)):
        random, altered, class_count = np.random.default_rng(seed), labels.copy(), labels.max() + 1
        rows = random.choice(len(labels), round(error_fraction * len(labels)), replace=False)
        altered[rows] = (labels[rows] + random.integers(1, class_count, len(rows))) % class_count
        codes = np.unique(altered, return_inverse=True)[1]
        suspects = find_likely_label_errors(embeddings.vectors, codes, MAX_LABEL_ERROR_COUNT)
        are_errors += [suspect.row in rows for suspect in suspects]
    return f"{sum(are_errors)} of {len(are_errors)}" if are_errors else "no list"


if __name__ == "__main__":
    for path in sys.argv[1:]:
        print_row(path, *(measure_lists(tt.Embeddings.open(path), fraction) for fraction in ERROR_FRACTIONS))
