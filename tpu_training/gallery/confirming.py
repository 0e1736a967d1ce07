"""`gallery confirm`: a table of decisions names a season's images, which then join the gallery."""

import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError, format_list
from tfrecords_tools.common.labels import normalize_label
from tfrecords_tools.common.messages import logger
from tfrecords_tools.common.tables import TableSource
from tfrecords_tools.images.boxes import WHOLE_IMAGE_CROP
from tfrecords_tools.images.keys import is_legacy_key
from tfrecords_tools.sources.file_dataset import ImageFileDataset
from tpu_training.formats import sheets
from tpu_training.formats.embeddings import Embeddings
from tpu_training.formats.gallery.state import LABEL_FIELD, GalleryImage, GalleryState
from tpu_training.gallery import images as gallery_images
from tpu_training.gallery.answer_names import require_same_meaning, resolve_answers
from tpu_training.gallery.compatibility import get_settings, open_embedder, require_compatible
from tpu_training.gallery.decisions import Decision, DecisionTable
from tpu_training.gallery.image_resolver import ImageResolver
from tpu_training.gallery.labels import ChangeReport, is_stale_label, merge_columns, set_label
from tpu_training.gallery.metadata import CellReader
from tpu_training.gallery.names import NameIndex, fold_spelling, is_new_marker, to_name_keys
from tpu_training.gallery.provenance import locate_decisions, open_queries, require_unchanged
from tpu_training.gallery.transaction import Transaction, open_transaction


@dataclass
class _Sighting:
    """A decision, joined with what the season's embeddings and the gallery know of its image."""

    decision: Decision
    key: str
    query_row: int | None
    serial: int | None
    """In the gallery, where it may be a tombstone."""
    query_columns: dict[str, str]

    def read_edited_columns(self, reader: CellReader) -> dict[str, str]:
        """Returns the cells that a person added or changed, as opposed to those that a spreadsheet reformatted."""
        cells = self.decision.columns.items()
        values = {name: reader.read_cell(name, cell, self.query_columns.get(name, "")) for name, cell in cells}
        return {name: value for name, value in values.items() if value != self.query_columns.get(name)}


def confirm_decisions(
    directory: storage.PathLike,
    table: TableSource,
    query: storage.PathLike | None = None,
    new: str | Iterable[str] = (),
    reviewed: bool = False,
    keep_unreviewed: bool = False,
    restore: bool = False,
    run: storage.PathLike | None = None,
) -> str:
    """Adds the images that a person named, and creates the gallery if there is none.

    Args:
        query: The images' embeddings. By default those that the table names.
        new: Names that start an individual, besides those that the table marks.
        reviewed: Whether a person checked every row, including the suggestions that they left unchanged.
        keep_unreviewed: Whether unchecked suggestions are stored too, marked as unreviewed.
        restore: Whether removed images and individuals come back.
        run: The gallery's model, if it has moved. It computes local features that `query` lacks.
    """
    decisions = DecisionTable.read(table, reviewed)
    flags = {"--reviewed": reviewed, "--keep-unreviewed": keep_unreviewed, "--restore": restore}
    command = ["gallery", "confirm", decisions.path, *(flag for flag, is_set in flags.items() if is_set)]
    queries = open_queries(decisions, query)
    with open_transaction(directory, command, table, may_create=True) as transaction:
        state, names, new_keys = transaction.state, NameIndex(transaction.state), to_name_keys(new)
        named, skipped = _select_decisions(decisions, state, new_keys, keep_unreviewed)
        if queries and query is None and not all(decision.key for decision in named):
            require_unchanged(decisions, queries, transaction.history)
        sightings = _join_decisions(decisions, named, queries, state)

        report = ChangeReport()
        created_names = {
            fold_spelling(each.decision.answer)
            for each in sightings
            if (each.decision.is_marked_new or normalize_label(each.decision.answer) in new_keys)
            and each.serial is not None
            and _has_had_label(state.images[each.serial], each.decision.answer)
        }
        effective = [each for each in sightings if _is_effective(each, state, names, restore, report)]
        resolved = resolve_answers(decisions, [each.decision for each in effective], names, new_keys, created_names)
        require_same_meaning(decisions, resolved, transaction.history, state)
        if not restore:
            removed = [each for each in effective if names.is_removed(resolved[each.decision.answer])]
            report.removed += [each.decision.image_id for each in removed]
            effective = [each for each in effective if not names.is_removed(resolved[each.decision.answer])]
        effective = _drop_duplicates(decisions, effective, resolved)

        held = [each for each in sightings if each.serial is not None and not state.images[each.serial].is_removed]
        added = [each for each in effective if each.serial is None or state.images[each.serial].is_removed]
        reader = CellReader(decisions.table.columns)
        _update_held_images(state, held, effective, resolved, reader, report)
        if queries:
            serials_by_row = {each.query_row: each.serial for each in held if each.query_row is not None}
            gallery_images.repair_copies(transaction.directory, state, queries, serials_by_row)
        if added:
            _insert_sightings(transaction, added, resolved, reader, _require_queries(decisions, added, queries), run)
        reader.warn_ambiguous_cells()
        new_count = len({resolved[each.decision.answer] for each in effective} - set(names.current.values()))
        reviewed_count = sum(each.decision.is_reviewed for each in effective)
        summary = f"confirmed {reviewed_count:,} images, with {new_count:,} new individuals"
        if unreviewed_count := len(effective) - reviewed_count:
            summary += f"; stored {unreviewed_count:,} as unreviewed"
        if repeated_count := len(sightings) - len(effective) - len(report.removed) - len(report.stale):
            summary += f"; {repeated_count:,} were there already"
        if not state.images:
            raise InputError(f"{decisions.path} has no reviewed answer to start a gallery with{skipped}.")
        return transaction.commit_changes(summary + report.summarise_changes() + skipped)


