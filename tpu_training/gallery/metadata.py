"""Reading metadata cells that a spreadsheet may have reformatted."""

import datetime
import re
from collections.abc import Iterable, Mapping

from tfrecords_tools.common.columns import DATE_COLUMNS, find_columns
from tfrecords_tools.common.messages import logger
from tpu_training.formats.sightings import YEAR_FIRST_DATE, parse_dates
from tpu_training.gallery.names import fold_spelling, is_number

_TIME_OF_DAY = re.compile(r"\d\d?:\d\d.*|$")


class CellReader:
    """Reads one table's metadata cells, which a spreadsheet may have reformatted since they were exported."""

    def __init__(self, columns: Mapping[str, Iterable[str]]) -> None:
        self._dates = parse_dates(cell for name in find_columns(columns, DATE_COLUMNS) for cell in columns[name])
        self.ambiguous_cells: list[str] = []
        """The dates that were taken to be unchanged, although they could also swap the day and the month."""

    def read_cell(self, column: str, cell: str, original: str) -> str:
        """Returns `original` if `cell` only reformats it, and else the new value, with a date put year first."""
        if is_number(cell) and is_number(original) and fold_spelling(cell) == fold_spelling(original):
            return original
        if not find_columns([column], DATE_COLUMNS) or YEAR_FIRST_DATE.match(cell):
            return cell
        original_date = parse_dates([original]).get(original)
        if date := self._dates.get(cell):
            return original if date == original_date else f"{date} {_TIME_OF_DAY.findall(cell)[0]}".strip()
        if original_date and _is_same_day_in_either_order(cell, original_date):
            self.ambiguous_cells.append(cell)
            return original
        return cell

    def warn_ambiguous_cells(self) -> None:
        if self.ambiguous_cells:
            logger.warning(
                f"{len(self.ambiguous_cells):,} dates, such as {self.ambiguous_cells[0]}, are taken to be the stored "
                "ones as a spreadsheet wrote them. To change one, write it with the year first."
            )


def _is_same_day_in_either_order(cell: str, date: datetime.date) -> bool:
    numbers = [int(number) for number in re.findall(r"\d{1,4}", cell)[:3]]
    is_same_day = numbers[:2] in ([date.day, date.month], [date.month, date.day])
    return is_same_day and numbers[2:] in ([date.year], [date.year % 100])
