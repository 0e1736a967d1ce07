"""Changing one image's label or metadata, with a record of the values that were replaced."""

from collections.abc import Mapping

from tfrecords_tools.common.errors import format_list
from tfrecords_tools.common.labels import normalize_label
from tfrecords_tools.common.messages import logger
from tpu_training.formats.gallery.state import LABEL_FIELD, GalleryImage, GalleryState
from tpu_training.gallery.names import NameIndex


def set_label(state: GalleryState, serial: int, label: str) -> None:
    """The label counts as reviewed."""
    image = state.images[serial]
    if image.label and image.label != label:
        mark_superseded(state, serial, LABEL_FIELD, image.label)
    state.update_image(serial, label=label, is_reviewed=True)


def mark_superseded(state: GalleryState, serial: int, column: str, value: str) -> None:
    superseded = state.images[serial].superseded
    state.update_image(serial, superseded={**superseded, column: sorted({*superseded.get(column, ()), value})})


def is_stale_label(image: GalleryImage, stated_label: str, names: NameIndex) -> bool:
    """Whether a source repeats what it said before, or states a label that has been corrected since."""
    earlier = {names.resolve_name(label) or normalize_label(label) for label in image.superseded.get(LABEL_FIELD, ())}
    is_repeated = image.is_reviewed and normalize_label(stated_label) == normalize_label(image.source_label)
    return is_repeated or (names.resolve_name(stated_label) or normalize_label(stated_label)) in earlier


def set_column(state: GalleryState, serial: int, column: str, value: str) -> None:
    previous = state.images[serial].columns.get(column)
    if previous and previous != value:
        mark_superseded(state, serial, column, previous)
    state.update_image(serial, columns={**state.images[serial].columns, column: value})


def merge_columns(
    state: GalleryState, serial: int, columns: Mapping[str, str], report: "ChangeReport", overwrite: bool = True
) -> None:
    """Takes a source's values, except those that have been corrected since. Without `overwrite`, it only fills gaps."""
    image = state.images[serial]
    for column, value in columns.items():
        current = image.columns.get(column)
        if value != current and value in image.superseded.get(column, ()):
            report.stale_values.append(f"{image.id}: {column} is {current}, not {value}")
        elif value != current and (overwrite or not current):
            set_column(state, serial, column, value)


class ChangeReport:
    """What a command did with the images that the gallery already had on record."""

    def __init__(self) -> None:
        self.relabelled: list[str] = []
        self.stale: list[str] = []
        self.removed: list[str] = []
        self.stale_values: list[str] = []

    def record_relabelled(self, image: GalleryImage, label: str) -> None:
        self.relabelled.append(f"{image.id}: {image.label or 'no name'} → {label}")

    def record_stale(self, image: GalleryImage, label: str) -> None:
        self.stale.append(f"{image.id}: {image.label}, not {label}")

    def summarise_changes(self) -> str:
        """Prints the details, and returns the end of the command's summary."""
        summary = ""
        for lines, outcome, advice in (
            (self.relabelled, "relabelled", ""),
            (self.stale, "kept a later label", " `gallery relabel` overrides that."),
            (self.stale_values, "kept a later value", " `gallery annotate` overrides that."),
            (self.removed, "stay removed", " Pass --restore to bring them back."),
        ):
            if lines:
                logger.warning(f"{len(lines):,} images {outcome}.{advice}{format_list(lines, 10)}")
                summary += f"; {len(lines):,} {outcome}"
        return summary
