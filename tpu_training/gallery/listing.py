"""`gallery list` and `gallery history`: what a gallery holds, and how it came to."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.labels import normalize_label
from tpu_training.formats.gallery.log import GalleryLog
from tpu_training.formats.gallery.state import GalleryImage, GalleryState, list_changed_serials
from tpu_training.formats.sightings import get_sighting_value, parse_dates
from tpu_training.gallery.names import NameIndex
from tpu_training.gallery.transaction import read_gallery

if TYPE_CHECKING:
    import pandas as pd


@dataclass(repr=False)
class Listing:
    title: str
    rows: list[dict[str, Any]]

    def to_dataframe(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.rows)

    def __repr__(self) -> str:
        """Aligned columns, without those that are empty or zero throughout."""
        names = [name for name in (self.rows[0] if self.rows else ()) if any(row[name] for row in self.rows)]
        lines = [names, *([_format_cell(row[name]) for name in names] for row in self.rows)]
        widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
        return "\n".join([self.title, *("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines if line)])


def list_contents(directory: storage.PathLike, name: str | None = None) -> Listing:
    """Lists the individuals with their counts or, with `name`, that individual's images."""
    log, state = read_gallery(directory)
    groups = group_by_individual(state)
    if name is None:
        counts = f"{sum(map(len, groups.values())):,} images of {state.count_individuals():,} individuals"
        return Listing(f"{log.directory}, version {log.version}: {counts}", summarise_individuals(state))
    names = NameIndex(state)
    label = names.resolve_name(name)
    if label not in groups:
        raise InputError(f"{log.directory} has no individual {names.describe_unknown(name)}.")
    rows = [
        {
            "image": image.id,
            "reviewed": "yes" if image.is_reviewed else "no",
            **{field: get_sighting_value(state.get_columns(image), field) for field in ("date", "site")},
            "digest": image.key,
        }
        for image in groups[label]
    ]
    return Listing(f"{label}: {len(rows):,} images", rows)


def list_history(directory: storage.PathLike, name: str | None = None) -> Listing:
    """Lists the log's entries or, with `name`, every change to that individual's or that image's labels."""
    log, state = read_gallery(directory)
    if name is not None:
        return Listing(f"{log.directory}: the history of {name}", _trace_labels(log, state, name))
    in_effect, rows = {1, *log.list_undoable_versions()}, []
    for version, entry in enumerate(log.entries, start=1):
        is_undone = entry.undoes is None and version not in in_effect
        rows.append({**_describe_entry(log, version), "change": entry.summary, "undone": "yes" * is_undone})
        rows[-1] |= {"command": entry.command, "source": entry.source}
    return Listing(f"{log.directory}: {log.version:,} versions", rows)


def group_by_individual(state: GalleryState) -> dict[str, list[GalleryImage]]:
    """Returns the live images by label, in alphabetical order."""
    groups: dict[str, list[GalleryImage]] = {}
    for image in state.get_live_images().values():
        groups.setdefault(image.label, []).append(image)
    return dict(sorted(groups.items(), key=lambda group: group[0].casefold()))


def summarise_individuals(state: GalleryState) -> list[dict[str, Any]]:
    groups, aliases = group_by_individual(state), dict[str, list[str]]()
    for alias, name in state.aliases.items():
        aliases.setdefault(name, []).append(alias)
    cells = {
        name: [get_sighting_value(state.get_columns(image), "date") for image in images if image.is_reviewed]
        for name, images in groups.items()
    }
    dates, rows = parse_dates(cell for each in cells.values() for cell in each), []
    attribute_names = dict.fromkeys(column for values in state.attributes.values() for column in values)
    for name, images in groups.items():
        days = sorted({str(dates[cell]) for cell in cells[name] if cell in dates})
        row = {"individual": name, "images": len(images), "unreviewed": sum(not each.is_reviewed for each in images)}
        row |= {"days": len(days), "first_seen": min(days, default=""), "last_seen": max(days, default="")}
        row["former_names"] = ", ".join(aliases.get(name, ()))
        attributes = state.attributes.get(normalize_label(name), {})
        rows.append(row | {column: attributes.get(column, "") for column in attribute_names if column not in row})
    return rows


def _trace_labels(log: GalleryLog, latest: GalleryState, name: str) -> list[dict[str, Any]]:
    names = {name, NameIndex(latest).resolve_name(name)}
    keys = {image.key for image in log.list_all_images() if names & {image.id, image.key, image.label}}
    if not keys:
        raise InputError(f"{log.directory} has never had an individual or image {name!r}.")
    state, rows = GalleryState(), []
    for version, entry in enumerate(log.entries, start=1):
        serials = sorted([*list_changed_serials(entry.diff), *entry.diff.get("deleted", ())])
        before = [state.images.get(serial) for serial in serials]
        state.apply_diff(entry.diff)
        for previous, serial in zip(before, serials, strict=True):
            image = state.images.get(serial) or previous
            label = _describe_label(state.images.get(serial))
            if image and image.key in keys and label != _describe_label(previous):
                rows.append({**_describe_entry(log, version), "image": image.id, **label, "command": entry.command})
    return rows


def _describe_label(image: GalleryImage | None) -> dict[str, str]:
    if image is None or image.is_removed:
        return {"label": "(removed)", "reviewed": ""}
    return {"label": image.label, "reviewed": "yes" if image.is_reviewed else "no"}


def _describe_entry(log: GalleryLog, version: int) -> dict[str, Any]:
    entry = log.entries[version - 1]
    return {"version": version, "time": entry.time[:19] + "Z", "user": entry.user}


def _format_cell(value: object) -> str:
    """A name must not move a terminal's cursor."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(value))
