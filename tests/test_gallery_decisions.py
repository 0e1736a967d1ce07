"""From `identify`'s sheet to the gallery: only what a person decided, about the image that they saw."""

import os
import shutil

import numpy as np
import openpyxl
import pandas as pd
import pytest
from gallery_helpers import read_labels, read_rows, update_sheet, write_catalogue, write_rows, write_season
from helpers import make_burst_vectors, read_csv, write_csv, write_external_embeddings

import tpu_training
from tfrecords_tools.common.output_files import OutputFile
from tpu_training import Embeddings, InputError, gallery
from tpu_training.formats import embeddings_writer
from tpu_training.formats.items import Items
from tpu_training.identification.predictions import SHEET_FILE_KIND

NAMES = ["Isha", "007", "Tom"]


@pytest.fixture
def catalogue(run, tmp_path):
    gallery("add", tmp_path / "g", write_catalogue(tmp_path / "images", NAMES), run=run)
    return tmp_path / "g"


@pytest.fixture
def embed_season(run, tmp_path):
    def embed_season(animals, seed=50, **options):
        return tpu_training.embed(
            run, write_season(tmp_path / "card", animals, seed), out=tmp_path / "season", **options
        )

    return embed_season


def write_sheet(season, catalogue, name="a.csv", **options):
    tpu_training.identify(season.path, catalogue, sheet=catalogue.parent / name, threshold=-1, **options)
    return catalogue.parent / name


@pytest.fixture
def vector_sheet(tmp_path):
    """A gallery of `NAMES`, and a sheet for six queries, two like each."""
    embeddings_writer.write_embeddings(tmp_path / "g", Items(list("abc"), NAMES), [np.eye(3)])
    vectors = np.tile(np.eye(3), (2, 1)) + np.arange(1, 7)[:, None] / 50
    dates = [f"2024-05-0{day}" for day in range(1, 7)]
    season = write_external_embeddings(tmp_path / "q", vectors, date=dates, site=["01"] * 6)
    return write_sheet(Embeddings.open(season), tmp_path / "g")


def confirm_sheet(sheet, **options):
    change = gallery("confirm", sheet.parent / "g", sheet, **options).change
    return change, {id_: label for id_, label in read_labels(sheet.parent / "g").items() if id_.startswith("q")}


def test_a_sheet_is_refused_once_its_season_holds_other_images(catalogue, embed_season, run, tmp_path):
    sheet = update_sheet(write_sheet(embed_season([0, 1, 2]), catalogue), answer=NAMES, reviewed="xxx")
    may = shutil.copytree(tmp_path / "card", tmp_path / "backup")
    embed_season([2, 0, 1], seed=60)
    before = read_labels(catalogue)
    for options in ({}, {"query": tmp_path / "season"}):
        with pytest.raises(InputError, match=r"row 2: 'IMG_0\.jpg' is another image now"):
            gallery("confirm", catalogue, sheet, **options)
    with pytest.raises(InputError, match="another image now"):
        tpu_training.cluster(
            tmp_path / "season",
            tmp_path / "c.csv",
            new_in=update_sheet(shutil.copy(sheet, tmp_path / "n.csv"), answer=["new"]),
        )
    assert read_labels(catalogue) == before
    embeddings = tpu_training.embed(run, may, out=tmp_path / "may")
    gallery("confirm", catalogue, sheet, query=embeddings)
    after = Embeddings.open(catalogue)
    assert after.labels[6:] == NAMES and (after.vectors[6:] == embeddings.vectors).all()


def test_a_table_without_digests_needs_named_or_unchanged_embeddings(catalogue, embed_season, tmp_path):
    def write_table():
        return write_rows(tmp_path / "t.csv", [{"image": "IMG_0.jpg", "answer": "Tom", "embeddings": season.path}])

    season = embed_season([2])
    assert "confirmed 1" in gallery("confirm", catalogue, write_table()).change
    embed_season([0])
    with pytest.raises(InputError, match="may have been embedded again"):
        gallery("confirm", catalogue, write_table())  # Edited after the season was replaced.
    shutil.rmtree(season.path)
    embed_season([2], seed=70)
    with pytest.raises(InputError, match="may have been embedded again"):
        gallery("confirm", catalogue, tmp_path / "t.csv")
    gallery("confirm", catalogue, tmp_path / "t.csv", query=season.path)
    assert list(read_labels(catalogue))[6:] == ["IMG_0.jpg", "2/IMG_0.jpg"]


