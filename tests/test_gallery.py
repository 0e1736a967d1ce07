"""Adding, editing and saving: no command puts an image under a wrong name, or loses one."""

import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gallery_helpers import read_labels, read_record_pixels, write_catalogue, write_image
from helpers import (
    make_burst_vectors,
    make_image,
    read_csv,
    simulate_full_disk_after,
    write_csv,
    write_external_embeddings,
)
from PIL import ExifTags, Image
from typer.testing import CliRunner

import tpu_training
from tfrecords_tools.common import storage
from tpu_training import Embeddings, Gallery, InputError, gallery
from tpu_training.formats import embeddings_writer
from tpu_training.formats.items import Items
from tpu_training.gallery.transaction import open_transaction
from tpu_training.run import app

LABELS = {f"{name}/{seed}.jpg": name for name in ("Ada", "Bo", "Cy") for seed in range(2)}


@pytest.fixture
def images(tmp_path):
    return write_catalogue(tmp_path / "images", ["Ada", "Bo", "Cy"])


@pytest.fixture
def catalogue(run, images, tmp_path):
    gallery("add", tmp_path / "g", images, run=run)
    return tmp_path / "g"


def write_vector_gallery(directory, labels, vectors=None):
    vectors = np.eye(len(labels)) if vectors is None else vectors
    return embeddings_writer.write_embeddings(
        directory, Items([f"i{n}" for n in range(len(labels))], labels), [vectors]
    ).path


def test_the_verb_is_not_hidden_by_the_package_of_its_name():
    assert "tpu_training.gallery" in sys.modules
    assert tpu_training.gallery.__module__ == "tpu_training.verbs.gallery"


def test_a_gallery_is_kept_through_moves_and_changes(run, images, catalogue, tmp_path):
    directory = catalogue.rename(tmp_path / "moved")
    opened = Gallery(run, directory)
    write_image(images / "Di/0.jpg", 3)
    assert "added 1 images; 6 were there" in opened.add_folder(images)
    before = Embeddings.open(directory)
    assert "merged" in opened.rename("Bo", "Ada")
    opened.remove("Cy", "Ada/0.jpg")
    assert repr(opened) == "Gallery of 4 images under 2 names"
    with pytest.raises(InputError, match=r"Unknown individual 'Adda'\. Did you mean 'Ada'"):
        gallery("rename", directory, "Adda", "x")
    with open_transaction(directory, []), pytest.raises(InputError, match="another job"):
        gallery("undo", directory)
    for _ in range(2):
        gallery("undo", directory)
    assert "added 0 images" in repr(gallery("add", directory, images.rename(tmp_path / "elsewhere")))
    gallery("refresh", directory, run)
    after = Embeddings.open(directory)
    assert (after.ids, after.labels) == (before.ids, before.labels)
    np.testing.assert_allclose(after.vectors, before.vectors, atol=1e-4)
    assert sorted(tpu_training.records(directory, tmp_path / "records").items["label"]) == after.labels


@pytest.mark.parametrize("replace", [lambda path: write_image(path, 9), os.remove])
def test_a_replaced_original_never_gets_the_old_name(run, images, catalogue, tmp_path, replace):
    expected_pixels, before = np.asarray(Image.open(images / "Ada/0.jpg")), Embeddings.open(catalogue)
    replace(images / "Ada/0.jpg")
    gallery("refresh", catalogue, run)
    np.testing.assert_allclose(Embeddings.open(catalogue).vectors, before.vectors, atol=1e-5)
    pixels = read_record_pixels(tpu_training.records(catalogue, tmp_path / "records"))
    np.testing.assert_array_equal(pixels["Ada/0.jpg"], expected_pixels)


def test_plain_embeddings_verify_their_originals(run, images, tmp_path):
    embeddings = tpu_training.embed(run, images, out=tmp_path / "e")
    original = (images / "Ada/0.jpg").read_bytes()
    write_image(images / "Ada/0.jpg", 9)
    for command in (
        lambda: tpu_training.records(embeddings, tmp_path / "r"),
        lambda: gallery("refresh", embeddings, run),
    ):
        with pytest.raises(InputError, match=r"changed(?s:.*)Ada/0\.jpg|Ada/0\.jpg.*changed"):
            command()
    matches = tpu_training.search(embeddings, embeddings, tmp_path / "s.csv").show(queries=1, matches=1)
    assert matches.count('class="blank"') == 1
    gallery("rename", embeddings, "Bo", "Bob")
    (tmp_path / "backup/Ada").mkdir(parents=True)
    (tmp_path / "backup/Ada/0.jpg").write_bytes(original)
    assert "added 0" in gallery("add", embeddings, tmp_path / "backup").change
    assert "embedded 6" in gallery("refresh", embeddings, run).change


