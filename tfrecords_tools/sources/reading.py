"""A table or a directory, and any boxes, become a list of images to store."""

import posixpath
from collections import Counter
from typing import Any

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.labels import count_placeholders
from tfrecords_tools.common.messages import logger
from tfrecords_tools.common.names import split_path
from tfrecords_tools.common.outputs import get_output_kind
from tfrecords_tools.common.tables import TableSource, is_data_frame
from tfrecords_tools.sources.boxes.attaching import attach_boxes
from tfrecords_tools.sources.directories import read_image_directory
from tfrecords_tools.sources.items import ImageSource, SourceItem, find_matching_rows
from tfrecords_tools.sources.label_tables import LabelTable, read_label_table
from tfrecords_tools.sources.options import SourceOptions
from tfrecords_tools.sources.path_resolver import PathResolver


def read_source(source: TableSource, **source_options: Any) -> ImageSource:
    """`source_options` are the `SourceOptions`."""
    options = SourceOptions.from_keywords(source_options)
    boxes = options.boxes or {}
    if not is_data_frame(source) and storage.is_directory(source):
        options.reject_options("a directory", "images", "id_column", "label_column")
        levels = [options.label_level] if isinstance(options.label_level, int) else options.label_level
        image_source = read_image_directory(storage.to_absolute_path(source), levels)
        if options.where:
            columns = {**image_source.columns, "label": [item.label for item in image_source.items]}
            image_source.filter_rows(
                find_matching_rows(columns, options.where, len(image_source.items), image_source.name)
            )
    else:
        options.reject_options("a table", "label_level")
        has_own_boxes = any(_is_same_table(source, box_source) for box_source in boxes.values())
        table = read_label_table(source, options.id_column, options.label_column, options.where, has_own_boxes)
        image_source = _resolve_image_files(table, _find_image_directory(source, options.images))
    for name, box_source in boxes.items():
        attach_boxes(image_source, name, box_source, options, _is_same_table(source, box_source))
    if boxes:
        counts = Counter(item.path for item in image_source.items)
        for item in image_source.items:
            item.has_shared_file = counts[item.path] > 1
    image_source.input_paths = [path for path in (source, *boxes.values()) if not is_data_frame(path)]
    if 0 < (count := count_placeholders([item.label for item in image_source.items])) < len(image_source.items):
        logger.warning(
            f"{image_source.name}: {count:,} images have no label, or one such as 'unknown'. They are no individual."
        )
    return image_source


def _is_same_table(first: TableSource, second: TableSource) -> bool:
    return first is second if is_data_frame(first) or is_data_frame(second) else storage.is_same_path(first, second)


def _resolve_image_files(table: LabelTable, root: str) -> ImageSource:
    resolver = PathResolver(root, table.path)
    items = [
        SourceItem(id_, label, *resolver.resolve_path(name, row), row)
        for id_, label, name, row in zip(table.ids, table.labels, table.file_names, table.line_numbers, strict=True)
    ]
    if not any(item.file_version for item in items):
        raise InputError(
            f"{table.path}, row {table.line_numbers[0]}: {table.file_names[0]!r} is not in {root}, "
            "nor is any other image of the table. Pass their directory with --images."
        )
    name_parts_by_path: dict[str, list[str]] = {}
    for item, name in zip(items, table.file_names, strict=True):
        if "/" not in name and "\\" not in name:
            continue
        name_parts = split_path(name.casefold())
        if name_parts_by_path.setdefault(item.path, name_parts) != name_parts:
            other = "/".join(name_parts_by_path[item.path])
            raise InputError(
                f"{table.path}, row {item.row}: {name!r} and {other!r} could both be {item.path}. Check --images."
            )
    return ImageSource(table.path, items, table.extra_columns)


def _find_image_directory(table: TableSource, images: storage.PathLike | None) -> str:
    if images is not None:
        if not storage.is_directory(images):
            raise InputError(f"--images {images}: no such directory.")
        return storage.to_absolute_path(images)
    if is_data_frame(table):
        return storage.to_absolute_path(".")
    table_directory = storage.get_parent_directory(table)
    stem = posixpath.splitext(storage.get_base_name(table))[0].removesuffix("_clean")
    candidates = (storage.join_path(table_directory, name) for name in (f"{stem}_images", stem, "images"))
    directories = (path for path in candidates if storage.is_directory(path) and not get_output_kind(path))
    return next(directories, table_directory)
