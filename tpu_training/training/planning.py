"""From records or embeddings, and settings, to a job."""

from dataclasses import replace

import numpy as np

from tfrecords_tools.common import storage
from tfrecords_tools.common.labels import normalize_label_spellings
from tfrecords_tools.images.boxes import SUBJECT_CROP
from tfrecords_tools.records.reader import Records
from tpu_training.config import FuseConfig, TrainConfig
from tpu_training.data.augment import Augmentation
from tpu_training.data.joining import JoinedEmbeddings
from tpu_training.data.loader import VectorLoader
from tpu_training.data.pseudo import PseudoLabelledImageSet, TrainingImages, get_labelled_records
from tpu_training.data.splits import compute_validation_split_mask
from tpu_training.evaluation.encounters import Encounters, find_encounters
from tpu_training.evaluation.validation import ValidationSet
from tpu_training.formats.embeddings import Embeddings
from tpu_training.formats.items import Items, build_items
from tpu_training.formats.run import TRAINING_DIGESTS_DTYPE, StoredRun, make_training_digests, match_training_digests
from tpu_training.inference.subjects import add_subject_boxes_to_records
from tpu_training.training.image_inputs import ImageInputs
from tpu_training.training.initialization import find_parent_run
from tpu_training.training.job import FixedInputs, TrainingJob, clear_placeholder_labels, compute_supervised_mask
from tpu_training.training.teacher import TeacherTargets


def plan_training_job(
    images: TrainingImages,
    config: TrainConfig,
    resumed: StoredRun | None = None,
    augmentation: Augmentation | None = None,
) -> TrainingJob:
    images = _add_subject_boxes(images) if SUBJECT_CROP in config.training_crops else images
    labelled = get_labelled_records(images)
    items = build_items(labelled)
    clear_placeholder_labels(items, labelled.path, resumed, bool(config.teacher.embeddings))
    encounters = find_encounters([items], config.validation.group, "validation.group")
    held_out = (
        _load_held_out_mask(items, resumed)
        if resumed
        else compute_validation_split_mask(items, encounters.codes[0], config.validation)
    )
    checked = [labelled]
    if isinstance(images, PseudoLabelledImageSet):
        images = images.exclude_unseen_classes(held_out)
        checked.append(images.pseudo_labelled_records)
        labels, items = items.labels, build_items(images)
        items.labels = labels + normalize_label_spellings(labels + items.labels[len(labels) :])[len(labels) :]
        held_out = np.pad(held_out, (0, len(items) - len(held_out)))
        encounters = _append_singleton_encounters(encounters, len(items))
    for each in checked:
        for crop in config.crops:
            each.check_crop(crop)

    digests = images.load_signatures()["digest"]
    parent = find_parent_run(config)
    inherited = parent.load_training_digests() if parent else None
    inherited = np.zeros(0, TRAINING_DIGESTS_DTYPE) if inherited is None else inherited[inherited["is_trained"]]
    items.held_out, items.trained = held_out, match_training_digests(inherited, digests)[1]
    teacher = TeacherTargets.load(config, items)
    seen = np.concatenate(
        [
            make_training_digests(digests, ~held_out)[compute_supervised_mask(items, teacher)],
            inherited[~np.isin(inherited["digest"], digests[~held_out])],
        ]
    )
    inputs = ImageInputs(images, config, augmentation)
    return TrainingJob(
        config, items, encounters, seen, inputs, config.second_head, teacher, config.augment.mirrored_identities
    )


def compute_training_fingerprint(images: TrainingImages, config: TrainConfig) -> str:
    """The fingerprint of `plan_training_job`'s images and teacher, without the work of planning."""
    if not config.teacher.embeddings:
        return images.fingerprint
    teacher = Embeddings.open(config.teacher.embeddings)
    return storage.compute_fingerprint(images.fingerprint, teacher.checksum, teacher.ids)


def plan_validation(records: Records, run: StoredRun) -> tuple[Items, Encounters, ValidationSet]:
    """A stored run's validation, to score it again."""
    items = build_items(records)
    assert items.signatures is not None
    items.held_out, seen = _load_held_out_mask(items, run), run.load_training_digests()
    items.trained = ~items.held_out if seen is None else match_training_digests(seen, items.signatures["digest"])[1]
    encounters = find_encounters([items], run.config.validation.group, "validation.group")
    return items, encounters, ValidationSet(items, encounters)


def plan_fusion_job(joined: JoinedEmbeddings, config: FuseConfig, resumed: StoredRun | None = None) -> TrainingJob:
    items = joined.items
    clear_placeholder_labels(items, joined.parts[0].path, resumed)
    with_vectors = Embeddings(**vars(items), vectors=joined.parts[0].vectors, path=joined.parts[0].path)
    encounters = find_encounters([with_vectors], config.validation.group, "validation.group")
    if resumed:
        held_out = _load_held_out_mask(items, resumed)
    elif not items.trained.any():
        held_out = compute_validation_split_mask(items, encounters.codes[0], config.validation)
    else:  # Only images that no model trained on give an honest score.
        held_out = items.held_out & (config.validation.share != 0)
    planned = Items(items.ids, items.labels, held_out, items.trained, items.columns)
    return TrainingJob(
        config,
        planned,
        encounters,
        make_training_digests(joined.compute_digests(), ~held_out)[compute_supervised_mask(items)],
        FixedInputs(VectorLoader(joined)),
    )


def _add_subject_boxes(images: TrainingImages) -> TrainingImages:
    if isinstance(images, Records):
        return add_subject_boxes_to_records(images)
    return replace(
        images,
        labelled_records=add_subject_boxes_to_records(images.labelled_records),
        pseudo_labelled_records=add_subject_boxes_to_records(images.pseudo_labelled_records),
    )


def _load_held_out_mask(items: Items, resumed: StoredRun) -> np.ndarray:
    """A run keeps the split that it began with, whatever rule made it."""
    held_out = set(resumed.held_out())
    return np.array([id_ in held_out for id_ in items.ids])


def _append_singleton_encounters(encounters: Encounters, count: int) -> Encounters:
    (codes,) = encounters.codes
    further = codes.max() + 1 + np.arange(count - len(codes))
    return Encounters([np.concatenate([codes, further])], encounters.column, encounters.merged_frame_count)