def test_a_damaged_copy_is_refused_and_repaired(run, images, catalogue):
    copies = sorted(catalogue.glob("images/*/*"))
    shutil.copy(copies[0], copies[1])
    assert "embedded 6" in gallery("refresh", catalogue, run).change  # From the original.
    shutil.copy(copies[0], copies[1])
    images = images.rename(images.parent / "moved")
    with pytest.raises(InputError, match="content has changed"):
        gallery("refresh", catalogue, run)
    assert "removed 1" in gallery("refresh", catalogue, run, skip_bad=True).change
    gallery("undo", catalogue)
    gallery("add", catalogue, images)
    assert "embedded 6" in gallery("refresh", catalogue, run).change


def test_copies_are_size_limited_crops(run, tmp_path):
    make_image(0, 0, (3000, 2000)).save(tmp_path / "large.jpg")
    rows = [("large.jpg", "a", 0, 0, 2400, 1200), ("large.jpg", "b", 100, 100, 400, 300)]
    table = write_csv(tmp_path / "t.csv", ["image", "label", "xmin", "ymin", "xmax", "ymax"], rows)
    gallery("add", tmp_path / "g", table, run=run, boxes={"body": table})
    assert sorted(Image.open(path).size for path in tmp_path.glob("g/images/*/*")) == [(300, 200), (1024, 512)]


def test_boxes_are_used_in_a_gallery_of_cropped_files(run, catalogue, tmp_path):
    frame = Image.new("RGB", (96, 40))
    for animal in (0, 1):
        frame.paste(make_image(animal, 7), (48 * animal, 0))
    frame.save(tmp_path / "images/frame.png")
    header = ["image", "label", "xmin", "ymin", "xmax", "ymax"]
    pixels = write_csv(
        tmp_path / "p.csv", header, [("frame.png", "Ada", 0, 0, 48, 40), ("frame.png", "Bo", 48, 0, 96, 40)]
    )
    gallery("add", catalogue, pixels, boxes={"body": pixels})
    expected = [Gallery(run).embed(make_image(animal, 7)) for animal in (0, 1)]
    for _ in range(2):
        np.testing.assert_allclose(Embeddings.open(catalogue).vectors[-2:], expected, atol=1e-5)
        gallery("refresh", catalogue, run)
    records = read_record_pixels(tpu_training.records(catalogue, tmp_path / "records"))
    np.testing.assert_array_equal(records["frame.png#2"], make_image(1, 7))
    fractions = write_csv(tmp_path / "f.csv", header, [("frame.png", "Bo", 0.5, 0, 1, 1)])
    assert "added 0" in gallery("add", catalogue, fractions, boxes={"other": fractions}).change


def test_records_and_files_give_an_image_one_key(run, records, photos, tmp_path):
    gallery("add", tmp_path / "g", records, run=run, crop="fin")
    change = gallery("add", tmp_path / "g", photos / "train.csv", boxes={"fin": photos / "fin.csv"}).change
    assert change == "added 0 images; 60 were there already"
    assert list(read_labels(tmp_path / "g")) == [row[0] for row in read_csv(photos / "train.csv")[1:]]
    assert len(list(tmp_path.glob("g/images/*/*"))) == 60


def test_removals_and_renames_survive_adding_the_directory_again(images, catalogue):
    gallery("remove", catalogue, "Cy", "Ada/1.jpg")
    gallery("rename", catalogue, "Bo", "Bob")
    gallery("rename", catalogue, "Bob", "Robert")
    for animal, name in ((1, "Bo"), (2, "Cy")):
        write_image(images / name / "2.jpg", animal, 2)
    assert "4 stay removed" in gallery("add", catalogue, images).change
    assert read_labels(catalogue) == {"Ada/0.jpg": "Ada", **{f"Bo/{n}.jpg": "Robert" for n in range(3)}}
    gallery("add", catalogue, images, restore=True)
    assert read_labels(catalogue) == LABELS | {"Cy/2.jpg": "Cy"} | {f"Bo/{n}.jpg": "Robert" for n in range(3)}


