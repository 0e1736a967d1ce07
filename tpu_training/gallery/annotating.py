"""`gallery annotate`: metadata columns from a table, for images or for whole individuals."""

from tfrecords_tools.common import storage
from tfrecords_tools.common.columns import ID_COLUMNS, LABEL_COLUMNS
from tfrecords_tools.common.errors import InputError, format_list
from tfrecords_tools.common.labels import normalize_label
from tfrecords_tools.common.matching import score_path_match
from tfrecords_tools.common.messages import logger
from tfrecords_tools.common.names import get_normalized_stem, split_path
from tfrecords_tools.common.tables import Table, TableSource, read_table
from tfrecords_tools.images.keys import is_exact_key
from tpu_training.formats import sheets
from tpu_training.formats.embeddings import Embeddings
from tpu_training.formats.gallery.state import GalleryImage, GalleryState
from tpu_training.formats.sightings import SIGHTING_COLUMNS, get_sighting_value
from tpu_training.gallery.images import find_serials, index_by_key, is_original_present
from tpu_training.gallery.labels import set_column
from tpu_training.gallery.metadata import CellReader
from tpu_training.gallery.names import NameIndex
from tpu_training.gallery.transaction import open_transaction

NAME_COLUMNS = (*LABEL_COLUMNS, "name")
MAX_LISTED_MATCHES = 3


def annotate_images(directory: storage.PathLike, table: TableSource, query: storage.PathLike | None = None) -> str:
    """Stores a table's columns. Empty cells change nothing.

    A row names an image by its digest or its file name. In a table with neither, it names an individual, and its
    values hold for that individual's later images too. `query` is the embeddings whose ids the table uses.
    """
    annotations = sheets.strip_table_escapes(read_table(table, (*ID_COLUMNS, *NAME_COLUMNS, sheets.DIGEST_COLUMN)))
    id_column, name_column = annotations.find_column(ID_COLUMNS), annotations.find_column(NAME_COLUMNS)
    own_columns = {id_column, name_column, *sheets.CONTROL_COLUMNS}
    columns = {name: cells for name, cells in annotations.columns.items() if name not in own_columns}
    if not columns:
        raise InputError(f"{annotations.path} has no column to store, such as date, site or sex.")
    rows = [{name: cells[row] for name, cells in columns.items() if cells[row]} for row in range(len(annotations))]
    with open_transaction(directory, ["gallery", "annotate", annotations.path], table) as transaction:
        state = transaction.state
        if id_column or sheets.DIGEST_COLUMN in annotations.columns:
            serials = _find_images(state, annotations, id_column, query)
            _require_same_labels(state, annotations, name_column, serials)
            by_serial = _combine_rows(annotations, serials, rows)
            reader = CellReader(columns)
            replaced = [line for each in by_serial.items() for line in _set_columns(state, *each, reader)]
            reader.warn_ambiguous_cells()
            if replaced:
                logger.warning(f"{len(replaced):,} values were replaced:{format_list(replaced, 10)}")
            subject = f"{len(by_serial):,} images"
        else:
            by_name = _combine_rows(annotations, _find_individuals(state, annotations), rows)
            _set_attributes(state, by_name)
            subject = f"{len(by_name):,} individuals"
        return transaction.commit_changes(f"annotated {subject} with {', '.join(columns)}")


def _find_images(state: GalleryState, table: Table, id_column: str | None, query: storage.PathLike | None) -> list[int]:
    empty, serials_by_key = [""] * len(table), index_by_key(state)
    reused_ids = {image.source_id for image in state.images.values()}
    serials_by_own_id = {image.id: serial for serial, image in state.images.items() if image.id not in reused_ids}
    find_by_name = _FileNameIndex(state).find_serials
    if query is not None:
        queries = Embeddings.open(query)
        serials_by_id = dict(zip(queries.ids, find_serials(state, queries, queries.get_keys()), strict=True))
    serials, problems = [], []
    names, keys = table.columns.get(id_column or "", empty), table.columns.get(sheets.DIGEST_COLUMN, empty)
    for line, name, key in zip(table.line_numbers, names, keys, strict=True):
        if key or query is not None:
            serial = serials_by_key.get(key) if key else serials_by_id.get(name)
            # An id that belongs to another image shows that only some columns were sorted.
            matches = [] if serial is None else sorted({serial, serials_by_own_id.get(name, serial) if key else serial})
        else:
            matches = find_by_name(name)
        if len(matches) != 1:
            ids = " or ".join(state.images[serial].id for serial in matches[:MAX_LISTED_MATCHES])
            problems.append(f"row {line}: {name or key!r} " + (f"could be {ids}" if ids else "is not in the gallery"))
        elif not key and query is None and _is_overwritten(state.images[matches[0]]):
            problems.append(f"row {line}: the file {name!r} has been overwritten since it was added")
        serials += matches
    if problems:
        raise InputError(
            f"{table.path}: each row must name one image. Where a file name was reused, pass that season's embeddings "
            f"as --query, or use the `{sheets.DIGEST_COLUMN}` column of `gallery export --sightings`:"
            f"{format_list(problems)}"
        )
    return serials


