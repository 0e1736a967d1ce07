"""`cluster` with default settings, beside two baselines on the same vectors. Prints the table of docs/results.md.

usage: TPU_TRAINING_DATA=… python benchmarks/clusters.py WORK [SET | EMBEDDINGS]...

It needs scikit-learn. Each baseline gets the settings that score best against the labels.
"""

import sys
import time
from pathlib import Path

import numpy as np
from common import print_row
from markings import embed_sides
from scipy.cluster import hierarchy
from sklearn.cluster import HDBSCAN

import tpu_training as tt
from tpu_training.clustering.grouping import score_clusters
from tpu_training.data.vectors import l2_normalize
from tpu_training.formats.embeddings_writer import write_embeddings
from tpu_training.formats.items import concatenate_items

SETS = ("seals0", "holidays", "buildings", "whales-small", "nyala")
HDBSCAN_SETTINGS = ((2, 1), (3, 1), (5, 2), (10, 5))


def load_images(work, name):
    """A set's queries and index together."""
    if name not in SETS:
        return tt.Embeddings.open(name)
    queries, index = embed_sides(work, name)
    if queries is index:
        return index
    items, vectors = concatenate_items([queries, index]), [queries.vectors[:], index.vectors[:]]
    items.ids = list(map(str, range(len(items))))  # An image can be on both sides.
    return write_embeddings(work / name / "both", items, vectors, **index.manifest.to_dict())


def score_baselines(images):
    vectors = l2_normalize(images.vectors[:])
    distances, rows = (1 - vectors @ vectors.T).clip(0).astype(float), np.arange(len(images))
    by_density = (
        HDBSCAN(min_cluster_size=size, min_samples=count, metric="precomputed", copy=True).fit_predict(distances)
        for size, count in HDBSCAN_SETTINGS
    )
    tree = hierarchy.linkage(vectors, "average", "cosine")
    by_linkage = (hierarchy.fcluster(tree, cut, "distance") for cut in np.quantile(tree[:, 2], np.linspace(0, 1, 200)))
    return (
        max(score_clusters(np.where(each < 0, len(rows) + rows, each), images.labels) for each in by_density),
        max(score_clusters(each, images.labels) for each in by_linkage),
    )


if __name__ == "__main__":
    print_row("Set", "`cluster`", "HDBSCAN", "Average linkage", "Seconds")
    for set_name in sys.argv[2:] or SETS:
        embeddings, start = load_images(Path(sys.argv[1]), set_name), time.perf_counter()
        score = tt.cluster(embeddings, Path(sys.argv[1]) / "clusters.csv").score
        seconds = time.perf_counter() - start
        print_row(set_name, *(f"{each:.3f}" for each in (score, *score_baselines(embeddings))), f"{seconds:.0f}")
