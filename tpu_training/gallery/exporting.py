"""`gallery export`: a sightings table, capture histories, and a portable copy."""

from typing import Any

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.output_files import FileKind, OutputFile
from tpu_training.formats import sheets
from tpu_training.formats.gallery.state import GalleryState
from tpu_training.formats.sightings import SIGHTING_COLUMNS, get_sighting_value
from tpu_training.gallery.capture_histories import compute_capture_histories
from tpu_training.gallery.transaction import open_transaction, read_gallery

SIGHTINGS_FILE, CAPTURES_FILE = FileKind("table of sightings"), FileKind("table of capture histories")


def export_gallery(
    directory: storage.PathLike,
    sightings: storage.PathLike | None = None,
    captures: storage.PathLike | None = None,
    copy: storage.PathLike | None = None,
    period: str = "year",
    by: str | None = None,
    include_unreviewed: bool = False,
    skip_undated: bool = False,
) -> str:
    """Writes any of the three outputs. The gallery stays as it is.

    Args:
        sightings: A .csv or .xlsx file, with a row an image.
        captures: A .csv, .xlsx or .inp file, with a row an individual.
        copy: A new directory, for a gallery that needs no file outside it, with the whole history.
        period: An occasion of `captures`: year, quarter, month, week, day, or a column.
        by: A column that groups the individuals of `captures`, such as sex.
        include_unreviewed: Whether labels that nobody reviewed count as captures.
        skip_undated: Whether images without an occasion are left out of `captures`. Otherwise they are an error.
    """
    if not (sightings or captures or copy):
        raise InputError("Pass --sightings FILE, --captures FILE or --copy DIR.")
    sightings_output = sightings and OutputFile(sightings, SIGHTINGS_FILE, [captures])
    captures_output = captures and OutputFile(captures, CAPTURES_FILE)
    _, state = read_gallery(directory)
    written = []
    if captures_output:
        histories = compute_capture_histories(state, period, by, include_unreviewed, skip_undated)
        if captures_output.path.lower().endswith(".inp"):
            captures_output.write_text(histories.format_mark_input())
        else:
            sheets.write_sheet(captures_output, histories.to_columns(), byte_order_mark=False)
        counts = f"{len(histories.captures):,} capture histories over {len(histories.occasions):,} occasions"
        written.append(f"{counts} to {captures_output.path}")
    if sightings_output:
        sheets.write_sheet(sightings_output, build_sightings_table(state))
        written.append(f"its sightings to {sightings_output.path}")
    if copy:
        with open_transaction(copy, ["gallery", "export", "--copy"], directory, may_create=True) as transaction:
            if transaction.history.entries:
                raise InputError(f"{copy} already holds a gallery or embeddings. Name a new directory for --copy.")
            transaction.stage_source(directory)
            transaction.commit_staged()
        written.append(f"a copy to {transaction.directory}")
    return "exported " + " and ".join(written)


def build_sightings_table(state: GalleryState) -> dict[str, list[Any]]:
    """Returns a row for each live image, by column. `gallery annotate` reads the table back."""
    images = list(state.get_live_images().values())
    metadata = [state.get_columns(image) for image in images]
    table: dict[str, list[Any]] = {
        "individual": [image.label for image in images],
        "image": [image.id for image in images],
        **{field: [get_sighting_value(columns, field) for columns in metadata] for field in SIGHTING_COLUMNS},
        sheets.REVIEWED_COLUMN: ["yes" if image.is_reviewed else "no" for image in images],
    }
    for name in dict.fromkeys(name for columns in metadata for name in columns if name not in SIGHTING_COLUMNS):
        table[f"source_{name}" if name in table else name] = [columns.get(name, "") for columns in metadata]
    return table | {sheets.DIGEST_COLUMN: [image.key for image in images]}
