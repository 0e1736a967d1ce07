"""Submission files: an id, and a ranked list joined by spaces."""

import csv
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tfrecords_tools.common.columns import ID_COLUMNS
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.names import escape_whitespace
from tfrecords_tools.common.output_files import FileKind, OutputFile
from tfrecords_tools.common.tables import TableSource, format_csv_lines, is_humpback_layout, read_table, write_table

RETRIEVAL_HEADER, IDENTIFICATION_HEADER = ("id", "images"), ("image", "predictions")
HUMPBACK_HEADER = ("Image", "Id")


@dataclass
class Submission:
    header: tuple[str, str]
    rankings: dict[str, str]
    """Each id's list, still joined: GLDv2's hold twelve million names."""

    @classmethod
    def read(cls, path: TableSource) -> "Submission":
        table = read_table(path, (*ID_COLUMNS, RETRIEVAL_HEADER[1], IDENTIFICATION_HEADER[1]))
        if is_humpback_layout(table):
            return cls(HUMPBACK_HEADER, dict(zip(table.get_unique_ids("image"), table.columns["id"], strict=True)))
        column = table.require_column((RETRIEVAL_HEADER[1], IDENTIFICATION_HEADER[1]))
        ranked = dict(zip(table.get_unique_ids(table.require_column(ID_COLUMNS)), table.columns[column], strict=True))
        return cls(RETRIEVAL_HEADER if column == RETRIEVAL_HEADER[1] else IDENTIFICATION_HEADER, ranked)


def _parse_list_lengths(start: str, header: tuple[str, str]) -> set[int] | None:
    """The lengths of the lists in a file that starts with this text; None unless it has our header."""
    first_line, *lines = start.split("\n")
    if first_line.rstrip("\r") != ",".join(header):
        return None
    whole_lines = lines[:-1]
    with suppress(csv.Error):
        return {len(cells[-1].split()) for cells in csv.reader(whole_lines) if cells} - {0}
    return None


def _is_ranking(start: str) -> bool:
    """A solution can have the same header. Our lists are equally long, but for a query's own image."""
    lengths = _parse_list_lengths(start, RETRIEVAL_HEADER)
    is_even = lengths is not None and max(lengths, default=0) - min(lengths, default=0) <= 1
    return is_even or start.startswith(_RAGGED_HEADER)


def _is_predictions(start: str) -> bool:
    """A solution can have the same header, and has one label a row."""
    return any(
        _parse_list_lengths(start, header) not in (None, {1}) for header in (IDENTIFICATION_HEADER, HUMPBACK_HEADER)
    )


# Only its quotes tell this header from that of a user's own table of labels, which must never be replaced.
_PSEUDO_LABELS_HEADER = '"id",label\n'
_RAGGED_HEADER = '"id",images\n'
"""Likewise for lists of unequal lengths, which a solution has too."""

RANKING_FILE_KIND = FileKind("retrieval submission", _is_ranking)
PREDICTIONS_FILE_KIND = FileKind("identification submission", _is_predictions)
PSEUDO_LABELS_FILE_KIND = FileKind("table of confident answers", lambda start: start.startswith(_PSEUDO_LABELS_HEADER))


def escape_submission_names(names: list[str], where: str) -> list[str]:
    """Distinct names as a submission's lists can hold them."""
    if not any(character.isspace() for character in set("".join(names))):
        return names
    spelt = list(map(escape_whitespace, names))
    if len(set(spelt)) < len(names):
        clash = Counter(spelt).most_common(1)[0][0]
        raise InputError(f"{where}: two names would both be written {clash} in a submission. Rename one.")
    return spelt


def write_submission(
    out: OutputFile,
    header: tuple[str, str],
    ids: Iterable[str],
    lists: Iterable[Sequence[str]],
    is_ragged: bool = False,
) -> None:
    joined = (" ".join(names) for names in lists)
    if is_ragged:
        out.write_text(_RAGGED_HEADER + "".join(format_csv_lines(zip(ids, joined, strict=True))))
    else:
        write_table(out, {header[0]: ids, header[1]: joined})


def write_pseudo_labels(out: OutputFile, rows: Iterable[tuple[str, str]]) -> None:
    out.write_text(_PSEUDO_LABELS_HEADER + "".join(format_csv_lines(rows)))
