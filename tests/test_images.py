import contextlib
import io
import struct
import subprocess
import zlib

import numpy as np
import pytest
from helpers import build_cli_command, encode_image, make_image, make_tensorflow_decoder, read_csv
from PIL import Image

import tpu_training
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.images.decoding import prepare_image
from tfrecords_tools.sources.file_dataset import open_images
from tpu_training.config import Augment, TrainConfig
from tpu_training.data import image_loader
from tpu_training.data.image_loader import ImageLoader
from tpu_training.data.loader import RANDOM_VALUES_PER_IMAGE, TrainingRequest
from tpu_training.data.pixels import crop_and_resize
from tpu_training.data.training_images import TrainingImageLoader
from tpu_training.data.warp import augment_images
from tpu_training.models.preprocessing import Preprocessing
from tpu_training.training.image_inputs import ImageInputs

SIDE = 64
COLOUR = make_image(1, 1, (SIDE, SIDE))
GREY = COLOUR.convert("L")
TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_90",
    7: "TRANSVERSE",
    8: "ROTATE_270",
}


def encode_rotated(image, orientation, format="JPEG"):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"quality": 98} if format == "JPEG" else {}
    return encode_image(image.transpose(Image.Transpose[TURNS[orientation]]), format, exif=exif, **options)


def make_edge_case_images():
    """Each file's content, and what a viewer shows."""
    clear, on_white = COLOUR.convert("RGBA"), COLOUR.copy()
    clear.paste((0, 0, 0, 0), (0, 0, 32, SIDE))
    on_white.paste("white", (0, 0, 32, SIDE))
    one_bit, palette = GREY.point(lambda value: 255 * (value > 128)).convert("1"), COLOUR.quantize(64)
    deep = Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)
    return {
        **{f"exif{n}": (encode_rotated(COLOUR, n), COLOUR) for n in TURNS},
        "exif-png": (encode_rotated(COLOUR, 6, "PNG"), COLOUR),
        "exif-tiff": (encode_rotated(COLOUR, 6, "TIFF"), COLOUR),
        "cmyk": (encode_image(COLOUR.convert("CMYK"), quality=98), COLOUR),
        "grey": (encode_image(GREY, quality=98), GREY),
        "progressive": (encode_image(COLOUR, progressive=True, quality=98), COLOUR),
        "one-bit": (encode_image(one_bit, "PNG"), one_bit),
        "sixteen-bit": (encode_image(deep, "PNG"), GREY),
        "sixteen-bit-tiff": (encode_image(deep, "TIFF"), GREY),
        "palette": (encode_image(palette, "PNG"), palette),
        "alpha": (encode_image(clear, "PNG"), on_white),
        "webp": (encode_image(COLOUR, "WEBP", lossless=True), COLOUR),
        **{format.lower(): (encode_image(COLOUR, format), COLOUR) for format in ("PNG", "BMP", "TIFF")},
    }


def load_pixels(images, size, crop="whole"):
    count = len(images.items)
    (batch,) = ImageLoader(images, Preprocessing.from_size(size), crop).iter_batches([np.arange(count)], count)
    return dict(zip(images.items["id"], batch, strict=True))


def compute_difference(actual, image):
    return np.abs(np.asarray(actual, float) - np.asarray(image.convert("RGB"), float)).mean()


def test_every_kind_of_image_is_what_a_viewer_shows_from_directory_and_records(tmp_path):
    cases = make_edge_case_images()
    (tmp_path / "in").mkdir()
    for name, (content, _) in cases.items():
        (tmp_path / "in" / f"{name}.jpg").write_bytes(content)
    from_records = load_pixels(tpu_training.records(tmp_path / "in", tmp_path / "out"), SIDE)
    from_directory = load_pixels(open_images(tmp_path / "in"), SIDE)
    for name, (_, shown) in cases.items():
        assert compute_difference(from_records[f"{name}.jpg"], shown) < 2.5, name
        np.testing.assert_array_equal(from_records[f"{name}.jpg"], from_directory[f"{name}.jpg"])


def test_an_ordinary_jpeg_is_copied_byte_for_byte():
    assert prepare_image(encode_image(COLOUR), max_side=SIDE).content == encode_image(COLOUR)


@pytest.mark.parametrize("max_side", [None, 100])
def test_boxes_refer_to_the_upright_image(tmp_path, max_side):
    upright, box = make_image(2, 2, (800, 400)), (480, 40, 780, 300)
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.jpg").write_bytes(encode_rotated(upright, 6))
    (tmp_path / "b.csv").write_text(f"image,box\na,{' '.join(map(str, box))}")
    records = tpu_training.records(
        tmp_path / "in", tmp_path / "out", boxes={"fin": tmp_path / "b.csv"}, max_side=max_side
    )
    assert compute_difference(load_pixels(records, 32, "fin")["a.jpg"], upright.crop(box).resize((32, 32))) < 2.5


