import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    encode_image,
    make_image,
    read_csv,
    simulate_full_disk_after,
    write_csv,
    write_external_embeddings,
    write_image_dataset,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import tpu_training
from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.outputs import lock_output_directory
from tfrecords_tools.records import writer
from tfrecords_tools.records.reader import NO_BOX, Records
from tpu_training.data.samplers import iter_epoch_requests, sample_shuffled_epoch

AWKWARD = ["000123456789", "12345e678901", "81e3104049863b72", "NA", "1.50", "Zürich", "16777217", "None", "=1+1"]


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(writer, "IMAGES_PER_SHARD", 16)


def read_contents(records):
    images = records.read_images(np.arange(len(records)), ["whole"] * len(records))
    return {
        id_: (label, image)
        for id_, label, (image, _) in zip(records.items["id"], records.items["label"], images, strict=True)
    }


def shard_versions(directory):
    return {path.name: path.stat().st_mtime_ns for path in directory.glob("*.tfrecord")}


names = st.sampled_from(AWKWARD) | st.text("abZ09é,;\"'-_", min_size=1, max_size=8)


@settings(max_examples=15)
@given(st.dictionaries(names, names | st.just("two words"), min_size=1, max_size=8))
def test_ids_labels_and_images_come_back_as_they_went_in(tmp_path_factory, labels):
    directory = tmp_path_factory.mktemp("round-trip")
    expected = {id_: (label, encode_image(make_image(0, seed))) for seed, (id_, label) in enumerate(labels.items())}
    for id_, (_, image) in expected.items():
        (directory / f"{id_}.jpg").write_bytes(image)
    tpu_training.records(write_csv(directory / "t.csv", ["id", "label"], labels.items()), directory / "out")
    assert read_contents(Records.open(directory / "out")) == expected


@pytest.mark.engine
def test_tensorflow_reads_the_shards(records):
    import tensorflow as tf

    files = [os.path.join(records.path, shard["file"]) for shard in records.manifest.shards]
    parsed = [tf.train.Example.FromString(record.numpy()).features.feature for record in tf.data.TFRecordDataset(files)]
    actual = {
        each["id"].bytes_list.value[0].decode(): (
            each["label"].bytes_list.value[0].decode(),
            each["image"].bytes_list.value[0],
        )
        for each in parsed
    }
    assert actual == read_contents(records)
    assert list(parsed[0]["box/body"].int64_list.value) == [2, 2, 46, 38]


def test_order_is_shuffled_and_does_not_depend_on_the_table(photos, tmp_path, small_shards):
    header, *rows = read_csv(photos / "train.csv")
    forward = tpu_training.records(photos / "train.csv", tmp_path / "a")
    backward = tpu_training.records(
        write_csv(tmp_path / "t.csv", header, rows[::-1]), tmp_path / "b", images=photos / "images"
    )
    assert forward.items["id"].tolist() == backward.items["id"].tolist() != sorted(forward.items["id"])
    assert forward.fingerprint == backward.fingerprint and len(forward.manifest.shards) == 4


def test_images_without_a_box_are_whole_and_counted(records):
    boxes = [box for _, box in records.read_images(np.arange(60), ["fin"] * 60)]
    assert boxes.count(NO_BOX) == 6 and boxes.count((4, 4, 24, 20)) == 54
    assert "fin: 6 images have no box" in repr(records)


def test_bad_images_are_all_listed_and_finished_work_is_kept(tmp_path, small_shards):
    source, out = write_image_dataset(tmp_path / "in"), tmp_path / "out"
    good = (source / "images/0001.jpg").read_bytes()
    (source / "images/0001.jpg").write_bytes(good[:-200])
    (source / "images/0002.jpg").write_bytes(b"")
    (source / "images/0003.jpg").unlink()
    with pytest.raises(
        InputError, match=r"(?s)0001.jpg \(row 3\): damaged.*0002.jpg \(row 4\).*empty.*0003.jpg.*no such"
    ):
        tpu_training.records(source / "train.csv", out)
    assert not (out / "manifest.json").exists()
    before = shard_versions(out)
    skipping = tpu_training.records(source / "train.csv", out, skip_bad=True)
    assert len(skipping) == 57 and len(skipping.manifest.skipped) == 3 and shard_versions(out) == before
    (source / "images/0001.jpg").write_bytes(good)
    assert len(tpu_training.records(source / "train.csv", out, skip_bad=True)) == 58
    assert len(shard_versions(out).items() & before.items()) == 3 and len(shard_versions(out)) == 4


def test_identical_images_under_two_labels_are_reported(tmp_path, capsys):
    source = write_image_dataset(tmp_path / "in", 12)
    shutil.copy(source / "images/0000.jpg", source / "images/0001.jpg")
    tpu_training.records(source / "train.csv", tmp_path / "out")
    message = capsys.readouterr().err
    assert "0000.jpg (class0)" in message and "0001.jpg (class1)" in message


