"""Tables and directories as other tools export them: where the images are, and what is no label."""

import json

import openpyxl
import pytest
from helpers import make_image, write_csv

from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.outputs import lock_output_directory
from tfrecords_tools.sources.reading import read_source


def write_images(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        make_image(0, 0).save(directory / name, "JPEG")


def write_workbook(path, rows, merged_ranges=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for each in merged_ranges:
        book.active.merge_cells(each)
    book.save(path)
    return path


def get_labels(source):
    return [item.label for item in source.items]


@pytest.mark.parametrize(
    ("header", "options"),
    [
        (["Encounter.mediaAsset0", "Encounter.mediaAsset1", "MarkedIndividual.individualID"], {}),
        (
            ["Encounter.mediaAsset0", "Encounter.mediaAsset1", "Who"],
            {"id_column": "Encounter.mediaAsset0", "label_column": "who"},
        ),
        (["Photo 1", "Photo 2", "Individual"], {}),
        (["image", "image2", "label"], {}),
    ],
)
def test_each_image_column_of_a_row_is_read_as_one_encounter(tmp_path, header, options):
    write_images(tmp_path, "a.jpg", "b.jpg", "c.jpg")
    table = write_workbook(tmp_path / "t.xlsx", [header, ["a.jpg", "b.jpg", "ash"], ["c.jpg", None, "elm"]])
    source = read_source(table, **options)
    assert [item.id for item in source.items] == ["a.jpg", "b.jpg", "c.jpg"]
    assert get_labels(source) == ["ash", "ash", "elm"] and source.columns["encounter"] == ["a.jpg", "a.jpg", "c.jpg"]


def test_a_cell_may_list_several_images(tmp_path):
    write_images(tmp_path, "a, left.jpg", "b.JPG", "c.jpg")
    rows = [(1, "a, left.jpg; b.JPG", "ash", ""), (2, "c.jpg", "elm", "e1")]
    table = write_csv(tmp_path / "t.csv", ["id", "photo", "label", "eventID"], rows)
    assert read_source(table).columns["eventid"] == ["a, left.jpg", "a, left.jpg", "e1"]
    assert [item.id for item in read_source(table).items] == ["a, left.jpg", "b.JPG", "c.jpg"]


@pytest.mark.parametrize("columns", [("File", "RelativePath"), ("FileName", "Directory"), ("filename", "path")])
def test_a_directory_column_distinguishes_equal_file_names(tmp_path, columns):
    write_images(tmp_path, "A/2023/1.JPG", "B/2023/1.JPG")
    rows = [("1.JPG", "A\\2023", "ash"), ("1.JPG", "B\\2023", "elm")]
    source = read_source(write_csv(tmp_path / "t.csv", [*columns, "Individual"], rows))
    assert [(item.id, item.path) for item in source.items] == [
        (name, str(tmp_path / name)) for name in ("A/2023/1.JPG", "B/2023/1.JPG")
    ]


@pytest.mark.parametrize("options", [{}, {"id_column": "filePath", "label_column": "individualID"}])
def test_camtrap_dp_paths_outrank_file_names(tmp_path, options):
    write_images(tmp_path, "d0/1.JPG", "d1/1.JPG")
    header = ["individualID", "bboxX", "bboxY", "bboxWidth", "bboxHeight", "filePath", "fileName"]
    table = write_csv(
        tmp_path / "t.csv", header, [("fox", 0.25, 0.25, 0.5, 0.25, f"d{n}/1.JPG", "1.JPG") for n in (0, 1)]
    )
    source = read_source(table, boxes={"body": table}, **options)
    assert [item.id for item in source.items] == ["d0/1.JPG", "d1/1.JPG"]
    assert [item.boxes["body"] for item in source.items] == [(0.25, 0.25, 0.75, 0.5)] * 2


def test_a_space_separated_list_names_its_columns(tmp_path, caplog):
    write_images(tmp_path, "img/a.jpg")
    (tmp_path / "list.txt").write_text("1\nimage_name item_id status\nimg/a.jpg      id_1 train\n")
    assert get_labels(read_source(tmp_path / "list.txt")) == [""] and "item_id, status. If one" in caplog.text
    assert get_labels(read_source(tmp_path / "list.txt", label_column="item_id")) == ["id_1"]


def test_only_an_unquoted_na_among_quoted_text_is_missing(tmp_path, caplog):
    write_images(tmp_path, "a.jpg", "b.jpg")
    (tmp_path / "r.csv").write_text(
        '"","Individual","note","FileName"\n"1",NA,"x\n,NA,y","a.jpg"\n"2","NA",NA,"b.jpg"\n'
    )
    source = read_source(tmp_path / "r.csv")
    assert get_labels(source) == ["", "NA"] and source.columns["note"] == ["x\n,NA,y", ""]
    assert "have the label 'NA'" in caplog.text


@pytest.mark.parametrize("name", ["Unidentified_individuals", "unassigned", "No ID", "____", "Unknown animal", "-1"])
def test_a_placeholder_directory_is_no_class(tmp_path, name):
    write_images(tmp_path, "unknown 7/a.jpg", f"{name}/b.jpg")
    assert sorted(get_labels(read_source(tmp_path))) == ["", "unknown 7"]


@pytest.mark.parametrize(
    ("names", "has_labels"),
    [
        (["bounding_box_train", "bounding_box_test", "query", "gt_bbox"], False),
        (["image_train", "image_query"], False),
        (["Training", "val"], False),
        (["train", "bus", "car"], True),
    ],
)
def test_split_directories_are_no_classes(tmp_path, names, has_labels):
    write_images(tmp_path, *(f"{name}/a.jpg" for name in names))
    assert all(get_labels(read_source(tmp_path))) == has_labels == any(get_labels(read_source(tmp_path)))


def test_merged_cells_fill_their_rows_and_error_cells_are_empty(tmp_path):
    write_images(tmp_path, "a.jpg", "b.jpg", "c.jpg")
    rows = [["Survey"], ["Photo", "Individual", "Site"], ["a.jpg", "ash", "bay"], ["b.jpg"], ["c.jpg", "#N/A"]]
    source = read_source(write_workbook(tmp_path / "t.xlsx", rows, ["A1:C1", "B3:B4", "C3:C5"]))
    assert get_labels(source) == ["ash", "ash", ""] and source.columns["site"] == ["bay"] * 3


@pytest.mark.parametrize("value", [[{"rectanglelabels": ["ash"], "x": 1}], {"choices": ["ash"]}, ["ash"]])
def test_json_is_no_label(tmp_path, value):
    write_images(tmp_path, "a.jpg")
    with pytest.raises(InputError, match="row 2: the label column label holds JSON"):
        read_source(write_csv(tmp_path / "t.csv", ["image", "label"], [("a.jpg", json.dumps(value))]))


def test_an_output_named_like_the_table_is_not_its_image_directory(tmp_path):
    write_images(tmp_path, "images/a.jpg")
    with lock_output_directory(tmp_path / "all", "embeddings"):
        (item,) = read_source(write_csv(tmp_path / "all.csv", ["image", "label"], [("a.jpg", "ash")])).items
    assert item.path == str(tmp_path / "images/a.jpg")


def test_unknown_column_names_are_refused_with_the_options_that_name_them(tmp_path):
    with pytest.raises(InputError, match=r"first line is 'frame,who'.*--id-column"):
        read_source(write_csv(tmp_path / "t.csv", ["frame", "who"], [("a.jpg", "ash")]))
