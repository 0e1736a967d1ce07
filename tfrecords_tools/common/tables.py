"""Reading and writing user-edited tables. Every cell is a string."""

import csv
import functools
import io
import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Annotated, Any

from tfrecords_tools.common import spreadsheets, storage
from tfrecords_tools.common.columns import find_column, make_column_key, normalize_column_name, strip_column_number
from tfrecords_tools.common.errors import InputError, format_list, make_unknown_name_error
from tfrecords_tools.common.names import is_image_name
from tfrecords_tools.common.output_files import OutputFile

MAX_TABLE_BYTES = 2 * 2**30
MAX_LINES_ABOVE_HEADER, MAX_LISTED_COLUMN_COUNT = 50, 10
SEPARATORS = ",;\t|"
MARKDOWN_FENCE = "```"
DATA_FRAME_NAME = "the DataFrame"


def _is_table_source(value: object) -> bool:
    return isinstance(value, str | os.PathLike) or all(hasattr(value, name) for name in ("columns", "notna"))


TableSource = Annotated[storage.PathLike | Any, _is_table_source, "a path or a pandas DataFrame"]

csv.field_size_limit(2**31 - 1)  # One cell of GLDv2's clean list holds thousands of ids.


class MissingHeaderError(InputError):
    """No line has any of the expected column names."""


@dataclass
class Table:
    path: str
    columns: dict[str, list[str]]
    line_numbers: Sequence[int]
    """The line in the file on which each row starts."""

    def __len__(self) -> int:
        return len(self.line_numbers)

    def format_location(self, position: int) -> str:
        return f"{self.path}, row {self.line_numbers[position]}"

    def select_rows(self, positions: list[int]) -> "Table":
        columns = {name: [cells[position] for position in positions] for name, cells in self.columns.items()}
        return Table(self.path, columns, [self.line_numbers[position] for position in positions])

    def find_column(self, candidates: Iterable[str]) -> str | None:
        return find_column(self.columns, candidates)

    def require_column(self, candidates: Sequence[str]) -> str:
        column_name = self.find_column(candidates)
        if column_name is None:
            raise InputError(f"{self.path}: {make_unknown_name_error('column', candidates[0], self.columns)}")
        return column_name

    def get_nonempty_column(self, column: str) -> list[str]:
        """A column in which every row must have a value."""
        values = self.columns[column]
        if not all(values):
            empty = [f"row {row}" for row, value in zip(self.line_numbers, values, strict=True) if not value]
            raise InputError(f"{self.path}: {column} is empty in{format_list(empty)}")
        return values

    def get_unique_ids(self, column: str) -> list[str]:
        """A column of distinct ids."""
        ids = self.get_nonempty_column(column)
        if len(set(ids)) < len(ids):
            first: dict[str, int] = {}
            repeats = [
                f"row {self.line_numbers[i]}: {id_!r} is also in row {self.line_numbers[first[id_]]}"
                for i, id_ in enumerate(ids)
                if first.setdefault(id_, i) != i
            ]
            raise InputError(f"{self.path}: repeated ids:{format_list(repeats)}")
        return ids


def is_humpback_layout(table: Table) -> bool:
    """In Kaggle's 2018 humpback files, `Image,Id`, the Id is the whale's."""
    return list(table.columns) == ["image", "id"] and all(map(is_image_name, table.columns["image"]))


def is_data_frame(source: TableSource) -> bool:
    return not isinstance(source, str | os.PathLike)


def get_source_name(source: TableSource) -> str:
    return DATA_FRAME_NAME if is_data_frame(source) else os.fspath(source)


