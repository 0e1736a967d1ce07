"""`gallery add`: labelled image files join a gallery. Only those that it does not hold are embedded."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError, format_list, make_unknown_name_error
from tfrecords_tools.common.labels import is_individual, normalize_label
from tfrecords_tools.common.messages import logger
from tfrecords_tools.common.names import split_path
from tfrecords_tools.common.tables import TableSource
from tfrecords_tools.images.boxes import SUBJECT_CROP, WHOLE_IMAGE_CROP
from tfrecords_tools.images.keys import is_vector_key
from tfrecords_tools.records.reader import Records
from tfrecords_tools.sources.file_dataset import ImageFileDataset, open_images
from tpu_training.evaluation.encounters import COPY_COSINE
from tpu_training.formats.embeddings import Embeddings
from tpu_training.formats.gallery import files
from tpu_training.formats.gallery.state import GalleryImage, GalleryState
from tpu_training.formats.items import build_items, get_path_and_box
from tpu_training.formats.manifests import EmbeddingsManifest, VectorSettings
from tpu_training.gallery import images as gallery_images
from tpu_training.gallery.compatibility import get_settings, open_embedder
from tpu_training.gallery.labels import ChangeReport, is_stale_label, merge_columns, set_label
from tpu_training.gallery.names import NameIndex, fold_spelling, to_name_keys
from tpu_training.gallery.transaction import Transaction, open_transaction
from tpu_training.search.index import build_index


def add_images(
    directory: storage.PathLike,
    source: TableSource,
    run: storage.PathLike | None = None,
    label: str | None = None,
    crop: str | None = None,
    new: str | Iterable[str] = (),
    restore: bool = False,
    skip_bad: bool = False,
    **options: Any,
) -> str:
    """Adds a directory, a table or records, and creates the gallery if there is none.

    Args:
        run: The model. By default the gallery's own, or the default backbone.
        label: One name for all the images, in place of the source's.
        crop: The box source to use, if there are several, or "whole".
        new: Labels that are new individuals, although they are spelt like an existing name or a placeholder.
        restore: Whether removed images and individuals come back.
        skip_bad: Whether unreadable images are left out. Otherwise they are an error.
        options: How to read `source`, as in `records`.
    """
    image_set = open_images(source, skip_bad, **options)
    stated_labels = [label] * len(image_set.items) if label else image_set.items["label"].tolist()
    ids = image_set.items["id"].tolist()
    command = ["gallery", "add", image_set.path, *(["--label", label] if label else []), *["--restore"] * restore]
    with open_transaction(directory, command, source, may_create=True) as transaction:
        state, names, new_keys = transaction.state, NameIndex(transaction.state), to_name_keys(new)
        resolved = _resolve_labels(names, set(stated_labels), new_keys)
        if not state.images:
            _require_labels([id_ for id_, name in zip(ids, stated_labels, strict=True) if not resolved[name]])
        if (crop or (state.settings or VectorSettings()).crop) == SUBJECT_CROP:
            from tpu_training.inference.subjects import add_subject_boxes

            image_set = add_subject_boxes(image_set)
        offered = _read_offered_images(image_set, _select_crop(transaction, image_set, crop), stated_labels)
        keys, labels = offered.get_keys(), [resolved[each] for each in stated_labels]
        rows = gallery_images.select_distinct_rows(keys, labels, ids, image_set.path)
        rows.sort(key=image_set.items["position"].tolist().__getitem__)  # Records are shuffled.
        serials = gallery_images.find_serials(state, offered, keys)

        report, new_rows, held = ChangeReport(), [], {}
        for row in rows:
            serial = serials[row]
            if serial is not None and not state.images[serial].is_removed:
                held[row] = serial
            elif not restore and (serial is not None or names.is_removed(labels[row])):
                report.removed.append(ids[row])
            else:
                new_rows.append(row)
        unnamed_ids = [ids[row] for row in new_rows if not labels[row]]
        if all(labels[row] for row in held):
            _require_labels(unnamed_ids)
        elif unnamed_ids:  # The source is a season's directory, passed to restore the copies of its confirmed images.
            logger.warning(
                f"{len(unnamed_ids):,} images have no name and are not in the gallery, so they are left out."
            )
            new_rows = [row for row in new_rows if labels[row]]
        embedded = _embed_rows(transaction, image_set, offered, new_rows, run) if new_rows else None
        if embedded is not None:
            new_images = _store_images(transaction, embedded, [labels[row] for row in new_rows], offered, new_rows)
            held |= _attach_to_vectors(transaction, embedded, new_images)
            gallery_images.insert_or_restore(
                state, [(serials[row], new_images[row]) for row in new_rows if row not in held]
            )
        _update_held_images(state, offered, held, labels, names, report)
        gallery_images.repair_copies(transaction.directory, state, offered, held)
        added_count = len(set(new_rows) - held.keys())
        summary = f"added {added_count:,} images; {len(held) + len(keys) - len(rows):,} were there already"
        return transaction.commit_changes(summary + report.summarise_changes())


def _resolve_labels(names: NameIndex, labels: set[str], new_keys: set[str]) -> dict[str, str]:
    """Returns each label's individual, or an empty string if it names none."""
    resolved = {
        label: names.resolve_label(label, normalize_label(label) in new_keys) if is_individual(label) else ""
        for label in labels
    }
    spellings: dict[str, str] = {}
    for label in sorted(set(resolved.values()) - {""}):
        is_unmarked = names.resolve_name(label) is None and normalize_label(label) not in new_keys
        if is_unmarked and (first := spellings.setdefault(fold_spelling(label), label)) != label:
            raise InputError(
                f"{first!r} and {label!r} are spelt almost alike. Use one spelling or, if they are two individuals, "
                f"pass --new {label!r}."
            )
    return resolved


