import json

import numpy as np
import pytest
from helpers import make_image, write_csv
from hypothesis import given
from hypothesis import strategies as st

from tfrecords_tools.common.errors import InputError
from tfrecords_tools.images.boxes import to_pixel_box
from tfrecords_tools.sources.reading import read_source


def read_boxes(path, size=(200, 100), **options):
    (path.parent / "pictures").mkdir(exist_ok=True)
    for name in "abc":
        make_image(0, 0, (8, 8)).convert("1").resize(size).save(path.parent / "pictures" / f"{name}.png")
    items = read_source(path.parent / "pictures", boxes={"body": path}, **options).items
    return {item.id[0]: item.boxes["body"] for item in items if item.boxes}


def get_box(tmp_path, content):
    (tmp_path / "b.csv").write_text(content)
    box = read_boxes(tmp_path / "b.csv").get("a")
    return box and to_pixel_box(box, 200, 100)


@pytest.mark.parametrize(
    "content",
    [
        "image,bbox,conf\na,[[20  10  120  60]],[0.83]",
        'image,bbox,conf\na,"[[1 1 5 5]\n [20 10 120 60]]",[0.2 0.83]',
        'image,box\na,"[20, 10, 120, 60]"',
        'image,box\na,"20,10,120,60"',
        'path,identity,bbox\na,x,"[20, 10, 100, 50]"',
        "file,x_1,x_2,y_1,y_2\na,20,120,10,60",
        "file,left,top,width,height\na,20,10,100,50",
        "file,width,height,xmin,ymin,xmax,ymax\na,200,100,20,10,120,60",
        "file,bbox_x,bbox_y,bbox_w,bbox_h\na,20,10,100,50",
        "file,X Center,Y Center,w,h\na,70,35,100,50",
        "image,box\na,20 10 120 60",
        "image,box\na,0.1 0.1 0.6 0.6",
        "image;box\na;20,1 10,2 120,0 59,9",
        "xmin,ymin,xmax,ymax,confidence,class,name,image\n1,1,9,9,0.3,0,fin,a\n20.2,9.9,120.1,60,0.9,0,fin,a\n5,5,5,9,1,0,fin,a",
        "filename,x,y,w,h\na,20,10,100,50",
        "Filename;X;Y;W;H\na;20,0;10,0;100,2;50",
        "id,filename,x,y,w,h\n1,a,0.1,0.1,0.5,0.5",
    ],
)
def test_every_spelling_gives_the_same_box(tmp_path, content):
    assert get_box(tmp_path, content) == (20, 10, 120, 60)


@pytest.mark.parametrize("cell", ["", "[]", "[[]]", "nan", "5 5 5 50", "300 10 400 60", "-1 -1 -1 -1"])
def test_useless_boxes_are_none(tmp_path, cell):
    assert get_box(tmp_path, f"image,box\na,{cell}") is None


def test_corners_may_come_in_either_order(tmp_path):
    (tmp_path / "b.csv").write_text("image,box\na,120 60 20 10")
    assert to_pixel_box(read_boxes(tmp_path / "b.csv", box_format="xyxy")["a"], 200, 100) == (20, 10, 120, 60)


