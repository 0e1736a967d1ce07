"""No command destroys work, and none gives a stale result."""

import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    TINY_SETTINGS,
    encode_image,
    make_image,
    read_csv,
    write_csv,
    write_external_embeddings,
    write_image_dataset,
)

import tpu_training
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.images import decoding
from tpu_training.formats import checkpoints, embeddings_writer
from tpu_training.formats.items import Items
from tpu_training.formats.manifests import TrainingData

VECTORS = np.random.default_rng(0).normal(size=(60, 8))


@pytest.fixture
def known(tmp_path):
    return write_external_embeddings(tmp_path / "known", VECTORS, np.arange(60) % 6)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: tpu_training.search("known", "known", "train.csv"),
        lambda: tpu_training.search("known", "known", "solution.csv"),
        lambda: tpu_training.search("known", "known", "names.csv"),
        lambda: tpu_training.search("known", "known", "link.csv"),
        lambda: tpu_training.identify("known", "known", "known/vectors.npy", 0.5),
        lambda: tpu_training.identify("known", "known", "truth.csv", 0.5),
        lambda: tpu_training.identify("known", "known", "x.csv", 0.5, confident="./x.csv"),
        lambda: tpu_training.identify("known", "known", "x.csv", 0.5, confident="train.csv"),
        lambda: tpu_training.balance("names.csv", "names.csv"),
        lambda: tpu_training.concat("joined", "known", out="joined"),
        lambda: tpu_training.concat(tpu_training.Embeddings.open("joined"), out="joined/"),
        lambda: tpu_training.records("records/*.tfrecord", "records"),
        lambda: tpu_training.report(Path(__file__).parent / "stored/v1/run", "train.csv"),
    ],
)
def test_inputs_and_other_files_are_never_replaced(known, tmp_path, monkeypatch, mistake):
    monkeypatch.chdir(tmp_path)
    tpu_training.records(write_image_dataset(tmp_path / "photos", 4) / "train.csv", "records")
    tpu_training.concat(known, out="joined")
    tpu_training.identify(known, known, "names.csv", 0.5)
    Path("train.csv").write_text("id,label\nknown0,0\n")
    Path("solution.csv").write_text("id,images\nq,a\nr,a b c\n")
    Path("truth.csv").write_text("image,predictions\nq,a\nr,b\n")
    os.symlink("train.csv", "link.csv")
    before = read_files(tmp_path)
    with pytest.raises(InputError, match=r"[Aa]nother (file|--out)"):
        mistake()
    assert read_files(tmp_path) == before


def test_an_earlier_output_of_the_same_kind_is_replaced(known, tmp_path):
    for k in (100, 2):
        tpu_training.search(known, known, tmp_path / "a.csv", k=k)
        tpu_training.identify(
            known, known, tmp_path / "b.csv", 0.5, confident=tmp_path / "c.csv", confident_share=k / 100
        )
    assert len(read_csv(tmp_path / "a.csv")[1][1].split()) == 2 and len(read_csv(tmp_path / "c.csv")) == 2