def _require_labels(unnamed_ids: Sequence[str]) -> None:
    if unnamed_ids:
        raise InputError(
            f"These images name no individual. Use a subdirectory each, or --label:{format_list(unnamed_ids)}"
        )


def _select_crop(transaction: Transaction, image_set: Records | ImageFileDataset, crop: str | None) -> str:
    """Boxes that were passed are always used, even in a gallery that was started from whole images."""
    box_names, gallery_crop = (
        list(image_set.get_box_counts()),
        (transaction.state.settings or VectorSettings()).crop_name,
    )
    if isinstance(image_set, Records) and transaction.state.settings:  # Their boxes were not passed for this command.
        crop = crop or gallery_crop
    if crop is None and gallery_crop == WHOLE_IMAGE_CROP and len(box_names) > 1:
        raise InputError(
            f"{image_set.path} has {' and '.join(box_names)} boxes. Pick one, or {WHOLE_IMAGE_CROP}, with --crop."
        )
    selected = crop or (gallery_crop if gallery_crop != WHOLE_IMAGE_CROP else next(iter(box_names), WHOLE_IMAGE_CROP))
    if (
        gallery_crop != WHOLE_IMAGE_CROP
        and selected != WHOLE_IMAGE_CROP
        and (selected != gallery_crop or selected not in box_names)
    ):
        raise InputError(
            f"{transaction.directory} holds {gallery_crop} crops. Pass --boxes {gallery_crop}=FILE, or "
            f"--crop {WHOLE_IMAGE_CROP} if the images are cropped already."
        )
    if selected not in (WHOLE_IMAGE_CROP, *box_names):
        raise make_unknown_name_error("crop source", selected, [WHOLE_IMAGE_CROP, *box_names])
    if selected != WHOLE_IMAGE_CROP and (unboxed_count := len(image_set.items) - image_set.get_box_counts()[selected]):
        logger.warning(
            f"{unboxed_count:,} of {len(image_set.items):,} images have no {selected} box, and are used whole."
        )
    return selected


def _read_offered_images(image_set: Records | ImageFileDataset, crop: str, labels: list[str]) -> Embeddings:
    """Returns the images with their keys and `labels`, and with vectors of no meaning."""
    items = build_items(image_set, crop)
    items.labels = labels
    manifest = EmbeddingsManifest(crop=crop, source=image_set.path if isinstance(image_set, Records) else None)
    return Embeddings(**vars(items), vectors=np.zeros((len(items), 1)), path=image_set.path, manifest=manifest)


