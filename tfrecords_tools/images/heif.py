"""HEIC, as phones write it, and a check for damage that is known to crash its decoder."""

import re
import struct
from typing import IO

import pi_heif

BOX_HEADER = struct.Struct(">I4s")
"""A file is a sequence of boxes. Each starts with its size and its type."""
EXTENDED_SIZE_MARKER, MAX_META_BYTES = 1, 2**24
_ITEM_INFO_PATTERN = re.compile(rb"infe(?:\x02.{7}|[^\0-\x02].{9})(?=(.{4})[^\0]*\0?([^\0]*))", re.DOTALL)
"""An item's entry: its version, flags and ids; then its type, its name and, for `mime`, its content type."""

pi_heif.register_heif_opener()


def require_utf8_item_types(file: IO[bytes]) -> None:
    """pi-heif ends the process if an item's type is not UTF-8. This raises ValueError. Other formats pass."""
    is_heif = file.read(BOX_HEADER.size).endswith(b"ftyp")
    for item_type, content_type in _ITEM_INFO_PATTERN.findall(_read_meta_box(file) if is_heif else b""):
        item_type.decode()
        if item_type == b"mime":
            content_type.decode()
    file.seek(0)


def _read_meta_box(file: IO[bytes]) -> bytes:
    start = file.seek(0)
    while len(header := file.read(BOX_HEADER.size)) == BOX_HEADER.size:
        size, kind = BOX_HEADER.unpack(header)
        size = int.from_bytes(file.read(8)) if size == EXTENDED_SIZE_MARKER else size
        if kind == b"meta":
            return file.read(min(size or MAX_META_BYTES, MAX_META_BYTES))  # Size 0 runs to the end.
        if size < BOX_HEADER.size:
            break
        start = file.seek(start + size)
    return b""
