"""A table of images: which column is the id, which the label, and which names the file."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tfrecords_tools.common.columns import (
    FILE_NAME_COLUMNS,
    ID_COLUMNS,
    LABEL_COLUMNS,
    find_column,
    find_columns,
    normalize_column_name,
)
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.labels import AMBIGUOUS_MISSING_VALUES, normalize_label_spellings
from tfrecords_tools.common.messages import logger
from tfrecords_tools.common.tables import MissingHeaderError, Table, TableSource, is_humpback_layout, read_table
from tfrecords_tools.sources.items import find_matching_rows
from tfrecords_tools.sources.locations import (
    expand_image_columns,
    find_multiple_image_columns,
    locate_images,
    make_path_ids,
)

_JSON_PATTERN = re.compile(r"""\[?\s*\{\s*["'].*\}\s*\]?|\[\s*["'].*\]""", re.DOTALL)


@dataclass
class LabelTable:
    path: str
    id_column: str
    label_column: str | None
    ids: list[str]
    labels: list[str]
    file_names: list[str]
    extra_columns: dict[str, list[str]]
    line_numbers: Sequence[int]
    """The line in the file of each row."""


def read_label_table(
    source: TableSource,
    id_column: str | None = None,
    label_column: str | None = None,
    where: Mapping[str, str] | None = None,
    rows_are_animals: bool = False,
) -> LabelTable:
    """With `rows_are_animals`, each row has a box of its own, so one image may have several."""
    label_names = (normalize_column_name(label_column),) if label_column else LABEL_COLUMNS
    id_names = (
        (normalize_column_name(id_column),)
        if id_column
        else tuple(name for name in ID_COLUMNS if not find_column([name], label_names))
    )
    try:
        table = read_table(source, (*id_names, *label_names, "images"), skipped_columns=("url",))
    except MissingHeaderError as error:
        raise InputError(f"{error} Add a header, or name your columns with --id-column and --label-column.") from None
    if not table.find_column(id_names) and "images" in table.columns and table.find_column(label_names):
        table = _expand_image_lists(table, table.require_column(label_names))
    if is_humpback_layout(table) and not id_column and not label_column:
        id_names, label_names = ("image",), ("id",)
    if image_columns := find_multiple_image_columns(table, id_names):
        table, id_names = expand_image_columns(table, image_columns), (image_columns[0],)
    id_name = table.require_column(id_names)
    label_name = table.require_column(label_names) if label_column else _find_label_column(table, label_names)
    is_id_ambiguous = find_column([id_name], FILE_NAME_COLUMNS) and len(set(table.columns[id_name])) < len(table)
    if where:
        table = table.select_rows(find_matching_rows(table.columns, where, len(table), table.path))
    files, location_columns = locate_images(table, id_name, label_name)
    if is_id_ambiguous and location_columns != [id_name]:  # Every camera numbers its files from 1.
        table.columns[id_name] = make_path_ids(files)
    ids = (
        _add_duplicate_suffixes(table.get_nonempty_column(id_name))
        if rows_are_animals
        else table.get_unique_ids(id_name)
    )
    extra_columns = {name: cells for name, cells in table.columns.items() if name not in (id_name, label_name)}
    if not label_name and extra_columns.keys() - {*location_columns, "predictions"}:
        logger.warning(
            f"{table.path} has no label column, only {', '.join(table.columns)}. If one is, pass --label-column."
        )
    labels = _read_labels(table, label_name) if label_name else [""] * len(table)
    return LabelTable(table.path, id_name, label_name, ids, labels, files, extra_columns, table.line_numbers)


def _find_label_column(table: Table, names: Sequence[str]) -> str | None:
    candidates = find_columns(table.columns, names)
    if len(candidates) > 1:
        raise InputError(f"{table.path}: {' and '.join(candidates)} could each be the label. Pass --label-column.")
    return candidates[0] if candidates else None


def _read_labels(table: Table, column: str) -> list[str]:
    cells = table.columns[column]
    for label in dict.fromkeys(cells):
        if _JSON_PATTERN.fullmatch(label):
            raise InputError(
                f"{table.format_location(cells.index(label))}: the label column {column} holds JSON, not a name: "
                f"{label[:60]!r}. Put each name in a column of its own, and pass --label-column."
            )
        if label.lower() in AMBIGUOUS_MISSING_VALUES:
            logger.warning(
                f"{table.path}: {cells.count(label):,} images have the label {label!r}, which is read as a name. "
                "If it marks a missing value, empty those cells."
            )
    return normalize_label_spellings(cells)


def _add_duplicate_suffixes(ids: list[str]) -> list[str]:
    """The second row of an id becomes ID#2, and so on."""
    counts: dict[str, int] = {}
    numbered = []
    for id_ in ids:
        counts[id_] = counts.get(id_, 0) + 1
        numbered.append(id_ if counts[id_] == 1 else f"{id_}#{counts[id_]}")
    return numbered


def _expand_image_lists(table: Table, label_name: str) -> Table:
    """GLDv2's clean list has one row a landmark."""
    groups = [cell.split() for cell in table.get_nonempty_column("images")]
    labels = [label for label, ids in zip(table.get_nonempty_column(label_name), groups, strict=True) for _ in ids]
    rows = [row for row, ids in zip(table.line_numbers, groups, strict=True) for _ in ids]
    return Table(table.path, {"id": [id_ for ids in groups for id_ in ids], label_name: labels}, rows)
