"""The report of a gallery: each individual's images and sightings."""

from collections import Counter
from typing import Any

from tfrecords_tools.common import storage
from tfrecords_tools.common.parallel import map_in_threads
from tpu_training.formats.embeddings import Embeddings
from tpu_training.formats.gallery.log import GalleryLog
from tpu_training.formats.gallery.state import GalleryImage, GalleryState
from tpu_training.formats.sightings import get_sighting_value, parse_dates
from tpu_training.gallery.listing import group_by_individual, summarise_individuals
from tpu_training.reports.grids import Tile, select_evenly_spaced_indices
from tpu_training.reports.pages import Html, render_macro
from tpu_training.reports.sections import Section
from tpu_training.reports.thumbnails import ThumbnailLoader

MAX_THUMBNAIL_COUNT, MAX_THUMBNAILS_PER_INDIVIDUAL = 6000, 40
"""The first keeps a page under about 50 MB. Every individual has at least one thumbnail."""


def render_gallery_report(log: GalleryLog, state: GalleryState, embeddings: Embeddings) -> str:
    """`embeddings` holds the live images of `state`."""
    groups, summaries = group_by_individual(state), summarise_individuals(state)
    thumbnail_count = max(1, min(MAX_THUMBNAILS_PER_INDIVIDUAL, MAX_THUMBNAIL_COUNT // len(groups)))
    shown = {
        name: [images[index] for index in select_evenly_spaced_indices(len(images), thumbnail_count)]
        for name, images in groups.items()
    }
    rows_by_id = {image_id: row for row, image_id in enumerate(embeddings.ids)}
    ids = [image.id for images in shown.values() for image in images]
    thumbnails = dict(
        zip(ids, map_in_threads(ThumbnailLoader(embeddings), [rows_by_id[id_] for id_ in ids]), strict=True)
    )
    date_cells = {image.id: _get_sighting_field(state, image, "date") for images in groups.values() for image in images}
    dates = parse_dates(date_cells.values())
    days = {image_id: str(dates.get(cell, cell)) for image_id, cell in date_cells.items()}

    sections = [Section("Individuals", "", _render_table(summaries))]
    for name, images in groups.items():
        tiles = [
            Tile(image.id, thumbnails[image.id], days[image.id] or image.id, _get_tile_note(state, image))
            for image in shown[name]
        ]
        sightings = Counter(
            (days[image.id], _get_sighting_field(state, image, "site"), image.is_reviewed) for image in images
        )
        rows = [
            {"date": day or "undated", "site": site, "images": count, "note": "" if is_reviewed else "unreviewed"}
            for (day, site, is_reviewed), count in sorted(sightings.items())
        ]
        text = f"{len(images):,} images" + (f", of which {len(tiles)} are shown." if len(tiles) < len(images) else ".")
        body = Html(render_macro("grid", groups=[[("", tiles)]], wrap=True, with_style=False) + _render_table(rows))
        sections.append(Section(name or "No name", text, body))
    finding = f"{len(embeddings):,} images of {state.count_individuals():,} individuals, at version {log.version:,}."
    history = [f"{entry.time[:10]}  {entry.user}  {entry.summary}" for entry in log.entries]
    title = f"Report: {storage.get_base_name(log.directory)}"
    return render_macro("report", title=title, findings=[finding], summary=history, sections=sections).strip()


def _get_sighting_field(state: GalleryState, image: GalleryImage, field: str) -> str:
    return get_sighting_value(state.get_columns(image), field)


def _get_tile_note(state: GalleryState, image: GalleryImage) -> str:
    return _get_sighting_field(state, image, "site") if image.is_reviewed else "unreviewed"


def _render_table(rows: list[dict[str, Any]]) -> Html:
    """Columns that are empty throughout are left out."""
    names = [name for name in rows[0] if any(row[name] for row in rows)]
    headings = [name.replace("_", " ").capitalize() for name in names]
    return render_macro("table", headings=headings, rows=[[row[name] for name in names] for row in rows])