def test_a_reused_card_loses_no_decision_and_stores_no_wrong_image(catalogue, embed_season, tmp_path, capsys):
    sheet = update_sheet(write_sheet(embed_season([0, 1]), catalogue), answer=NAMES[:2])
    write_season(tmp_path / "card", [2], seed=60)
    gallery("confirm", catalogue, sheet, reviewed=True)
    assert "vectors but no copy" in capsys.readouterr().err and len(list(catalogue.glob("images/*/*"))) == 7
    with pytest.raises(InputError, match="1 images are missing or have changed"):
        tpu_training.records(catalogue, tmp_path / "records")
    assert len(tpu_training.records(catalogue, tmp_path / "records", skip_bad=True)) == 7
    gallery("add", catalogue, write_season(tmp_path / "archive", [0, 1, 2]))
    assert len(tpu_training.records(catalogue, tmp_path / "records")) == 8
    assert list(read_labels(catalogue).values())[6:] == NAMES[:2]


def test_a_partly_sorted_sheet_is_refused(vector_sheet):
    with pytest.raises(InputError, match="only some sorted"):
        confirm_sheet(update_sheet(vector_sheet, image=["q1", "q0"]), reviewed=True)


def test_a_boxed_season_without_local_features_is_confirmed(catalogue, embed_season, tmp_path):
    boxes = {
        "body": write_csv(tmp_path / "b.csv", ["image", "xmin", "ymin", "xmax", "ymax"], [("IMG_0.jpg", 4, 4, 44, 36)])
    }
    gallery("confirm", catalogue, write_sheet(embed_season([0, 1], boxes=boxes), catalogue), reviewed=True)
    expected, actual = embed_season([0, 1], boxes=boxes, local=True), Embeddings.open(catalogue)
    assert actual.get_keys()[6].endswith("@4_4_44_36") and (actual.vectors[6:] == expected.vectors).all()
    assert actual.local_features[6].any() and (actual.local_features[7] == expected.local_features[1]).all()


@pytest.mark.parametrize(("options", "cause"), [({"size": 48}, "image_size=48"), ({"flip": True}, "flip=True")])
def test_a_true_mismatch_is_refused_before_the_review(catalogue, embed_season, options, cause):
    with pytest.raises(InputError, match=f"{cause}.* embed .* --size 32 --local"):
        write_sheet(embed_season([0], **options), catalogue)
    assert not (catalogue.parent / "a.csv").exists()


def test_only_reviewed_answers_are_confirmed(vector_sheet):
    assert confirm_sheet(vector_sheet) == (
        "confirmed 0 images, with 0 new individuals; 6 unreviewed suggestions were left out",
        {},
    )
    update_sheet(vector_sheet, answer=["Tom"], reviewed=[None, "X", "no"])
    without_suggestions = write_rows(
        vector_sheet, pd.DataFrame(read_rows(vector_sheet)).drop(columns="suggested").to_dict("records")
    )
    assert confirm_sheet(without_suggestions)[1] == {"q0": "Tom", "q1": "007"}
    assert list(confirm_sheet(vector_sheet, reviewed=True)[1].values()) == ["Tom", "007", *NAMES]  # Not row 4.


def test_unreviewed_labels_teach_nothing_until_they_are_reviewed(catalogue, embed_season, tmp_path):
    sheet = write_sheet(embed_season([0, 1]), catalogue)
    gallery("confirm", catalogue, sheet, keep_unreviewed=True)
    assert (
        Embeddings.open(catalogue).labels[6:] == ["", ""] == [row[1] for row in read_csv(catalogue / "items.csv")[7:]]
    )
    assert len(tpu_training.records(catalogue, tmp_path / "records")) == 6
    assert len(tpu_training.identify(tmp_path / "season", catalogue, tmp_path / "o.csv", 0.5).index) == 6
    assert sum(row["unreviewed"] for row in gallery("list", catalogue).rows) == 2
    gallery("confirm", catalogue, update_sheet(sheet, reviewed=["yes"]), keep_unreviewed=True)
    assert Embeddings.open(catalogue).labels[6:] == [read_rows(sheet)[0]["answer"], ""]
    assert [row["reviewed"] for row in gallery("history", catalogue, "IMG_0.jpg").rows] == ["no", "yes"]