def _select_decisions(
    table: DecisionTable, state: GalleryState, new_keys: set[str], keep_unreviewed: bool
) -> tuple[list[Decision], str]:
    """Returns the decisions that name an individual, and the summary of the others."""
    names, named, nameless = NameIndex(state), list[Decision](), list[Decision]()
    for decision in table.decisions:
        is_name = names.is_name(decision.answer) or normalize_label(decision.answer) in new_keys - {""}
        (named if is_name else nameless).append(decision)
    _warn_retractions(table, nameless, state)
    if not named:
        raise InputError(f"{table.path}: no answer names an individual.")
    selected = [decision for decision in named if decision.is_reviewed or keep_unreviewed]
    new_count = sum(is_new_marker(decision.answer) for decision in nameless)
    counts = {
        "are new but have no name": new_count,
        "had no name": len(nameless) - new_count,
        "unreviewed suggestions were left out": len(named) - len(selected),
    }
    if len(selected) < len(named):
        logger.warning(
            f"{table.path}: {len(named) - len(selected):,} answers are the model's own suggestions. Put x in the "
            f"`{sheets.REVIEWED_COLUMN}` column of those that you have checked, or pass --reviewed if you checked "
            "them all."
        )
    return selected, "".join(f"; {count:,} {outcome}" for outcome, count in counts.items() if count)


def _warn_retractions(table: DecisionTable, nameless: Sequence[Decision], state: GalleryState) -> None:
    """An answer such as "unsure" withdraws no label: the image may have been named since, in another review."""
    images_by_key = {image.key: image for image in state.get_live_images().values()}
    lines = [
        f"row {decision.line}: {image.id} is {image.label}"
        for decision in nameless
        if decision.is_reviewed and decision.answer and (image := images_by_key.get(decision.key))
    ]
    if lines:
        logger.warning(
            f"{table.path} gives no name for images that the gallery has named. They keep that name; "
            f"`gallery remove` takes one out:{format_list(lines, 10)}"
        )


def _has_had_label(image: GalleryImage, label: str) -> bool:
    labels = (image.label, image.source_label, *image.superseded.get(LABEL_FIELD, ()))
    return fold_spelling(label) in map(fold_spelling, labels)


def _join_decisions(
    table: DecisionTable, decisions: list[Decision], queries: Embeddings | None, state: GalleryState
) -> list[_Sighting]:
    serials_by_key = gallery_images.index_by_key(state)
    rows = locate_decisions(table, decisions, queries, list(serials_by_key))
    keys = queries.get_keys() if queries else []
    row: int | None
    if queries and (legacy_rows := [row for row in rows if row is not None and is_legacy_key(keys[row])]):
        resolver = ImageResolver(queries)
        for row in legacy_rows:  # The gallery may hold the image under its exact key.
            crop = resolver.load_crop(row, gallery_images.MAX_COPY_SIDE)
            keys[row] = crop.key if crop else keys[row]
    serials = gallery_images.find_serials(state, queries, keys) if queries else []
    sightings = []
    for decision, row in zip(decisions, rows, strict=True):
        if queries is None or row is None:
            serial = serials_by_key[decision.key]
            sightings.append(_Sighting(decision, decision.key, None, serial, dict(state.images[serial].columns)))
        else:
            columns = gallery_images.get_row_columns(queries, row)
            sightings.append(_Sighting(decision, keys[row], row, serials[row], columns))
    return sightings


