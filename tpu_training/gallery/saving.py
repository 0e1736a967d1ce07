"""`Gallery.save`: an open gallery and its unsaved images join a directory, as one logged change."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError, format_list
from tfrecords_tools.common.labels import normalize_label
from tfrecords_tools.common.messages import logger
from tpu_training.formats.embeddings import Embeddings
from tpu_training.formats.gallery import files
from tpu_training.formats.gallery.state import GalleryImage, GalleryState
from tpu_training.formats.items import concatenate_items
from tpu_training.formats.manifests import VectorSettings
from tpu_training.gallery import images as gallery_images
from tpu_training.gallery.compatibility import get_settings, require_compatible
from tpu_training.gallery.labels import ChangeReport, is_stale_label, merge_columns, set_label
from tpu_training.gallery.names import NameIndex, find_reassigned_names
from tpu_training.gallery.transaction import Transaction, open_transaction, read_gallery


class UnsavedImage(NamedTuple):
    embeddings: Embeddings
    """One row."""
    copy: str
    """The name of its copy, in the process's temporary directory."""
    restore: bool
    replaced_id: str | None
    """The id under which the open gallery holds the same image, if it does."""
    labels_checksum: str | None
    """Of the version in which its label was chosen."""


def save_gallery(
    out: storage.PathLike, source: str | None, unsaved: Sequence[UnsavedImage], settings: VectorSettings
) -> None:
    """Nothing that `out` holds is lost: its history stays, and so do its later corrections and removals.

    Args:
        source: The directory that the gallery was opened from, if any.
        settings: Those of the open gallery's model.
    """
    with open_transaction(out, ["Gallery.save"], source, may_create=True) as transaction:
        report, is_other_directory = ChangeReport(), source is not None and not storage.is_same_path(source, out)
        if source and is_other_directory and not transaction.history.entries:
            transaction.stage_source(source)
            is_other_directory = False
        state, count_before = transaction.state, len(transaction.state.get_live_images())
        stored = state.settings or settings
        if stored.model not in (None, settings.model):
            raise InputError(f"{out} holds vectors made with another model. Save the gallery elsewhere.")
        # Earlier formats and other tools state few settings.
        state.settings = replace(VectorSettings(**settings.to_dict() | stored.to_dict()), local=stored.local)
        if source and is_other_directory:
            _merge_gallery(transaction, source, report)
        if unsaved:
            _merge_unsaved_images(transaction, unsaved, report)
        added_count = len(state.get_live_images()) - count_before
        transaction.commit_changes(f"saved {added_count:,} new images{report.summarise_changes()}")
        transaction.commit_staged()


def _merge_gallery(transaction: Transaction, source: str, report: ChangeReport) -> None:
    """Takes over another gallery's images, removals and corrections."""
    state, (log, source_state) = transaction.state, read_gallery(source)
    embeddings = Embeddings.from_gallery(log, source_state) if log.commit_count else Embeddings.open(source)
    serials_by_key, live_images = gallery_images.index_by_key(state), list(source_state.get_live_images().values())
    # An image that was once removed here, and is live now, has been restored on purpose.
    restored_keys = {image.key for image in transaction.history.list_all_images() if image.is_removed}
    kept_keys = restored_keys | {image.key for image in live_images}
    removed_keys = {image.key for image in source_state.images.values()} - kept_keys
    if removed := sorted(serials_by_key[key] for key in removed_keys & serials_by_key.keys()):
        ids = [state.images[serial].id for serial in removed]
        logger.warning(f"{len(ids):,} images are removed, as they were from {source}:{format_list(ids, 10)}")
    for serial in removed:
        state.update_image(serial, is_removed=True)
    labels, reviewed = [image.label for image in live_images], [image.is_reviewed for image in live_images]
    new_rows = _merge_rows(state, embeddings, labels, reviewed, [False] * len(embeddings), report)
    if new_rows:
        added = embeddings.select_rows(np.array(list(new_rows)))
        images = _store_rows(transaction, added, gallery_images.store_copies(transaction.directory, added))
        images = [
            image._replace(
                is_reviewed=live_images[row].is_reviewed, path=live_images[row].path, box=live_images[row].box
            )
            for row, image in zip(new_rows, images, strict=True)
        ]
        _insert_rows(state, new_rows, images)
    current_names = NameIndex(state).current
    state.aliases = {
        key: name for key, name in (source_state.aliases | state.aliases).items() if key not in current_names
    }
    state.removed_names = source_state.removed_names | state.removed_names
    state.attributes = source_state.attributes | state.attributes