@pytest.mark.parametrize(
    "placeholder", ["new", "NEW animal", "unsure", "Skip", "n/a", "#N/A", "#REF!", "??", "-", "None"]
)
def test_placeholders_and_respellings_make_no_individual(vector_sheet, placeholder):
    update_sheet(vector_sheet, answer=[placeholder, "isha", "7", " TOM ", "7.0"])
    assert confirm_sheet(vector_sheet)[1] == {"q1": "Isha", "q2": "007", "q3": "Tom", "q4": "007"}


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"answer": ["Ihsa"]}, r"row 2: 'Ihsa' \(did you mean 'Isha'\?\) is not in the gallery"),
        ({"answer": ["Tom"], "new": "x"}, "row 2: 'Tom' is marked as new, but 'Tom' exists"),
        ({"answer": ["tom"], "new": "x"}, "row 2: 'tom' is marked as new, but 'Tom' exists"),
        ({"answer": ["Al", "AL"], "new": "xx"}, "row 2: 'Al' could be 'AL' or 'Al'"),
        ({"reviewed": ["perhaps"]}, "row 2: reviewed must be"),
    ],
)
def test_an_ambiguous_answer_is_refused_with_its_row(vector_sheet, columns, message):
    with pytest.raises(InputError, match=message):
        confirm_sheet(update_sheet(vector_sheet, **columns))


def test_a_number_that_may_have_lost_its_zeros_is_refused(vector_sheet):
    gallery("rename", vector_sheet.parent / "g", "Tom", "7")
    table = write_rows(vector_sheet, [{"image": "q0", "answer": "7"}])
    with pytest.raises(InputError, match="could be '007' or '7'"):
        confirm_sheet(table, query=table.parent / "q")
    assert confirm_sheet(update_sheet(table, answer=["'7"]), query=table.parent / "q")[1] == {"q0": "7"}


def test_a_marked_name_starts_an_individual_once(vector_sheet):
    update_sheet(vector_sheet, answer=["Zed", "zed", "Yan"], new="x")
    for expected in ("3 images, with 2 new individuals", "0 images, with 0 new individuals; 3 were there"):
        change, labels = confirm_sheet(vector_sheet, new="Yan")
        assert expected in change and labels == {"q0": "Zed", "q1": "Zed", "q2": "Yan"}


def test_confirming_again_undoes_no_later_change(vector_sheet):
    directory = vector_sheet.parent / "g"
    confirm_sheet(update_sheet(vector_sheet, answer=["Zed"], new="x", reviewed="xxxx", notes=["scar"]))
    gallery("rename", directory, "Zed", "Isha")
    gallery("rename", directory, "007", "Tom")
    gallery("relabel", directory, "q2", "Isha")
    gallery("remove", directory, "q3")
    gallery("annotate", directory, pd.DataFrame({"image": ["q0"], "notes": ["old scar"]}))
    expected = {"q0": "Isha", "q1": "Tom", "q2": "Isha", "q4": "Tom", "q5": "Tom"}
    assert confirm_sheet(vector_sheet, reviewed=True)[1] == expected
    assert Embeddings.open(directory).columns["notes"][3] == "old scar"
    assert confirm_sheet(update_sheet(vector_sheet, answer=[None, "Isha"]))[1] == expected | {"q1": "Isha"}


def test_a_sheet_is_refused_once_its_names_have_changed_hands(vector_sheet):
    for old, new in (("Isha", "t"), ("Tom", "Isha"), ("t", "Tom")):
        gallery("rename", vector_sheet.parent / "g", old, new)
    with pytest.raises(InputError, match="'Isha' was the individual that is now 'Tom'"):
        confirm_sheet(vector_sheet, reviewed=True)


