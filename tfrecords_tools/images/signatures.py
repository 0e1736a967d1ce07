"""Image signatures: a file digest for exact matches, and a thumbnail for approximate ones."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from tfrecords_tools.common import storage

DIGEST_LENGTH = 24
THUMBNAIL_SIDE = 6
THUMBNAIL_BYTES = THUMBNAIL_SIDE * THUMBNAIL_SIDE * 3
MISSING_THUMBNAIL = bytes(THUMBNAIL_BYTES)
SIGNATURE_DTYPE = np.dtype([("digest", f"S{DIGEST_LENGTH}"), ("sketch", np.uint8, THUMBNAIL_BYTES)])
"""One row per image; unknown values are zero. The field names are stored, and `sketch` is the thumbnail."""


def compute_image_digest(content: bytes) -> str:
    """Returns the SHA-256 of `content`, truncated to `DIGEST_LENGTH` hexadecimal characters."""
    return storage.compute_digest(content)[:DIGEST_LENGTH]


def make_thumbnail(image: Image.Image) -> bytes:
    thumbnail = image.convert("RGB").resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR, reducing_gap=8)
    return thumbnail.tobytes()


def make_signatures(digests: Sequence[str], thumbnails: Sequence[bytes]) -> np.ndarray:
    signatures = np.zeros(len(digests), SIGNATURE_DTYPE)
    signatures["digest"] = digests
    signatures["sketch"] = np.frombuffer(b"".join(thumbnails), np.uint8).reshape(-1, THUMBNAIL_BYTES)
    return signatures


def compute_thumbnail_vectors(thumbnails: np.ndarray) -> np.ndarray:
    """Mean-centres uint8 (N, THUMBNAIL_BYTES) rows as float32, so that cosine similarity ignores brightness."""
    pixels = thumbnails.reshape(len(thumbnails), -1, 3).astype(np.float32)
    return (pixels - pixels.mean(axis=1, keepdims=True)).reshape(len(thumbnails), THUMBNAIL_BYTES)
