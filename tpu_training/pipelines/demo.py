"""The demo's recipe, and the images that it draws."""

import colorsys
import io
import itertools

import numpy as np
from PIL import Image, ImageDraw

from tfrecords_tools.common import storage
from tfrecords_tools.common.tables import write_table

IMAGE_SIDE = 96
HUES_BY_COLOUR = {"red": 0.0, "yellow": 0.14, "green": 0.33, "blue": 0.6}
VERTEX_COUNTS_BY_SHAPE = {"triangle": 3, "square": 4, "disc": 32}
CENTRE_FILLS = {"": None, "dot": "white"}
IMAGES_PER_CLASS = {"train": 32, "index": 8, "query": 3}
DEMO_RECIPE = """\
# A tiny network, trained from scratch. For images, drop backbone and weights to start from a pretrained one.
sets:
  train: {source: train.csv}
  index: {source: index.csv}
  query: {source: query.csv}
train:
  backbone: efficientnetv2-tiny
  weights: none
  image_size: 64
  embedding_size: 64
  epochs: 15
  batch_size: 32
  learning_rate: 0.005
  augment: {min_area: 0.8, stretch: 1, shear: 0, rotation_degrees: 45}
  validation: {share: 0.1}
"""


def generate_demo_dataset(directory: storage.PathLike) -> None:
    random = np.random.default_rng(0)
    for name, count in IMAGES_PER_CLASS.items():
        classes = [
            parts
            for parts in itertools.product(HUES_BY_COLOUR, VERTEX_COUNTS_BY_SHAPE, CENTRE_FILLS)
            for _ in range(count)
        ]
        ids = [f"{name}-{number:04d}.jpg" for number in range(len(classes))]
        for id_, parts in zip(ids, classes, strict=True):
            storage.write_bytes(storage.join_path(directory, "images", id_), _generate_image(random, *parts))
        write_table(
            storage.join_path(directory, f"{name}.csv"),
            {"image": ids, "label": ("-".join(filter(None, parts)) for parts in classes)},
        )


def _generate_image(random: np.random.Generator, colour: str, shape: str, centre: str) -> bytes:
    def convert_to_rgb(hue: float, saturation: float, value: float) -> tuple[int, ...]:
        return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue % 1, saturation, value))

    image = Image.new(
        "RGB", (2 * IMAGE_SIDE, 2 * IMAGE_SIDE), convert_to_rgb(random.random(), 0.15, random.uniform(0.15, 0.6))
    )
    draw = ImageDraw.Draw(image)
    for _ in range(6):
        draw.line(
            random.uniform(0, 2 * IMAGE_SIDE, 4).tolist(),
            convert_to_rgb(random.random(), 0.4, random.uniform(0.3, 0.8)),
            4,
        )
    x, y, radius = (IMAGE_SIDE * random.uniform([0.75, 0.75, 0.5], [1.25, 1.25, 0.75])).tolist()
    fill = convert_to_rgb(
        HUES_BY_COLOUR[colour] + random.normal(0, 0.015), random.uniform(0.6, 1), random.uniform(0.75, 1)
    )
    draw.regular_polygon((x, y, radius), VERTEX_COUNTS_BY_SHAPE[shape], random.uniform(0, 360), fill)
    if CENTRE_FILLS[centre]:
        draw.regular_polygon((x, y, radius / 4), 32, fill=CENTRE_FILLS[centre])
    buffer = io.BytesIO()
    image.reduce(2).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()
