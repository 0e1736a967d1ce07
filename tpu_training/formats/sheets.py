"""Tables for people, as .csv or .xlsx. A spreadsheet must show every name as the text that it is."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tfrecords_tools.common.output_files import OutputFile
from tfrecords_tools.common.tables import Table, format_csv_lines

BYTE_ORDER_MARK = "\ufeff"
"""Without it, Excel does not read a CSV as UTF-8."""
DECIMAL_DIGITS = 4
CONTROL_COLUMNS = ("reviewed", "new", "suggested", "digest", "embeddings", "gallery_version")
REVIEWED_COLUMN, NEW_COLUMN, SUGGESTED_COLUMN, DIGEST_COLUMN, EMBEDDINGS_COLUMN, GALLERY_VERSION_COLUMN = (
    CONTROL_COLUMNS
)
"""The columns through which `gallery confirm` learns what a row is about, and what a person did with it."""
_FORMULA_PATTERN = re.compile(r"'*[=+\-@\t\r]")
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")


def escape_formula(cell: str) -> str:
    """An apostrophe keeps a CSV's cell from being run as a formula."""
    return f"'{cell}" if _FORMULA_PATTERN.match(cell) else cell


def strip_formula_escape(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA_PATTERN.match(cell) else cell


def strip_table_escapes(table: Table) -> Table:
    """Takes off the apostrophes that `write_sheet` put into a CSV."""
    if table.path.lower().endswith(".xlsx"):
        return table
    return Table(
        table.path,
        {name: list(map(strip_formula_escape, cells)) for name, cells in table.columns.items()},
        table.line_numbers,
    )


def write_sheet(out: OutputFile, columns: Mapping[Any, Sequence[Any]], byte_order_mark: bool = True) -> None:
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    rounded = ([round(cell, DECIMAL_DIGITS) if isinstance(cell, float) else cell for cell in row] for row in rows)
    if not out.path.lower().endswith(".xlsx"):
        texts = ([escape_formula(cell) if isinstance(cell, str) else str(cell) for cell in row] for row in rounded)
        out.write_text(BYTE_ORDER_MARK * byte_order_mark + "".join(format_csv_lines(texts)))
        return
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    sheet.freeze_panes = "B2"

    def make_text_cell(text: str) -> Any:
        cell = WriteOnlyCell(sheet, _CONTROL_CHARACTERS.sub("\ufffd", text))
        cell.data_type, cell.number_format = "s", "@"
        return cell

    for row in rounded:
        sheet.append([make_text_cell(cell) if isinstance(cell, str) else cell for cell in row])
    with out.write_atomically() as partial:
        book.save(partial)