def test_a_sheets_columns_reach_new_and_held_images(vector_sheet):
    assert [read_rows(vector_sheet)[0][name] for name in ("date", "site")] == ["2024-05-01", "01"]
    # A spreadsheet reformats the first date and the sites; a person corrects the second date.
    confirm_sheet(update_sheet(vector_sheet, reviewed="xx", date=["5/1/24", "2024-06-09"], site="11", Notes=["calf"]))
    confirm_sheet(update_sheet(vector_sheet, Notes=[None, "=limps"]))
    columns = {name: cells[3:] for name, cells in Embeddings.open(vector_sheet.parent / "g").columns.items()}
    assert columns == {"date": ["2024-05-01", "2024-06-09"], "site": ["01", "01"], "notes": ["calf", "=limps"]}


@pytest.mark.parametrize("name", ["answers.csv", "answers.xlsx"])
def test_names_stay_text_from_the_sheet_to_the_gallery(tmp_path, name):
    names = ["=1+1", "'@Zoë 007", "b"]
    known = embeddings_writer.write_embeddings(tmp_path / "g", Items(["a", "b", "c"], names), [np.eye(3)])
    query = write_external_embeddings(tmp_path / "q", np.eye(3) + 0.1, ids=["-1 (2).jpg", "x.jpg", "y.jpg"])
    assert "too small to tell" in repr(tpu_training.identify(query, known, sheet=tmp_path / name))
    if name.endswith("csv"):
        assert read_csv(tmp_path / name)[1][:3] == ["'-1 (2).jpg", "'=1+1", ""]
    else:
        cell = openpyxl.load_workbook(tmp_path / name).active["B2"]
        assert (cell.value, cell.data_type) == ("=1+1", "s")
    gallery("confirm", known, tmp_path / name, reviewed=True)
    after = Embeddings.open(known.path)
    assert after.labels == names * 2 and after.ids[3] == "-1 (2).jpg"


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace(b"\n", b",note\n"),
        lambda text: text[: text.rindex(b"\n", 0, -1) + 1],
        lambda text: text[:-1],
        lambda text: text[: 2**20] + text[2**20 :].replace(b"0", b"1", 1),
    ],
)
@pytest.mark.parametrize("verb", ["identify", "cluster", "search"])
def test_an_edited_table_is_never_replaced(tmp_path, verb, edit):
    ids = [f"{number}{'0' * 40_000}" for number in range(30)]
    images, path = write_external_embeddings(tmp_path / "e", np.eye(30), np.arange(30) % 3, ids), tmp_path / "table.csv"
    write_table = {
        "identify": lambda: tpu_training.identify(images, images, sheet=path, threshold=0),
        "cluster": lambda: tpu_training.cluster(images, path),
        "search": lambda: tpu_training.search(images, images, tmp_path / "s.csv", k=1, table=path),
    }[verb]
    write_table(), write_table()
    edited = edit(path.read_bytes())
    path.write_bytes(edited)
    with pytest.raises(InputError, match="not an unedited"):
        write_table()
    assert path.read_bytes() == edited


def test_a_sheet_that_is_edited_during_the_job_is_not_replaced(vector_sheet):
    output = OutputFile(vector_sheet, SHEET_FILE_KIND)
    update_sheet(vector_sheet, answer=["Tom"])
    with pytest.raises(InputError, match="not an unedited"):
        output.write_text("lost")
    assert read_rows(vector_sheet)[0]["answer"] == "Tom"


def test_a_table_of_clusters_is_text_and_starts_a_gallery(tmp_path):
    season = write_external_embeddings(tmp_path / "e", np.eye(3), ids=["=1+1", "b", "c"])
    table = tmp_path / os.path.basename(tpu_training.cluster(season, tmp_path / "c.csv"))
    assert read_rows(table)[0]["id"] == "'=1+1"
    with pytest.raises(InputError, match="Add an `answer` column"):
        gallery("confirm", tmp_path / "g", table)
    gallery("confirm", tmp_path / "g", update_sheet(table, answer=["Ada", "Bo"]))
    assert read_labels(tmp_path / "g") == {"=1+1": "Ada", "b": "Bo"}
    write_external_embeddings(season, np.eye(3) + 1, ids=["=1+1", "b", "c"])
    with pytest.raises(InputError, match="another image now"):
        gallery("confirm", tmp_path / "g", update_sheet(table, answer=[None, None, "Bo"]))


