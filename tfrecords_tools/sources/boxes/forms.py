"""Infers a file's box format from its layout and from how its boxes fit their images."""

from collections.abc import Sequence

from tfrecords_tools.common.errors import InputError
from tfrecords_tools.images.boxes import BOX_FORMATS, BoxFile, Detection, ImageSides, is_normalized_box, to_corners

EDGE_TOLERANCE = 0.02
"""The fraction of an image's side by which a valid box may exceed its bounds."""
OUTLIER_FRACTION, MAX_MISFIT_RATIO, MIN_MISFITS_TO_OVERRIDE = 0.005, 3, 10
MIN_SIDE_TO_SUSPECT_PERCENT, MIN_PERCENT_SHARE = 300, 0.7

DetectionWithImageSize = tuple[Detection, ImageSides]
"""A box, and its image's width and height."""


def may_be_percent(file: BoxFile) -> bool:
    """A row of totals, or a few typing errors, do not change the answer."""
    boxes = [detection.coordinates for detection in file.detections]
    small_count = sum(max(box) <= 100 for box in boxes)
    return file.unit is None and small_count > MIN_PERCENT_SHARE * len(boxes) and not all(map(is_normalized_box, boxes))


def reject_unstated_percent(file: BoxFile, sized: Sequence[DetectionWithImageSize]) -> None:
    """Subjects do not all sit in one corner of large images."""
    if (
        may_be_percent(file)
        and len(sized) >= MAX_MISFIT_RATIO
        and all(min(size) >= MIN_SIDE_TO_SUSPECT_PERCENT for _, size in sized)
    ):
        raise InputError(
            f"{file.path}: most boxes end within 100 of the top left corner, though every image is far larger. "
            "Pass --box-unit percent or --box-unit pixels."
        )


def infer_box_format(file: BoxFile, sized: Sequence[DetectionWithImageSize]) -> str:
    count = len(sized)
    misfits = {
        box_format: sum(not _is_inside_image(each, box_format, *size) for each, size in sized)
        for box_format in file.allowed_formats
    }
    min_misfit_count = min(misfits.values())
    possible = [
        box_format
        for box_format in file.allowed_formats
        if misfits[box_format] <= MAX_MISFIT_RATIO * min_misfit_count + OUTLIER_FRACTION * count
    ]
    majority_misfit_formats = [box_format for box_format in file.allowed_formats if misfits[box_format] > count / 2]
    if count >= MAX_MISFIT_RATIO:
        possible = [box_format for box_format in possible if box_format not in majority_misfit_formats]
    default_format = file.default_format
    if default_format in possible:
        return default_format
    # A few outliers do not override the default format.
    if len(possible) == 1 and (
        default_format is None
        or default_format in majority_misfit_formats
        or misfits[default_format] >= MIN_MISFITS_TO_OVERRIDE
    ):
        return possible[0]
    choices = "".join(
        f"\n  --box-format {box_format} for {BOX_FORMATS[box_format]}: {count - misfits[box_format]:,} of {count:,} fit"
        for box_format in file.allowed_formats
    )
    raise InputError(
        f"{file.path}: neither its columns nor the images' sizes settle what the numbers mean. Pass{choices}"
    )


def _is_inside_image(detection: Detection, box_format: str, width: float, height: float) -> bool:
    left, top, right, bottom = to_corners(detection.coordinates, box_format)
    if is_normalized_box(detection.coordinates):
        width = height = 1
    is_across = -EDGE_TOLERANCE * width <= left <= right <= (1 + EDGE_TOLERANCE) * width
    return is_across and -EDGE_TOLERANCE * height <= top <= bottom <= (1 + EDGE_TOLERANCE) * height