def test_swapped_names_survive_adding_the_directory_again(images, catalogue):
    for old, new in (("Ada", "t"), ("Bo", "Ada"), ("t", "Bo")):
        gallery("rename", catalogue, old, new)
    expected = read_labels(catalogue)
    gallery("add", catalogue, images)
    assert read_labels(catalogue) == expected and expected["Ada/0.jpg"] == "Bo"


def test_a_corrected_source_relabels_and_an_unchanged_one_does_not(images, catalogue, capsys):
    backup = shutil.copytree(images, images.parent / "backup")
    (images / "Ada/1.jpg").rename(images / "Bo/moved.jpg")
    assert "1 relabelled" in gallery("add", catalogue, images).change and "Ada → Bo" in capsys.readouterr().err
    (images / "Bo/moved.jpg").unlink()
    assert "1 kept a later label" in gallery("add", catalogue, backup).change
    assert read_labels(catalogue)["Ada/1.jpg"] == "Bo"
    gallery("relabel", catalogue, "Ada/1.jpg", "Ada")
    gallery("relabel", catalogue, "Ada/0.jpg", "Cy")
    assert "1 kept a later label" in gallery("add", catalogue, images).change
    assert read_labels(catalogue) == LABELS | {"Ada/0.jpg": "Cy"}
    gallery("add", catalogue, write_csv(images / "t.csv", ["image", "label"], [("Cy/0.jpg", "Bo")]))
    assert read_labels(catalogue)["Cy/0.jpg"] == "Bo"


def test_one_file_under_two_names_is_refused(images, catalogue, tmp_path):
    shutil.copy(images / "Ada/0.jpg", images / "Bo/copy.jpg")
    with pytest.raises(InputError, match=r"two names(?s:.*)Ada/0.jpg \(Ada\) and Bo/copy.jpg \(Bo\)"):
        gallery("add", catalogue, images)
    with pytest.raises(InputError, match=r"another name(?s:.*)copy.jpg \(Bo\) is Ada/0.jpg \(Ada\)"):
        gallery("add", catalogue, images / "Bo", label="Bo")
    assert read_labels(catalogue) == LABELS


@pytest.mark.parametrize(("name", "message"), [("ada", "spelt almost like"), ("unsure", "placeholder")])
def test_a_doubtful_directory_name_needs_a_mark(catalogue, tmp_path, name, message):
    write_image(tmp_path / "more" / name / "0.jpg", 5)
    with pytest.raises(InputError, match=message):
        gallery("add", catalogue, tmp_path / "more")
    assert gallery("add", catalogue, tmp_path / "more", new=[name]).individuals == 4


def test_skip_bad_works_as_advised(images, catalogue):
    write_image(images / "Ada/2.jpg", 0, 2)
    (images / "Ada/3.jpg").write_bytes(b"not an image")
    with pytest.raises(InputError, match="--skip-bad"):
        gallery("add", catalogue, images)
    result = CliRunner().invoke(app, ["gallery", "add", str(catalogue), str(images), "--skip-bad"])
    assert "added 1 images" in result.stdout


def test_metadata_and_gps_reach_held_and_new_images(run, images, catalogue):
    exif = Image.Exif()
    exif[ExifTags.IFD.GPSInfo] = {1: "S", 2: (33.0, 30.0, 36.0), 3: "E", 4: (18.0, 15.0, 0.0)}
    write_image(images / "Ada/gps.jpg", 0, 9, exif=exif)
    rows = [("Ada/0.jpg", "Ada", "Cove"), ("Ada/gps.jpg", "Ada", "")]
    gallery("add", catalogue, write_csv(images / "t.csv", ["image", "label", "Site"], rows))
    columns = Embeddings.open(catalogue).columns
    assert (columns["site"][0], columns["exif_latitude"][-1], columns["exif_longitude"][-1]) == (
        "Cove",
        "-33.510000",
        "18.250000",
    )
    for source in (images / "t.csv", catalogue):
        records = tpu_training.records(source, images.parent / f"records-{source.name}")
        assert "-33.510000" in records.items["column/exif_latitude"].tolist()


