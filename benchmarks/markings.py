"""Local matching with default settings, across encounters. Prints the rows of docs/results.md and performance.md.

usage: TPU_TRAINING_DATA=… python benchmarks/markings.py WORK [SET | scale]...

The sets are nyala, nyala-tuned, whales-small, seals0, holidays and buildings. `scale` needs `whales`.
"""

import re
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from common import get_data_directory, print_row

import tpu_training as tt
from tpu_training.evaluation.encounters import NO_GROUP, find_encounters
from tpu_training.evaluation.retrieval import GroundTruth
from tpu_training.reranking import local
from tpu_training.reranking.match_scores import collect_match_scores
from tpu_training.reranking.stages import search_and_rerank
from tpu_training.reranking.task import SearchTask
from tpu_training.search.index import make_group_exclusion_filter

SETS = ("nyala", "nyala-tuned", "whales-small", "seals0", "holidays", "buildings")
METHODS = ("none", "local", "diffusion", "expansion", "auto")
CLASS_SIZES, MAX_CUT_QUERY_COUNT, SCALE_QUERY_COUNT = (1, 2, 3), 310, 100


def embed_sides(work, name, model="dinov2-s", **options):
    data = get_data_directory() / name.removesuffix("-tuned")
    if name.endswith("-tuned"):
        records = tt.records(data / "train.csv", work / name / "records")
        model = tt.train(records, work / name / "run", epochs=6, augment={"flip": False})
    tables = {part: pd.read_csv(data / f"{part}.csv", dtype=str).drop_duplicates() for part in ("query", "index")}
    if name.startswith("seals"):  # Every image searches all the others.
        tables = {"all": pd.concat(tables.values())}
    options |= {"images": data / "images", "local": True}
    sides = [tt.embed(model, table, out=work / name / part, **options) for part, table in tables.items()]
    return sides[0], sides[-1]


def print_scores(title, queries, index):
    """Each cell is mAP@100 / top-1."""
    encounters = find_encounters([queries, index], "encounter" if "encounter" in index.columns else NO_GROUP)
    truth, task = GroundTruth.from_items(queries, index, encounters), SearchTask.from_embeddings(queries, index)
    task.candidate_filter = make_group_exclusion_filter(*encounters.codes)
    cells, match_scores = [], collect_match_scores(task, task.search_knn(100))
    for method in METHODS:
        task.fusion_weights = None
        with mock.patch.object(local, "collect_match_scores", return_value=match_scores):  # Both methods share them.
            metrics = truth.evaluate_rankings(search_and_rerank(task, method, 100).rows)
        top_1 = np.mean(metrics.first_hit_ranks[metrics.is_scored] == 1)
        cells.append(f"{metrics.compute_mean_average_precision():.3f} / {top_1:.3f}")
    print_row(title, *cells)


def measure_set(work, name):
    queries, index = embed_sides(work, name)
    print_scores(name, queries, index)
    ranks = pd.Series(index.labels).groupby(index.labels).cumcount().to_numpy()
    sample = queries.select_rows(np.arange(len(queries))[:: len(queries) // MAX_CUT_QUERY_COUNT + 1])
    for size in (size for size in CLASS_SIZES if size <= ranks.max()):
        print_scores(f"{name}, {size} a class", sample, index.select_rows(np.flatnonzero(ranks < size)))


def measure_scale(work):
    """The larger index repeats the images of `whales`, so only its time means anything."""
    queries, index = embed_sides(work, "whales", "efficientnetv2-b0", size=128)
    queries = queries.select_rows(np.arange(SCALE_QUERY_COUNT))
    for repeat_count in (1, 10):
        task = SearchTask.from_embeddings(queries, index.select_rows(np.tile(np.arange(len(index)), repeat_count)))
        start = time.perf_counter()
        task.local_index.prepare_index()
        prepared = time.perf_counter()
        search_and_rerank(task, "local", 100)
        seconds_per_query = (time.perf_counter() - prepared) / len(queries)
        megabytes = int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1000
        print_row(
            f"{len(task.index):,} images",
            f"{prepared - start:.1f} s to index",
            f"{seconds_per_query:.3f} s a query",
            f"{megabytes} MB",
        )


if __name__ == "__main__":
    print_row("Set", *METHODS)
    for set_name in sys.argv[2:] or SETS:
        measure_scale(Path(sys.argv[1])) if set_name == "scale" else measure_set(Path(sys.argv[1]), set_name)
