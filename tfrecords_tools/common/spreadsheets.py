"""Workbooks, Parquet files and data frames as rows of text."""

import datetime
import io
import math
import re
from collections.abc import Iterable
from typing import Any

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError

TextRows = list[list[str]]
MAX_WORKBOOK_BYTES = 100 * 2**20
_MERGED_RANGE_PATTERN = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")


def read_workbook_sheets(path: str) -> list[TextRows]:
    import openpyxl

    if storage.get_file_size(path) > MAX_WORKBOOK_BYTES:
        raise InputError(f"{path}: larger than the {MAX_WORKBOOK_BYTES // 2**20} MiB limit for a workbook.")
    content = io.BytesIO(storage.read_bytes(path))
    try:
        book = openpyxl.load_workbook(content, read_only=True, data_only=True)
        return [_read_sheet(sheet) for sheet in book.worksheets]
    except Exception as error:  # A workbook is a zip of XML files, and each layer raises its own errors.
        raise InputError(f"{path}: not a whole .xlsx workbook ({error}).") from None


def _read_sheet(sheet: Any) -> TextRows:
    """A merged range gives its value to each row that it covers."""
    from openpyxl.utils.cell import range_boundaries

    sheet.reset_dimensions()  # Some programs state them wrongly.
    rows = [[_format_cell(cell) for cell in row] for row in sheet.iter_rows()]
    with sheet._get_source() as source:  # In read-only mode, openpyxl does not list the merged ranges.
        references = _MERGED_RANGE_PATTERN.findall(source.read())
    for reference in references:
        column, first_row, _, last_row = (int(bound or 0) for bound in range_boundaries(reference.decode()))
        covered_rows = rows[first_row - 1 : last_row]
        for cells in covered_rows:
            cells += [""] * (column - len(cells))
            cells[column - 1] = covered_rows[0][column - 1]
    return rows


def parse_parquet(content: bytes) -> Any:
    """Returns a data frame. Arrow gets its own copy of `content`.

    An Arrow thread that releases a Python object while the interpreter exits aborts the process.
    """
    import pandas as pd
    import pyarrow

    stream = pyarrow.BufferOutputStream()
    stream.write(content)
    return pd.read_parquet(pyarrow.BufferReader(stream.getvalue()))


def read_parquet_rows(path: str) -> TextRows:
    import pyarrow

    content = storage.read_bytes(path)
    try:
        return to_text_rows(parse_parquet(content))
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: not a whole Parquet file ({error}).") from None


def to_text_rows(frame: Any) -> TextRows:
    if any(frame.index.names):
        frame = frame.reset_index()
    values = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
    return [list(map(str, frame.columns)), *([_format_value(value) for value in row] for row in values)]


def format_values(values: Iterable[Any]) -> list[str]:
    """None and NaN become empty cells."""
    return ["" if isinstance(value, float) and math.isnan(value) else _format_value(value) for value in values]


def _format_cell(cell: Any) -> str:
    """A number that is shown with leading zeros keeps them. An error, such as #N/A, is no value."""
    if cell.data_type == "e":
        return ""
    pattern = cell.number_format or ""
    is_padded = isinstance(cell.value, int) and set(pattern) == {"0"}
    return _format_value(cell.value).zfill(len(pattern)) if is_padded else _format_value(cell.value)


def _format_value(value: Any) -> str:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_format_value, value))}]"
    if isinstance(value, float) and math.isfinite(value) and value.is_integer():
        return str(int(value))  # One empty cell is enough to turn a column of whole numbers into floats.
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return "" if value is None else str(value)
