"""Tables, directories and images as ecologists and their tools make them."""

import struct
import sys
import zlib

import numpy as np
import openpyxl
import pandas as pd
import pyarrow
import pytest
from helpers import (
    REPOSITORY_ROOT,
    TINY_SETTINGS,
    encode_image,
    make_image,
    read_csv,
    write_csv,
    write_external_embeddings,
)
from PIL import Image, ImageCms

import tpu_training
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.matching import match_names
from tfrecords_tools.common.spreadsheets import parse_parquet
from tfrecords_tools.images.decoding import prepare_image
from tfrecords_tools.records.contact_sheet import decode_and_crop
from tfrecords_tools.records.reader import NO_BOX
from tfrecords_tools.sources.reading import read_source


def write_images(directory, *names):
    for number, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        make_image(number, number, (200, 100)).save(directory / name, "JPEG")
    return directory


def decode_pixels(content):
    return np.asarray(decode_and_crop((prepare_image(content).content, NO_BOX)), int)


@pytest.mark.parametrize("name", ["ash\\IMG 1.JPG", "photos/ash/img 1", "./Ash/IMG%201.jpg", "IMG 1.jpeg"])
def test_a_name_is_matched_however_it_is_spelt(name):
    assert match_names([name], ["ash/IMG 1.jpg", "ash/IMG 2.jpg"], "t") == {name: "ash/IMG 1.jpg"}


def test_an_ambiguous_name_is_refused_and_another_directories_is_not_taken():
    for names, targets in ((["1.jpg"], ["a/1.jpg", "b/1.jpg"]), (["a/1.jpg", "b/1.jpg"], ["1.jpg"])):
        with pytest.raises(InputError, match=r"could be a/1\.jpg or b/1\.jpg"):
            match_names(names, targets, "t")
    assert match_names(["b/1.jpg", "A.png"], ["a/1.jpg", "a.png", "A.png"], "t") == {"A.png": "A.png"}


@pytest.mark.parametrize("ids", [["1", "2", "3"], None])
def test_each_animal_in_an_image_is_an_item_with_its_own_box(tmp_path, capsys, ids):
    write_images(tmp_path, "images/pair.jpg", "images/solo.jpg")
    rows = {"image_id": [1, 1, 2], "file_name": ["pair.jpg", "pair.jpg", "solo.jpg"], "label": list("aba")}
    rows |= {"x": [0, 150, 60], "y": [0, 50, 10], "w": [50, 50, 40], "h": [50, 50, 40]} | ({"id": ids} if ids else {})
    pd.DataFrame(rows).to_csv(tmp_path / "t.csv")
    records = tpu_training.records(tmp_path / "t.csv", tmp_path / "out", boxes={"body": tmp_path / "t.csv"})
    boxes = [box for _, box in records.read_images(np.argsort(records.items["position"].to_numpy()), ["body"] * 3)]
    assert boxes == [(0, 0, 50, 50), (150, 50, 200, 100), (60, 10, 100, 50)] and records.items["digest"].nunique() == 3
    printed = capsys.readouterr().err
    assert "left, top, width, height" in printed and "Identical" not in printed
    assert Image.open(tmp_path / "out/crops-body.jpg").size == (1024, 128)


def test_every_box_of_an_unlabelled_image_can_be_an_item(tmp_path):
    boxes = write_csv(
        tmp_path / "b.csv", ["file", "xmin", "ymin", "xmax", "ymax"], [("a", 0, 0, 9, 9), ("a", 9, 9, 50, 50)]
    )
    items = read_source(write_images(tmp_path / "in", "a.jpg"), boxes={"body": boxes}, every_box=True).items
    assert [(item.id, item.boxes["body"][2]) for item in items] == [("a.jpg", 9), ("a.jpg#2", 50)]


