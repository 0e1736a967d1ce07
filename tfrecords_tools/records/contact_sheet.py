"""A grid of sample crops, for checking visually that boxes were parsed correctly."""

import io

import numpy as np
from PIL import Image, ImageOps

from tfrecords_tools.common import storage
from tfrecords_tools.records.reader import NO_BOX, EncodedImage, Records

COLUMN_COUNT, ROW_COUNT, CELL_SIDE = 8, 5, 128


def decode_and_crop(encoded: EncodedImage) -> Image.Image:
    content, box = encoded
    image = Image.open(io.BytesIO(content)).convert("RGB")
    return image if box == NO_BOX else image.crop(box)


def write_contact_sheet(records: Records, box_name: str) -> str:
    rows = np.flatnonzero(records.items[f"box/{box_name}"])[: COLUMN_COUNT * ROW_COUNT]  # They are in random order.
    sheet = Image.new("RGB", (COLUMN_COUNT * CELL_SIDE, max(1, -(-len(rows) // COLUMN_COUNT)) * CELL_SIDE), "grey")
    for cell_index, encoded in enumerate(records.read_images(rows, [box_name] * len(rows)) if len(rows) else ()):
        row, column = divmod(cell_index, COLUMN_COUNT)
        sheet.paste(
            ImageOps.contain(decode_and_crop(encoded), (CELL_SIDE - 4, CELL_SIDE - 4)),
            (column * CELL_SIDE + 2, row * CELL_SIDE + 2),
        )
    path = storage.join_path(records.path, f"crops-{box_name}.jpg")
    buffer = io.BytesIO()
    sheet.save(buffer, "JPEG")  # Pillow ignores a short write to a file.
    storage.write_bytes(path, buffer.getvalue())
    return path
