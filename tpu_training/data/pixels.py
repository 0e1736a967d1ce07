"""From a JPEG or PNG to uint8 pixels of a fixed size. A test holds `crop_and_resize` equal to the SavedModel's."""

import io
from collections.abc import Callable

import cv2
import numpy as np
import simplejpeg
from PIL import Image

from tfrecords_tools.images.boxes import PixelBox
from tfrecords_tools.images.decoding import PNG_SIGNATURE
from tpu_training.models.preprocessing import BORDER_GREY, JPEG_DOWNSCALE_RATIOS, ROUNDING_OFFSET, Preprocessing

_DOWNSCALE_FLAGS = {
    1: 0,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
}
"""Despite their names, these set only the ratio. The colour flag is separate."""

Resizer = Callable[[np.ndarray, int, int], np.ndarray]
"""From uint8 (height, width) or (height, width, 3) pixels to those of a new height and width."""


def resize_precisely(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Anti-aliased bilinear resizing that rounds once, so that every runtime gives an image the same vector."""
    channels = [pixels] if pixels.ndim == 2 else cv2.split(pixels)
    resized = [
        np.asarray(Image.fromarray(channel).convert("F").resize((width, height), Image.Resampling.BILINEAR))
        for channel in channels
    ]
    return (cv2.merge(resized) + ROUNDING_OFFSET).astype(np.uint8)


def resize_quickly(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Bilinear resizing in steps of at most a half, which limits aliasing. For pixels that are resampled again."""
    while pixels.shape[:2] != (height, width):
        current_height, current_width = pixels.shape[:2]
        pixels = cv2.resize(pixels, (max(width, -(-current_width // 2)), max(height, -(-current_height // 2))))
    return pixels


def crop_and_resize(
    content: bytes, box: PixelBox, preprocessing: Preprocessing, resize: Resizer = resize_precisely
) -> np.ndarray:
    """The `box` of an encoded image, as uint8 (height, width, 3). A box that misses the image counts as none."""
    pixels = decode_region(content, box, preprocessing.height, preprocessing.width)
    height, width = preprocessing.height, preprocessing.width
    if preprocessing.fit == "pad":
        scale = min(height / pixels.shape[0], width / pixels.shape[1])
        height, width = (max(1, round(side * scale)) for side in pixels.shape[:2])
    pixels = resize(pixels, height, width)
    if pixels.ndim == 2:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
    if preprocessing.fit != "pad":
        return pixels
    padded = np.full((preprocessing.height, preprocessing.width, 3), int(BORDER_GREY + ROUNDING_OFFSET), np.uint8)
    top, left = (preprocessing.height - height) // 2, (preprocessing.width - width) // 2
    padded[top : top + height, left : left + width] = pixels
    return padded


def read_region(content: bytes, box: PixelBox) -> PixelBox:
    """The part of an encoded image that `decode_region` decodes, from its header alone."""
    if content.startswith(PNG_SIGNATURE):
        return _clip_box(box, *Image.open(io.BytesIO(content)).size)
    height, width, _, _ = simplejpeg.decode_jpeg_header(content, strict=False)
    return _clip_box(box, width, height)


def decode_region(content: bytes, box: PixelBox, min_height: int, min_width: int) -> np.ndarray:
    """uint8 (height, width) or (height, width, 3). A JPEG is shrunk as it is decoded, but not below the minimum."""
    if content.startswith(PNG_SIGNATURE):
        return _decode_png(content, box)
    return _decode_jpeg(content, box, min_height, min_width)


def _decode_jpeg(content: bytes, box: PixelBox, min_height: int, min_width: int) -> np.ndarray:
    image_height, image_width, colour_space, _ = simplejpeg.decode_jpeg_header(content, strict=False)
    left, top, right, bottom = _clip_box(box, image_width, image_height)
    height, width = bottom - top, right - left
    max_ratio = min(height / min_height, width / min_width)
    ratio = max((each for each in JPEG_DOWNSCALE_RATIOS if each <= max_ratio), default=1)
    colour_flag = cv2.IMREAD_GRAYSCALE if colour_space == "Gray" else cv2.IMREAD_COLOR_RGB
    flags = colour_flag | _DOWNSCALE_FLAGS[ratio] | cv2.IMREAD_IGNORE_ORIENTATION
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    assert pixels is not None, "Every image is decoded once when it is read from its source."
    top, left = top // ratio, left // ratio
    return pixels[top : top + height // ratio, left : left + width // ratio]


def _decode_png(content: bytes, box: PixelBox) -> np.ndarray:
    """With Pillow, because OpenCV prints libpng's warnings."""
    image = Image.open(io.BytesIO(content))
    cropped = image.crop(_clip_box(box, *image.size))
    if image.mode == "I;16":  # Only in another tool's records.
        return (np.asarray(cropped) >> 8).astype(np.uint8)
    return np.asarray(cropped.convert("L" if image.mode in ("1", "L") else "RGB"))


def _clip_box(box: PixelBox, width: int, height: int) -> PixelBox:
    left, top, right, bottom = max(0, box[0]), max(0, box[1]), min(width, box[2]), min(height, box[3])
    return (left, top, right, bottom) if right > left and bottom > top else (0, 0, width, height)
