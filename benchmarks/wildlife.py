"""The seals under their paper's five folds. Prints figures for docs/results.md.

usage: TPU_TRAINING_DATA=… python benchmarks/wildlife.py WORK_FOLDER [trained]

The data holds `seals0` to `seals4`, one for each fold.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from common import get_data_directory, print_row

import tpu_training as tt

FOLDS = 5


def read_tables(name, *parts):
    return pd.concat([pd.read_csv(get_data_directory() / name / f"{part}.csv", dtype=str) for part in parts])


def select_by_id(embeddings, ids):
    return embeddings.select_rows(pd.Index(embeddings.ids).get_indexer(ids))


def compute_top_1(queries, index, result):
    return np.mean(np.array(index.labels)[result.rows[:, 0]] == queries.labels)


def measure_untrained(work):
    out = work / "out.csv"
    everyone = read_tables("seals0", "train", "query")
    seals = tt.embed(
        "dinov2-s", everyone, out=work / "seals", images=get_data_directory() / "seals0/images", local=True
    )
    folds = [
        [select_by_id(seals, read_tables(f"seals{n}", part)["image"]) for part in ("query", "train")]
        for n in range(FOLDS)
    ]
    named = select_by_id(seals, read_tables("seals0", "train", "query")["image"])
    has_another = (pd.Series(named.columns["encounter"]).groupby(named.labels).transform("nunique") > 1).to_numpy()
    asking = named.select_rows(np.flatnonzero(has_another))
    for method in ("none", "auto"):
        scores = [compute_top_1(*fold, tt.search(*fold, out, rerank=method)) for fold in folds]
        across = compute_top_1(asking, named, tt.search(asking, named, out, rerank=method, other=["encounter"]))
        print_row(f"seals, top-1, {method}", f"{np.mean(scores):.3f} ± {np.std(scores):.3f}", f"{across:.3f} across")


def measure_trained(work):
    scores = []
    for fold in range(FOLDS):
        data, directory = get_data_directory() / f"seals{fold}", work / f"fold{fold}"
        records = tt.records(data / "train.csv", directory / "records")
        run = tt.train(records, directory / "run", image_size=126, epochs=4, validation={"share": 0})
        sides = [tt.embed(run, data / f"{part}.csv", out=directory / part) for part in ("query", "train")]
        scores.append(compute_top_1(*sides, tt.search(*sides, work / "out.csv", rerank="none")))
    print_row("seals, trained, top-1", f"{np.mean(scores):.3f} ± {np.std(scores):.3f}", *np.round(scores, 3))


if __name__ == "__main__":
    (measure_trained if sys.argv[2:] else measure_untrained)(Path(sys.argv[1]))
