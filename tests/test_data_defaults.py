"""Settings that `train` derives from the training images."""

import numpy as np
import pandas as pd
import pytest
from helpers import TINY_SETTINGS, encode_image
from PIL import Image

import tpu_training as tt
from tpu_training.config import TrainConfig, load_settings
from tpu_training.data.pseudo import add_pseudo_labelled_images
from tpu_training.inference.keypoint_extraction import extract_keypoints
from tpu_training.training.asymmetry import FOREGROUND_SCORES, _count_support
from tpu_training.training.data_defaults import derive_data_defaults


def make_marked_image(label, seed, is_grey=False):
    cells = np.random.default_rng(label).random((8, 8, 3)) + 0.2 * np.random.default_rng([1, seed]).random((8, 8, 3))
    image = Image.fromarray((210 * cells).astype(np.uint8)).resize((48, 48), Image.Resampling.BICUBIC)
    return image.convert("L") if is_grey else image


def write_records(directory, class_count, class_size, mirrors=False, grey_share=0):
    random = np.random.default_rng(0)
    for number in range(class_count * class_size):
        image = make_marked_image(number % class_count, number, random.random() < grey_share)
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrors and random.random() < 0.5 else image
        image.save(directory / f"{number}.png")
    rows = (f"{number}.png,{number % class_count},e{number}\n" for number in range(class_count * class_size))
    (directory / "train.csv").write_text("image,label,encounter\n" + "".join(rows))
    return tt.records(directory / "train.csv", directory / "records")


def test_mirrored_keypoints_are_those_of_the_mirrored_image():
    image = make_marked_image(0, 0)
    original, mirrored = (
        extract_keypoints((encode_image(each, "PNG"), (0, 0, 0, 0)), FOREGROUND_SCORES)
        for each in (image, image.transpose(Image.Transpose.FLIP_LEFT_RIGHT))
    )
    assert _count_support(original, mirrored.mirror_horizontally()) > 10 * _count_support(original, mirrored)


@pytest.mark.parametrize(("class_size", "mirrors", "expected"), [(2, False, False), (2, True, True), (1, True, False)])
def test_mirroring_needs_evidence_of_symmetry(tmp_path, class_size, mirrors, expected):
    records = write_records(tmp_path, 32, class_size, mirrors)
    assert derive_data_defaults(records, TrainConfig(), {})["augment.flip"] is expected


def test_class_sizes_and_grey_images_set_what_is_not_given(tmp_path, caplog):
    given = {"augment": {"flip": True, "min_area": 0.5}}
    (tmp_path / "small").mkdir()
    defaults = derive_data_defaults(write_records(tmp_path / "small", 20, 2, grey_share=0.4), TrainConfig(), given)
    assert defaults.keys().isdisjoint(["augment.flip", "augment.min_area"])
    assert (defaults["head.learning_rate_factor"], defaults["augment.greyscale"]) == (10, 0.5)
    assert "head.learning_rate_factor=10.0" in caplog.text and "the median class has 2" in caplog.text
    assert derive_data_defaults(write_records(tmp_path, 2, 20), TrainConfig(), given) == {"batch_size": 16}


@pytest.mark.parametrize(("epochs", "expected"), [(10, 0.7), (11, None)])
def test_small_classes_get_mild_augmentation_only_for_few_epochs(tmp_path, epochs, expected):
    defaults = derive_data_defaults(write_records(tmp_path, 4, 2), TrainConfig(epochs=epochs), {"augment.flip": True})
    assert (defaults.get("augment.min_area"), defaults["head.learning_rate_factor"]) == (expected, 10)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"epochs": 3200}, {}),
        ({"epochs": 3199}, {"batch_size": 32}),
        ({"epochs": 3200, "accum_steps": 2}, {"batch_size": 32}),
        ({"epochs": 1}, {"batch_size": 16}),
        ({"epochs": 3200, "frozen_blocks": 8}, {}),
        ({"epochs": 3199, "frozen_blocks": 8}, {"head.learning_rate_factor": 10}),
    ],
)
def test_a_short_run_gets_a_smaller_batch_or_faster_centres(tmp_path, settings, expected):
    defaults = derive_data_defaults(write_records(tmp_path, 2, 20), TrainConfig(**settings), {"augment.flip": True})
    assert defaults == expected


@pytest.mark.parametrize(("source", "expected"), [(None, 16), ("teacher", 32), ("pseudo_labels", 32)])
def test_the_batch_rule_counts_images_that_a_teacher_or_pseudo_labels_add(tmp_path, source, expected):
    records = write_records(tmp_path, 2, 20)
    table = pd.read_csv(tmp_path / "train.csv", dtype=str)
    table.loc[20:, "label"] = ""
    half_labelled = table[:20] if source == "pseudo_labels" else table
    settings = {
        "teacher": {"teacher": {"embeddings": "teacher"}},
        "pseudo_labels": {"pseudo_labels": {"records": records.path, "table": str(tmp_path / "train.csv")}},
    }
    config, given = TrainConfig(epochs=1600, **settings.get(source, {})), {"augment.flip": True}
    images = add_pseudo_labelled_images(tt.records(half_labelled, tmp_path / "half", tmp_path), config.pseudo_labels)
    assert derive_data_defaults(images, config, given)["batch_size"] == expected


@pytest.mark.slow
def test_a_run_keeps_what_it_derived_and_an_earlier_one_derives_nothing(tmp_path, monkeypatch):
    from tpu_training.training import data_defaults

    records, settings = write_records(tmp_path, 8, 2), TINY_SETTINGS | {"epochs": 1}
    run = tt.train(records, tmp_path / "run", **settings, augment={"shear": 0.1})
    assert (run.config.head.learning_rate_factor, run.config.augment.shear) == (10, 0.1)
    monkeypatch.setitem(data_defaults.FAST_CENTRE_SETTINGS, "head.learning_rate_factor", 3)
    assert tt.train(records, tmp_path / "run", **settings, augment={"shear": 0.1}).config == run.config
    with pytest.raises(tt.InputError, match=r"augment\.shear"):
        tt.train(records, tmp_path / "run", **settings)

    earlier = load_settings(TrainConfig, run.manifest.config, {"augment": TrainConfig().augment.model_dump()})
    earlier.head.learning_rate_factor = 1
    run.update_manifest(format_version=2, config=earlier.model_dump(), data_defaults={})
    assert tt.train(records, tmp_path / "run", **settings).config == earlier