@pytest.mark.parametrize("kind", ["frame", "xlsx", "parquet", "txt"])
def test_every_kind_of_table_gives_the_same_rows(tmp_path, kind):
    write_images(tmp_path, "images/a.jpg", "images/b.jpg", "images/c.jpg")
    frame = pd.DataFrame(
        {"path": ["a.jpg", "b.jpg", "c.jpg"], "identity": [12, None, 7], "split": ["train", "train", "test"]}
    )
    source = frame if kind == "frame" else tmp_path / f"t.{kind}"
    if kind == "xlsx":
        with pd.ExcelWriter(source) as book:
            pd.DataFrame({"Notes": ["none"]}).to_excel(book, sheet_name="About")
            frame.to_excel(book, startrow=2, sheet_name="Seals")
    elif kind == "parquet":
        frame.to_parquet(source)
    elif kind == "txt":
        source.write_text("split path identity\ntrain a.jpg 12\ntrain b.jpg\ntest c.jpg 7\n")
    items = read_source(source, images=tmp_path / "images", where={"Split": "Train"}).items
    assert [(item.id, item.label) for item in items] == [("a.jpg", "12"), ("b.jpg", "")]


def test_arrow_gets_no_reference_to_python_bytes(monkeypatch):
    """An Arrow thread that releases one during interpreter exit aborts the process."""
    expected = pd.DataFrame({"image": ["a.jpg"]})
    content = expected.to_parquet()
    pd.testing.assert_frame_equal(parse_parquet(content), expected)
    monkeypatch.setattr(pd, "read_parquet", lambda source: source)
    reference_count = sys.getrefcount(content)
    source = parse_parquet(content)
    assert sys.getrefcount(content) == reference_count
    assert isinstance(source, pyarrow.BufferReader)


def test_a_workbook_keeps_the_zeros_that_it_shows(tmp_path):
    book = openpyxl.Workbook()
    for row in (["image", "label"], ["a.jpg", 7]):
        book.active.append(row)
    book.active["B2"].number_format = "000"
    book.save(write_images(tmp_path, "a.jpg") / "t.xlsx")
    assert read_source(tmp_path / "t.xlsx").items[0].label == "007"


def test_a_table_without_labels_names_its_columns(tmp_path, capsys):
    read_source(write_csv(write_images(tmp_path, "a.jpg") / "t.csv", ["image", "seal"], [("a.jpg", "Ash")]))
    assert "only image, seal" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("directories", "level", "labels", "column"),
    [
        (["ash/2021", "ash/2022", "birch/2021"], None, ["ash", "ash", "birch"], "folder2"),
        (["2021-05-01/ash", "2021-05-01/birch", "2021-06-01/ash"], None, ["ash", "birch", "ash"], "encounter"),
        (["lynx/ash", "lynx/birch"], None, ["ash", "birch"], "folder1"),
        (["2021-05-01", "2021-06-01"], None, ["", ""], "encounter"),
        (["lynx/ash", "seal/birch"], 2, ["ash", "birch"], "folder1"),
        (["lynx/1/a", "seal/1/b"], [1, 2], ["lynx/1", "seal/1"], "folder3"),
    ],
)
def test_the_level_that_names_the_individual(tmp_path, directories, level, labels, column):
    write_images(
        tmp_path,
        *(f"{directory}/p.jpg" for directory in directories),
        f"{directories[0]}/@eaDir/p.jpg/THUMB.jpg",
        "$RECYCLE.BIN/x.jpg",
    )
    source = read_source(tmp_path, label_level=level)
    assert [item.label for item in source.items] == labels and all(source.columns[column])
    if level:
        with pytest.raises(InputError, match="--label-level"):
            read_source(tmp_path)


def test_raw_files_without_a_jpeg_counterpart_are_named(tmp_path, capsys):
    read_source(write_images(tmp_path, "ash/1.JPG", "ash/1.NEF", "birch/2.cr2"))
    printed = capsys.readouterr().err
    assert "1 RAW" in printed and "birch/2.cr2" in printed and "NEF" not in printed