def read_table(source: TableSource, known: Collection[str], skipped_columns: Collection[str] = ()) -> Table:
    """Reads the table whose header is the line with the most `known` names, without `skip`'s columns."""
    path = get_source_name(source)
    if is_data_frame(source):
        return _build_table_from_sheets(path, [spreadsheets.to_text_rows(source)], known, skipped_columns)
    if not storage.exists(path) or storage.is_directory(path):
        raise InputError(f"{path}: no such file.")
    if storage.get_file_size(path) > MAX_TABLE_BYTES:
        raise InputError(f"{path}: larger than the {MAX_TABLE_BYTES // 2**30} GiB limit for a table.")
    if path.lower().endswith((".xlsx", ".xlsm")):
        return _build_table_from_sheets(path, spreadsheets.read_workbook_sheets(path), known, skipped_columns)
    if path.lower().endswith(".parquet"):
        return _build_table_from_sheets(path, [spreadsheets.read_parquet_rows(path)], known, skipped_columns)
    try:
        with io.TextIOWrapper(storage.open_for_reading(path), encoding="utf-8-sig", newline="") as lines:
            top = list(itertools.islice(lines, MAX_LINES_ABOVE_HEADER + 1))
            skipped, separator = _find_header(path, top, known)
            table_lines = _clear_r_missing_values(itertools.chain(top[skipped:], lines), separator)
            rows = _parse_csv_rows(path, table_lines, separator, skipped)
            return _build_table_from_rows(
                path, rows, skipped_columns, f" Put quotes around a value that holds {separator!r}."
            )
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text. Save it as 'CSV UTF-8' or as .xlsx.") from None


def _score_header(cells: list[str], known: Collection[str]) -> int:
    """Counts each known name twice. A title such as "Image" scores below a real header, which has more cells."""
    known_keys = _make_column_keys(tuple(known))
    # A numbered name must not outweigh a plain one, as a cell such as "photo1" can also be an id.
    count = len(known_keys.intersection(map(make_column_key, cells)))
    has_numbered_name = not known_keys.isdisjoint(map(strip_column_number, cells))
    has_several_cells = sum(bool(cell.strip()) for cell in cells) > 1
    return 2 * count + has_several_cells if count else int(has_numbered_name and _has_numbered_series(cells))


def _has_numbered_series(cells: list[str]) -> bool:
    stems = [strip_column_number(cell) for cell in cells if cell.strip()[-1:].isdigit()]
    return any(stem and stems.count(stem) > 1 for stem in stems)


@functools.cache
def _make_column_keys(names: tuple[str, ...]) -> frozenset[str]:
    return frozenset(map(make_column_key, names))


def _make_missing_header_error(path: str, known: Collection[str], first_line: str) -> InputError:
    names = ", ".join(list(dict.fromkeys(known))[:MAX_LISTED_COLUMN_COUNT])
    return MissingHeaderError(
        f"{path}: no header with any of the columns {names} or the like. The first line is {first_line[:100]!r}."
    )


def _find_header(path: str, top: list[str], known: Collection[str]) -> tuple[int, str]:
    """Returns the number of lines before the header, and the delimiter."""
    if any("\0" in line for line in top):
        raise UnicodeDecodeError("utf-8", b"\0", 0, 1, "a NUL byte")
    if not any(line.strip() for line in top):
        raise InputError(f"{path}: the table is empty.")

    def split_line(line: str, separator: str) -> list[str]:
        return next(csv.reader([line.strip("\r\n ")], delimiter=separator, skipinitialspace=True), [])

    scores = {
        (number, separator): _score_header(split_line(line, separator), known)
        for number, line in enumerate(top)
        for separator in SEPARATORS
    }
    if any(scores.values()):
        return max(scores, key=scores.__getitem__)
    # Spaces come last, as any title is words between spaces. They need two known names, or a row of images below.
    for number, (header, below) in enumerate(itertools.pairwise(split_line(line, " ") for line in [*top, ""])):
        has_row_below = len(below) == len(header) and any(map(is_image_name, below))
        if _score_header(header, known) >= (2 if has_row_below else 4):
            return number, " "
    raise _make_missing_header_error(path, known, top[0].strip())