@pytest.mark.parametrize(
    "deleted", [[], ["embeddings.json"], ["embeddings.json", "items.csv", "vectors.npy", ".tpu-training"]]
)
def test_no_other_command_replaces_a_gallery(run, images, catalogue, tmp_path, deleted):
    gallery("rename", catalogue, "Ada", "Eve")
    for name in deleted:
        (catalogue / name).unlink()
    other = tpu_training.embed(run, images, out=tmp_path / "e")
    for command in (
        lambda: tpu_training.embed(run, images, out=catalogue),
        lambda: tpu_training.concat(other, out=catalogue),
    ):
        with pytest.raises(InputError, match="is a gallery"):
            command()
    gallery("undo", catalogue)
    assert read_labels(catalogue) == LABELS == dict(read_csv(catalogue / "items.csv")[1:])
    with pytest.raises(InputError, match="`records` extracts"):
        tpu_training.embed(run, catalogue, out=tmp_path / "x")


def test_save_is_logged_and_keeps_others_changes(run, catalogue):
    first, second, unbound = Gallery(run, catalogue), Gallery(run, catalogue), Gallery(run)
    ids = [opened.add(make_image(90 + n, 0), f"new{n}") for n, opened in enumerate((first, second, unbound))]
    gallery("rename", catalogue, "Ada", "Eve")
    for opened in (first, second, unbound, first):
        saved = opened.save(catalogue)
    assert (saved.ids[6:], saved.labels[0]) == (ids, "Eve")
    np.testing.assert_array_equal(saved.vectors[6], first.embed(make_image(90, 0)))
    for _ in range(4):
        gallery("undo", catalogue)
    assert read_labels(catalogue) == LABELS


def test_saving_elsewhere_carries_history_and_later_changes(run, catalogue, tmp_path):
    opened = Gallery(run, catalogue)
    opened.rename("Ada", "Eve")
    opened.add(make_image(90, 0), "Flo", id="flo")
    opened.save(tmp_path / "copy")
    assert "flo" not in read_labels(catalogue) and len(gallery("history", tmp_path / "copy").rows) == 3
    gallery("relabel", tmp_path / "copy", "Bo/0.jpg", "Flo")
    opened.remove("Cy")
    opened.save(tmp_path / "copy")
    assert read_labels(tmp_path / "copy") == read_labels(catalogue) | {"Bo/0.jpg": "Flo"}


def test_an_unsaved_gallery_can_be_edited(run, tmp_path):
    opened = Gallery(run)
    opened.remove(opened.add(make_image(0, 0), "Ada"))
    assert len(opened) == 0 and opened.look_up(make_image(0, 0)) == []
    with pytest.raises(InputError, match="restore=True"):
        opened.add(make_image(0, 0), "Ada")
    opened.add(make_image(1, 0), "Bo", id="b")
    opened.rename("Bo", "Bob")
    opened.save(tmp_path / "g")
    opened.undo()
    assert read_labels(tmp_path / "g") == {"b": "Bo"}


def test_an_open_gallery_follows_other_writers(run, images, catalogue):
    opened = Gallery(run, catalogue)
    assert opened.look_up(images / "Cy/0.jpg")[0].id == "Cy/0.jpg"
    Gallery(run, catalogue).remove("Cy")
    assert len(opened) == 4 and "Cy" not in {match.label for match in opened.look_up(images / "Cy/0.jpg", k=9)}


def test_adding_a_held_image_never_stores_it_twice(run, images, catalogue):
    opened = Gallery(run, catalogue)
    assert opened.add(images / "Ada/0.jpg", "Ada") == "Ada/0.jpg"
    with pytest.raises(InputError, match="relabel"):
        opened.add(images / "Ada/0.jpg", "Bo")
    opened.add(images / "Ada/0.jpg", "Bo", id="b")
    assert [match.id for match in opened.look_up(images / "Ada/0.jpg", k=9) if match.cosine > 0.99999] == ["b"]
    saved = opened.save(catalogue)
    assert (len(saved), saved.ids[0], saved.labels[0]) == (6, "b", "Bo")


