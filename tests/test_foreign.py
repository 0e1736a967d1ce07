import numpy as np
import pytest
from helpers import TINY_SETTINGS, encode_image, make_image, write_csv

import tpu_training
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.records.reader import NO_BOX

pytestmark = pytest.mark.engine


def write(directory, features_of, count=24):
    """With TensorFlow's own writer, in two files."""
    import tensorflow as tf

    def make_feature(value):
        if isinstance(value, bytes):
            return tf.train.Feature(bytes_list=tf.train.BytesList(value=[value]))
        return tf.train.Feature(int64_list=tf.train.Int64List(value=value))

    for part in range(2):
        with tf.io.TFRecordWriter(str(directory / f"train-{part}.tfrec")) as writer:
            for n in range(part, count, 2):
                features = {
                    name: make_feature(value)
                    for name, value in features_of(n, encode_image(make_image(n % 3, n))).items()
                }
                writer.write(tf.train.Example(features=tf.train.Features(feature=features)).SerializeToString())
    return str(directory / "train-*.tfrec")


def write_happywhale_records(n, image):
    return {
        "image_name": b"%d.jpg" % n,
        "image": image,
        "target": [n % 3],
        "detic_box": [2, 3, 400, 30] if n else [-1] * 4,
    }


@pytest.mark.slow
@pytest.mark.jax_too
def test_training_straight_from_happywhale_records(tmp_path):
    run = tpu_training.train(
        write(tmp_path, write_happywhale_records), tmp_path / "run", **TINY_SETTINGS, crops={"detic": 1}
    )
    records = tpu_training.records(tmp_path / "train-*.tfrec", tmp_path / "index")
    assert [box for _, box in records.read_images(np.arange(2), ["detic"] * 2)] == [NO_BOX, (2, 3, 400, 30)]
    embedded = tpu_training.embed(run, records, out=tmp_path / "vectors")
    assert dict(zip(embedded.ids, embedded.labels, strict=True)) == {f"{n}.jpg": str(n % 3) for n in range(24)}
    assert embedded.held_out.any()


@pytest.mark.parametrize(
    ("features_of", "names", "first_id"),
    [
        (lambda n, image: {"image": image, "target": [n % 3]}, None, "train-0.tfrec:0"),
        (
            lambda n, image: {"image/encoded": image, "image/id": b"%04x" % n, "image/class/label": [n % 3]},
            None,
            "0000",
        ),
        (
            lambda n, image: {"jpg": image, "key": [n], "who": b"%d" % (n % 3)},
            {"image": "jpg", "id": "key", "label": "who"},
            "0",
        ),
    ],
)
def test_feature_names(tmp_path, features_of, names, first_id):
    records = tpu_training.records(write(tmp_path, features_of), tmp_path / "index", features=names)
    assert (len(records), records.items["id"][0], records.manifest.labels) == (24, first_id, ["0", "1", "2"])


def test_a_cut_file_is_named(tmp_path):
    pattern = write(tmp_path, write_happywhale_records)
    (tmp_path / "train-1.tfrec").write_bytes((tmp_path / "train-1.tfrec").read_bytes()[:-9])
    with pytest.raises(InputError, match=r"train-1\.tfrec is damaged"):
        tpu_training.records(pattern, tmp_path / "index")


def test_a_truncated_image_inside_is_named_before_training(tmp_path):
    pattern = write(tmp_path, lambda n, image: write_happywhale_records(n, image[:-150] if n == 5 else image))
    with pytest.raises(InputError, match=r"5\.jpg"):
        tpu_training.records(pattern, tmp_path / "index")


def test_a_flaw_that_only_tensorflow_minds_is_mended(tmp_path):
    from test_images import load_pixels

    sound = encode_image(make_image(0, 0), "PNG")
    pattern = write(tmp_path, lambda n, _: write_happywhale_records(n, sound[:-1] + b"!" if n else sound), 2)
    np.testing.assert_array_equal(*load_pixels(tpu_training.records(pattern, tmp_path / "index"), 32).values())


def test_labels_come_from_a_table_and_a_negative_code_is_none(tmp_path):
    pattern = write(tmp_path, lambda n, image: write_happywhale_records(n, image) | {"target": [n - 1]}, 4)
    assert sorted(tpu_training.records(pattern, tmp_path / "index").items["label"]) == ["", "0", "1", "2"]
    table = write_csv(
        tmp_path / "t.csv", ["image", "species", "individual_id"], [(n, "orca", f"w{n}") for n in (1, 2, 3)]
    )
    items = tpu_training.records(pattern, tmp_path / "index", labels=table).items.sort_values("id")
    assert items["label"].tolist() == ["", "w1", "w2", "w3"] and items["column/species"].tolist() == ["", *["orca"] * 3]
