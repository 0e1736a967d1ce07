"""File names and ids."""

import hashlib
import re
import unicodedata
import urllib.parse

IMAGE_EXTENSIONS = (
    ".jpg",
    ".jpeg",
    ".png",
    ".webp",
    ".bmp",
    ".tif",
    ".tiff",
    ".gif",
    ".jfif",
    ".avif",
    ".heic",
    ".heif",
)
UNSUPPORTED_IMAGE_EXTENSIONS = (
    ".raw", ".dng", ".nef", ".nrw", ".cr2", ".cr3", ".crw", ".arw", ".sr2", ".raf", ".orf", ".rw2", ".pef", ".srw",
    ".x3f", ".3fr", ".iiq", ".gpr", ".jxl", ".jp2", ".psd", ".exr", ".ppm", ".pgm", ".tga",
)  # fmt: skip
"""Image formats that cannot be decoded, and must be reported rather than silently skipped."""


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_EXTENSIONS)


def normalize_file_name(name: str) -> str:
    """Normalizes letter case, accents (macOS stores them decomposed) and URL-escaped spaces."""
    return (name if name.isascii() else unicodedata.normalize("NFC", name)).replace("%20", " ").strip().casefold()


def get_normalized_stem(name: str) -> str:
    """Returns the normalized file name without its image extension."""
    name = normalize_file_name(name)
    return name.rpartition(".")[0] if name.endswith(IMAGE_EXTENSIONS) else name


def split_path(name: str) -> list[str]:
    """Splits a path into components at forward slashes and backslashes."""
    return [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")] or [name]


def escape_whitespace(name: str) -> str:
    """URL-escapes whitespace, which separates predictions in a competition submission."""
    return re.sub(r"\s", lambda space: urllib.parse.quote(space[0]), name)


def compute_stable_hash(text: str) -> int:
    """Returns a 63-bit hash that is identical across processes and releases."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big") >> 1