def test_a_box_is_clipped_to_the_image(tmp_path):
    assert get_box(tmp_path, "image,box\na,-10 50 250 130") == (0, 50, 200, 100)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("image,box\na,1 2 3", "row 2: a box needs four"),
        ("image,box\na,1 2 3 four", "'four' in box"),
        ("image,box\na,1 2 3 1e999", "not a usable number"),
        ("image,bbox,conf\na,1 2 3 4,[0.1 0.2]", "1 boxes but 2"),
        ("image;x;y;w;h\na;1,234;5;6;7", "decimals or thousands"),
        ("image,bbox\n" + "\n".join(f"{n},90 50 20 20" for n in "abc"), "--box-format xywh"),
        ("image,x,y,w,h\na,0.4,0.4,0.2,0.2", "--box-format cxcywh"),
        ("image,category,x,y,w,h\na,1,1,1,9,9\na,2,5,5,9,9", "--box-category"),
        ("image,category,x,y,w,h\na,Person,1,1,9,9", "only the categories person"),
        ("image,left\na,1", "no boxes among"),
    ],
)
def test_faults_are_named(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        get_box(tmp_path, content)


@given(st.lists(st.tuples(*[st.integers(2, 50)] * 4), min_size=1, max_size=4), st.data())
def test_spellings_agree_on_the_highest_confidence_box(tmp_path_factory, extents, data):
    path = tmp_path_factory.getbasetemp() / "property.csv"
    confidences = data.draw(st.permutations([n / 10 for n in range(len(extents))]))
    corners = [(x, y, x + w, y + h) for x, y, w, h in extents]
    for header, rows in [
        (["image", "bbox", "conf"], [["a", str([list(box) for box in corners]), str(confidences)]]),
        (
            ["xmin", "ymin", "xmax", "ymax", "confidence", "image"],
            [[*box, c, "a"] for box, c in zip(corners, confidences, strict=True)],
        ),
        (
            ["filename", "x", "y", "w", "h", "conf"],
            [["a", *box, c] for box, c in zip(extents, confidences, strict=True)],
        ),
    ]:
        assert read_boxes(write_csv(path, header, rows)) == {"a": corners[confidences.index(max(confidences))]}


@pytest.mark.parametrize("form", ["xyxy", "xywh", "cxcywh"])
@pytest.mark.parametrize("header", ["image,bbox", "image,box", "path,bbox,identity"])
@pytest.mark.parametrize("unit", [(200, 100), (1, 1)])
def test_the_images_sizes_settle_the_form_whatever_the_header(tmp_path, form, header, unit):
    random = np.random.default_rng(0)
    boxes = np.sort(random.uniform(size=(60, 2, 2)), axis=1) * unit
    start, end = boxes[:, 0], boxes[:, 1]
    numbers = np.hstack(
        {"xyxy": (start, end), "xywh": (start, end - start), "cxcywh": ((start + end) / 2, end - start)}[form]
    )
    rows = [f"{'abc'[n % 3]},{' '.join(map(str, four))}" for n, four in enumerate(numbers)]
    (tmp_path / "b.csv").write_text("\n".join([header, *rows]))
    np.testing.assert_allclose(list(read_boxes(tmp_path / "b.csv").values()), boxes[:3].reshape(3, 4))


ANIMAL, PERSON = (20, 20, 120, 80), (140, 10, 180, 90)
VOC = "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
COCO = {
    "images": [{"id": 7, "file_name": "C:\\trip\\A.PNG"}],
    "categories": [{"id": 1, "name": "person"}, {"id": 2, "name": "seal"}],
    "annotations": [
        {"image_id": 7, "category_id": n + 1, "bbox": box}
        for n, box in enumerate([[140, 10, 40, 80], [20, 20, 100, 60]])
    ],
}
DETECTIONS = [
    {"category": "2", "conf": 0.99, "bbox": [0.7, 0.1, 0.2, 0.8]},
    {"category": "1", "conf": 0.5, "bbox": [0.1, 0.2, 0.5, 0.6]},
]
FILES = {
    "coco.json": {"coco.json": json.dumps(COCO)},
    "md.json": {
        "md.json": "\ufeff"
        + json.dumps({"images": [{"file": "a.png", "detections": DETECTIONS}, {"file": "b.png", "failure": "x"}]})
    },
    "yolo": {
        "yolo/classes.txt": "person\r\nseal",
        "yolo/a.txt": "0 .8 .5 .2 .8 .99\n\n1 .35 .5 .5 .6 .5\n",
        "yolo/b.txt": "",
    },
    "voc": {"voc/a.xml": f"<annotation>{VOC.format('person', *PERSON)}{VOC.format('seal', *ANIMAL)}</annotation>"},
}


@pytest.mark.parametrize("name", FILES)
def test_detectors_files_give_the_animal_and_not_the_person(tmp_path, name):
    for path, content in FILES[name].items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(content)
    for category, expected in ((None, ANIMAL), ("person", PERSON)):
        boxes = read_boxes(tmp_path / name, box_category=category)
        assert {image: to_pixel_box(box, 200, 100) for image, box in boxes.items()} == {"a": expected}
