"""Splitting images by date: the later ones search the earlier."""

import re

import numpy as np
import pandas as pd

from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.labels import is_missing_value
from tpu_training.formats.embeddings import Embeddings
from tpu_training.formats.sightings import parse_dates

_PARTIAL_DATE_PATTERN = re.compile(r"(\d{4})(?:-(\d\d?))?")
_UNSET_CLOCK_PATTERN = re.compile(r"\d{4}[-:]00[-:]00")
_TIME_PATTERN = re.compile(r"[ T](\d\d?):(\d\d)(?::(\d\d))?\s*([ap]m)?", re.IGNORECASE)


def parse_date_cells(cells: list[str], location: str) -> pd.DatetimeIndex:
    """The local date and time as written, without any UTC offset. A missing value gives NaT."""
    codes, distinct = pd.factorize(np.array(cells, object))
    completed = [_complete_date(cell) for cell in distinct]
    days, times = parse_dates(completed), np.full(len(distinct), np.datetime64("NaT", "s"))
    for index, cell in enumerate(completed):
        if cell in days:
            times[index] = np.datetime64(days[cell], "s") + _parse_seconds_of_day(cell)
        elif not is_missing_value(cell) and not _UNSET_CLOCK_PATTERN.match(cell):
            raise InputError(
                f"{location}: {cell!r} is not a date, or its day and month could be either way round. "
                "Write the year first, as in 2024-02-01."
            )
    return pd.DatetimeIndex(times[codes])


def _complete_date(cell: str) -> str:
    """A year or a month stands for its first day."""
    match = _PARTIAL_DATE_PATTERN.fullmatch(cell)
    return f"{match[1]}-{match[2] or 1}-1" if match else cell


def _parse_seconds_of_day(cell: str) -> int:
    if not (match := _TIME_PATTERN.search(cell)):
        return 0
    hours, minutes, seconds = (int(part or 0) for part in match.groups()[:3])
    if match[4]:
        hours = hours % 12 + 12 * (match[4].lower() == "pm")
    return 3600 * hours + 60 * minutes + seconds


def compute_median_date(dates: pd.DatetimeIndex, location: str) -> pd.Timestamp:
    """Returns the day that about half of the dates precede."""
    days = dates.dropna().normalize().sort_values()
    later = days[days > days.min()]
    if later.empty:
        raise InputError(f"{location}: a split by date needs at least two different days.")
    return max(days[len(days) // 2], later[0])


def split_by_date(
    queries: Embeddings, gallery: Embeddings, column: str, since: object
) -> tuple[Embeddings, Embeddings, list[str]]:
    """Returns the queries from the first day on, the gallery rows before it, and messages on the split."""
    query_dates, gallery_dates = (
        parse_date_cells(each.get_column(column, "--time"), each.path) for each in (queries, gallery)
    )
    start = (
        parse_date_cells([str(since)], "--since")[0]
        if since
        else compute_median_date(query_dates.append(gallery_dates), queries.path)
    )
    later, earlier = np.flatnonzero(query_dates >= start), np.flatnonzero(gallery_dates < start)
    if not len(later) or not len(earlier):
        raise InputError(
            f"From {start.date()} on there are {len(later):,} queries, and before it {len(earlier):,} gallery images. "
            "Pass another --since."
        )
    messages = [f"Images from {start.date()} on search the earlier ones."]
    sides = ((queries, query_dates), (gallery, gallery_dates))
    if undated := {(each.path, each.ids[row]) for each, dates in sides for row in np.flatnonzero(dates.isna())}:
        messages.append(f"{len(undated):,} images have no date in {column}, and are excluded.")
    return queries.select_rows(later), gallery.select_rows(earlier), messages