def _clear_r_missing_values(lines: Iterator[str], separator: str) -> Iterator[str]:
    """R quotes all text, headings included, and writes a missing value as NA without quotes."""
    header = next(lines)
    yield header
    escaped = re.escape(separator)
    if not re.fullmatch(rf'"[^"]*"({escaped}"[^"]*")*\s*', header):
        yield from lines
        return
    missing_value, is_quoted = re.compile(rf"(?<![^{escaped}])NA(?![^{escaped}\r\n])"), False
    for line in lines:
        parts = line.split('"')
        parts[is_quoted::2] = [missing_value.sub('""', part) for part in parts[is_quoted::2]]
        is_quoted ^= len(parts) % 2 == 0
        yield '"'.join(parts)


def _parse_csv_rows(path: str, lines: Iterator[str], separator: str, skipped: int) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    row = skipped + 1
    try:
        for cells in reader:
            yield row, cells
            row = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, row {row}: a quote is misplaced or never closed ({error}).") from None


def _build_table_from_sheets(
    path: str, sheets: list[spreadsheets.TextRows], known: Collection[str], skip: Collection[str]
) -> Table:
    tables = []
    for rows in sheets:
        scores = [_score_header(cells, known) for cells in rows[: MAX_LINES_ABOVE_HEADER + 1]]
        if any(scores):
            skipped = scores.index(max(scores))
            tables.append((max(scores), enumerate(rows[skipped:], skipped + 1)))
    if not tables:
        raise _make_missing_header_error(path, known, ",".join(next((rows[0] for rows in sheets if rows), [])))
    best = [rows for score, rows in tables if score == max(score for score, _ in tables)]
    if len(best) > 1:
        raise InputError(f"{path}: {len(best)} sheets could each be the table. Save the right one alone.")
    return _build_table_from_rows(path, best[0], skip)


def _build_table_from_rows(
    path: str, numbered: Iterator[tuple[int, list[str]]], skip: Collection[str], advice: str = ""
) -> Table:
    """The first row is the header."""
    row, headings = next(numbered)
    names = [normalize_column_name(heading) for heading in headings]
    # pandas writes its index under no name, and reads that back as "Unnamed: 0".
    named_columns = [(index, name) for index, name in enumerate(names) if name and not name.startswith("unnamed:")]
    if len({name for _, name in named_columns}) < len(named_columns):
        raise InputError(f"{path}, row {row}: two columns have the same name: {headings}.")
    columns: dict[str, list[str]] = {name: [] for _, name in named_columns if name not in skip}
    appenders = [(index, columns[name].append) for index, name in named_columns if name in columns]
    rows, width = [], len(names)
    for row, cells in numbered:
        if "".join(cells).strip() in ("", MARKDOWN_FENCE) or cells == headings:
            continue
        if len(cells) != width:
            if "".join(cells[width:]).strip():
                raise InputError(f"{path}, row {row}: {len(cells)} cells under {width} headings.{advice}")
            cells += [""] * width
        for index, append in appenders:
            append(cells[index].strip())
        rows.append(row)
    if not rows:
        raise InputError(f"{path}: the table has a header but no rows.")
    return Table(path, columns, rows)


def write_table(path: storage.PathLike | OutputFile, columns: Mapping[str, Iterable[str]]) -> None:
    writing = path.write_atomically() if isinstance(path, OutputFile) else storage.write_atomically(path)
    with writing as partial, open(partial, "w", encoding="utf-8", newline="") as file:
        file.writelines(format_csv_lines([columns]))
        file.writelines(format_csv_lines(zip(*columns.values(), strict=True)))


def format_csv_lines(rows: Iterable[Iterable[str]]) -> Iterator[str]:
    """Each row as a line of CSV."""
    # Python quotes a cell's "\r" only if its own lines end in one, so the terminator is replaced afterwards.
    format_row = csv.writer(SimpleNamespace(write=str), lineterminator="\r\n").writerow
    return (format_row(row).removesuffix("\r\n") + "\n" for row in rows)
