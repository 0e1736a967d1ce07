"""Soft-label search at GLDv2's size, on generated vectors. It needs 9 GB of disk, and 20 minutes on two cores.

usage: python benchmarks/scale.py WORK_FOLDER
"""

import sys
import time
from pathlib import Path

from common import generate_embeddings, measure_verb

from tfrecords_tools.common.tables import read_table


def main(work):
    sizes = {"train": 4_132_914, "index": 76_176, "query": 1129}
    flags = [
        f"--{name}={generate_embeddings(work / name, count, 512, clusters=203_094, labelled=name == 'train')}"
        for name, count in sizes.items()
    ]
    started = time.perf_counter()
    table = read_table(work / "train/items.csv", ("id", "label"))
    table.get_unique_ids("id"), table.get_nonempty_column("label")
    print(f"A table of {len(table):,} rows is read and checked in {time.perf_counter() - started:.0f} s", flush=True)
    del table
    seconds, peak = measure_verb("search", *flags, "--rerank=soft-label", f"--out={work}/out.csv")
    print(f"search: {seconds:.0f} s, {peak / 1e9:.2f} GB beyond the mapped files")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
