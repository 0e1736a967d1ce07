"""Which embedded image each row of a decision table is about. A file name alone does not settle that."""

import re
from collections.abc import Sequence

import numpy as np

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError, format_list
from tfrecords_tools.common.tables import DATA_FRAME_NAME
from tpu_training.formats import sheets
from tpu_training.formats.embeddings import EMBEDDINGS_MANIFEST_FILE, Embeddings
from tpu_training.formats.gallery.log import GalleryLog
from tpu_training.formats.label_codes import encode_labels
from tpu_training.gallery.decisions import Decision, DecisionTable
from tpu_training.identification.matching import IdentityMatcher

MAX_CHECKED_VERSIONS, CHECKED_ROWS_PER_BATCH = 12, 256


def open_queries(table: DecisionTable, query: storage.PathLike | None) -> Embeddings | None:
    """Returns the embeddings that the user named or else those that the table names, if they exist."""
    if query is not None:
        return Embeddings.open(query)
    path = table.get_constant(sheets.EMBEDDINGS_COLUMN)
    return Embeddings.open(path) if path and storage.exists(path) else None


def locate_decisions(
    table: DecisionTable, decisions: Sequence[Decision], queries: Embeddings | None, held_keys: Sequence[str] = ()
) -> list[int | None]:
    """Returns each decision's row in `queries`, by its key or, failing that, by its id.

    An image that is not there is an error, unless its key is among `held_keys`. Its row is then None.
    """
    ids, keys = (queries.ids, queries.get_keys()) if queries else ([], [])
    rows_by_id, rows_by_key = ({name: row for row, name in enumerate(names)} for names in (ids, keys))
    held, rows, absent, misaligned = set(held_keys), [], [], []
    for decision in decisions:
        row = id_row = rows_by_id.get(decision.image_id)
        if decision.key and (row is None or keys[row] != decision.key):
            row = rows_by_key.get(decision.key)
        if row is None and decision.key not in held:
            absent.append(
                f"row {decision.line}: {decision.image_id!r}{'' if id_row is None else ' is another image now'}"
            )
        elif row is not None and id_row not in (None, row):
            misaligned.append(f"row {decision.line}: the digest is that of {ids[row]!r}, not {decision.image_id!r}")
        rows.append(row)
    if absent and queries is None:
        raise InputError(f"{table.path} does not say where its images' embeddings are now. Pass --query.")
    if absent and queries:
        raise InputError(
            f"{table.path} is about images that are not in {queries.path}. Embed the images that it was made for "
            f"into a new directory, and use that; `gallery confirm` takes it as --query:{format_list(absent)}"
        )
    if misaligned:
        raise InputError(f"{table.path}: its columns no longer match. Were only some sorted?{format_list(misaligned)}")
    return rows


def require_unchanged(table: DecisionTable, queries: Embeddings, history: GalleryLog) -> None:
    """For a table without digests: raises unless `queries` provably still holds the images that it was made for."""
    if not _is_older(queries, table) or queries.manifest.is_replacement:
        is_unchanged = False
    elif "photo_1" in table.table.columns:
        versions = range(history.version, max(0, history.version - MAX_CHECKED_VERSIONS), -1)
        is_unchanged = any(_is_reproduced(table, queries, history, version) for version in versions)
    else:  # A table's time is that of its last edit, so it needs further evidence.
        review_prefix = f"new-{queries.review_key[:6]}-"
        has_review_key = any(decision.answer.startswith(review_prefix) for decision in table.decisions)
        is_unchanged = has_review_key or queries.manifest.is_replacement is False
    if not is_unchanged:
        raise InputError(
            f"{table.path} has no digests, and {queries.path} may have been embedded again since, with other images "
            f"under the same file names. If it still holds the images that were reviewed, pass --query {queries.path}."
        )


def _is_older(queries: Embeddings, table: DecisionTable) -> bool:
    manifest_path = storage.join_path(queries.path, EMBEDDINGS_MANIFEST_FILE)
    if table.path == DATA_FRAME_NAME or not storage.exists(manifest_path):
        return False
    return storage.get_modification_time(manifest_path) <= storage.get_modification_time(table.path)


def _is_reproduced(table: DecisionTable, queries: Embeddings, history: GalleryLog, version: int) -> bool:
    """Whether matching `queries` with that version of the gallery gives every match in a sheet, in its order."""
    state, rows_by_id = history.replay_entries(version), {image_id: row for row, image_id in enumerate(queries.ids)}
    has_labels = any(image.is_reviewed and image.label for image in state.get_live_images().values())
    if not has_labels or state.settings is None or state.settings.width != queries.vectors.shape[1]:
        return False
    gallery, columns = Embeddings.from_gallery(history, state).select_labelled_rows(), table.table.columns
    matching, (labels,) = (
        IdentityMatcher(stages="auto").with_local_features(queries, gallery, None),
        encode_labels(gallery.labels),
    )
    stated = np.array([cells for name, cells in columns.items() if re.fullmatch(r"photo_\d", name)], object).T
    lines = [line for line, decision in enumerate(table.decisions) if decision.image_id in rows_by_id]
    for start in range(0, len(lines), CHECKED_ROWS_PER_BATCH):
        batch = lines[start : start + CHECKED_ROWS_PER_BATCH]
        rows = np.array([rows_by_id[table.decisions[line].image_id] for line in batch])
        matches = matching.find_candidates(queries.select_rows(rows), gallery, labels).rows[:, : stated.shape[1]]
        if (np.array([*gallery.ids, ""], object)[matches] != stated[batch]).any():
            return False
    return True
