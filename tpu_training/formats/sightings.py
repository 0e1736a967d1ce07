"""When and where an image was taken, from whichever columns say so."""

import datetime
import re
from collections.abc import Iterable, Mapping

import numpy as np

from tfrecords_tools.common.columns import DATE_COLUMNS, LATITUDE_COLUMNS, LONGITUDE_COLUMNS, SITE_COLUMNS, find_columns
from tpu_training.formats.items import Items

SIGHTING_COLUMNS = {
    "date": DATE_COLUMNS,
    "site": SITE_COLUMNS,
    "latitude": LATITUDE_COLUMNS,
    "longitude": LONGITUDE_COLUMNS,
}
"""Each lists its alternatives in order of preference, so a date that a person gave overrides the camera's clock."""

YEAR_FIRST_DATE = re.compile(r"(\d{4})(?:[-:/.](\d\d?)[-:/.](\d\d?)|(\d\d)(\d\d))(?!\d)")
_YEAR_LAST = re.compile(r"(\d\d?)[-/.](\d\d?)[-/.](\d{4})(?!\d)")
_MONTH_NAMES = "january february march april may june july august september october november december".split()  # noqa: SIM905
_NAMED_MONTH_PATTERNS = [
    re.compile(
        pattern.format(
            day=r"(?P<day>\d\d?)(st|nd|rd|th)?", month="(?P<month>[a-z]{3,9})", year=r"(?P<year>\d{4})"
        ).replace(" ", "[-/., ]*")
        + r"(?!\d)",
        re.IGNORECASE,
    )
    for pattern in ("{day} {month} {year}", "{month} {day}\\b {year}", "{year} {month} {day}")
]
_SERIAL_DAY = re.compile(r"([2-5]\d{4})(\.\d+)?")
SPREADSHEET_EPOCH = datetime.date(1899, 12, 30)
"""A spreadsheet's date without its format is a count of days from here. Those for 1954 to 2064 are read."""


def get_sighting_value(columns: Mapping[str, str], field: str) -> str:
    """Returns an image's value for one of the `SIGHTING_COLUMNS`, or an empty string."""
    return next((columns[name] for name in find_columns(columns, SIGHTING_COLUMNS[field]) if columns[name]), "")


def parse_dates(cells: Iterable[str]) -> dict[str, datetime.date]:
    """Returns the local calendar day of each cell that is unambiguous.

    A date that ends in its year is day first or month first only if that order alone fits all such cells.
    """
    dates: dict[str, datetime.date | None] = {}
    day_first, month_first = {}, {}
    for cell in set(cells):
        if match := YEAR_FIRST_DATE.match(cell):
            dates[cell] = _make_date(*filter(None, match.groups()))
        elif match := _YEAR_LAST.match(cell):
            day_first[cell] = _make_date(match[3], match[2], match[1])
            month_first[cell] = _make_date(match[3], match[1], match[2])
        elif match := next(filter(None, (pattern.match(cell) for pattern in _NAMED_MONTH_PATTERNS)), None):
            dates[cell] = _make_date(match["year"], _find_month_number(match["month"]), match["day"])
        elif match := _SERIAL_DAY.fullmatch(cell):
            dates[cell] = SPREADSHEET_EPOCH + datetime.timedelta(int(match[1]))
    orders = [order for order in (day_first, month_first) if all(order.values())]
    for cell in day_first:
        readings = {order[cell] for order in orders or (day_first, month_first)} - {None}
        dates[cell] = readings.pop() if len(readings) == 1 else None
    return {cell: date for cell, date in dates.items() if date}


def read_days(items: Items) -> np.ndarray:
    """Returns the ordinal of each image's date, or −1."""
    days = np.full(len(items), -1)
    for cells in map(items.columns.__getitem__, find_columns(items.columns, DATE_COLUMNS)):
        ordinals = {cell: date.toordinal() for cell, date in parse_dates(cells).items()}
        days = np.where(days >= 0, days, [ordinals.get(cell, -1) for cell in cells])
    return days


def _make_date(year: str, month: str, day: str) -> datetime.date | None:
    try:
        return datetime.date(int(year), int(month), int(day))
    except ValueError:
        return None


def _find_month_number(name: str) -> str:
    """Of an English name or its abbreviation, whatever the locale. Empty for any other word."""
    return next((str(number) for number, month in enumerate(_MONTH_NAMES, 1) if month.startswith(name.lower())), "")
