"""Any image file becomes an upright, opaque, 8-bit JPEG or PNG, which every decoder reads as a viewer would."""

import io
import math
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import IO

import simplejpeg
from PIL import ExifTags, Image, ImageOps

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.images import colours, heif
from tfrecords_tools.images.boxes import Box, PixelBox, to_pixel_box
from tfrecords_tools.images.exif import read_exif_columns
from tfrecords_tools.images.signatures import THUMBNAIL_SIDE, make_thumbnail

MAX_PIXELS, MAX_JPEG_PIXELS = 110_000_000, 210_000_000
"""What can be prepared in 4 GB. A JPEG takes less, as it is never deep or transparent."""
LARGE_IMAGE_PIXELS = 30_000_000
SUPPORTED_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "HEIF")
JPEG_QUALITY = 95
PREVIEW_SIDE = 4 * THUMBNAIL_SIDE
PNG_SIGNATURE, PNG_TRAILER = b"\x89PNG", b"\0\0\0\0IEND\xaeB`\x82"

_large_image_lock = threading.Lock()

# Pillow's own limit is lower than some cameras' size; ours is checked before any decoding.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_JPEG_PIXELS)


@dataclass
class PreparedImage:
    content: bytes
    thumbnail: bytes
    boxes: dict[str, PixelBox] = field(default_factory=dict)
    crops: dict[str, bytes] = field(default_factory=dict)
    """If the image was downscaled, each box is cropped from the full-size image instead."""
    exif: dict[str, str] = field(default_factory=dict)
    """The `EXIF_COLUMNS` that the file states."""
    source_boxes: dict[str, PixelBox] = field(default_factory=dict)
    """Each box in pixels of the full-size image, unless it covers the whole image."""


def prepare_image(content: bytes, boxes: Mapping[str, Box] | None = None, max_side: int | None = None) -> PreparedImage:
    """Checks that the whole file decodes. Its bytes are kept where nothing has to change."""
    if not content:
        raise InputError("the file is empty")
    try:
        image = _open_image(io.BytesIO(content))
        with _large_image_lock if image.width * image.height > LARGE_IMAGE_PIXELS else nullcontext():
            return _prepare_opened_image(image, content, boxes or {}, max_side)
    except (InputError, MemoryError):  # A MemoryError does not imply a corrupt file.
        raise
    except Image.UnidentifiedImageError:
        raise InputError(f"not an image in a known format ({', '.join(SUPPORTED_FORMATS)})") from None
    except Image.DecompressionBombError:
        raise InputError(f"over the limit of {MAX_PIXELS:,} pixels, or {MAX_JPEG_PIXELS:,} for a JPEG") from None
    except Exception as error:  # Pillow's decoders raise many types for damaged files.
        raise InputError(f"damaged or cut short ({error})") from error


def read_upright_sizes(paths: list[str]) -> list[tuple[int, int] | None]:
    """Each file's width and height as a viewer shows it, from its header; None where it cannot be read."""

    def read_size(path: str) -> tuple[int, int] | None:
        try:
            with storage.open_for_reading(path) as file:
                return _get_upright_size(_open_image(file))
        except Exception:  # It is reported when it is read in full.
            return None

    with ThreadPoolExecutor() as pool:
        return list(pool.map(read_size, paths))


def _open_image(file: IO[bytes]) -> Image.Image:
    heif.require_utf8_item_types(file)
    image = Image.open(file, formats=SUPPORTED_FORMATS)
    if image.width * image.height > (MAX_JPEG_PIXELS if _is_jpeg(image) else MAX_PIXELS):
        raise Image.DecompressionBombError
    return image


def _is_jpeg(image: Image.Image) -> bool:
    return image.format in ("JPEG", "MPO")


def _get_orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _get_upright_size(image: Image.Image) -> tuple[int, int]:
    """Pillow gives a TIFF's size upright already."""
    is_transposed = _get_orientation(image) in (5, 6, 7, 8) and image.format != "TIFF"
    return (image.height, image.width) if is_transposed else image.size


