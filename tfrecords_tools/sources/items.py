"""A source is a list of images to store, whatever it was read from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tfrecords_tools.common import storage
from tfrecords_tools.common.columns import normalize_column_name
from tfrecords_tools.common.errors import InputError, make_unknown_name_error
from tfrecords_tools.images.boxes import Box


class ImageIdentity(NamedTuple):
    """An item's digests and key from an earlier read. Its file may be the original, or a gallery's copy of it."""

    file_digest: str
    """The digest that the file must have."""
    digest: str
    """The original's digest, by which a run recognises its training images."""
    key: str


@dataclass(slots=True)
class SourceItem:
    id: str
    label: str
    path: str
    file_version: str
    """Changes when the file does; empty where it is missing."""
    row: int = 0
    boxes: dict[str, Box] | None = None
    has_shared_file: bool = False
    """Whether it is one of several animals in an image."""
    identity: ImageIdentity | None = None


@dataclass
class ImageSource:
    name: str
    items: list[SourceItem]
    columns: dict[str, list[str]] = field(default_factory=dict)
    """The table's other columns, such as a species or an encounter."""
    box_names: list[str] = field(default_factory=list)
    input_paths: list[storage.PathLike] = field(default_factory=list)
    """The tables and directories that it was read from."""

    def filter_rows(self, rows: list[int]) -> None:
        self.items = [self.items[row] for row in rows]
        self.columns = {name: [cells[row] for row in rows] for name, cells in self.columns.items()}


def find_matching_rows(columns: Mapping[str, list[str]], where: Mapping[str, str], count: int, name: str) -> list[int]:
    """The rows in which each column of `where` has one of its values, which commas separate."""
    rows = list(range(count))
    for column, values in where.items():
        if normalize_column_name(column) not in columns:
            raise InputError(f"{name}: --where: {make_unknown_name_error('column', column, columns)}")
        cells = columns[normalize_column_name(column)]
        accepted_values = {value.strip().casefold() for value in [values, *values.split(",")]}
        rows = [row for row in rows if cells[row].casefold() in accepted_values]
        if not rows:
            raise InputError(
                f"{name}: --where leaves no row. {column} holds {', '.join(map(repr, sorted(set(cells))[:8]))}."
            )
    return rows