def _is_effective(
    sighting: _Sighting, state: GalleryState, names: NameIndex, restore: bool, report: ChangeReport
) -> bool:
    """A decision that was applied before, or that a later one replaced, is not applied again."""
    decision = sighting.decision
    if sighting.serial is None:
        return True
    image = state.images[sighting.serial]
    if image.is_removed:
        if not restore:
            report.removed.append(image.id)
        return restore
    if names.resolve_name(decision.answer) == image.label and (image.is_reviewed or not decision.is_reviewed):
        return False
    if decision.is_reviewed and not (image.is_reviewed and is_stale_label(image, decision.answer, names)):
        return True
    if image.label not in names.find_variants(decision.answer):
        report.record_stale(image, decision.answer)
    return False


def _drop_duplicates(table: DecisionTable, sightings: list[_Sighting], resolved: dict[str, str]) -> list[_Sighting]:
    """Of two rows about one image, a reviewed one wins. Otherwise they must agree."""
    reviewed_keys = {each.key for each in sightings if each.decision.is_reviewed}
    sightings = [each for each in sightings if each.decision.is_reviewed or each.key not in reviewed_keys]
    keys, labels = [each.key for each in sightings], [resolved[each.decision.answer] for each in sightings]
    lines = [f"row {each.decision.line}" for each in sightings]
    return [sightings[row] for row in gallery_images.select_distinct_rows(keys, labels, lines, table.path)]


def _update_held_images(
    state: GalleryState,
    held: Sequence[_Sighting],
    effective: Sequence[_Sighting],
    resolved: dict[str, str],
    reader: CellReader,
    report: ChangeReport,
) -> None:
    effective_lines = {each.decision.line for each in effective}
    for sighting in held:
        assert sighting.serial is not None
        image, answer = state.images[sighting.serial], sighting.decision.answer
        edited_columns = sighting.read_edited_columns(reader)
        unedited_columns = {name: cell for name, cell in sighting.query_columns.items() if name not in edited_columns}
        merge_columns(state, sighting.serial, unedited_columns, report, overwrite=False)
        merge_columns(state, sighting.serial, edited_columns, report)
        if sighting.decision.line in effective_lines:
            if resolved[answer] != image.label:
                report.record_relabelled(image, resolved[answer])
            set_label(state, sighting.serial, resolved[answer])
            state.update_image(sighting.serial, source_label=answer)
            state.removed_names.pop(normalize_label(resolved[answer]), None)


def _require_queries(table: DecisionTable, sightings: Sequence[_Sighting], queries: Embeddings | None) -> Embeddings:
    """Returns the sightings' rows. A removed image needs its vector again, as the model may have changed."""
    rows = locate_decisions(table, [each.decision for each in sightings], queries)
    assert queries is not None
    return queries.select_rows(np.array(rows))


def _insert_sightings(
    transaction: Transaction,
    sightings: Sequence[_Sighting],
    resolved: dict[str, str],
    reader: CellReader,
    queries: Embeddings,
    run: storage.PathLike | None,
) -> None:
    state, directory = transaction.state, transaction.directory
    state.settings = state.settings or get_settings(queries)
    require_compatible(directory, state.settings, queries)
    local_model = state.settings.local
    if local_model and (queries.local_features is None or queries.manifest.local != local_model):
        queries.local_features = _compute_local_features(transaction, queries, run)
    segment = gallery_images.store_segment(directory, queries, bool(local_model))
    images = gallery_images.build_images(queries, segment, gallery_images.store_copies(directory, queries))
    gallery_images.warn_missing_copies(images, state.settings)
    gallery_images.insert_or_restore(
        state,
        [
            (
                each.serial,
                image._replace(
                    label=resolved[each.decision.answer],
                    source_label=each.decision.answer,
                    is_reviewed=each.decision.is_reviewed,
                    columns={**image.columns, **each.read_edited_columns(reader)},
                ),
            )
            for each, image in zip(sightings, images, strict=True)
        ],
    )


def _compute_local_features(
    transaction: Transaction, queries: Embeddings, run: storage.PathLike | None
) -> np.ndarray | None:
    """For a season that was embedded without `--local`. A review must not be lost for lack of them."""
    try:
        with tempfile.TemporaryDirectory() as temporary_directory:
            embedder = open_embedder(transaction.directory, transaction.state.settings, run)
            image_set = ImageFileDataset(ImageResolver(queries).build_source(temporary_directory, True), skip_bad=True)
            embedded = embedder.embed_images(image_set, WHOLE_IMAGE_CROP, np.arange(len(image_set.items)))
    except InputError as error:
        logger.warning(f"The new images have no local features until `gallery refresh`, and match less well. {error}")
        return None
    assert embedded.local_features is not None
    local = np.zeros((len(queries), embedded.local_features.shape[1]), np.uint8)
    rows_by_id = {id_: row for row, id_ in enumerate(queries.ids)}
    local[[rows_by_id[id_] for id_ in embedded.ids]] = embedded.local_features
    return local