def test_a_small_crop_keeps_its_detail_under_max_side():
    stripes = Image.fromarray(np.tile(np.array([0, 0, 255, 255], np.uint8), (1000, 500)))
    result = prepare_image(encode_image(stripes, quality=98), {"fin": (100, 100, 164, 148)}, max_side=100)
    assert Image.open(io.BytesIO(result.content)).size == (100, 50)
    assert (
        compute_difference(
            Image.open(io.BytesIO(result.crops["fin"])).convert("RGB"), stripes.crop((100, 100, 164, 148))
        )
        < 4
    )


def test_augmentation_turned_off_changes_nothing_but_the_flip(records):
    def load_training_batch(flip):
        settings = Augment(flip=flip, min_area=1, stretch=1, rotation_degrees=0, shear=0, colour=0)
        loader = TrainingImageLoader(records, Preprocessing.from_size(32), TrainConfig(augment=settings))
        request = TrainingRequest(np.arange(60), np.random.default_rng(0).random((60, RANDOM_VALUES_PER_IMAGE)))
        return next(loader.iter_training_batches([request], 60))

    plain = np.array(list(load_pixels(records, 32).values()))
    pairs = list(zip(augment_images(np, load_training_batch(flip=True)), plain, strict=True))
    is_flipped = [np.array_equal(image, expected[:, ::-1]) for image, expected in pairs]
    assert [np.array_equal(image, expected) for image, expected in pairs] == [not each for each in is_flipped]
    assert 15 < sum(is_flipped) < 45
    np.testing.assert_array_equal(augment_images(np, load_training_batch(flip=False)), plain)


def test_crop_sources_are_drawn_by_their_shares(records):
    config = TrainConfig(crops={"fin": 0.7, "body": 0.3, "whole": 0})
    crops = TrainingImageLoader(records, Preprocessing.from_size(32), config).select_crop_sources(
        np.random.default_rng(0).random(5000)
    )
    assert crops.count("fin") / 5000 == pytest.approx(0.7, abs=0.02) and "whole" not in crops
    assert ImageInputs(records, config).make_loader(0).crop == "fin"


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "BMP", "TIFF"])
def test_a_truncated_file_is_detected(format):
    content = encode_image(COLOUR, format)
    with pytest.raises(InputError):
        prepare_image(content[: len(content) * 3 // 4])


def test_whatever_passes_the_check_decodes_in_training():
    random, preprocessing, passed = np.random.default_rng(0), Preprocessing.from_size(16), 0
    decode_with_tensorflow = make_tensorflow_decoder(preprocessing)
    for original in (encode_image(COLOUR), encode_image(GREY), encode_image(COLOUR, "PNG")):
        for attempt in range(400):
            content = bytearray(original[: len(original) - attempt] if attempt < 8 else original)
            if attempt >= 8:
                content[random.integers(len(content))] = 255
            with contextlib.suppress(InputError):
                prepared = prepare_image(bytes(content)).content
                assert crop_and_resize(prepared, (0, 0, 0, 0), preprocessing).shape == (16, 16, 3)
                assert decode_with_tensorflow(prepared, (0, 0, 0, 0)).shape == (16, 16, 3)
                passed += 1
    assert passed > 200


def test_a_huge_image_is_refused_under_a_memory_cap(tmp_path):
    content = bytearray(encode_image(GREY, "PNG"))
    content[16:24] = struct.pack(">II", 30_000, 30_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "in").mkdir()
    (tmp_path / "in/bomb.png").write_bytes(content)
    result = subprocess.run(
        [
            "bash",
            "-c",
            'ulimit -d 1000000 && exec "$@"',
            "-",
            *build_cli_command("records", tmp_path / "in", "--out", tmp_path / "out"),
        ],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and "bomb.png: over the limit of 110,000,000 pixels" in result.stderr
    assert len(read_csv(tmp_path / "out/bad-images.csv")) == 2


def test_batches_are_the_same_however_a_request_is_cut_up(records, monkeypatch):
    random = np.random.default_rng(0)
    rows, uniform_samples = random.integers(60, size=24), random.random((24, RANDOM_VALUES_PER_IMAGE))
    loader = TrainingImageLoader(records, Preprocessing.from_size(16), TrainConfig(crops={"fin": 0.5, "whole": 0.5}))

    def load_augmented(request_count):
        requests = map(TrainingRequest, np.split(rows, request_count), np.split(uniform_samples, request_count))
        return [augment_images(np, batch) for batch in loader.iter_training_batches(requests, 4)]

    expected = load_augmented(2)
    monkeypatch.setattr(image_loader, "IMAGES_PER_TASK", 3)
    assert len(expected) == 6
    np.testing.assert_array_equal(load_augmented(6), expected)


def test_damage_within_a_batch_is_raised_before_any_short_batch(photos, tmp_path):
    records = tpu_training.records(photos / "train.csv", tmp_path)
    (shard,) = tmp_path.glob("*.tfrecord")
    content = bytearray(shard.read_bytes())
    content[records.items["offset"][6] + 100] ^= 1
    shard.write_bytes(content)
    batches = ImageLoader(records, Preprocessing.from_size(16)).iter_batches([np.arange(8)], 4)
    assert len(next(batches)) == 4
    with pytest.raises(InputError, match=f"damaged at image '{records.items['id'][6]}'"):
        next(batches)
