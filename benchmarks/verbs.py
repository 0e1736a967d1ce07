"""Every verb at a usual size and at ten times that, as a command and as a function in a warm process.

usage: TPU_TRAINING_DATA=… python benchmarks/verbs.py WORK_FOLDER [TITLE]…
"""

import shutil
import sys
import time
from pathlib import Path

import numpy as np
from common import generate_embeddings, get_data_directory, measure_verb, print_row

import tpu_training

IMAGES, SEASON, VECTORS, QUERIES, ROWS = 1000, 200, 5000, 2000, 12_000
NETWORK = {"backbone": "efficientnetv2-tiny", "weights": "none", "image_size": 64, "epochs": 1}
RECIPE = "{task: identification, sets: {train: {source: images.csv}, query: {source: images.csv}}}"


def make_inputs(work, factor):
    work.mkdir(parents=True)
    lines = (get_data_directory() / "omniglot/train.csv").read_text().splitlines()
    (work / "images.csv").write_text("\n".join(lines[: 1 + IMAGES * factor]))
    (work / "season.csv").write_text("\n".join([lines[0], *lines[1 + IMAGES * factor :][: SEASON * factor]]))
    (work / "images").symlink_to(get_data_directory() / "omniglot/images")
    (work / "recipe.yaml").write_text(RECIPE)
    for name, count in {"known": VECTORS * factor, "index": VECTORS * factor, "query": QUERIES}.items():
        generate_embeddings(work / name, count, 512, clusters=VECTORS * factor // 10, labelled=name == "known")
    random = np.random.default_rng(0)
    for name, (header, length) in {
        "ranked": ("id,images", 100),
        "relevant": ("id,images", 20),
        "named": ("image,predictions", 5),
    }.items():
        lists = random.integers(2**60, 2**60 + 1000, (ROWS * factor, length)).tolist()
        lines = (f"{n},{' '.join(map('{:x}'.format, ids))}\n" for n, ids in enumerate(lists))
        (work / f"{name}.csv").write_text(f"{header}\n{''.join(lines)}")


def list_jobs(work, out):
    """Each title's verb, arguments, flags and settings."""
    sides = {"query": work / "query", "index": work / "index", "train": work / "known", "out": out / "found.csv"}
    season = {"query": out / "season"}
    return {
        "records": ("records", [work / "images.csv"], {"out": out / "records"}, {}),
        "train": ("train", [out / "records"], {"out": out / "run"}, NETWORK),
        "embed": ("embed", [out / "run", out / "records"], {"out": out / "embedded"}, {}),
        "embed, from files": ("embed", [out / "run", work / "images.csv"], {"out": out / "loose"}, {}),
        "embed --local": ("embed", [out / "run", work / "images.csv"], {"out": out / "images", "local": True}, {}),
        "embed, a season": ("embed", [out / "run", work / "season.csv"], {"out": out / "season", "local": True}, {}),
        "search, with patches": (
            "search",
            [],
            {**season, "index": out / "images", "out": out / "local.csv"},
            {},
        ),
        "identify --review": ("identify", [], {**season, "gallery": out / "images", "review": out / "review.html"}, {}),
        "evaluate": ("evaluate", [work / "known"], {}, {}),
        "cluster": ("cluster", [work / "index"], {"out": out / "clusters.csv"}, {}),
        "report": ("report", [out / "run"], {}, {}),
        "export": ("export", [out / "run"], {"out": out / "export"}, {}),
        "pipeline": ("pipeline", [work / "recipe.yaml"], {"out": out / "pipeline"}, {**NETWORK, "data": str(work)}),
        "concat": ("concat", [work / "known"] * 2, {"out": out / "joined"}, {}),
        "fuse": ("fuse", [work / "known"] * 2, {"out": out / "fusion"}, {"epochs": 1}),
        **{
            f"search, {method}": ("search", [], {**sides, "rerank": method}, {})
            for method in ("none", "soft-label", "label-term", "expansion", "diffusion", "auto")
        },
        "identify": ("identify", [], {"query": work / "query", "gallery": work / "known", "out": out / "ids.csv"}, {}),
        "balance": ("balance", [work / "named.csv"], {"out": out / "balanced.csv"}, {}),
        "score": ("score", [work / "ranked.csv", work / "relevant.csv"], {}, {}),
        "doctor": ("doctor", [], {}, {}),
    }


def as_command(name, arguments, flags, settings):
    words = [f"--{key}" if value is True else f"--{key}={value}" for key, value in flags.items()]
    words += [f"{key}={value}" for key, value in settings.items()]
    return measure_verb(name, *arguments, *words)


def as_function(name, arguments, flags, settings):
    started = time.perf_counter()
    getattr(tpu_training, name)(*arguments, **flags, **settings)
    return time.perf_counter() - started


def main(root, titles):
    tpu_training.doctor()  # Loads the engine.
    directories = [root / "usual", root / "tenfold"]
    for work, factor in zip(directories, (1, 10), strict=True):
        if not work.exists():
            make_inputs(work, factor)
        for route in ("command", "function"):
            shutil.rmtree(work / route, ignore_errors=True)
    for title in titles or list_jobs(root, root):
        commands = [as_command(*list_jobs(work, work / "command")[title]) for work in directories]
        functions = [as_function(*list_jobs(work, work / "function")[title]) for work in directories]
        print_row(
            title,
            " → ".join(f"{seconds:.1f}" for seconds, _ in commands),
            " → ".join(f"{seconds:.2f}" for seconds in functions),
            " → ".join(f"{peak / 1e6:,.0f}" for _, peak in commands),
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
