"""From an image in any mode, depth and colour space to what a viewer shows: 8-bit sRGB, on white."""

import functools
import io

import numpy as np
from PIL import Image, ImageCms

BIT_DEPTHS = (8, 10, 12, 14, 16)
MIN_CONTRAST = 64
"""In grey levels. High-bit-depth data with less, such as a thermal image, is stretched over the whole range."""
OUTLIER_PERCENT, MAX_SAMPLE_COUNT = 0.1, 10**6
MAX_SRGB_DIFFERENCE = 2
_LOW_BYTE_RAW_MODES = {"RGB;16B": "RGB;16L", "RGB;16L": "RGB;16B", "RGB;16N": "RGB;16B"}
"""Pillow keeps the high byte of 16-bit colour. With the opposite byte order, it keeps the low one."""


def has_16_bit_colour(image: Image.Image) -> bool:
    """Must be called before the image is loaded."""
    return any(_get_raw_mode(tile.args) in _LOW_BYTE_RAW_MODES for tile in getattr(image, "tile", ()))


def decode_16_bit_colour(high: Image.Image, content: bytes) -> Image.Image:
    """`high` is a 16-bit colour image as Pillow loads it."""
    low = Image.open(io.BytesIO(content))
    low.tile = [
        tile._replace(args=_with_raw_mode(tile.args, _LOW_BYTE_RAW_MODES[_get_raw_mode(tile.args)]))
        for tile in low.tile
    ]
    values = np.asarray(high).astype(np.uint16)
    values <<= 8
    values |= np.asarray(low)
    shown = _to_8_bits(values)
    shown.info = high.info
    shown.getexif().update(high.getexif())
    return shown


def is_srgb(image: Image.Image) -> bool:
    return _build_srgb_transform(image.info.get("icc_profile") or b"", image.mode) is None


def to_opaque_srgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        values = np.nan_to_num(np.asarray(image))
        return _to_8_bits(values * 255 if values.max() <= 1 else values)
    if image.mode.startswith("I"):
        return _to_8_bits(np.asarray(image))
    profile = image.info.get("icc_profile") or b""
    if image.has_transparency_data:
        clear, image = image if image.mode == "RGBA" else image.convert("RGBA"), Image.new("RGB", image.size, "white")
        image.paste(clear, mask=clear)
    elif image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGB")
    if transform := _build_srgb_transform(profile, image.mode):
        return transform.apply(image)
    return image.convert("RGB") if image.mode == "CMYK" else image


def _to_8_bits(values: np.ndarray) -> Image.Image:
    """A 16-bit file often holds 12 or 14 bits, so white is the top of the smallest depth that holds its values."""
    sample = values.reshape(-1)[:: max(1, values.size // MAX_SAMPLE_COUNT)]
    darkest, brightest = np.percentile(sample, [OUTLIER_PERCENT, 100 - OUTLIER_PERCENT])
    if darkest == brightest:
        darkest, brightest = float(values.min()), float(values.max())
    black, white = 0.0, next((2.0**depth - 1 for depth in BIT_DEPTHS if brightest < 2**depth), brightest)
    if 0 < 255 * (brightest - darkest) / white < MIN_CONTRAST:
        black, white = darkest, brightest
    scaled = values.astype(np.float32)
    scaled -= black
    scaled *= 255 / (white - black)
    return Image.fromarray(np.rint(scaled.clip(0, 255, out=scaled), out=scaled).astype(np.uint8))


@functools.lru_cache(maxsize=64)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where it would change nothing. A viewer ignores a profile that is damaged or does not fit, too."""
    if not profile or mode not in ("RGB", "CMYK"):
        return None
    try:
        stated, flags = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.Flags.NOCACHE  # Threads share it.
        transform = ImageCms.buildTransform(stated, ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags)
    except (OSError, ImageCms.PyCMSError):
        return None
    if mode == "CMYK":
        return transform
    colours = (np.indices((6, 6, 6)).reshape(3, 1, -1).T * 51).astype(np.uint8)
    difference = np.asarray(transform.apply(Image.fromarray(colours)), int) - colours
    return transform if np.abs(difference).max() > MAX_SRGB_DIFFERENCE else None


def _get_raw_mode(arguments: object) -> str:
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _with_raw_mode(arguments: object, mode: str) -> str | tuple[object, ...]:
    return (mode, *arguments[1:]) if isinstance(arguments, tuple) else mode
