"""Scoring out-of-fold embeddings, whose rows can be compared only within a fold."""

import numpy as np

from tpu_training.data.vectors import l2_normalize
from tpu_training.formats.embeddings import FOLD_COLUMN, Embeddings
from tpu_training.formats.label_codes import encode_labels


def make_folds_orthogonal(embeddings: Embeddings) -> Embeddings:
    """Each fold gets labels and dimensions of its own. Its cosines become (1 + cosine) / 2, and all others 0."""
    (folds,), count = encode_labels(embeddings.columns[FOLD_COLUMN]), len(embeddings)
    vectors = np.zeros((count, folds.max() + 1, embeddings.vectors.shape[1] + 1), np.float32)
    vectors[np.arange(count), folds] = np.pad(l2_normalize(embeddings.vectors), [(0, 0), (0, 1)], constant_values=1)
    items = embeddings.select_items(np.arange(count))
    items.labels = [
        label and f"{label} (fold {fold})" for label, fold in zip(items.labels, items.columns[FOLD_COLUMN], strict=True)
    ]
    return Embeddings(**vars(items), vectors=vectors.reshape(count, -1), path=embeddings.path)
