"""Boxes, as detectors and annotation tools write them. They refer to the upright image, as a viewer shows it."""

import math
from dataclasses import dataclass, field
from typing import Any

Box = tuple[float, float, float, float]
"""Left, top, right, bottom: pixels, or fractions of the image."""
PixelBox = tuple[int, int, int, int]
ImageSides = tuple[float, float]
"""Width and height."""
WHOLE_IMAGE_CROP = "whole"
"""The crop source that is the whole image."""
SUBJECT_CROP = "subject"
"""The crop source whose boxes are found from the images, where none are passed."""
PIXEL_UNIT, PERCENT_UNIT = BOX_UNITS = "pixels", "percent"

XYXY_FORMAT, XYWH_FORMAT, CXCYWH_FORMAT = "xyxy", "xywh", "cxcywh"
BOX_FORMATS = {
    XYXY_FORMAT: "left, top, right, bottom",
    XYWH_FORMAT: "left, top, width, height",
    CXCYWH_FORMAT: "centre x, centre y, width, height",
}
# Detectors overshoot the edge a little, and a box of under two pixels is of no use.
MAX_NORMALIZED_COORDINATE, MAX_COORDINATE = 1.5, 1e12


@dataclass(slots=True)
class Detection:
    image_name: str
    coordinates: tuple[float, ...]
    """Four coordinates, in the file's box format."""
    confidence: float = 0.0
    category: str = ""
    row: int = 0
    id: str = ""
    """The detection's id, if the file gives one."""
    stated_size: ImageSides | None = None
    """Of the image that the box was drawn on, if the file gives it."""
    rotation_radians: float = 0.0
    """Clockwise."""


@dataclass
class BoxFile:
    path: str
    detections: list[Detection]
    allowed_formats: tuple[str, ...]
    """The box formats that the file's layout allows."""
    default_format: str | None = None
    """The conventional format of this layout, if it allows several."""
    image_names: list[str] = field(default_factory=list)
    """Includes images that the file lists without a box."""
    unit: str | None = PIXEL_UNIT
    """None where the layout is also written in percent. Fractions are recognised by their size."""
    min_confidence: float | None = None
    """The threshold that its detector recommends."""
    rotates_about_corner: bool = False
    """About the top left corner, as in Label Studio, and not about the centre."""


def to_corners(numbers: tuple[float, ...], form: str) -> Box:
    first, second, third, fourth = numbers
    if form == XYXY_FORMAT:
        return first, second, third, fourth
    if form == XYWH_FORMAT:
        return first, second, first + third, second + fourth
    return first - third / 2, second - fourth / 2, first + third / 2, second + fourth / 2


def is_normalized_box(numbers: tuple[float, ...]) -> bool:
    return max(map(abs, numbers)) <= MAX_NORMALIZED_COORDINATE


def to_pixel_box(box: Box, width: int, height: int) -> PixelBox | None:
    """The part of a box that lies in the image, if any."""
    limits = (width, height) * 2
    factors = limits if is_normalized_box(box) else (1, 1) * 2
    left, top, right, bottom = (
        round(min(max(value * factor, 0), limit)) for value, factor, limit in zip(box, factors, limits, strict=True)
    )
    return (left, top, right, bottom) if right > left and bottom > top else None


def parse_box_coordinates(values: object) -> tuple[float, ...]:
    """Raises ValueError or TypeError for anything else."""
    numbers = tuple(map(float, values)) if isinstance(values, list | tuple) else ()
    if len(numbers) != 4 or not all(abs(number) < MAX_COORDINATE for number in numbers):
        raise ValueError(f"a box needs four numbers, not {values!r:.60}")
    return numbers


def parse_stated_size(width: Any, height: Any) -> ImageSides | None:
    """Tools write zero, or nothing, for a size that they do not know."""
    sides = float(width or 0), float(height or 0)
    return sides if all(0 < side < MAX_COORDINATE for side in sides) else None


def parse_rotation(radians: Any = 0, degrees: Any = 0) -> float:
    """Returns radians. Raises ValueError or TypeError for anything but a finite number."""
    angle = float(radians or 0) + math.radians(float(degrees or 0))
    if not math.isfinite(angle):
        raise ValueError(f"a rotation must be a finite number, not {angle}")
    return angle
