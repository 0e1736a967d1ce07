"""Turning plain embeddings, or a gallery of format version 1 or 2 with its undo states, into gallery versions."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError, format_list
from tfrecords_tools.common.labels import collect_individuals, normalize_label
from tfrecords_tools.common.messages import logger
from tfrecords_tools.images.keys import make_vector_key
from tpu_training.formats.embeddings import (
    EMBEDDINGS_MANIFEST_FILE,
    Embeddings,
    read_embeddings_manifest,
    require_same_model,
)
from tpu_training.formats.embeddings_writer import OPTIONAL_FILES, TEMPORARY_NAME_PATTERN
from tpu_training.formats.gallery.state import LABEL_FIELD, GalleryImage, GalleryState
from tpu_training.formats.items import get_path_and_box
from tpu_training.formats.migrations import UNDO_FILE_PREFIX, list_undo_steps
from tpu_training.formats.rows import make_block_slices
from tpu_training.gallery.compatibility import get_settings
from tpu_training.gallery.images import StoredCopy, build_images, store_copies, store_segment, warn_missing_copies

RowName = tuple[str, str]
"""An id and a key. Version 2 allows one image under two ids."""


class LegacyState(NamedTuple):
    embeddings: Embeddings
    summary: str
    """The change that led to it."""
    row_names: list[RowName]


def migrate_states(latest: Embeddings, directory: str | None) -> Iterator[tuple[GalleryState, str]]:
    """Yields a state and a summary for each undo state, oldest first, and then for `latest`.

    Segments and copies are stored in `directory`. With None, the states describe images that cannot be loaded.
    """
    require_same_model(latest)
    legacy_states = _read_legacy_states(latest)
    copies = _store_newest_copies(legacy_states, directory) if directory else {}
    state, locations = GalleryState(), dict[tuple[RowName, str], tuple[str, int]]()
    serials: dict[RowName, int] = {}
    for embeddings, summary, row_names in legacy_states:
        previous, state = state, state.copy_state()
        state.settings = get_settings(embeddings)
        images = build_images(embeddings, "", [copies.get(name, StoredCopy("", name[1])) for name in row_names])
        if directory:
            images = _assign_segments(directory, embeddings, images, row_names, locations)
        serials = _replace_images(state, dict(zip(row_names, images, strict=True)), serials)
        _infer_name_changes(previous, state, summary)
        yield state, summary
    if directory:
        warn_missing_copies(state.images.values(), state.settings)
        _warn_label_conflicts(state)


def remove_legacy_files(directory: str) -> None:
    """Call it once the log holds all that they did."""
    for name in storage.list_directory(directory):
        if name in OPTIONAL_FILES or name.startswith(UNDO_FILE_PREFIX) or TEMPORARY_NAME_PATTERN.fullmatch(name):
            storage.remove_file(storage.join_path(directory, name))


def _read_legacy_states(latest: Embeddings) -> list[LegacyState]:
    steps = list_undo_steps(latest.manifest)
    try:
        manifests = [read_embeddings_manifest(latest.path, prefix + EMBEDDINGS_MANIFEST_FILE) for prefix, _ in steps]
        if not all(manifest.staged for manifest in manifests):
            raise InputError("A manifest is missing.")
        versions = [*(Embeddings.from_manifest(latest.path, manifest) for manifest in manifests), latest]
    except (InputError, FileNotFoundError) as error:
        logger.warning(f"{latest.path}: its undo states are incomplete, so its history starts today. {error}")
        steps, versions = [], [latest]
    summaries = [f"imported {len(versions[0]):,} images", *(change for _, change in steps)]
    return [
        LegacyState(embeddings, summary, list(zip(embeddings.ids, embeddings.get_keys(), strict=True)))
        for embeddings, summary in zip(versions, summaries, strict=True)
    ]


def _store_newest_copies(legacy_states: Sequence[LegacyState], directory: str) -> dict[RowName, StoredCopy]:
    """The newest state knows best where each original is."""
    copies: dict[RowName, StoredCopy] = {}
    tried: set[tuple[RowName, str]] = set()
    for embeddings, _, row_names in reversed(legacy_states):
        attempts = [(name, get_path_and_box(embeddings, row)[0]) for row, name in enumerate(row_names)]
        rows = [row for row, attempt in enumerate(attempts) if attempt[0] not in copies and attempt not in tried]
        tried.update(attempts)
        if rows:
            stored = store_copies(directory, embeddings.select_rows(np.array(rows)))
            copies |= {row_names[row]: copy for row, copy in zip(rows, stored, strict=True) if copy.name}
    return copies


def _assign_segments(
    directory: str,
    embeddings: Embeddings,
    images: list[GalleryImage],
    row_names: list[RowName],
    locations: dict[tuple[RowName, str], tuple[str, int]],
) -> list[GalleryImage]:
    """Stores the rows that no earlier state had. `locations` gathers each stored vector's segment and row."""
    vectors, has_local = embeddings.vectors, embeddings.local_features is not None
    digests = (
        f"{make_vector_key(vector)}{has_local}" for rows in make_block_slices(vectors) for vector in vectors[rows]
    )
    vector_names = list(zip(row_names, digests, strict=True))
    new_rows = [row for row, name in enumerate(vector_names) if name not in locations]
    if new_rows:
        segment = store_segment(directory, embeddings.select_rows(np.array(new_rows)), has_local)
        locations |= {vector_names[row]: (segment, segment_row) for segment_row, row in enumerate(new_rows)}
    return [
        image._replace(segment=locations[name][0], row=locations[name][1])
        for image, name in zip(images, vector_names, strict=True)
    ]