@pytest.mark.parametrize("fault", ["cut", "altered", "missing"])
def test_a_damaged_shard_is_named_and_rebuilt(photos, tmp_path, fault):
    expected = read_contents(tpu_training.records(photos / "train.csv", tmp_path))
    (shard,) = tmp_path.glob("*.tfrecord")
    content = shard.read_bytes()
    shard.unlink()
    if fault != "missing":
        shard.write_bytes(content[:-1] if fault == "cut" else content[:500] + bytes([content[500] ^ 1]) + content[501:])
    with pytest.raises(InputError, match=shard.name):
        read_contents(Records.open(tmp_path))
    assert read_contents(tpu_training.records(photos / "train.csv", tmp_path)) == expected


@pytest.mark.parametrize("writes_that_fit", range(5))
def test_a_full_disk_leaves_earlier_records_whole(photos, tmp_path, monkeypatch, writes_that_fit):
    expected = read_contents(tpu_training.records(photos / "train.csv", tmp_path))
    simulate_full_disk_after(writes_that_fit, monkeypatch)
    with pytest.raises(OSError, match="No space"):
        tpu_training.records(photos / "train.csv", tmp_path, max_side=16)
    assert read_contents(Records.open(tmp_path)) == expected and not list(tmp_path.glob(".*.partial"))


def test_only_marked_output_directories_are_written_to(photos, tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(InputError, match="did not make"):
        tpu_training.records(photos / "train.csv", tmp_path)
    assert os.listdir(tmp_path) == ["thesis.txt"]
    with lock_output_directory(tmp_path / "busy", "records"), pytest.raises(InputError, match="another job"):
        tpu_training.records(photos / "train.csv", tmp_path / "busy")
    with pytest.raises(InputError, match="holds records output"), lock_output_directory(tmp_path / "busy", "run"):
        pass


def test_in_a_bucket_the_older_writer_gives_way():
    with (
        lock_output_directory("memory://bucket/out", "run") as older,
        lock_output_directory("memory://bucket/out", "run") as newer,
    ):
        newer()
        with pytest.raises(InputError, match="taken over"):
            older()


def test_a_newer_format_is_refused(records, tmp_path):
    storage.write_json(tmp_path / "manifest.json", {**records.manifest.to_dict(), "format_version": 99})
    with pytest.raises(InputError, match="Upgrade"):
        Records.open(tmp_path)


@pytest.mark.slow
def test_beam_writes_the_same_shards(photos, tmp_path, small_shards):
    pytest.importorskip("apache_beam")
    options = {"boxes": {"fin": photos / "fin.csv"}, "max_side": 24}
    tpu_training.records(photos / "train.csv", tmp_path / "here", **options)
    # The plain DirectRunner may download a binary; this one stays in the process.
    tpu_training.records(photos / "train.csv", tmp_path / "beam", beam=["--runner=FnApiRunner"], **options)
    here, on_beam = (json.loads((tmp_path / name / "manifest.json").read_text()) for name in ("here", "beam"))
    assert here == on_beam and not list((tmp_path / "beam").glob("*.plan"))


@pytest.mark.slow
@pytest.mark.engine
def test_a_tfds_source(tmp_path, monkeypatch):
    tfds = pytest.importorskip("tensorflow_datasets")
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))

    class DrawnPets(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(names=["cat", "dog"])}
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, _):
            return {"train": self._generate_examples(5), "test": self._generate_examples(2)}

        def _generate_examples(self, count):
            return ((n, {"image": np.asarray(make_image(n % 2, n)), "label": n % 2}) for n in range(count))

    assert sorted(tpu_training.records("tfds:drawn_pets", tmp_path / "a").items["label"]) == ["cat"] * 3 + ["dog"] * 2
    assert len(tpu_training.records("tfds:drawn_pets@test", tmp_path / "b")) == 2


@pytest.fixture
def in_a_bucket(tmp_path):
    directory = write_image_dataset(tmp_path, 600)
    return tpu_training.records(directory / "train.csv", f"memory://{tmp_path.name}/records")


@pytest.mark.parametrize("first_step", [0, 5])
def test_a_bucket_gives_an_epochs_images_in_few_requests(in_a_bucket, monkeypatch, first_step):
    order, _ = sample_shuffled_epoch(np.flatnonzero(np.arange(600) % 33), 12, 0, 0)
    windows = [
        (each.rows, ["whole"] * len(each.rows)) for each in iter_epoch_requests(order, first_step, slice(12), 0, 0)
    ]
    expected = [list(in_a_bucket.read_images(*window)) for window in windows]
    read, requests = storage.read_ranges, []
    monkeypatch.setattr(storage, "read_ranges", lambda spans: requests.extend(spans) or read(spans))
    assert [list(images) for images in in_a_bucket.stream_windows(windows)] == expected
    assert sum(map(len, expected)) / len(requests) > 6


def test_local_copies_of_remote_files_do_not_pile_up(tmp_path):
    part = write_external_embeddings(tmp_path, np.eye(20))
    for number in range(3):
        part = tpu_training.concat(part, out=f"memory://{tmp_path.name}/{number}")
    assert (part.vectors == np.eye(20)).all() and not any(
        map(os.path.isfile, Path(storage.get_temporary_directory()).iterdir())
    )


def test_dataflow_is_refused_local_files(photos, tmp_path):
    pytest.importorskip("apache_beam")
    with pytest.raises(InputError, match="cannot reach"):
        tpu_training.records(photos / "train.csv", tmp_path, beam=["--runner=DataflowRunner"])
