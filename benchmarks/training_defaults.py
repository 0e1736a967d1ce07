"""Plain kNN after training with only a backbone, a size and epochs. Prints rows for docs/results.md.

usage: TPU_TRAINING_DATA=… python benchmarks/training_defaults.py WORK [SET | adapt]...
"""

import sys
import time
from pathlib import Path

import pandas as pd
from common import get_data_directory, print_row

import tpu_training as tt

SETTINGS = {
    "whales": {"backbone": "efficientnetv2-b0", "image_size": 128, "epochs": 6},
    "nyala": {"backbone": "dinov2-s", "image_size": 224, "epochs": 6},
    "grocery": {"backbone": "dinov2-s", "image_size": 126, "epochs": 3},
    "omniglot": {"backbone": "efficientnetv2-b0", "image_size": 64, "epochs": 3},
}
MAX_SIDE = 448


def score_model(model, name, directory, **options):
    data = get_data_directory() / name
    sides = [tt.embed(model, data / f"{part}.csv", out=directory / part, **options) for part in ("query", "index")]
    scores = tt.evaluate(*sides, group="none", threshold=0).scores
    return f"{scores['map@100']:.3f} / {scores['top1']:.3f}"


def measure_defaults(work, name):
    records = tt.records(get_data_directory() / name / "train.csv", work / name / "records", max_side=MAX_SIDE)
    run = tt.train(records, work / name / "run", **SETTINGS[name])
    print_row(name, score_model(run, name, work / name), run.manifest.data_defaults)


def measure_adaptation(work, name="whales-small"):
    """The queries are among the unlabelled images. `adapt` never sees a label."""
    data, settings, start = get_data_directory() / name, SETTINGS["whales"] | {"epochs": 10}, time.perf_counter()
    table = pd.concat([pd.read_csv(data / f"{part}.csv")[["image"]] for part in ("query", "index")])
    records = tt.records(table, work / name / "records", data / "images")
    print(tt.adapt(records, work / name / "adapted", **settings), f"({time.perf_counter() - start:.0f} s)")
    print_row(name, "untrained", score_model(settings["backbone"], name, work / name, size=settings["image_size"]))
    for directory in sorted((work / name / "adapted").glob("round-*")):
        print_row(name, directory.name, score_model(directory / "run", name, directory))


if __name__ == "__main__":
    for set_name in sys.argv[2:] or [*SETTINGS, "adapt"]:
        measure_adaptation(Path(sys.argv[1])) if set_name == "adapt" else measure_defaults(Path(sys.argv[1]), set_name)