def test_undo_has_no_depth_limit_and_is_logged(tmp_path, monkeypatch):
    monkeypatch.setenv("TPU_TRAINING_USER", "keeper")
    directory = write_vector_gallery(tmp_path / "g", ["n0", "other"])
    for number in range(15):
        gallery("rename", directory, f"n{number}", f"n{number + 1}")
    for _ in range(15):
        gallery("undo", directory)
    with pytest.raises(InputError, match="no change to undo"):
        gallery("undo", directory)
    assert read_labels(directory)["i0"] == "n0"
    history = json.loads(CliRunner().invoke(app, ["gallery", "history", directory, "--json"]).stdout)
    assert len(history) == 31 and history[-1]["change"] == "undid: renamed n0 to n1"
    assert (history[1]["user"], history[1]["command"], history[1]["undone"]) == (
        "keeper",
        "gallery rename n0 n1",
        "yes",
    )
    gallery("undo", directory, to=8)
    assert read_labels(directory)["i0"] == "n7"
    assert [row["label"] for row in gallery("history", directory, "i0").rows[-3:]] == ["n1", "n0", "n7"]


def test_a_rename_writes_no_vectors(tmp_path):
    directory = write_vector_gallery(tmp_path / "g", ["a", "b"] * 100)
    gallery("rename", directory, "a", "c")
    stamps = {path: storage.get_file_signature(path) for path in tmp_path.rglob("*.npy")}
    gallery("rename", directory, "c", "d")
    assert {path: storage.get_file_signature(path) for path in tmp_path.rglob("*.npy")} == stamps


def test_a_stored_name_that_has_become_a_placeholder_can_be_renamed(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("tfrecords_tools.common.labels.UNKNOWN_PATTERN", re.compile("unknown|"))
        directory = write_vector_gallery(tmp_path / "g", ["a", "Unassigned"] * 2)
        gallery("rename", directory, "a", "b")
    gallery("rename", directory, "Unassigned", "c")
    assert list(read_labels(directory).values()) == ["b", "c"] * 2


def test_a_change_that_fills_the_disk_is_whole_or_absent(tmp_path, monkeypatch):
    outcomes = []
    for write_count in range(9):
        directory = write_vector_gallery(tmp_path / str(write_count), list("xyz"))
        with monkeypatch.context() as patch:
            simulate_full_disk_after(write_count, patch)
            try:
                outcomes.append(gallery("remove", directory, "x").photos)
            except OSError as error:
                assert "No space" in str(error)
                outcomes.append(3)
        assert len(Embeddings.open(directory)) == outcomes[-1]
        gallery("undo", directory) if outcomes[-1] == 2 else gallery("rename", directory, "x", "w")
        assert (Embeddings.open(directory).vectors == np.eye(3)).all()
        assert (np.load(f"{directory}/vectors.npy") == np.eye(3)).all()
    assert outcomes == sorted(outcomes, reverse=True) and set(outcomes) == {2, 3}


def test_readers_see_whole_versions_during_changes(tmp_path):
    gallery_directory, plain_directory = write_vector_gallery(tmp_path / "g", list("abcdefgh")), tmp_path / "plain"

    def write_plain(order):
        embeddings_writer.write_embeddings(
            plain_directory, Items([f"i{n}" for n in order], list("abcdefgh")), [np.eye(8)[order]]
        )

    def write_changes():
        for number in range(40):
            gallery("undo", gallery_directory) if number % 2 else gallery("remove", gallery_directory, f"i{number % 8}")
            write_plain(np.roll(np.arange(8), number))

    write_plain(np.arange(8))
    read_count = 0
    with ThreadPoolExecutor() as pool:
        writer = pool.submit(write_changes)
        while not writer.done():
            for embeddings in map(Embeddings.open, (gallery_directory, plain_directory)):
                assert embeddings.ids == [f"i{n}" for n in embeddings.vectors.argmax(axis=1)]
                read_count += 1
        writer.result()
    assert read_count > 20


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("log/*1.jsonl", os.remove, "is missing"),
        ("log/*2.jsonl", os.remove, "its log holds 2"),
        ("log/*2.jsonl", lambda path: path.write_bytes(path.read_bytes().replace(b'"d"', b'"e"')), "checksum"),
        ("log/*2.jsonl", lambda path: path.write_bytes(b""), "no valid header"),
        ("segments/*vectors.npy", lambda path: np.save(path, np.ones((2, 2), "f4")), "checksum"),
        ("segments/*vectors.npy", os.remove, "is missing"),
        ("items.csv", lambda path: path.write_text("id,label\ni0,z\ni1,b\n"), "was edited"),
    ],
)
def test_damage_is_named_and_never_read_as_data(tmp_path, pattern, damage, message):
    directory = write_vector_gallery(tmp_path / "g", ["a", "b"])
    gallery("rename", directory, "a", "c")
    gallery("rename", directory, "c", "d")
    damage(*(tmp_path / "g").glob(pattern))
    with pytest.raises(InputError, match=message):
        Embeddings.open(directory)


