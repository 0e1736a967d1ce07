"""What box files say about their boxes: image sizes, units, rotations and thresholds."""

import json
import math

import numpy as np
import pytest
from helpers import make_image, write_csv
from hypothesis import given
from hypothesis import strategies as st

from tfrecords_tools.common.errors import InputError
from tfrecords_tools.images.boxes import BoxFile, Detection, to_pixel_box
from tfrecords_tools.sources.boxes.geometry import compute_box
from tfrecords_tools.sources.reading import read_source

SIZE, NAMES = (800, 400), ("a.jpg", "b.jpg", "c.jpg")
EXPECTED_BOX = (200, 40, 600, 280)


@pytest.fixture
def read_boxes(tmp_path):
    (tmp_path / "images").mkdir()
    for name in NAMES:
        make_image(0, 0, SIZE).save(tmp_path / "images" / name)

    def read(path, **options):
        items = read_source(tmp_path / "images", boxes={"body": path}, **options).items
        return [to_pixel_box(item.boxes["body"], *SIZE) for item in items if item.boxes]

    return read


def write_text(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return path


def write_coco(directory, width, height, **annotation):
    images = [{"id": 1, "file_name": "a.jpg", "width": width, "height": height}]
    content = {"images": images, "annotations": [{"image_id": 1, **annotation}]}
    return write_text(directory / "boxes.json", json.dumps(content))


def write_sized_boxes(directory, kind, width, height):
    """The box (100, 20, 300, 140), on an image of this stated size."""
    if kind == "coco":
        return write_coco(directory, width, height, bbox=[100, 20, 200, 120])
    if kind == "table":
        header = ["filename", "width", "height", "xmin", "ymin", "xmax", "ymax"]
        return write_csv(directory / "boxes.csv", header, [("a.jpg", width, height, 100, 20, 300, 140)])
    if kind == "cvat":
        box = '<box xtl="100" ytl="20" xbr="300" ybr="140"/>'
        image = f'<image name="a.jpg" width="{width}" height="{height}">{box}</image>'
        return write_text(directory / "annotations.xml", f"<annotations>{image}</annotations>")
    size = f"<size><width>{width}</width><height>{height}</height></size>"
    box = "<object><bndbox><xmin>100</xmin><ymin>20</ymin><xmax>300</xmax><ymax>140</ymax></bndbox></object>"
    return write_text(directory / "voc/a.xml", f"<annotation>{size}{box}</annotation>").parent


@pytest.mark.parametrize("kind", ["coco", "table", "cvat", "voc"])
def test_a_stated_size_scales_the_box_or_is_refused(tmp_path, read_boxes, kind):
    assert read_boxes(write_sized_boxes(tmp_path, kind, 400, 200)) == [EXPECTED_BOX]
    assert read_boxes(write_sized_boxes(tmp_path, kind, 0, 0)) == [(100, 20, 300, 140)]
    for width, height, cause in ((400, 800, "EXIF rotation"), (640, 640, "squeezed")):
        with pytest.raises(InputError, match=f"{width} × {height} pixels.* 800 × 400.*{cause}"):
            read_boxes(write_sized_boxes(tmp_path, kind, width, height))


def test_width_and_height_may_repeat_the_size_of_the_box(tmp_path, read_boxes):
    assert read_boxes(write_sized_boxes(tmp_path, "table", 200, 120)) == [(100, 20, 300, 140)]


def test_relative_coco_boxes_are_fractions(tmp_path, read_boxes):
    assert read_boxes(write_coco(tmp_path, 640, 640, bbox_relative=[0.25, 0.1, 0.5, 0.6])) == [EXPECTED_BOX]


def test_percent_is_read_where_it_is_stated_and_otherwise_asked_for(tmp_path, read_boxes):
    def write_table(columns, cells):
        header = ["image", "x", "y", "width", "height", *columns]
        return write_csv(tmp_path / "boxes.csv", header, [(name, *cells) for name in NAMES])

    assert read_boxes(write_table(["original_width", "original_height"], (25, 10, 50, 60, *SIZE))) == [EXPECTED_BOX] * 3
    assert read_boxes(write_table([], ("25%", "10%", "50%", "60%")), box_format="xywh") == [EXPECTED_BOX] * 3
    table = write_table([], (25, 10, 50, 60))
    with pytest.raises(InputError, match="--box-unit percent"):
        read_boxes(table)
    assert read_boxes(table, box_unit="percent") == [EXPECTED_BOX] * 3
    assert read_boxes(table, box_unit="pixels") == [(25, 10, 75, 70)] * 3


def test_a_rotated_box_is_enclosed(tmp_path, read_boxes):
    for column, angle in (("theta", math.pi / 2), ("rotation", 90)):
        table = write_csv(
            tmp_path / "boxes.csv", ["image", "x", "y", "w", "h", column], [("a.jpg", 120, 180, 160, 40, angle)]
        )
        assert read_boxes(table) == [(180, 120, 220, 280)]
    coco = write_coco(tmp_path, *SIZE, bbox=[120, 180, 160, 40], attributes={"rotation": 90})
    assert read_boxes(coco) == [(180, 120, 220, 280)]
    header = ["image", "x", "y", "width", "height", "rotation", "original_width", "original_height"]
    label_studio = write_csv(tmp_path / "boxes.csv", header, [("a.jpg", 25, 25, 25, 10, 90, *SIZE)])
    assert read_boxes(label_studio) == [(160, 100, 200, 300)]


@given(st.floats(-7, 7), st.integers(2, 300), st.integers(2, 300))
def test_the_enclosing_box_has_the_closed_form_size(angle, width, height):
    detection = Detection("a", (50, 60, width, height), rotation_radians=angle)
    left, top, right, bottom = compute_box(BoxFile("", [], ()), detection, "xywh", SIZE)
    cos, sin = abs(math.cos(angle)), abs(math.sin(angle))
    expected = [width * cos + height * sin, width * sin + height * cos, 100 + width, 120 + height]
    np.testing.assert_allclose([right - left, bottom - top, left + right, top + bottom], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("info", "options", "expected_count"),
    [
        ({"detector_metadata": {"typical_detection_threshold": 0.8}}, {}, 1),
        ({"detector": "md_v4.1.0.pb"}, {}, 1),
        ({}, {}, 2),
        ({"detector": "md_v4.1.0.pb"}, {"box_confidence": 0.01}, 3),
    ],
)
def test_megadetectors_own_threshold_applies(tmp_path, read_boxes, caplog, info, options, expected_count):
    detections = [{"category": "1", "conf": each, "bbox": [0.25, 0.1, 0.5, 0.6]} for each in (0.95, 0.14, 0.05)]
    content = {"info": info, "images": [{"file": "a.jpg", "detections": detections}]}
    path = write_text(tmp_path / "md.json", json.dumps(content))
    assert len(read_boxes(path, every_box=True, **options)) == expected_count
    assert f"{3 - expected_count} more are below --box-confidence" in caplog.text


def test_yolo_keypoints_are_skipped_and_outlines_refused(tmp_path, read_boxes):
    path = write_text(tmp_path / "labels/a.txt", "0 0.5 0.4 0.5 0.6 0.4 0.4 2 0.6 0.5 0.000")
    assert read_boxes(path.parent) == [EXPECTED_BOX]
    path.write_text("0 0.5 0.4 0.5 0.6 0.4 0.4 0.2 0.6 0.5 0.3")
    with pytest.raises(InputError, match="outline, or keypoints"):
        read_boxes(path.parent)


def test_another_kind_of_xml_is_named(tmp_path, read_boxes):
    with pytest.raises(InputError, match=r"not Pascal VOC.*<dataset>"):
        read_boxes(write_text(tmp_path / "dlib.xml", "<dataset/>"))
