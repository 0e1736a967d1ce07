"""The same short grocery run on both engines. Run accuracy.py on the same directory first.

usage: python benchmarks/engines.py WORK_FOLDER
"""

import os
import sys
from pathlib import Path

from common import print_row, time_verb

import tpu_training


def main(work):
    records = work / "grocery/records"
    for engine in ("tensorflow", "jax"):
        os.environ["KERAS_BACKEND"], directory = engine, work / engine
        time_verb(
            "train",
            records / "train",
            "--out",
            directory / "run",
            "backbone=efficientnetv2-b0",
            "image_size=64",
            "epochs=1",
        )
        for part in ("query", "index"):
            time_verb("embed", directory / "run", records / part, "--out", directory / part)
        result = tpu_training.search(directory / "query", directory / "index", directory / "out.csv", rerank="none")
        print_row(engine, f"{result.scores['none']:.4f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
