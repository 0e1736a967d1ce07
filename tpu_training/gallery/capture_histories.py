"""Capture histories: for each individual, whether it was seen on each sampling occasion."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from statistics import median_low
from typing import Any

from tfrecords_tools.common.columns import normalize_column_name
from tfrecords_tools.common.errors import InputError, format_list, make_unknown_name_error
from tfrecords_tools.common.labels import is_individual, normalize_label
from tfrecords_tools.common.messages import logger
from tpu_training.formats.gallery.state import GalleryImage, GalleryState
from tpu_training.formats.sightings import get_sighting_value, parse_dates

PERIODS: dict[str, Callable[[date], str]] = {
    "year": lambda day: f"{day:%Y}",
    "quarter": lambda day: f"{day:%Y}-Q{(day.month + 2) // 3}",
    "month": lambda day: f"{day:%Y-%m}",
    "week": lambda day: f"{day:%G-W%V}",
    "day": lambda day: f"{day:%Y-%m-%d}",
}


@dataclass
class CaptureHistories:
    occasions: list[str]
    """The periods with at least one image, in order. A period without any is taken not to have been sampled."""
    captures: dict[str, set[str]]
    """Each individual's occasions."""
    group_column: str | None
    groups: dict[str, str]
    """Each individual's value in `group_column`."""

    def to_columns(self) -> dict[str, list[Any]]:
        columns: dict[str, list[Any]] = {"individual": list(self.captures)}
        if self.group_column:
            columns[self.group_column] = [self.groups[name] for name in self.captures]
        if clashes := columns.keys() & set(self.occasions):
            raise InputError(f"An occasion cannot be called {min(clashes)!r}, which is another column's name.")
        return columns | {each: [int(each in seen) for seen in self.captures.values()] for each in self.occasions}

    def format_mark_input(self) -> str:
        """Returns program MARK's .inp format: a comment, the history, and a frequency for each group."""
        group_values = sorted(set(self.groups.values()))
        lines = [_format_comment(f"Occasions: {', '.join(self.occasions)}")]
        if self.group_column:
            lines.append(_format_comment(f"Groups by {self.group_column}: {', '.join(group_values)}"))
        for name, seen in self.captures.items():
            history = "".join(str(int(occasion in seen)) for occasion in self.occasions)
            frequencies = " ".join(str(int(self.groups[name] == value)) for value in group_values)
            lines.append(f"{_format_comment(name)} {history} {frequencies};")
        return "\n".join(lines) + "\n"


def compute_capture_histories(
    state: GalleryState, period: str, by: str | None, include_unreviewed: bool, skip_undated: bool
) -> CaptureHistories:
    """`period` is one of `PERIODS` or a column, such as a season. `by` is a column that groups the individuals."""
    images = [image for image in state.get_live_images().values() if is_individual(image.label)]
    occasions = _find_occasions(state, images, period)
    counted = [image.is_reviewed or include_unreviewed for image in images]
    if not all(counted):
        logger.warning(f"{counted.count(False):,} unreviewed images are left out. --include-unreviewed counts them.")
    sightings = [
        (image, occasion) for image, occasion, is_counted in zip(images, occasions, counted, strict=True) if is_counted
    ]
    undated = [image.id for image, occasion in sightings if not occasion]
    if undated and (not skip_undated or len(undated) == len(sightings)):
        raise InputError(
            f"{len(undated):,} images have no {'date' if period in PERIODS else period}. Give them one with "
            f"`gallery annotate`, or pass --skip-undated:{format_list(undated, 5)}"
        )
    if undated:
        logger.warning(f"{len(undated):,} undated images are left out.")
    captures: dict[str, set[str]] = {}
    for image, occasion in sorted(sightings, key=lambda sighting: _to_natural_order(sighting[0].label)):
        if occasion:
            captures.setdefault(image.label, set()).add(occasion)
    groups = _find_groups(state, images, normalize_column_name(by)) if by else {}
    groups = {name: groups.get(name, "unknown") for name in captures}
    return CaptureHistories(
        _sort_occasions(state, images, occasions), captures, by and normalize_column_name(by), groups
    )


def _find_occasions(state: GalleryState, images: list[GalleryImage], period: str) -> list[str]:
    """Returns each image's occasion, or an empty string if it has no date."""
    metadata = [state.get_columns(image) for image in images]
    if period not in PERIODS:
        column_names = dict.fromkeys(name for columns in metadata for name in columns)
        if normalize_column_name(period) not in column_names:
            raise make_unknown_name_error("--period", period, [*PERIODS, *column_names])
        spellings: dict[str, str] = {}
        values = (columns.get(normalize_column_name(period), "") for columns in metadata)
        return [spellings.setdefault(normalize_label(value).casefold(), value) for value in values]
    cells = [get_sighting_value(columns, "date") for columns in metadata]
    dates = parse_dates(cells)
    unreadable = [
        f"{image.id}: {cell}" for image, cell in zip(images, cells, strict=True) if cell and cell not in dates
    ]
    if unreadable:
        raise InputError(
            "These dates are invalid, or could be day first or month first. Give them with the year first, such as "
            f"2024-02-01, with `gallery annotate`:{format_list(unreadable, 5)}"
        )
    # A `year` column serves where there is no full date.
    return [
        PERIODS[period](dates[cell]) if cell else each.get("year", "") * (period == "year")
        for cell, each in zip(cells, metadata, strict=True)
    ]


def _find_groups(state: GalleryState, images: list[GalleryImage], column: str) -> dict[str, str]:
    values: dict[str, Counter[str]] = {}
    for image in images:
        if value := state.get_columns(image).get(column):
            values.setdefault(image.label, Counter())[value.casefold()] += 1
    if not values:
        raise make_unknown_name_error(
            "--by column", column, {name for image in images for name in state.get_columns(image)}
        )
    if conflicts := [f"{name}: {' and '.join(counts)}" for name, counts in values.items() if len(counts) > 1]:
        raise InputError(
            f"--by {column} needs one value an individual. Set it with `gallery annotate`:{format_list(conflicts)}"
        )
    return {name: next(iter(counts)) for name, counts in values.items()}


def _sort_occasions(state: GalleryState, images: list[GalleryImage], occasions: list[str]) -> list[str]:
    """In order of time, as MARK expects: by their images' median date or, if one has no dated image, by name."""
    cells = [get_sighting_value(state.get_columns(image), "date") for image in images]
    dates, days = parse_dates([*cells, *occasions]), dict[str, list[date]]()
    for occasion, cell in zip(occasions, cells, strict=True):
        days.setdefault(occasion, []).extend([day] if (day := dates.get(occasion) or dates.get(cell)) else [])
    by_name = sorted(days.keys() - {""}, key=_to_natural_order)
    return sorted(by_name, key=lambda name: median_low(days[name])) if all(map(days.get, by_name)) else by_name


def _to_natural_order(text: str) -> list[Any]:
    """A sort key under which "season 2" precedes "season 10"."""
    parts = re.split(r"([0-9]+)", text.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _format_comment(text: str) -> str:
    """A name must not end the comment or the record."""
    return "/* " + re.sub(r"[*;\s]+", " ", text).strip() + " */"
