"""Reading a table of decisions: a review page's download, a sheet, or a table of clusters with answers added."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.tables import Table, TableSource, read_table
from tfrecords_tools.images.keys import is_image_key
from tpu_training.formats import sheets
from tpu_training.gallery.names import is_number, is_plain_number

IMAGE_COLUMNS, ANSWER_COLUMNS = ("image", "id"), ("answer", "name", "individual", "label")
SUGGESTION_COLUMNS = (sheets.SUGGESTED_COLUMN, "candidate_1")
_OWN_COLUMN = re.compile(r"probability(_\d+|_new)?|candidate_\d+|photo_\d+|cluster")
_NAME_COLUMN = re.compile("|".join([*ANSWER_COLUMNS, sheets.SUGGESTED_COLUMN, r"candidate_\d+"]))
_MARKS = dict.fromkeys(("x", "y", "yes", "true", "1", "ok", "✓", "✔", sheets.NEW_COLUMN, sheets.REVIEWED_COLUMN), True)
_MARKS |= dict.fromkeys(("", "n", "no", "false", "0", "-"), False)


class Decision(NamedTuple):
    line: int
    image_id: str
    key: str
    """Empty in a table without digests."""
    answer: str
    is_reviewed: bool
    """False for a model's suggestion that nobody changed or marked."""
    is_marked_new: bool
    columns: dict[str, str]
    """The row's non-empty metadata."""
    is_unmarked_correction: bool = False
    """Whether only its changed answer shows that the row was reviewed."""


@dataclass
class DecisionTable:
    table: Table
    decisions: list[Decision]

    @classmethod
    def read(cls, source: TableSource, is_all_reviewed: bool = False) -> "DecisionTable":
        """With `is_all_reviewed`, only a row that says otherwise counts as unreviewed."""
        table = sheets.strip_table_escapes(
            read_table(source, (*IMAGE_COLUMNS, *ANSWER_COLUMNS, *sheets.CONTROL_COLUMNS))
        )
        if "cluster" in table.columns and not table.find_column(ANSWER_COLUMNS):
            raise InputError(f"{table.path} names no individual. Add an `answer` column with each cluster's name.")
        image_column, answer_column = table.require_column(IMAGE_COLUMNS), table.require_column(ANSWER_COLUMNS)
        answers, empty = table.columns[answer_column], [""] * len(table)
        answers = [answer[1:] if _is_number_as_text(answer) else answer for answer in answers]
        own_columns = {image_column, answer_column, *sheets.CONTROL_COLUMNS}
        metadata = {
            name: cells
            for name, cells in table.columns.items()
            if name not in own_columns and not _OWN_COLUMN.fullmatch(name)
        }
        columns = [{name: cells[row] for name, cells in metadata.items() if cells[row]} for row in range(len(table))]
        keys = table.columns.get(sheets.DIGEST_COLUMN, empty)
        for row, key in enumerate(keys):
            if key and not is_image_key(key):
                raise InputError(f"{table.format_location(row)}: {key!r} is not a digest that tpu-training wrote.")
        is_reviewed, marks = (
            _find_reviewed_rows(table, answers, is_all_reviewed),
            _read_marks(table, sheets.REVIEWED_COLUMN),
        )
        has_suggestions = bool(table.find_column(SUGGESTION_COLUMNS))
        rows = zip(
            table.line_numbers,
            table.columns[image_column],
            keys,
            answers,
            is_reviewed,
            _read_marks(table, sheets.NEW_COLUMN),
            columns,
            [has_suggestions and each and not mark for each, mark in zip(is_reviewed, marks, strict=True)],
            strict=True,
        )
        return cls(table, [Decision(*row) for row in rows])

    @property
    def path(self) -> str:
        return self.table.path

    def get_constant(self, column: str) -> str | None:
        """Returns the value that a column has in every row where it has one."""
        values = set(self.table.columns.get(column, ())) - {""}
        return values.pop() if len(values) == 1 else None

    def can_have_lost_zeros(self) -> bool:
        """Whether a spreadsheet may have rewritten 007 as 7, or 1.10 as 1.1. It would have done so in every name."""
        columns = (cells for name, cells in self.table.columns.items() if _NAME_COLUMN.fullmatch(name))
        names = {cell for cells in columns for cell in cells}
        return not any(_is_number_as_text(name) or (is_number(name) and not is_plain_number(name)) for name in names)


def _is_number_as_text(cell: str) -> bool:
    return cell.startswith("'") and is_number(cell[1:])


def _find_reviewed_rows(table: Table, answers: list[str], is_all_reviewed: bool) -> list[bool]:
    marks, suggestion_column = (
        _read_marks(table, sheets.REVIEWED_COLUMN),
        table.find_column(SUGGESTION_COLUMNS),
    )
    if is_all_reviewed:
        cells = table.columns.get(sheets.REVIEWED_COLUMN, [""] * len(table))
        return [mark or not cell for mark, cell in zip(marks, cells, strict=True)]
    if suggestion_column is None:  # A person wrote these answers.
        return marks if sheets.REVIEWED_COLUMN in table.columns else [True] * len(table)
    suggestions = table.columns[suggestion_column]
    return [mark or answer != suggestion for mark, answer, suggestion in zip(marks, answers, suggestions, strict=True)]


def _read_marks(table: Table, column: str) -> list[bool]:
    cells = table.columns.get(column, [""] * len(table))
    for row, cell in enumerate(cells):
        if cell.casefold() not in _MARKS:
            raise InputError(f"{table.format_location(row)}: {column} must be yes, x, no or empty, not {cell!r}.")
    return [_MARKS[cell.casefold()] for cell in cells]