def test_an_individual_catalogued_twice_is_pointed_out(tmp_path):
    random = np.random.default_rng(0)
    vectors, who, _ = make_burst_vectors(random, random.normal(size=(20, 32)), np.r_[np.arange(80) % 20, [7] * 4])
    directory = write_vector_gallery(tmp_path / "g", [*map(str, who[:80]), *["twin"] * 4], vectors)
    change = gallery("rename", directory, "0", "zero")
    assert change.twins == [("7", "twin")] and f"7 and twin, at a cosine of {change.duplicates[0].cosine:.2f}" in repr(
        change
    )


def test_individuals_that_are_similar_by_chance_are_not_pointed_out(tmp_path):
    random = np.random.default_rng(0)
    vectors, who, _ = make_burst_vectors(random, random.normal(size=(100, 16)), np.arange(400) % 100, encounter_std=2)
    assert (
        gallery("rename", write_vector_gallery(tmp_path / "g", list(map(str, who)), vectors), "0", "zero").twins == []
    )


@pytest.mark.parametrize("writer", ["index", "array"])
def test_a_file_size_limit_never_commits_a_truncated_file(tmp_path, writer):
    directory = write_external_embeddings(tmp_path / "e", np.random.default_rng(0).normal(size=(200, 8)))
    code = """if True:
        import resource, sys, numpy, tpu_training
        from tpu_training.formats.arrays import save_array
        resource.setrlimit(resource.RLIMIT_FSIZE, (1024, 1024))
        if sys.argv[2] == "index":
            tpu_training.index(sys.argv[1], approximate=True)
        else:
            save_array(sys.argv[1] + "/small.npy", numpy.ones(200))"""
    result = subprocess.run([sys.executable, "-B", "-c", code, directory, writer], capture_output=True, text=True)
    assert "File too large" in result.stderr and sorted(os.listdir(directory)) == ["items.csv", "vectors.npy"]


def test_two_spellings_in_one_source_need_a_mark(run, tmp_path):
    images = write_catalogue(tmp_path / "images", ["007", "7"], 1)
    with pytest.raises(InputError, match="'007' and '7' are spelt almost alike"):
        gallery("add", tmp_path / "g", images, run=run)
    assert gallery("add", tmp_path / "g", images, run=run, new="7").individuals == 2


def test_an_unsaved_image_follows_its_individual(run, catalogue):
    opened = Gallery(run, catalogue)
    opened.add(make_image(0, 9), "Ada", id="new")
    gallery("rename", catalogue, "Ada", "Eve")
    gallery("rename", catalogue, "Bo", "Ada")
    assert opened.save(catalogue).labels[-1] == "Eve"


def test_saving_into_another_gallery_keeps_restorations_and_carries_aliases(run, images, catalogue, tmp_path):
    gallery("remove", catalogue, "Ada/0.jpg")
    gallery("export", catalogue, copy=tmp_path / "laptop")
    gallery("undo", catalogue)
    gallery("rename", tmp_path / "laptop", "Cy", "Kit")
    Gallery(run, tmp_path / "laptop").save(catalogue)
    gallery("add", catalogue, write_image(images / "Cy/2.jpg", 2, 2).parent.parent)
    assert read_labels(catalogue) == LABELS | {f"Cy/{number}.jpg": "Kit" for number in range(3)}


def test_an_open_gallery_notices_a_restored_backup(run, catalogue, tmp_path):
    backup = shutil.copytree(catalogue, tmp_path / "backup")
    opened = Gallery(run, catalogue)
    opened.rename("Ada", "Eve")
    shutil.rmtree(catalogue)
    gallery("remove", backup.rename(catalogue), "Bo")
    assert len(opened) == 4