def _embed_rows(
    transaction: Transaction,
    image_set: Records | ImageFileDataset,
    offered: Embeddings,
    rows: list[int],
    run: storage.PathLike | None,
) -> Embeddings:
    state = transaction.state
    embedder = open_embedder(transaction.directory, state.settings, run)
    embedded = embedder.embed_images(image_set, offered.manifest.crop_name, np.array(rows))
    if embedded.get_keys() != offered.select_rows(np.array(rows)).get_keys():
        raise InputError(f"{image_set.path}: some images changed while they were read. Run this command again.")
    if not state.settings:
        state.settings = get_settings(embedded)
    elif run:
        state.settings = replace(state.settings, run=embedded.manifest.run)  # The model has moved.
    embedded.manifest.source = offered.manifest.source
    return embedded


def _store_images(
    transaction: Transaction, embedded: Embeddings, labels: Sequence[str], offered: Embeddings, rows: Sequence[int]
) -> dict[int, GalleryImage]:
    """Returns the image for each of the offered `rows`, which `embedded` holds in order."""
    directory, settings = transaction.directory, transaction.state.settings
    segment = gallery_images.store_segment(directory, embedded, transaction.state.has_local)
    images = gallery_images.build_images(embedded, segment, gallery_images.store_copies(directory, embedded))
    gallery_images.warn_missing_copies(images, settings)
    return {
        row: image._replace(label=label, source_label=offered.labels[row])
        for row, image, label in zip(rows, images, labels, strict=True)
    }


def _attach_to_vectors(
    transaction: Transaction, embedded: Embeddings, images: dict[int, GalleryImage]
) -> dict[int, int]:
    """Finds the images that format version 1 stored without a digest by their vectors, and gives them their keys.

    Returns their serial numbers, by offered row.
    """
    state, attached = transaction.state, dict[int, int]()
    keyless = {serial: image for serial, image in state.get_live_images().items() if is_vector_key(image.key)}
    if keyless:
        serials = list(keyless)
        vectors = files.read_rows(transaction.directory, list(keyless.values()), files.VECTORS_ARRAY)
        cosines, matches = build_index(vectors, "numpy").search(embedded.vectors, 1)
        for (row, image), (cosine,), (match,) in zip(images.items(), cosines, matches, strict=True):
            if cosine >= COPY_COSINE and keyless.pop(serials[match], None):
                attached[row] = serials[match]
                fields = ("key", "segment", "row", "copy", "path", "box")
                state.update_image(attached[row], **{name: getattr(image, name) for name in fields})
    return attached


def _update_held_images(
    state: GalleryState,
    offered: Embeddings,
    held: dict[int, int],
    labels: Sequence[str],
    names: NameIndex,
    report: ChangeReport,
) -> None:
    """Takes a source's corrections and metadata. A source that has not changed undoes no later correction."""
    conflicts = []
    for row, serial in held.items():
        image, stated_label, (path, _) = state.images[serial], offered.labels[row], get_path_and_box(offered, row)
        is_second_file = path != image.path and gallery_images.is_original_present(image)
        was_moved = not is_second_file and _is_label_directory(stated_label, path, image.path)
        is_stale = is_stale_label(image, stated_label, names)
        if not labels[row]:
            pass
        elif labels[row] == image.label:
            state.update_image(serial, is_reviewed=True, source_label=stated_label)
        elif is_second_file and not is_stale and image.is_reviewed and image.label:
            conflicts.append(f"{path or offered.ids[row]} ({labels[row]}) is {image.id} ({image.label})")
        # A migrated image has no `source_label`, so a difference may come from a rename that is not on record.
        elif not (image.is_reviewed and image.label) or ((was_moved or image.source_label) and not is_stale):
            report.record_relabelled(image, labels[row])
            set_label(state, serial, labels[row])
            state.update_image(serial, source_label=stated_label)
            state.removed_names.pop(normalize_label(labels[row]), None)
        else:
            report.record_stale(image, labels[row])
        if path and not is_second_file:
            state.update_image(serial, path=path)
        merge_columns(state, serial, gallery_images.get_row_columns(offered, row), report)
    if conflicts:
        raise InputError(
            f"{offered.path} has images that the gallery holds under another name. Delete the wrong file, or correct "
            f"the gallery with `gallery relabel`:{format_list(conflicts)}"
        )


def _is_label_directory(label: str, path: str, previous_path: str) -> bool:
    """Whether a file has been moved into a directory that is named `label`."""
    return bool(previous_path) and label in split_path(path)[:-1] and label not in split_path(previous_path)[:-1]
