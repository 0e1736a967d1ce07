"""Assigns detections to the items of a source."""

import dataclasses
import re

from tfrecords_tools.common.errors import InputError, make_unknown_name_error
from tfrecords_tools.common.matching import match_names
from tfrecords_tools.common.messages import logger
from tfrecords_tools.common.tables import TableSource
from tfrecords_tools.images.boxes import (
    BOX_FORMATS,
    BOX_UNITS,
    PERCENT_UNIT,
    PIXEL_UNIT,
    BoxFile,
    Detection,
    is_normalized_box,
)
from tfrecords_tools.images.decoding import read_upright_sizes
from tfrecords_tools.sources.boxes.categories import drop_unconfident_detections, filter_detections
from tfrecords_tools.sources.boxes.forms import infer_box_format, may_be_percent, reject_unstated_percent
from tfrecords_tools.sources.boxes.geometry import compute_box, needs_image_size
from tfrecords_tools.sources.boxes.reading import read_box_file
from tfrecords_tools.sources.items import ImageSource, SourceItem
from tfrecords_tools.sources.options import SourceOptions

MAX_MEASURED_IMAGE_COUNT = 3000
"""Spread evenly over the file."""


def attach_boxes(
    source: ImageSource,
    name: str,
    boxes: TableSource,
    options: SourceOptions,
    is_label_table: bool = False,
) -> None:
    """An item takes its most confident usable box. With `options.every_box`, each further one becomes an item too."""
    if not re.fullmatch(r"[\w-]+", name) or name == "whole":
        raise InputError(f"{name!r} cannot name a box source: use letters, digits, - and _, but not 'whole'.")
    if options.box_format and options.box_format not in BOX_FORMATS:
        raise make_unknown_name_error("--box-format", options.box_format, BOX_FORMATS)
    if options.box_unit and options.box_unit not in BOX_UNITS:
        raise make_unknown_name_error("--box-unit", options.box_unit, BOX_UNITS)
    file = read_box_file(boxes, is_label_table)
    file.unit = options.box_unit or file.unit
    if file.unit == PERCENT_UNIT:
        for detection in file.detections:
            detection.coordinates = tuple(value / 100 for value in detection.coordinates)
    unconfident_count = drop_unconfident_detections(file, options.box_confidence)
    selected_detections = filter_detections(file, options.box_category)
    by_item = (
        _group_detections_by_row(source, selected_detections)
        if is_label_table
        else _group_detections_by_name(source, file, selected_detections)
    )
    form = _resolve_box_format(source, file, by_item, options.box_format)
    paths = list(
        {item.path for item, each in zip(source.items, by_item, strict=True) if any(map(needs_image_size, each))}
    )
    sizes = dict(zip(paths, read_upright_sizes(paths), strict=True))
    items, source_rows, skipped_count = [], [], 0
    for row, (item, detections) in enumerate(zip(source.items, by_item, strict=True)):
        ranked = sorted(detections, key=lambda detection: -detection.confidence)
        usable = [box for detection in ranked if (box := compute_box(file, detection, form, sizes.get(item.path)))]
        kept = usable if options.every_box else usable[:1]
        skipped_count += len(usable) - len(kept)
        with_boxes = [
            dataclasses.replace(
                item, id=f"{item.id}#{number}" if number > 1 else item.id, boxes={**(item.boxes or {}), name: box}
            )
            for number, box in enumerate(kept, start=1)
        ]
        items += with_boxes or [item]
        source_rows += [row] * max(1, len(kept))
    if len(items) > len(source.items) and any(item.label for item in source.items):
        raise InputError(
            "With --every-box, an image's label could be any of its animals'. Label each box in one table."
        )
    source.filter_rows(source_rows)
    source.items = items
    source.box_names.append(name)
    excluded_count = len(file.detections) - len(selected_detections)
    logger.info(_format_box_summary(file, form, excluded_count, skipped_count, unconfident_count))


