"""From a detection to a box in its image file: the size that it was drawn on, and its rotation."""

import cmath

from tfrecords_tools.common.errors import InputError
from tfrecords_tools.images.boxes import Box, BoxFile, Detection, ImageSides, is_normalized_box, to_corners

SIZE_TOLERANCE_PIXELS = 1.5
"""Resizing rounds each side."""


def needs_image_size(detection: Detection) -> bool:
    return bool(detection.stated_size or detection.rotation_radians)


def compute_box(file: BoxFile, detection: Detection, box_format: str, size: ImageSides | None) -> Box | None:
    """The upright box that encloses the detection, or None if it has no area. `size` is the image file's."""
    corners = to_corners(detection.coordinates, box_format)
    (left, right), (top, bottom) = sorted(corners[::2]), sorted(corners[1::2])
    if left == right or top == bottom:
        return None
    is_normalized = is_normalized_box(detection.coordinates)
    if size is None or not needs_image_size(detection):
        return left, top, right, bottom
    stated_size = detection.stated_size or size
    # Fractions stay valid when an image is squeezed, but not when it is turned.
    is_turned = _is_resized_copy(stated_size[::-1], size)
    if not _is_resized_copy(stated_size, size) and (is_turned or not is_normalized):
        raise InputError(
            f"{file.path}: the box of {detection.image_name!r} is for an image of {stated_size[0]:g} × "
            f"{stated_size[1]:g} pixels, but its upright size is {size[0]} × {size[1]}. "
            f"{'It was drawn without the EXIF rotation' if is_turned else 'The file was cropped or squeezed since'}."
        )
    if is_normalized and not detection.rotation_radians:
        return left, top, right, bottom
    x_scale, y_scale = size if is_normalized else (size[0] / stated_size[0], size[1] / stated_size[1])
    points = [complex(x * x_scale, y * y_scale) for x in (left, right) for y in (top, bottom)]
    if detection.rotation_radians:
        pivot = points[0] if file.rotates_about_corner else (points[0] + points[-1]) / 2
        points = [pivot + (point - pivot) * cmath.rect(1, detection.rotation_radians) for point in points]
    xs, ys = [point.real for point in points], [point.imag for point in points]
    return min(xs), min(ys), max(xs), max(ys)


def _is_resized_copy(first: ImageSides, second: ImageSides) -> bool:
    smaller, larger = sorted([first, second], key=max)
    scale = max(smaller) / max(larger)
    return all(
        abs(small - scale * large) <= SIZE_TOLERANCE_PIXELS for small, large in zip(smaller, larger, strict=True)
    )