def _replace_images(
    state: GalleryState, images: dict[RowName, GalleryImage], previous_serials: dict[RowName, int]
) -> dict[RowName, int]:
    """Makes `images` the live ones, with a tombstone for each that has gone. Returns their serial numbers."""
    next_serial = max(state.images, default=0) + 1
    serials = {name: previous_serials.get(name, next_serial + row) for row, name in enumerate(images)}
    ids, keys = {image.id for image in images.values()}, {image.key for image in images.values()}
    for serial in state.images.keys() - serials.values():
        image = state.images.pop(serial)
        if image.key not in keys:
            state.images[serial] = image._replace(is_removed=True, id=image.key if image.id in ids else image.id)
    for name, image in images.items():
        earlier = state.images.get(serials[name])
        state.images[serials[name]] = image._replace(superseded=earlier.superseded) if earlier else image
    return serials


def _infer_name_changes(previous: GalleryState, state: GalleryState, summary: str) -> None:
    """Version 2 kept no aliases or tombstones, but they follow from two consecutive states."""
    names = collect_individuals(image.label for image in state.get_live_images().values())
    for serial, before in previous.get_live_images().items():
        after, old_key = state.images.get(serial), normalize_label(before.label)
        if after is None or after.is_removed:
            if old_key and old_key not in names:
                state.removed_names[old_key] = before.label
        elif before.label and after.label != before.label and not summary.startswith(("renamed", "merged")):
            state.update_image(
                serial, superseded={LABEL_FIELD: [*before.superseded.get(LABEL_FIELD, ()), before.label]}
            )
        elif after.label != before.label and state.aliases.get(old_key) != after.label:
            state.add_alias(before.label, after.label)
    for key in names:
        state.removed_names.pop(key, None)
        state.aliases.pop(key, None)


def _warn_label_conflicts(state: GalleryState) -> None:
    first_images: dict[str, GalleryImage] = {}
    conflicts = [
        f"{first.id} ({first.label}) and {image.id} ({image.label})"
        for image in state.get_live_images().values()
        if (first := first_images.setdefault(image.key, image)).label != image.label
    ]
    if conflicts:
        logger.warning(
            f"These are one image under two names. Drop one of each with `gallery remove`:{format_list(conflicts)}"
        )
