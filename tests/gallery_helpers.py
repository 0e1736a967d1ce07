import csv
import io
import os

import numpy as np
from helpers import make_image
from PIL import Image

import tpu_training
from tfrecords_tools.common import storage
from tfrecords_tools.records.reader import Records


def write_image(path, animal, seed=0, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    make_image(animal, 100 * animal + seed).save(path, quality=95, **options)
    return path


def write_catalogue(directory, names, image_count=2):
    """A subdirectory for each name. The nth name shows animal n."""
    for animal, name in enumerate(names):
        for seed in range(image_count):
            write_image(directory / name / f"{seed}.jpg", animal, seed)
    return directory


def write_season(directory, animals, seed=50):
    """IMG_0.jpg, IMG_1.jpg and so on, as a camera names them."""
    for number, animal in enumerate(animals):
        write_image(directory / f"IMG_{number}.jpg", animal, seed + number)
    return directory


def read_labels(gallery):
    embeddings = tpu_training.Embeddings.open(os.fspath(gallery))
    return dict(zip(embeddings.ids, embeddings.labels, strict=True))


def read_rows(path):
    return list(csv.DictReader(io.StringIO(storage.read_bytes(path).decode("utf-8-sig"), newline="")))


def write_rows(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows(rows)
    return path


def update_sheet(path, **columns):
    """Sets each column's cells, from the first row on. None leaves a cell as it is."""
    rows = read_rows(path)
    for name, cells in columns.items():
        for row, cell in zip(rows, cells, strict=False):
            row.update({} if cell is None else {name: cell})
    return write_rows(path, rows)


def read_record_pixels(records, crop="whole"):
    records = Records.open(records)
    encoded = records.read_images(np.arange(len(records)), [crop] * len(records))
    pixels = (np.asarray(Image.open(io.BytesIO(content))) for content, _ in encoded)
    return dict(zip(records.items["id"], pixels, strict=True))
