"""Whatever the parsers are given, they answer or raise InputError. `make fuzz` runs many more cases."""

import contextlib
import io
import re

import numpy as np
import pandas as pd
import pytest
from helpers import REPOSITORY_ROOT, encode_image, make_image, write_external_embeddings
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from test_boxes import FILES as BOX_FILES

import tpu_training
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.tables import read_table
from tfrecords_tools.images.boxes import to_corners, to_pixel_box
from tfrecords_tools.images.decoding import prepare_image
from tfrecords_tools.records import examples
from tfrecords_tools.sources.boxes.reading import read_box_file
from tfrecords_tools.sources.reading import read_source
from tpu_training import config

WORDS = [
    *',;\t"\n\r []{}:&*!-./\\\0é',
    "\n",
    ",",
    "1",
    "0.5",
    "-3",
    "1e99",
    "nan",
    "a",
    "a.jpg",
    "None",
    "Public",
    "<<",
    "!!int",
    "2001-13-45",
]
HEADERS = [
    "id,label",
    "landmark_id,images",
    "image,bbox,conf",
    "filename;x;y;w;h",
    "id,images,Usage",
    "image,predictions",
    "",
]
text = st.lists(st.sampled_from(WORDS), max_size=30).map("".join)
tables = st.builds("{}\n{}".format, st.sampled_from(HEADERS), text).map(str.encode) | st.binary(max_size=60)


@st.composite
def damaged(draw, originals):
    content = bytearray(draw(st.sampled_from(originals)))
    for index, value in draw(st.lists(st.tuples(st.integers(0, len(content) - 1), st.integers(0, 255)), max_size=4)):
        content[index] = value
    return bytes(content[: draw(st.none() | st.integers(0, len(content)))])


def assert_sound_boxes(path):
    file = read_box_file(path)
    for box in filter(
        None, (to_pixel_box(to_corners(each.coordinates, file.allowed_formats[0]), 50, 40) for each in file.detections)
    ):
        assert 0 <= box[0] < box[2] <= 50 and 0 <= box[1] < box[3] <= 40


@given(st.sampled_from(sorted(BOX_FILES)), st.data())
def test_detectors_files(tmp_path_factory, name, data):
    directory = tmp_path_factory.getbasetemp()
    for path, content in BOX_FILES[name].items():
        pieces = re.split(r"([0-9.]+|\"\w+\")", content)
        for index, word in data.draw(
            st.lists(st.tuples(st.integers(0, len(pieces) - 1), st.sampled_from(JSON_WORDS)), max_size=3)
        ):
            pieces[index] = word
        (directory / path).parent.mkdir(exist_ok=True)
        (directory / path).write_text("".join(pieces))
    with contextlib.suppress(InputError):
        assert_sound_boxes(directory / name)


def _encode_table(kind):
    file = io.BytesIO()
    getattr(pd.DataFrame({"id": ["a", "b"], "label": [1, 2]}), kind)(file)
    return file.getvalue()


@pytest.mark.parametrize(("name", "kind"), [("t.xlsx", "to_excel"), ("t.parquet", "to_parquet")])
@given(st.data())
def test_binary_tables(tmp_path_factory, name, kind, data):
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(data.draw(damaged([SAVED[kind]])))
    with contextlib.suppress(InputError):
        assert all(
            isinstance(cell, str) for cells in read_table(path, ("id", "label")).columns.values() for cell in cells
        )


SAVED = {kind: _encode_table(kind) for kind in ("to_excel", "to_parquet")}
JSON_WORDS = ["null", "[]", "{}", '"x"', "-1", "1e999", "NaN", "true", "[1]", "", "<", "9" * 400]


@given(tables)
def test_tables(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "fuzz" / "table.csv"
    path.parent.mkdir(exist_ok=True)
    (path.parent / "a.jpg").touch()
    path.write_bytes(content)
    with contextlib.suppress(InputError):
        assert all(item.id for item in read_source(path).items)
    with contextlib.suppress(InputError):
        assert_sound_boxes(path)
    with contextlib.suppress(InputError):
        assert 0 <= tpu_training.score(path, path).value <= 1
    path.with_name("balanced.csv").unlink(missing_ok=True)
    with contextlib.suppress(InputError):
        assert tpu_training.balance(path, path.with_name("balanced.csv")).rows


@given(
    st.sampled_from(["epochs", "head", "head.margin", "crops", "crops.a", "early_image_sizes", "weights", "a.b", "."]),
    text,
)
def test_settings(key, value):
    with contextlib.suppress(InputError):
        assert config.load_settings(config.TrainConfig, config.parse_overrides([f"{key}={value}"])).epochs >= 1
    with contextlib.suppress(InputError):
        assert config.load_settings(config.TrainConfig, config.parse_yaml(f"{key}: {value}", "fuzz")).epochs >= 1


@given(
    damaged(
        [encode_image(make_image(0, 0, (12, 9)), format) for format in ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF")]
        + [(REPOSITORY_ROOT / "tests/red-over-blue.heic").read_bytes()]
    )
)
def test_images(content):
    with contextlib.suppress(InputError):
        assert Image.open(io.BytesIO(prepare_image(content, {"box": (1, 1, 8, 8)}, 10).content)).format in (
            "JPEG",
            "PNG",
        )


def test_a_heic_with_a_damaged_item_type_is_refused():
    with pytest.raises(InputError, match="damaged"):
        prepare_image((REPOSITORY_ROOT / "tests/red-over-blue.heic").read_bytes().replace(b"Exif", b"E\xb1if", 1))


def _encode_record():
    file = io.BytesIO()
    examples.write_record(
        file, examples.encode_example({"image": encode_image(make_image(0, 0, (4, 4)), "PNG"), "target": [3]})
    )
    return file.getvalue()


@given(damaged([_encode_record()]))
def test_tfrecords(tmp_path_factory, content):
    directory = tmp_path_factory.getbasetemp()
    (directory / "fuzz.tfrec").write_bytes(content)
    with contextlib.suppress(InputError):
        assert tpu_training.records(directory / "fuzz.tfrec", directory / "fuzz-records").items["label"].tolist() == [
            "3"
        ]


def _encode_npy():
    file = io.BytesIO()
    np.save(file, np.ones((2, 3), np.float32))
    return file.getvalue()


@given(damaged([_encode_npy()]))
def test_vectors(tmp_path_factory, content):
    directory = write_external_embeddings(tmp_path_factory.getbasetemp() / "fuzz-vectors", np.ones((2, 3)))
    (directory / "vectors.npy").write_bytes(content)
    with contextlib.suppress(InputError):
        assert np.isfinite(tpu_training.Embeddings.open(directory).vectors).all()