def test_placeholders_are_no_individual_and_equivalent_spellings_are_one(tmp_path):
    random = np.random.default_rng(0)
    gallery = write_external_embeddings(
        tmp_path / "g", np.eye(5) + 0.05 * random.random((5, 5)), ["Zoe\u0301", "Old  Tom", "UNKNOWN", "new_whale", ""]
    )
    query = write_external_embeddings(
        tmp_path / "q", np.eye(5)[:4], ["Zoé", "Old\u00a0Tom", "unknown", "new_individual"]
    )
    named, ranked = (
        tpu_training.identify(query, gallery, tmp_path / "a.csv", 0.5),
        tpu_training.search(query, gallery, tmp_path / "b.csv"),
    )
    assert (named.score, ranked.scores["none"]) == (1, 1) and "3 gallery images have no label" in repr(named)
    assert {name for names in named.predictions for name in names} == {"Zoe\u0301", "Old  Tom", "new_individual"}


def test_the_humpback_layout_is_scored(tmp_path):
    submission = write_csv(tmp_path / "a.csv", ["Image", "Id"], [(f"p{n}.jpg", "w_one new_whale") for n in range(2)])
    solution = write_csv(tmp_path / "b.csv", ["Image", "Id"], [("test\\P0.JPG", "w_one"), ("p1.jpg", "new_whale")])
    assert tpu_training.score(submission, solution).value == 0.75


def test_training_leaves_placeholders_out_and_embed_reads_as_records_does(run, records, photos, tmp_path):
    header, *rows = read_csv(photos / "train.csv")
    table = write_csv(
        tmp_path / "t.csv", header, [[row[0], row[1].replace("class0", "new_whale"), *row[2:]] for row in rows]
    )
    made = tpu_training.records(table, tmp_path / "records", images=photos / "images")
    estimate = tpu_training.train(made, tmp_path / "run", dry_run=True, **TINY_SETTINGS)
    assert (estimate.classes, estimate.images + estimate.validation_images) == (5, 50)
    options = {"images": photos / "images", "boxes": {"fin": photos / "fin.csv"}, "where": {"species": "species1"}}
    loose = tpu_training.embed(run, table, out=tmp_path / "a", **options)
    np.testing.assert_allclose(
        loose.vectors, tpu_training.embed(run, records, out=tmp_path / "b", crop="fin").vectors[1::2], atol=1e-5
    )


def test_a_phones_heic_is_upright_and_dated(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.HEIC").write_bytes((REPOSITORY_ROOT / "tests/red-over-blue.heic").read_bytes())
    assert tpu_training.records(tmp_path / "in", tmp_path / "out").items["column/exif_time"][0] == "2024-02-01 10:20:30"
    pixels = decode_pixels((tmp_path / "in/a.HEIC").read_bytes())
    assert pixels.shape == (64, 48, 3) and (pixels[5, 20].argmax(), pixels[-5, 20].argmax()) == (0, 2)


def test_a_colour_profile_is_applied_and_srgb_is_left_alone():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_as_blue = srgb.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")
    plain, odd = (
        encode_image(Image.new("RGB", (9, 9), (200, 40, 10)), icc_profile=each) for each in (srgb, red_as_blue)
    )
    assert prepare_image(plain).content == plain and np.abs(decode_pixels(odd) - (10, 40, 200)).max() < 5


def encode_16_bit_png(values):
    def encode_chunk(name, content):
        return struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))

    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2, 0, 0, 0)
    lines = b"".join(b"\0" + line.astype(">u2").tobytes() for line in values)
    return (
        b"\x89PNG\r\n\x1a\n"
        + encode_chunk(b"IHDR", header)
        + encode_chunk(b"IDAT", zlib.compress(lines))
        + encode_chunk(b"IEND", b"")
    )


@pytest.mark.parametrize("bits", [12, 14, 16])
def test_deep_data_keeps_its_contrast(bits):
    original = np.asarray(make_image(1, 1), int)
    values = np.rint(original / 255 * (2**bits - 1)).astype(np.uint16)
    assert np.abs(decode_pixels(encode_16_bit_png(values)) - original).max() <= 1
    assert np.abs(decode_pixels(encode_image(Image.fromarray(values[..., 0]), "TIFF")) - original[..., :1]).max() <= 1
    thermal = np.full((40, 60), 2**bits - 400, np.uint16)
    thermal[10:30] += 120
    assert np.ptp(decode_pixels(encode_image(Image.fromarray(thermal), "TIFF"))) == 255
