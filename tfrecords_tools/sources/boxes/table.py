"""Boxes in a table: four columns, or one that holds all four numbers."""

import math
import re
from collections.abc import Iterator

from tfrecords_tools.common import columns as names
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.labels import AMBIGUOUS_MISSING_VALUES
from tfrecords_tools.common.tables import Table, TableSource, read_table
from tfrecords_tools.images.boxes import (
    CXCYWH_FORMAT,
    MAX_COORDINATE,
    PERCENT_UNIT,
    XYWH_FORMAT,
    XYXY_FORMAT,
    BoxFile,
    Detection,
    is_normalized_box,
    parse_rotation,
    parse_stated_size,
)
from tfrecords_tools.sources.boxes.forms import may_be_percent
from tfrecords_tools.sources.locations import locate_images

_UNPREFIXED_LAYOUTS: dict[tuple[str, ...], tuple[str, ...]] = {
    **dict.fromkeys(names.BOX_CORNER_COLUMNS, (XYXY_FORMAT,)),
    **{
        (*corners[:2], *size): (XYWH_FORMAT,) for size in names.BOX_SIZE_COLUMNS for corners in names.BOX_CORNER_COLUMNS
    },
    **{(*centre, *size): (CXCYWH_FORMAT,) for size in names.BOX_SIZE_COLUMNS for centre in names.BOX_CENTRE_COLUMNS},
    **{("x", "y", *size): (XYWH_FORMAT, CXCYWH_FORMAT) for size in names.BOX_SIZE_COLUMNS},
}
COLUMN_LAYOUTS: dict[tuple[str, ...], tuple[str, ...]] = {
    **{
        tuple(prefix + name for name in layout): forms
        for prefix in names.BOX_COLUMN_PREFIXES
        for layout, forms in _UNPREFIXED_LAYOUTS.items()
    },
    **{(name,): (XYXY_FORMAT, XYWH_FORMAT, CXCYWH_FORMAT) for name in names.BOX_CELL_COLUMNS},
}
"""The columns of each layout, and the forms that their names allow. The first that a table has is taken."""
CAMTRAP_DP_COLUMNS = ("bboxx", "bboxy", "bboxwidth", "bboxheight")
NULL_TOKENS = ("", "n/a", *AMBIGUOUS_MISSING_VALUES)
MISSING_BOX_COORDINATES = [-1] * 4

_NUMBER_PATTERN = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+|%)?")
_AMBIGUOUS_COMMA_PATTERN = re.compile(r"[1-9][0-9]{0,2},[0-9]{3}")


def read_box_table(source: TableSource, is_label_table: bool = False) -> BoxFile:
    known = (*names.ID_COLUMNS, *(name for layout in COLUMN_LAYOUTS for name in layout), *names.CONFIDENCE_COLUMNS)
    table = read_table(source, known)
    # Beside a file's name, an id numbers the detections.
    name_column = table.require_column((*names.FILE_NAME_COLUMNS, *names.PATH_COLUMNS, "image_name", "image_id", "id"))
    images = [""] * len(table) if is_label_table else locate_images(table, name_column)[0]
    layout = next((each for each in COLUMN_LAYOUTS if _find_all_columns(table, each)), None)
    if layout is None:
        raise InputError(
            f"{table.path}: no boxes among the columns {', '.join(table.columns)}. "
            "Expected bbox, box, xmin,ymin,xmax,ymax or x,y,w,h, or the like."
        )
    columns = _find_all_columns(table, layout)
    _reject_ambiguous_commas(table, columns)
    no_cells = [""] * len(table)
    category_column = None if is_label_table else table.find_column(names.CATEGORY_COLUMNS)
    categories, ids = table.columns.get(category_column or "", no_cells), table.columns.get("id", no_cells)
    confidence_column = table.find_column(names.CONFIDENCE_COLUMNS)
    boxes_by_position = [list(_parse_row_boxes(table, each, columns, confidence_column)) for each in range(len(table))]
    size_columns = _find_image_size_columns(table, columns, boxes_by_position)
    rotation_columns = [
        table.find_column(each) for each in (names.ROTATION_RADIANS_COLUMNS, names.ROTATION_DEGREES_COLUMNS)
    ]
    detections = [
        Detection(
            images[position] or table.columns[name_column][position],
            numbers,
            confidence,
            categories[position],
            table.line_numbers[position],
            ids[position],
            parse_stated_size(*(_parse_single_number(table, position, name) for name in size_columns or (None, None))),
            parse_rotation(*(_parse_single_number(table, position, name) for name in rotation_columns)),
        )
        for position, boxes in enumerate(boxes_by_position)
        for confidence, numbers in boxes
    ]
    default_format = _infer_default_format(table, columns, detections)
    file = BoxFile(table.path, detections, COLUMN_LAYOUTS[layout], default_format, images, unit=None)
    is_label_studio = columns == ("x", "y", "width", "height") and size_columns == names.LABEL_STUDIO_SIZE_COLUMNS
    if is_label_studio and may_be_percent(file):
        file.unit, file.allowed_formats, file.rotates_about_corner = PERCENT_UNIT, (XYWH_FORMAT,), True
    return file