def test_links_and_pipes_are_written_through(known, tmp_path):
    expected = Path(tpu_training.search(known, known, tmp_path / "plain.csv")).read_bytes()
    (tmp_path / "link.csv").symlink_to("target.csv")
    for _ in range(2):
        tpu_training.search(known, known, tmp_path / "link.csv")
    assert (tmp_path / "link.csv").is_symlink() and (tmp_path / "target.csv").read_bytes() == expected
    os.mkfifo(tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        received = pool.submit((tmp_path / "pipe").read_bytes)
        tpu_training.search(known, known, tmp_path / "pipe")
    assert received.result() == expected and (tmp_path / "pipe").is_fifo()
    (tmp_path / "folder-link").symlink_to("folder")
    tpu_training.concat(known, out=tmp_path / "folder-link")
    assert (tmp_path / "folder/vectors.npy").exists()


def test_cleaning_up_takes_only_our_own_files(known, tmp_path):
    out = Path(tpu_training.concat(known, out=tmp_path / "out"))
    (out / "checkpoints").mkdir()
    names = [
        "film.mp4.partial",
        "part-numbers.csv",
        "staged-play.txt",
        "checkpoints/step-by-step.txt",
        "checkpoints/a.partial",
    ]
    for name in names:
        (out / name).write_text("mine")
    tpu_training.concat(known, known, out=out)
    checkpoints.prune_checkpoints(str(out), [])
    assert all((out / name).exists() for name in names)
    with pytest.raises(InputError, match="did not make"):
        tpu_training.concat(known, out=out / "checkpoints")


def test_concat_notices_any_changed_vector(known, tmp_path):
    part = tpu_training.concat(known, out=tmp_path / "part")
    tpu_training.concat(part.path, out=tmp_path / "out")
    np.load(tmp_path / "part/vectors.npy", mmap_mode="r+")[30] *= -1
    assert tpu_training.concat(part.path, out=tmp_path / "out").vectors[30] @ VECTORS[30] < 0


def make_directories_with_equal_metadata(tmp_path):
    """Other images, under the same names, sizes and times."""
    for number, name in enumerate("ab"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.bmp").write_bytes(encode_image(make_image(number, 0), "BMP"))
        os.utime(tmp_path / name / "1.bmp", (0, 0))
    return tmp_path / "a", tmp_path / "b"


def test_records_distinguishes_directories_with_equal_metadata(tmp_path):
    assert (
        len(
            {
                tpu_training.records(each, tmp_path / "out").items["digest"][0]
                for each in make_directories_with_equal_metadata(tmp_path)
            }
        )
        == 2
    )


def test_embed_distinguishes_directories_with_equal_metadata(run, tmp_path):
    first, second = (
        np.array(tpu_training.embed(run, each, out=tmp_path / "out").vectors)
        for each in make_directories_with_equal_metadata(tmp_path)
    )
    assert not np.allclose(first, second)


@pytest.mark.parametrize("error", [MemoryError(), OSError("out of memory error when reading image file")])
def test_running_out_of_memory_is_not_remembered(photos, tmp_path, monkeypatch, error):
    def raise_error(*_):
        raise error

    with monkeypatch.context() as patch, pytest.raises((MemoryError, InputError)):
        patch.setattr(decoding, "_prepare_opened_image", raise_error)
        tpu_training.records(photos / "train.csv", tmp_path)
    assert len(tpu_training.records(photos / "train.csv", tmp_path)) == 60


def test_a_batch_size_that_crashed_does_not_stick(records, tmp_path):
    settings = {key: value for key, value in TINY_SETTINGS.items() if key != "batch_size"}
    tpu_training.Run.open_or_create(
        tmp_path, tpu_training.config.TrainConfig(batch_size=4096), TrainingData()
    ).update_manifest()
    assert tpu_training.train(records, tmp_path, dry_run=True, **settings).effective_batch == 16


def test_any_label_survives_items_csv(tmp_path):
    labels = ["a\rb", "c\nb", 'a"b', "a,b", "d\r\nb", "e\x85b"]
    columns = {"split": ["mine"] * 6, "label": ["other"] * 6}
    items = Items(list("uvwxyz"), labels, np.arange(6) == 0, np.arange(6) == 1, columns)
    embeddings = tpu_training.Embeddings.open(embeddings_writer.write_embeddings(tmp_path, items, [np.eye(6)]).path)
    assert (embeddings.labels, embeddings.get_split_names(), embeddings.columns["split"]) == (
        labels,
        items.get_split_names(),
        ["mine"] * 6,
    )


def test_weights_are_as_readable_as_any_file(tmp_path):
    checkpoints.write_tensors(str(tmp_path / "model.safetensors"), {"a": np.ones(1)})
    (tmp_path / "plain").touch()
    assert len({stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}) == 1


def test_copies_are_named(tmp_path, capsys):
    source = write_image_dataset(tmp_path / "in", 12)
    shutil.copy(source / "images/0000.jpg", source / "images/0006.jpg")
    tpu_training.records(source / "train.csv", tmp_path / "out")
    message = capsys.readouterr().err
    assert "0000.jpg (class0)" in message and "0006.jpg (class0)" in message


def test_added_photos_survive_other_galleries_and_embed(run, photos, tmp_path):
    header, *rows = read_csv(photos / "train.csv")
    (tmp_path / "images").symlink_to(photos / "images")
    table, out = write_csv(tmp_path / "t.csv", header, rows[:5]), tmp_path / "vectors"
    tpu_training.embed(run, table, out=out)
    galleries = [tpu_training.Gallery(run, out), tpu_training.Gallery(run, out), tpu_training.Gallery(run)]
    vectors = {
        gallery.add(make_image(90 + n, 0), f"new{n}"): gallery.embed(make_image(90 + n, 0))
        for n, gallery in enumerate(galleries)
    }
    for gallery in [*galleries, galleries[0]]:
        gallery.save(out)
    for replace in (
        lambda: tpu_training.embed(run, table, out=out),
        lambda: tpu_training.embed(run, table, out=out, flip=True),
        lambda: tpu_training.concat(write_external_embeddings(tmp_path / "e", VECTORS), out=out),
    ):
        with pytest.raises(InputError, match="is a gallery"):
            replace()
    tpu_training.gallery("add", out, write_csv(table, header, rows[:7]))
    embeddings, labels = tpu_training.Embeddings.open(out), [row[1] for row in rows]
    assert embeddings.labels == [*labels[:5], "new0", "new1", "new2", *labels[5:7]]
    np.testing.assert_array_equal(embeddings.vectors[5:8], list(vectors.values()))


@pytest.mark.engine
def test_a_gallery_remembers_its_crops(run, records, photos, tmp_path):
    gallery = tpu_training.Gallery(run, tpu_training.embed(run, records, out=tmp_path / "a", crop="fin"))
    assert gallery.look_up(photos / "images/0007.jpg", box=(4, 4, 24, 20))[0].cosine == pytest.approx(1, abs=1e-5)
    with pytest.raises(InputError, match="holds fin crops"):
        tpu_training.Gallery(run, gallery.save(tmp_path / "b").path).look_up(photos / "images/0007.jpg")