def _group_detections_by_row(source: ImageSource, detections: list[Detection]) -> list[list[Detection]]:
    by_row: dict[int, list[Detection]] = {}
    for detection in detections:
        by_row.setdefault(detection.row, []).append(detection)
    return [by_row.get(item.row, []) for item in source.items]


def _group_detections_by_name(source: ImageSource, file: BoxFile, detections: list[Detection]) -> list[list[Detection]]:
    """A box names its image's file, or else its item's id."""
    items_by_path: dict[str, list[SourceItem]] = {}
    for item in source.items:
        items_by_path.setdefault(item.path, []).append(item)
    names = [*file.image_names, *(detection.image_name for detection in detections)]
    paths = _resolve_image_paths(source, names, file.path)
    if names and not paths:
        raise InputError(
            f"{file.path}: no box belongs to an image of {source.name}. "
            f"Its ids look like {names[0]!r}, the images' like {source.items[0].id!r}."
        )
    by_path: dict[str, list[Detection]] = {}
    for detection in detections:
        by_path.setdefault(paths.get(detection.image_name, ""), []).append(detection)

    def select_detections(item: SourceItem) -> list[Detection]:
        image_detections = by_path.get(item.path, [])
        if len(items_by_path[item.path]) == 1 or not image_detections:
            return image_detections
        if id_matches := [
            detection for detection in image_detections if item.id in (detection.id, detection.image_name)
        ]:
            return id_matches
        raise InputError(
            f"{file.path}: several rows of {source.name} share {item.path}, so its boxes need those rows' ids."
        )

    return list(map(select_detections, source.items))


def _resolve_image_paths(source: ImageSource, names: list[str], where: str) -> dict[str, str]:
    path_of_id = {item.id: item.path for item in source.items}
    by_id = {name: path_of_id[id_] for name, id_ in match_names(names, path_of_id, where).items()}
    others = [name for name in names if name not in by_id]
    return by_id | match_names(others, set(path_of_id.values()) - set(by_id.values()), where)


def _resolve_box_format(
    source: ImageSource, file: BoxFile, by_item: list[list[Detection]], given_format: str | None
) -> str:
    """Also refuses boxes whose unit is in doubt."""
    known_format = given_format or (file.allowed_formats[0] if len(file.allowed_formats) == 1 else None)
    boxed = [(item, detections) for item, detections in zip(source.items, by_item, strict=True) if detections]
    if not boxed or (known_format and not may_be_percent(file)):
        return known_format or file.default_format or file.allowed_formats[0]
    sample = boxed[:: -(-len(boxed) // MAX_MEASURED_IMAGE_COUNT)]
    sizes = read_upright_sizes([item.path for item, _ in sample])
    sized = [
        (detection, detection.stated_size or size)
        for (_, detections), size in zip(sample, sizes, strict=True)
        if size
        for detection in detections
    ]
    reject_unstated_percent(file, sized)
    return known_format or infer_box_format(file, sized)


def _format_box_summary(
    file: BoxFile, form: str, excluded_count: int, skipped_count: int, unconfident_count: int
) -> str:
    sentences = [f"{file.path}: every box is empty."]
    if file.detections:
        are_fractions = all(is_normalized_box(detection.coordinates) for detection in file.detections)
        unit = "fractions" if are_fractions and file.unit != PERCENT_UNIT else file.unit or PIXEL_UNIT
        sentences = [f"{file.path}: {len(file.detections):,} boxes, read as {BOX_FORMATS[form]}, in {unit}."]
    if rotated_count := sum(bool(detection.rotation_radians) for detection in file.detections):
        sentences.append(f"{rotated_count:,} are rotated, and their crops enclose them.")
    if file.min_confidence is not None:
        sentences.append(f"{unconfident_count:,} more are below --box-confidence {file.min_confidence:g}.")
    if excluded_count:
        sentences.append(f"{excluded_count:,} of people, vehicles or other categories are left out.")
    if skipped_count:
        sentences.append(f"{skipped_count:,} lower-confidence boxes are skipped; --every-box keeps them.")
    return " ".join(sentences)
