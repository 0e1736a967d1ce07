"""Other tools' encounter and date columns, in scores."""

import numpy as np
import pytest
from helpers import encode_image, make_image
from PIL import ExifTags, Image

import tpu_training
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.images.decoding import prepare_image
from tpu_training.formats.embeddings import Embeddings

LABELS, GROUPS = np.repeat(np.arange(20), 6), np.tile([0, 0, 1, 1, 2, 2], 20)


def make_vectors(groups):
    random = np.random.default_rng(0)
    scenes = random.normal(size=(groups.max() + 1, 32))[groups]
    return random.normal(size=(20, 32))[LABELS] + scenes + random.normal(size=(len(LABELS), 32))


def compute_top_1(vectors, groups):
    unit_vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    is_excluded = (LABELS[:, None] == LABELS) & (groups[:, None] == groups)
    return np.mean(LABELS[np.where(is_excluded, -2, unit_vectors @ unit_vectors.T).argmax(axis=1)] == LABELS)


@pytest.mark.parametrize("column", ["eventID", "EncounterId", "sequenceID", "Encounter.catalogNumber", "burst-id"])
def test_any_spelling_of_an_encounter_column_counts(column):
    groups = 3 * LABELS + GROUPS
    embeddings = Embeddings.from_arrays(make_vectors(groups), LABELS, **{column: groups})
    assert tpu_training.evaluate(embeddings).scores["top1"] == pytest.approx(compute_top_1(embeddings.vectors, groups))


def test_other_individuals_in_a_group_stay_in_the_gallery():
    embeddings = Embeddings.from_arrays(make_vectors(GROUPS), LABELS, camid=GROUPS)
    actual = tpu_training.evaluate(embeddings, group="camid").scores["top1"]
    assert actual == pytest.approx(compute_top_1(embeddings.vectors, GROUPS)) and actual < 0.5


def test_a_sighting_of_two_individuals_is_two_clusters():
    labels, random = np.repeat((np.arange(12) + 1) // 2 % 6, 3), np.random.default_rng(0)
    vectors = random.normal(size=(6, 32))[labels] + 0.3 * random.normal(size=(36, 32))
    assert tpu_training.cluster(Embeddings.from_arrays(vectors, labels, sighting_id=np.arange(36) // 6)).score == 1


def evaluate_by_date(*dates):
    cells = np.resize(dates, len(LABELS))
    embeddings = Embeddings.from_arrays(make_vectors(GROUPS), LABELS, date=cells)
    return tpu_training.evaluate(embeddings, time="date", since="2024-01-01")


@pytest.mark.parametrize(
    "dates",
    [
        ("2023-12-31T22:00:00-08:00", "2024-01-01T08:00:00+10:00"),
        ("05-Jun-2023", "05-Feb-2024 05:30:00"),
        ("December 31, 2023 11:59 PM", "1st January 2024"),
        ("31/12/2023", "02/01/2024"),
        ("2023", "2024-03"),
    ],
)
def test_dates_are_read_as_written(dates):
    evaluation = evaluate_by_date(*dates)
    assert (evaluation.queries, evaluation.gallery) == (60, 60)


@pytest.mark.parametrize("missing", ["", "NA", "NaT", "null", "#N/A", "2000-00-00 00:00:00"])
def test_undated_images_are_counted(missing):
    evaluation = evaluate_by_date("2023-06-01", missing, "2024-02-01")
    assert (evaluation.queries, evaluation.gallery) == (40, 40) and "40 images have no date" in repr(evaluation)


def test_an_ambiguous_date_is_refused():
    with pytest.raises(InputError, match="either way round"):
        evaluate_by_date("05/06/2023", "05/06/2024")


@pytest.mark.parametrize(("time", "is_valid"), [("2000:00:00 00:00:00", False), ("2021:02:28 23:59:00", True)])
def test_only_a_real_exif_time_is_stored(time, is_valid):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = time
    assert ("exif_time" in prepare_image(encode_image(make_image(0, 0), exif=exif)).exif) == is_valid