def _merge_unsaved_images(transaction: Transaction, unsaved: Sequence[UnsavedImage], report: ChangeReport) -> None:
    state, parts = transaction.state, [image.embeddings for image in unsaved]
    _resolve_reassigned_names(transaction, unsaved)
    vectors = np.vstack([part.vectors for part in parts])
    embeddings = Embeddings(
        **vars(concatenate_items(parts)), vectors=vectors, path="The gallery", manifest=parts[0].manifest
    )
    serials_by_id = {image.id: serial for serial, image in state.images.items()}
    for image in unsaved:  # An explicit correction, which an earlier label does not make stale.
        serial = serials_by_id.get(image.replaced_id or "")
        (image_id,), (label,) = image.embeddings.ids, image.embeddings.labels
        if serial is not None and state.images[serial].key in image.embeddings.get_keys():
            set_label(state, serial, NameIndex(state).resolve_name(label) or label)
            state.update_image(serial, id=state.images[serial].id if image_id in serials_by_id else image_id)
    restores = [image.restore for image in unsaved]
    if new_rows := _merge_rows(state, embeddings, embeddings.labels, [True] * len(unsaved), restores, report):
        added, copies = embeddings.select_rows(np.array(list(new_rows))), []
        for row, key in zip(new_rows, added.get_keys(), strict=True):
            content = storage.read_bytes(files.get_copy_path(storage.get_temporary_directory(), unsaved[row].copy))
            copies.append(gallery_images.StoredCopy(files.write_copy(transaction.directory, content), key))
        _insert_rows(state, new_rows, _store_rows(transaction, added, copies))


def _resolve_reassigned_names(transaction: Transaction, unsaved: Sequence[UnsavedImage]) -> None:
    """Another writer may have given an unsaved image's label to another individual meanwhile."""
    names = NameIndex(transaction.state)
    for checksum in {image.labels_checksum for image in unsaved}:
        parts = [image.embeddings for image in unsaved if image.labels_checksum == checksum]
        resolved = {part.labels[0]: names.resolve_name(part.labels[0]) or part.labels[0] for part in parts}
        reassigned = find_reassigned_names(transaction.history, transaction.state, checksum, resolved)
        for part in parts:
            if (label := reassigned.get(part.labels[0], part.labels[0])) is None:
                raise InputError(f"{part.labels[0]!r} was removed, and its name reused. Add {part.ids[0]} again.")
            part.labels = [label]


def _merge_rows(
    state: GalleryState,
    embeddings: Embeddings,
    labels: Sequence[str],
    reviewed: Sequence[bool],
    restores: Sequence[bool],
    report: ChangeReport,
) -> dict[int, tuple[int | None, str]]:
    """Updates the images that `state` holds. Returns each other row's tombstone serial, if any, and name."""
    names, new_rows = NameIndex(state), {}
    for row, serial in enumerate(gallery_images.find_serials(state, embeddings, embeddings.get_keys())):
        label = names.resolve_name(labels[row]) or labels[row]
        if serial is None or state.images[serial].is_removed:
            if restores[row] or (serial is None and not names.is_removed(label)):
                new_rows[row] = serial, label
            else:
                report.removed.append(embeddings.ids[row])
            continue
        image = state.images[serial]
        merge_columns(state, serial, gallery_images.get_row_columns(embeddings, row), report)
        if not label or not reviewed[row] or label == image.label:
            continue
        if is_stale_label(image, labels[row], names):
            report.record_stale(image, label)
        else:
            report.record_relabelled(image, label)
            set_label(state, serial, label)
            state.removed_names.pop(normalize_label(label), None)
    return new_rows


def _store_rows(
    transaction: Transaction, embeddings: Embeddings, copies: Sequence[gallery_images.StoredCopy]
) -> list[GalleryImage]:
    settings = transaction.state.settings or get_settings(embeddings)
    require_compatible(transaction.directory, settings, embeddings)
    segment = gallery_images.store_segment(transaction.directory, embeddings, transaction.state.has_local)
    return gallery_images.build_images(embeddings, segment, copies)


def _insert_rows(state: GalleryState, rows: dict[int, tuple[int | None, str]], images: Sequence[GalleryImage]) -> None:
    pairs = zip(rows.values(), images, strict=True)
    gallery_images.insert_or_restore(state, [(serial, image._replace(label=label)) for (serial, label), image in pairs])
