"""A gallery at scale, and two seasons of seals through the command line. Prints figures for docs/performance.md.

usage: python benchmarks/gallery.py scale WORK_DIRECTORY [IMAGE_COUNT]
       TPU_TRAINING_DATA=… python benchmarks/gallery.py seasons WORK_DIRECTORY

The data holds `seals0`. The seals have no dates, so each encounter is assigned to a year.
"""

import re
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import get_data_directory, print_row, time_verb
from PIL import Image

import tpu_training as tt
from tpu_training.formats import embeddings_writer
from tpu_training.formats.items import Items, make_file_array
from tpu_training.search.local_features import LOCAL_FEATURE_BYTES

IMAGES_PER_INDIVIDUAL, VECTOR_WIDTH = 10, 384


def count_written_bytes():
    return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])


def write_synthetic_embeddings(directory, image_count):
    """With local features, metadata and a small file for each image."""
    from tfrecords_tools.images.signatures import compute_image_digest, make_signatures, make_thumbnail

    random, codes = np.random.default_rng(0), np.arange(image_count) // IMAGES_PER_INDIVIDUAL
    labels = [f"seal-{code:04d}" for code in codes]
    ids = [f"{label}/IMG_{number:05d}.jpg" for number, label in enumerate(labels)]
    paths, sketches = [directory / "originals" / image_id for image_id in ids], []
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(random.integers(256, size=(6, 6, 3), dtype=np.uint8)).resize((224, 224))
        image.save(path)
        sketches.append(make_thumbnail(image))
    items = Items(ids, labels, columns={"date": ["2024-05-01"] * image_count, "site": ["North cove"] * image_count})
    items.signatures = make_signatures([compute_image_digest(path.read_bytes()) for path in paths], sketches)
    items.files = make_file_array(list(map(str, paths)), [None] * image_count)
    items.local_features = random.integers(256, size=(image_count, LOCAL_FEATURE_BYTES), dtype=np.uint8)
    vectors = random.normal(size=(codes.max() + 1, VECTOR_WIDTH))[codes] + random.normal(
        size=(image_count, VECTOR_WIDTH)
    )
    return embeddings_writer.write_embeddings(directory / "gallery", items, [vectors], local="synthetic").path


def measure_scale(work_directory, image_count="20000"):
    gallery = write_synthetic_embeddings(work_directory, int(image_count))
    for title, *words in [
        ("first change, which copies the images", "rename", "seal-0000", "Old Tom"),
        ("rename", "rename", "seal-0001", "Ada"),
        ("relabel", "relabel", "seal-0002/IMG_00020.jpg", "Ada"),
        ("remove", "remove", "seal-0003"),
        ("undo of that", "undo"),
        ("list", "list"),
        ("history", "history"),
    ]:
        written_bytes, started = count_written_bytes(), time.perf_counter()
        tt.gallery(words[0], gallery, *words[1:])
        print_row(
            title, f"{time.perf_counter() - started:.2f} s", f"{(count_written_bytes() - written_bytes) / 1e6:.2f} MB"
        )
    print_row("rename, whole command", f"{time_verb('gallery', 'rename', gallery, 'Ada', 'Eve')[0]:.2f} s")
    print_row(
        "export, whole command",
        f"{time_verb('gallery', 'export', gallery, '--captures', work_directory / 'c.inp')[0]:.2f} s",
    )
    print_row("report, whole command", f"{time_verb('report', gallery)[0]:.2f} s")


def run_seasons(work_directory):
    """A catalogue and two seasons on one reused card. The true labels stand in for the person who reviews."""
    source = get_data_directory() / "seals0"
    table = pd.concat([pd.read_csv(source / f"{part}.csv") for part in ("train", "query")], ignore_index=True)
    table["year"] = 2021 + table["encounter"].factorize()[0] % 3
    gallery, card, season = (work_directory / name for name in ("catalogue", "card", "season"))
    for year, images in table.groupby("year"):
        shutil.rmtree(card, ignore_errors=True)
        names = [f"IMG_{number:04d}.jpg" for number in range(len(images))]
        for name, image in zip(names, images.itertuples(), strict=True):
            target = card / name if gallery.exists() else card / image.label / name
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / "images" / image.image, target)
        if not gallery.exists():
            print(time_verb("gallery", "add", gallery, card)[1])
            pd.DataFrame({"image": names, "date": f"{year}-06-01"}).to_csv(work_directory / "dates.csv", index=False)
            print(time_verb("gallery", "annotate", gallery, work_directory / "dates.csv")[1])
            continue
        sheet_path = work_directory / f"answers-{year}.csv"
        time_verb("embed", "dinov2-s", card, "--out", season, "--local")
        time_verb(
            "identify",
            "--query",
            season,
            "--gallery",
            gallery,
            "--sheet",
            sheet_path,
            "--review",
            season.with_suffix(".html"),
        )
        sheet, known = pd.read_csv(sheet_path), table["label"][table["year"] < year]
        sheet = sheet.assign(answer=images["label"].tolist(), reviewed="x", date=f"{year}-06-01")
        sheet.assign(new=np.where(sheet["answer"].isin(known), "", "x")).to_csv(sheet_path, index=False)
        print(time_verb("gallery", "confirm", gallery, sheet_path)[1])
    shutil.rmtree(card)
    print(time_verb("gallery", "export", gallery, "--captures", work_directory / "captures.csv")[1])
    actual = pd.read_csv(work_directory / "captures.csv", index_col="individual").rename(columns=int)
    expected = pd.crosstab(table["label"], table["year"]).clip(upper=1)
    pd.testing.assert_frame_equal(actual.sort_index(), expected, check_names=False)
    print_row("capture histories equal the tables'", f"{len(actual)} seals", f"{actual.to_numpy().sum()} captures")


if __name__ == "__main__":
    {"scale": measure_scale, "seasons": run_seasons}[sys.argv[1]](Path(sys.argv[2]).absolute(), *sys.argv[3:])