def _find_all_columns(table: Table, layout: tuple[str, ...]) -> tuple[str, ...]:
    """The table's spelling of each name in `layout`, or nothing if it lacks one."""
    columns = tuple(filter(None, (table.find_column([name]) for name in layout)))
    return columns if len(columns) == len(layout) else ()


def _find_image_size_columns(
    table: Table, box_columns: tuple[str, ...], boxes_by_position: list[list[tuple[float, tuple[float, ...]]]]
) -> tuple[str, ...]:
    candidates = filter(None, (_find_all_columns(table, each) for each in names.IMAGE_SIZE_COLUMNS))
    size_columns = next((each for each in candidates if each[0] not in box_columns), ())
    if size_columns != ("width", "height"):
        return size_columns
    # These two names are also used for a box's own size.
    repeats_box = [
        min(abs(_parse_single_number(table, position, "width") - side) for side in (third, third - first)) <= 1
        for position, boxes in enumerate(boxes_by_position)
        for _, (first, _, third, _) in boxes
    ]
    return () if all(repeats_box) else size_columns


def _parse_single_number(table: Table, position: int, column: str | None) -> float:
    """0 for an empty cell, or for no column."""
    return next(iter(_parse_cell_numbers(table, position, column)), 0.0) if column else 0.0


def _infer_default_format(table: Table, columns: tuple[str, ...], detections: list[Detection]) -> str | None:
    if columns == CAMTRAP_DP_COLUMNS:
        return XYWH_FORMAT
    if len(columns) > 1:  # In fractions, x and y are as often YOLO's centre as MegaDetector's corner.
        return None if all(is_normalized_box(each.coordinates) for each in detections) else XYWH_FORMAT
    if columns == ("bbox",) and table.find_column(names.COCO_COLUMNS):
        return XYWH_FORMAT
    is_happywhale = "image" in table.columns and (
        columns == ("box",) or (columns == ("bbox",) and "conf" in table.columns)
    )
    return XYXY_FORMAT if is_happywhale else None


def _reject_ambiguous_commas(table: Table, columns: tuple[str, ...]) -> None:
    with_comma = [
        (position, word)
        for name in columns
        for position, cell in enumerate(table.columns[name])
        if "," in cell
        for word in _split_tokens(cell)
        if "," in word
    ]
    if with_comma and all(_AMBIGUOUS_COMMA_PATTERN.fullmatch(word) for _, word in with_comma):
        position, word = with_comma[0]
        raise InputError(
            f"{table.format_location(position)}: the comma in {word!r} may mark decimals or thousands. "
            "Save the numbers with a decimal point and no thousands separator."
        )


def _parse_row_boxes(
    table: Table, position: int, columns: tuple[str, ...], confidence_column: str | None
) -> Iterator[tuple[float, tuple[float, ...]]]:
    values = [value for name in columns for value in _parse_cell_numbers(table, position, name)]
    if len(values) % 4 or (len(columns) == 4 and len(values) > 4):
        cells = [table.columns[name][position] for name in columns]
        raise InputError(f"{table.format_location(position)}: a box needs four numbers, not {' '.join(cells)!r}.")
    count = len(values) // 4
    confidences = _parse_cell_numbers(table, position, confidence_column) if confidence_column else []
    if count and confidences and len(confidences) != count:
        raise InputError(f"{table.format_location(position)}: {count} boxes but {len(confidences)} confidences.")
    for number in range(count):
        numbers = values[4 * number : 4 * number + 4]
        if numbers != MISSING_BOX_COORDINATES:
            yield confidences[number] if confidences else 0.0, tuple(numbers)


def _split_tokens(cell: str) -> list[str]:
    """A comma separates numbers, unless it is the only one between a word's digits."""
    words = [word.strip(",") for word in re.split(r"[\s\[\]();]+", cell)]
    parts = [part for word in words for part in (word.split(",") if word.count(",") > 1 else [word])]
    return [part for part in parts if part.lower() not in NULL_TOKENS]


def _parse_cell_numbers(table: Table, position: int, column: str) -> list[float]:
    numbers = []
    for word in _split_tokens(table.columns[column][position]):
        number = float(word.replace(",", ".").replace("%", "e-2")) if _NUMBER_PATTERN.fullmatch(word) else math.nan
        if not abs(number) < MAX_COORDINATE:
            raise InputError(f"{table.format_location(position)}: {word[:40]!r} in {column} is not a usable number.")
        numbers.append(number)
    return numbers