def _is_overwritten(image: GalleryImage) -> bool:
    """Whether its file name now belongs to another image, which the table may be about."""
    return is_exact_key(image.key) and storage.exists(image.path) and not is_original_present(image)


class _FileNameIndex:
    """Finds images by a name as someone wrote it. An id that a later image arrived with too matches both."""

    def __init__(self, state: GalleryState) -> None:
        self._spellings: dict[str, list[tuple[str, int]]] = {}
        for serial, image in state.images.items():
            for spelling in {image.id, image.source_id, image.path} - {""}:
                self._spellings.setdefault(get_normalized_stem(split_path(spelling)[-1]), []).append((spelling, serial))

    def find_serials(self, name: str) -> list[int]:
        """Returns the images that share the longest end of a path with `name`."""
        candidates = self._spellings.get(get_normalized_stem(split_path(name)[-1]), [])
        scored = [(score[0], serial) for spelling, serial in candidates if (score := score_path_match(name, spelling))]
        return sorted({serial for length, serial in scored if length == max(scored)[0]})


def _find_individuals(state: GalleryState, table: Table) -> list[str]:
    names, resolved, problems = NameIndex(state), [], []
    for line, cell in zip(
        table.line_numbers, table.get_nonempty_column(table.require_column(NAME_COLUMNS)), strict=True
    ):
        exact = names.resolve_name(cell)
        matches = [exact] if exact else names.find_variants(cell)
        if len(matches) != 1:
            problems.append(f"row {line}: {names.describe_unknown(cell)}")
        resolved += matches
    if problems:
        raise InputError(f"{table.path}: these are not individuals of the gallery:{format_list(problems)}")
    return resolved


def _require_same_labels(state: GalleryState, table: Table, name_column: str | None, serials: list[int]) -> None:
    """A different name suggests that the row is about another image, or that the user expects a relabelling."""
    names = NameIndex(state)
    conflicts = [
        f"row {line}: {state.images[serial].id} is {state.images[serial].label!r}, not {cell!r}"
        for line, cell, serial in zip(
            table.line_numbers, table.columns.get(name_column or "", ()), serials, strict=False
        )
        if names.is_name(cell) and state.images[serial].label not in names.find_variants(cell)
    ]
    if conflicts:
        raise InputError(
            f"{table.path}: `annotate` changes no label. Use `gallery relabel`, or delete the {name_column} "
            f"column:{format_list(conflicts)}"
        )


def _combine_rows(table: Table, subjects: list, rows: list[dict[str, str]]) -> dict:
    """Returns each subject's values. Rows about one subject must agree."""
    combined: dict[object, dict[str, str]] = {}
    for row, (subject, values) in enumerate(zip(subjects, rows, strict=True)):
        earlier = combined.setdefault(subject, {})
        for name, value in values.items():
            if earlier.setdefault(name, value) != value:
                raise InputError(
                    f"{table.format_location(row)}: {name} is {value!r}, but an earlier row has {earlier[name]!r}."
                )
    return combined


def _set_columns(state: GalleryState, serial: int, cells: dict[str, str], reader: CellReader) -> list[str]:
    """Stores the cells that differ from what an export shows. Returns a line for each value that it replaced."""
    image, replaced = state.images[serial], []
    shown = state.get_columns(image)
    for name, cell in cells.items():
        previous = get_sighting_value(shown, name) if name in SIGHTING_COLUMNS else shown.get(name, "")
        if (value := reader.read_cell(name, cell, previous)) != previous:
            set_column(state, serial, name, value)
            replaced += [f"{image.id}: {name} {previous} → {value}"] if previous else []
    return replaced


def _set_attributes(state: GalleryState, values_by_name: dict[str, dict[str, str]]) -> None:
    for name, values in values_by_name.items():
        state.attributes[normalize_label(name)] = state.attributes.get(normalize_label(name), {}) | values
    for serial, image in state.images.items():  # An image's own value would hide its individual's.
        values = values_by_name.get(image.label, {})
        for column in values.keys() & image.columns.keys():
            set_column(state, serial, column, values[column])