@pytest.mark.parametrize("group", [None, "encounter"])
def test_same_and_other_restrict_the_candidates(tmp_path, group):
    random = np.random.default_rng(0)
    centres = random.normal(size=(40, 16))
    sides = {}
    for name, who in (("g", np.arange(200) % 40), ("q", np.arange(60) % 40)):
        vectors, labels, encounters = make_burst_vectors(random, centres, who, encounter_std=1.0)
        sexes = np.where(labels % 2, "F" if name == "g" else "f", "M")
        sites = random.choice(["north", "south", ""], len(who))
        sexes[-1] = "X" if name == "q" else sexes[-1]
        directory = write_external_embeddings(
            tmp_path / name, vectors, labels if name == "g" else None, sex=sexes, site=sites, encounter=encounters
        )
        sides[name] = Embeddings.open(directory)
    queries, known = sides["q"], sides["g"]
    result = tpu_training.identify(
        queries, known, tmp_path / "o.csv", sheet=tmp_path / "a.csv", same=["sex"], other=["site"], group=group
    )
    for query, vector in enumerate(queries.vectors[:-1]):
        cosines = known.vectors @ vector / np.linalg.norm(known.vectors, axis=1)
        site = queries.columns["site"][query]
        allowed = [
            row
            for row in range(len(known))
            if known.columns["sex"][row] == queries.columns["sex"][query].upper()
            and (not site or known.columns["site"][row] != site)
        ]
        assert result.rows[query, 0] == max(allowed, key=cosines.__getitem__) and set(result.rows[query]) <= set(
            allowed
        )
    assert result.answers[-1] == "new_individual" and result.predictions[-1] == ["new_individual"]
    assert np.isfinite(result.probabilities).all() and read_rows(tmp_path / "a.csv")[1]["sex"] == "f"


def test_a_removed_individuals_name_does_not_pass_its_images_on(vector_sheet):
    gallery("remove", vector_sheet.parent / "g", "Isha")
    gallery("rename", vector_sheet.parent / "g", "Tom", "Isha")
    with pytest.raises(InputError, match="'Isha' was the individual that is now removed"):
        confirm_sheet(vector_sheet, reviewed=True)


def test_a_sheet_from_derived_embeddings_finds_its_gallery_version(catalogue, embed_season, run, tmp_path):
    gallery("rename", catalogue, "007", "Bond")
    derived = tpu_training.embed(run, tpu_training.records(catalogue, tmp_path / "records"), out=tmp_path / "derived")
    sheet = update_sheet(write_sheet(embed_season([0]), tmp_path / "derived"), answer=["Bond"], reviewed="x")
    assert derived.labels_checksum == read_rows(sheet)[0]["gallery_version"]
    gallery("rename", catalogue, "Bond", "James")
    gallery("rename", catalogue, "Tom", "Bond")
    with pytest.raises(InputError, match="'Bond' was the individual that is now 'James'"):
        gallery("confirm", catalogue, sheet)


def test_a_held_image_does_not_excuse_a_wrong_mark(vector_sheet):
    confirm_sheet(update_sheet(vector_sheet, reviewed="x"))
    with pytest.raises(InputError, match="'Isha' is marked as new"):
        confirm_sheet(update_sheet(vector_sheet, answer=[None, "Isha"], new=["", "x"]))


def test_a_decimal_name_that_may_have_lost_a_zero_is_refused(vector_sheet):
    for old, new in (("Tom", "150.1"), ("Isha", "150.10")):
        gallery("rename", vector_sheet.parent / "g", old, new)
    with pytest.raises(InputError, match=r"could be '150\.1' or '150\.10'"):
        confirm_sheet(write_rows(vector_sheet, [{"image": "q0", "answer": "150.1"}]), query=vector_sheet.parent / "q")


def test_an_old_sheet_reverts_no_value_and_a_retraction_is_reported(vector_sheet, capsys):
    old = shutil.copy(update_sheet(vector_sheet, reviewed="xx", site=["North"]), vector_sheet.parent / "old.csv")
    confirm_sheet(old)
    confirm_sheet(update_sheet(vector_sheet, site=["South"], answer=[None, "unsure"]))
    assert "row 3: q1 is 007" in capsys.readouterr().err
    assert "1 kept a later value" in confirm_sheet(old)[0]
    assert Embeddings.open(old.parent / "g").columns["site"][3] == "South"
