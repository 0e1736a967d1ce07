"""What a catalogue's keeper reads: lists, sightings, capture histories, a portable copy and the report."""

import datetime
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from gallery_helpers import read_labels, read_rows, update_sheet, write_catalogue, write_image
from helpers import read_csv, write_csv, write_external_embeddings
from hypothesis import given
from hypothesis import strategies as st

import tpu_training
from tpu_training import Embeddings, InputError, gallery
from tpu_training.formats import embeddings_writer
from tpu_training.formats.items import Items
from tpu_training.formats.sightings import parse_dates

HOSTILE = "=x */ 111 1; <img src=x>"


@pytest.fixture
def catalogue(tmp_path):
    columns = {
        "date": ["2021-03-01", "2023-12-31T23:30-05:00", "2021-03-20", "", "2024-01-02"],
        "exif_time": ["2000-01-01 00:00:00", "", "", "2023-06-01 10:00:00", ""],
        "season": ["wet 2", "wet 10", "wet 2", "wet 10", "wet 10"],
    }
    items = Items([f"{n}.jpg" for n in range(5)], ["Ada", "Ada", "Bo", HOSTILE, "Bo"], columns=columns)
    return Path(embeddings_writer.write_embeddings(tmp_path / "g", items, [np.eye(5)]))


def export_captures(catalogue, name="c.csv", **options):
    gallery("export", catalogue, captures=catalogue.parent / name, **options)
    return catalogue.parent / name


@pytest.mark.parametrize(
    ("period", "expected"),
    [
        ("year", {"individual": "2021 2023 2024", f"'{HOSTILE}": "0 1 0", "Ada": "1 1 0", "Bo": "1 0 1"}),
        ("quarter", {"individual": "2021-Q1 2023-Q2 2023-Q4 2024-Q1", "Ada": "1 0 1 0"}),
        ("week", {"individual": "2021-W09 2021-W11 2023-W22 2023-W52 2024-W01", "Bo": "0 1 0 0 1"}),
        ("Season", {"individual": "wet 2 wet 10", "Ada": "1 1"}),
    ],
)
def test_capture_histories_by_period(catalogue, period, expected):
    rows = {row[0]: " ".join(row[1:]) for row in read_csv(export_captures(catalogue, period=period))}
    assert len(rows) == 4 and rows.items() >= expected.items()


def test_mark_input_has_groups_and_inert_names(catalogue):
    gallery("annotate", catalogue, pd.DataFrame({"individual": ["ada", "Bo"], "sex": ["F", "M"]}))
    assert export_captures(catalogue, "c.inp", by="sex").read_text().splitlines() == [
        "/* Occasions: 2021, 2023, 2024 */",
        "/* Groups by sex: f, m, unknown */",
        "/* =x / 111 1 <img src=x> */ 010 0 0 1;",
        "/* Ada */ 110 1 0 0;",
        "/* Bo */ 101 0 1 0;",
    ]


def test_undated_and_unreviewed_images_never_count_silently(catalogue, tmp_path):
    season = write_external_embeddings(tmp_path / "q", np.eye(5)[[0, 2]] + 0.1, date=["2025-01-01", ""])
    tpu_training.identify(season, catalogue, sheet=tmp_path / "a.csv", threshold=0)
    gallery("confirm", catalogue, update_sheet(tmp_path / "a.csv", reviewed=["", "x"]), keep_unreviewed=True)
    with pytest.raises(InputError, match=r"1 images have no date(?s:.*)q1"):
        export_captures(catalogue)
    for include in (False, True):
        rows = read_rows(export_captures(catalogue, skip_undated=True, include_unreviewed=include))
        assert (rows[1]["individual"], rows[1]["2025"]) == ("Ada", str(int(include)))
    gallery("annotate", catalogue, pd.DataFrame({"image": ["q1"], "date": ["01/02/2025"]}))
    with pytest.raises(InputError, match=r"day first or month first(?s:.*)q1: 01/02/2025"):
        export_captures(catalogue)


@given(st.lists(st.dates(datetime.date(1950, 1, 1), datetime.date(2099, 1, 1)), min_size=1, max_size=4))
def test_a_date_is_read_rightly_or_not_at_all(dates):
    for pattern in ("%Y-%m-%d", "%Y:%m:%d 10:00:00", "%Y%m%d", "%d-%b-%Y", "%d/%m/%Y", "%m/%d/%Y 10:00", "%d.%m.%Y"):
        expected = {date.strftime(pattern): date for date in dates}
        actual = parse_dates(expected)
        is_settled = "%Y" in pattern[:2] or "%b" in pattern or any(date.day > 12 for date in dates)
        assert actual == expected if is_settled else actual.items() <= expected.items()


def test_sightings_are_corrected_through_annotate(catalogue, tmp_path):
    gallery("export", catalogue, sightings=tmp_path / "s.csv")
    row = read_rows(tmp_path / "s.csv")[3]
    assert (row["individual"], row["date"], row["reviewed"]) == (f"'{HOSTILE}", "2023-06-01 10:00:00", "yes")
    gallery("annotate", catalogue, update_sheet(tmp_path / "s.csv", site=["Cove"], date=["1/3/2021", "2022-02-02"]))
    columns = Embeddings.open(catalogue).columns
    assert (columns["site"][:2], columns["date"][:2]) == (["Cove", ""], ["2021-03-01", "2022-02-02"])
    with pytest.raises(InputError, match="changes no label"):
        gallery("annotate", catalogue, update_sheet(tmp_path / "s.csv", individual=["Bo"]))


