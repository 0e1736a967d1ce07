"""Settings that follow from the training images. docs/results.md has the ablation behind each rule."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from tfrecords_tools.common.messages import logger
from tfrecords_tools.images.boxes import SUBJECT_CROP
from tfrecords_tools.records.reader import Records
from tpu_training.config import TrainConfig, flatten_settings
from tpu_training.data.pseudo import TrainingImages, get_labelled_records
from tpu_training.evaluation.encounters import find_encounters
from tpu_training.formats.items import Items, build_items
from tpu_training.formats.label_codes import encode_labels
from tpu_training.inference.subjects import add_subject_boxes_to_records
from tpu_training.training.asymmetry import PAIRS_PER_STAGE, STAGE_COUNT, is_asymmetric

SMALL_CLASS_SIZE, SAMPLED_CLASS_COUNT = 4, 1000
FAST_CENTRE_SETTINGS = {"head.learning_rate_factor": 10.0}
MILD_AUGMENTATION_SETTINGS = {"augment.min_area": 0.7, "augment.rotation_degrees": 0.0, "augment.shear": 0.0}
MAX_MILD_AUGMENTATION_EPOCHS = 10
MIN_BATCH_SIZE, TARGET_UPDATE_COUNT = 16, 2000
GREYSCALE_SHARE, MIN_MINORITY_SHARE, MAX_GREY_CHANNEL_RANGE = 0.5, 0.1, 3
DATA_DEFAULT_KEYS = (
    "augment.flip",
    "augment.greyscale",
    "batch_size",
    *FAST_CENTRE_SETTINGS,
    *MILD_AUGMENTATION_SETTINGS,
)


def list_derivable_keys(given: Mapping[str, Any]) -> list[str]:
    given_keys = flatten_settings(given)
    return [key for key in DATA_DEFAULT_KEYS if key not in given_keys]


def derive_data_defaults(images: TrainingImages, config: TrainConfig, given: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key, for the settings that `given` lacks. Each choice is logged with its reason."""
    records = get_labelled_records(images)
    keys, items = list_derivable_keys(given), build_items(records)
    (labels,) = encode_labels(items.labels)
    if not config.epochs or labels.max() < 1:
        return {}
    choices = [
        _choose_by_class_size(labels, config.epochs),
        _choose_by_update_count(_count_training_images(images, labels, config), config),
        _choose_greyscale(items),
    ]
    if "augment.flip" in keys:
        choices.append(_choose_flip(records, items, labels, config))
    defaults: dict[str, Any] = {}
    for settings, reason in choices:
        if chosen := {key: value for key, value in settings.items() if key in keys and key not in defaults}:
            logger.info(f"Chose {' '.join(f'{key}={str(value).lower()}' for key, value in chosen.items())}: {reason}.")
            defaults |= chosen
    return defaults


def _choose_by_class_size(labels: np.ndarray, epochs: int) -> tuple[dict[str, Any], str]:
    """A small class's centre is rarely updated. Mild augmentation learns it sooner, but overfits in a long run."""
    median_size = np.median(np.bincount(labels[labels >= 0]))
    settings = FAST_CENTRE_SETTINGS | (MILD_AUGMENTATION_SETTINGS if epochs <= MAX_MILD_AUGMENTATION_EPOCHS else {})
    reason = f"the median class has {median_size:g} of the {np.sum(labels >= 0):,} images"
    return settings if median_size < SMALL_CLASS_SIZE else {}, reason


def _count_training_images(images: TrainingImages, labels: np.ndarray, config: TrainConfig) -> int:
    """With the pseudo-labelled images and, for a student, the unlabelled ones."""
    omitted_count = 0 if config.teacher.embeddings else int(np.sum(labels < 0))
    return len(images.items) - omitted_count


def _choose_by_update_count(image_count: int, config: TrainConfig) -> tuple[dict[str, Any], str]:
    """A short run gains from a smaller batch if it trains all blocks, and otherwise from faster class centres."""
    batch_size, reads_per_pass = config.batch_size, image_count * config.epochs // config.accum_steps
    reason = f"a batch of {batch_size} makes only {reads_per_pass // batch_size:,} updates"
    if config.frozen_blocks:
        return FAST_CENTRE_SETTINGS if reads_per_pass < TARGET_UPDATE_COUNT * batch_size else {}, reason
    while batch_size >= 2 * MIN_BATCH_SIZE and reads_per_pass < TARGET_UPDATE_COUNT * batch_size:
        batch_size //= 2
    return {"batch_size": batch_size} if batch_size < config.batch_size else {}, reason


def _choose_greyscale(items: Items) -> tuple[dict[str, Any], str]:
    """Where grey and colour images mix, colour must not be what tells classes apart."""
    assert items.signatures is not None
    thumbnails = items.signatures["sketch"].reshape(len(items), -1, 3)
    grey_share = np.mean(np.ptp(thumbnails, axis=2).max(axis=1) <= MAX_GREY_CHANNEL_RANGE)
    is_mixed = MIN_MINORITY_SHARE <= grey_share <= 1 - MIN_MINORITY_SHARE
    return {"augment.greyscale": GREYSCALE_SHARE} if is_mixed else {}, f"{grey_share:.0%} of the images are grey"


def _choose_flip(records: Records, items: Items, labels: np.ndarray, config: TrainConfig) -> tuple[dict[str, Any], str]:
    """Mirroring asymmetric markings costs more than omitting it does elsewhere, so it needs evidence."""
    sample = _sample_classes(labels)
    encounters = find_encounters([items.select_items(sample)], config.validation.group, "validation.group")
    rows = sample[_sample_pairs(labels[sample], encounters.codes[0])]
    if len(rows) < 2 * PAIRS_PER_STAGE:
        return {"augment.flip": False}, "too few classes were seen twice to tell whether they are symmetric"
    records = add_subject_boxes_to_records(records) if config.main_crop == SUBJECT_CROP else records
    if is_asymmetric(list(records.read_images(rows, [config.main_crop] * len(rows)))):
        return {"augment.flip": False}, "images of one class match better than their mirror images do"
    return {"augment.flip": True}, "images of one class match their mirror images equally well"


def _sample_classes(labels: np.ndarray) -> np.ndarray:
    """The rows of some classes, the first of which have several images. Finding encounters takes time."""
    sizes = np.bincount(labels[labels >= 0])
    shuffled = np.random.default_rng(0).permutation(len(sizes))
    return np.flatnonzero(
        np.isin(labels, shuffled[np.argsort(sizes[shuffled] == 1, kind="stable")][:SAMPLED_CLASS_COUNT])
    )


def _sample_pairs(labels: np.ndarray, encounters: np.ndarray) -> np.ndarray:
    """Rows, of which each consecutive two have one label and different encounters. The classes take turns."""
    table = pd.DataFrame({"label": labels, "encounter": encounters})
    table = table.sample(frac=1, random_state=0).drop_duplicates()
    table["turn"] = table.groupby("label").cumcount() // 2
    table["order"] = table.groupby("label", sort=False).ngroup()
    paired = table[table.duplicated(["label", "turn"], keep=False)].sort_values(["turn", "order"])
    return paired.index.to_numpy()[: 2 * PAIRS_PER_STAGE * STAGE_COUNT]