def _prepare_opened_image(
    image: Image.Image, content: bytes, boxes: Mapping[str, Box], max_side: int | None
) -> PreparedImage:
    is_jpeg, is_16_bit = _is_jpeg(image), colours.has_16_bit_colour(image)
    is_lossy = is_jpeg or image.format == "HEIF"
    if not is_jpeg:
        if image.format == "PNG":  # Only verify() checks the checksums that libpng validates.
            Image.open(io.BytesIO(content)).verify()
        image.load()  # Pillow turns a TIFF upright as it loads.
    orientation, (width, height), exif = _get_orientation(image), _get_upright_size(image), read_exif_columns(image)
    if is_16_bit:
        image = colours.decode_16_bit_colour(image, content)
    pixel_boxes = {name: box for name, raw in boxes.items() if (box := to_pixel_box(raw, width, height))}
    full_box = (0, 0, width, height)
    source_boxes = {name: box for name, box in pixel_boxes.items() if box != full_box}
    is_within_max_side = max_side is None or max(width, height) <= max_side
    is_opaque_srgb = (
        image.mode in ("RGB", "L", "1")
        and "transparency" not in image.info
        and not is_16_bit
        and colours.is_srgb(image)
    )
    if (
        is_within_max_side
        and is_opaque_srgb
        and orientation not in range(2, 9)
        and (preview := _decode_preview_strictly(content, image))
    ):
        return PreparedImage(content, make_thumbnail(preview), pixel_boxes, exif=exif, source_boxes=source_boxes)

    regions = [full_box] if is_within_max_side else [full_box, *pixel_boxes.values()]
    decode_scale = max(_compute_downscale_factor(region, max_side) for region in regions)
    full_width = image.width
    drafted = image.draft(None, (math.ceil(image.width * decode_scale), math.ceil(image.height * decode_scale)))
    scale = drafted[1][2] / full_width if drafted else 1.0
    ImageOps.exif_transpose(image, in_place=True)
    srgb_image = colours.to_opaque_srgb(image)
    lossless = is_within_max_side and not is_lossy
    region_images = [_crop_and_resize(srgb_image, region, scale, max_side) for region in regions]
    encoded = [_encode_image(region_image, lossless) for region_image in region_images]
    if is_within_max_side:
        return PreparedImage(
            encoded[0], make_thumbnail(region_images[0]), pixel_boxes, exif=exif, source_boxes=source_boxes
        )
    crops = dict(zip(pixel_boxes, encoded[1:], strict=True))
    return PreparedImage(
        encoded[0], make_thumbnail(region_images[0]), crops=crops, exif=exif, source_boxes=source_boxes
    )


def extract_crop(prepared_image: PreparedImage, box_name: str) -> bytes:
    """Returns the named box as a JPEG or PNG file, or the whole image if it has no such box."""
    if box_name not in prepared_image.source_boxes:
        return prepared_image.content
    if box_name in prepared_image.crops:
        return prepared_image.crops[box_name]
    image = Image.open(io.BytesIO(prepared_image.content))
    return _encode_image(image.crop(prepared_image.boxes[box_name]), lossless=not _is_jpeg(image))


def is_well_formed(content: bytes) -> bool:
    return _decode_preview_strictly(content, Image.open(io.BytesIO(content))) is not None


def reencode_image(content: bytes) -> bytes:
    """Re-encodes losslessly, without applying the EXIF orientation."""
    return _encode_image(colours.to_opaque_srgb(Image.open(io.BytesIO(content))), lossless=True)


def _decode_preview_strictly(content: bytes, image: Image.Image) -> Image.Image | None:
    """Decodes at the cheapest size. Returns None if the file is malformed in a way that libjpeg rejects.

    Pillow tolerates such files.
    """
    if not _is_jpeg(image):
        return image if content.startswith(PNG_SIGNATURE) and content.endswith(PNG_TRAILER) else None
    try:
        pixels = simplejpeg.decode_jpeg(content, min_height=PREVIEW_SIDE, min_width=PREVIEW_SIDE, strict=True)
    except ValueError:
        return None
    return Image.fromarray(pixels)


def _compute_downscale_factor(region: PixelBox, max_side: int | None) -> float:
    side = max(region[2] - region[0], region[3] - region[1])
    return min(1.0, (max_side or side) / side)


def _crop_and_resize(image: Image.Image, region: PixelBox, scale: float, max_side: int | None) -> Image.Image:
    downscale_factor = _compute_downscale_factor(region, max_side)
    size = (
        max(1, round((region[2] - region[0]) * downscale_factor)),
        max(1, round((region[3] - region[1]) * downscale_factor)),
    )
    left, top, right, bottom = (edge * scale for edge in region)
    return image.resize(size, Image.Resampling.BICUBIC, (left, top, right, bottom), reducing_gap=3)


def _encode_image(image: Image.Image, lossless: bool) -> bytes:
    buffer = io.BytesIO()
    image.info = {}
    if lossless:
        image.save(buffer, "PNG", compress_level=1)
    else:
        image.save(buffer, "JPEG", quality=JPEG_QUALITY)
    return buffer.getvalue()