def test_annotate_refuses_a_reused_file_name_without_its_season(catalogue, tmp_path):
    season = write_external_embeddings(tmp_path / "june", [[1.0, 1, 0, 0, 0]], ids=["0.jpg"])
    gallery("confirm", catalogue, pd.DataFrame({"image": ["0.jpg"], "answer": ["Bo"]}), query=season)
    table = write_csv(tmp_path / "t.csv", ["File", "site"], [("0.jpg", "Cove")])
    with pytest.raises(InputError, match=r"row 2: '0\.jpg' could be 0\.jpg or 2/0\.jpg"):
        gallery("annotate", catalogue, table)
    gallery("annotate", catalogue, table, query=season)
    gallery("annotate", catalogue, write_csv(table, ["image", "site"], [("1.JPG", "Bay")]))
    assert Embeddings.open(catalogue).columns["site"] == ["", "Bay", "", "", "", "Cove"]


def test_an_individuals_attributes_follow_it(catalogue):
    gallery("annotate", catalogue, pd.DataFrame({"name": ["Ada"], "sex": ["F"]}))
    gallery("rename", catalogue, "Ada", "Eve")
    gallery("relabel", catalogue, "2.jpg", "Ada")
    assert Embeddings.open(catalogue).columns["sex"] == ["F", "F", "F", "", ""]
    assert gallery("list", catalogue).rows[2] == {
        "individual": "Eve",
        "images": 3,
        "unreviewed": 0,
        "days": 3,
        "first_seen": "2021-03-01",
        "last_seen": "2023-12-31",
        "former_names": "Ada",
        "sex": "F",
    }
    assert [row["image"] for row in gallery("list", catalogue, "Ada").rows] == ["0.jpg", "1.jpg", "2.jpg"]
    with pytest.raises(InputError, match=r"did you mean 'Eve'.*--new"):
        gallery("relabel", catalogue, "4.jpg", "eve")


def test_a_portable_copy_needs_nothing_else(run, tmp_path):
    gallery("add", tmp_path / "g", write_catalogue(tmp_path / "images", ["Ada", "Bo"]), run=run)
    expected = read_labels(tmp_path / "g")
    gallery("remove", tmp_path / "g", "Ada")
    gallery("rename", tmp_path / "g", "Bo", HOSTILE)
    gallery("export", tmp_path / "g", copy=tmp_path / "copy")
    with pytest.raises(InputError, match="already holds"):
        gallery("export", tmp_path / "g", copy=tmp_path / "copy")
    for name in ("g", "images"):
        shutil.rmtree(tmp_path / name)
    page = Path(tpu_training.report(tmp_path / "copy")).read_text()
    assert page.count("data:image/jpeg") == 2 and "<img src=x>" not in page and "&lt;img src=x&gt;" in page
    gallery("undo", tmp_path / "copy", to=1)
    gallery("refresh", tmp_path / "copy", run)
    assert read_labels(tmp_path / "copy") == expected


def test_an_exported_table_that_a_spreadsheet_saved_changes_nothing(catalogue, tmp_path):
    gallery("annotate", catalogue, pd.DataFrame({"name": ["Ada"], "sex": ["F"]}))
    gallery("export", catalogue, sightings=tmp_path / "s.csv")
    for dates in (
        ["3/1/2021", "12/31/2023 23:30", "44275", "6/1/2023 10:00"],
        ["1/3/21", "31.12.2023", None, "1/6/2023"],
    ):
        gallery("annotate", catalogue, update_sheet(tmp_path / "s.csv", date=dates))
    assert len(gallery("history", catalogue).rows) == 2
    gallery(
        "annotate", catalogue, pd.DataFrame({"image": ["0.jpg", "2.jpg"], "date": ["03/01/2021", "25/03/2021 9:30"]})
    )
    assert Embeddings.open(catalogue).columns["date"][:3:2] == ["2021-01-03", "2021-03-25 9:30"]


def test_annotate_refuses_a_file_name_that_now_holds_another_image(run, tmp_path):
    gallery("add", tmp_path / "g", write_catalogue(tmp_path / "card", ["Ada"]), run=run)
    write_image(tmp_path / "card/Ada/0.jpg", 5)
    with pytest.raises(InputError, match="has been overwritten"):
        gallery("annotate", tmp_path / "g", pd.DataFrame({"image": ["0.jpg"], "site": ["Bay"]}))


def test_occasions_from_a_column_are_in_order_of_time(catalogue):
    seasons = {"image": [f"{n}.jpg" for n in range(5)], "season": ["Spring", "Autumn", "spring", "Summer", "Autumn"]}
    gallery("annotate", catalogue, pd.DataFrame(seasons))
    assert read_csv(export_captures(catalogue, period="season"))[0] == ["individual", "Spring", "Summer", "Autumn"]
