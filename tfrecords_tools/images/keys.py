"""Image keys: the identity of an image, made of its file's digest and its box. A file name is no part of it.

| Key                      | Identifies                                                            |
|--------------------------|-----------------------------------------------------------------------|
| `sha256:DIGEST`          | A whole image                                                         |
| `sha256:DIGEST@L_T_R_B`  | A box in it, in pixels                                                |
| `legacy:DIGEST[@BOX]`    | A crop that was stored without its pixel box, before format version 3 |
| `vector:DIGEST`          | A vector whose image has no known digest, such as another tool's      |

The prefix also keeps a spreadsheet from reading a key as a number.
"""

import numpy as np

from tfrecords_tools.images.boxes import Box, PixelBox
from tfrecords_tools.images.signatures import compute_image_digest

_EXACT_PREFIX, _LEGACY_PREFIX, _VECTOR_PREFIX = "sha256:", "legacy:", "vector:"


def make_image_key(file_digest: str, box: PixelBox | None = None) -> str:
    return _EXACT_PREFIX + file_digest + _format_box(box)


def make_legacy_key(digest: str, box: Box | None = None) -> str:
    """`box` is as the user gave it, in pixels or in fractions."""
    return _LEGACY_PREFIX + digest + _format_box(box)


def make_vector_key(vector: np.ndarray) -> str:
    return _VECTOR_PREFIX + compute_image_digest(np.asarray(vector, "<f4").tobytes())


def is_exact_key(key: str) -> bool:
    return key.startswith(_EXACT_PREFIX)


def is_legacy_key(key: str) -> bool:
    return key.startswith(_LEGACY_PREFIX)


def is_vector_key(key: str) -> bool:
    return key.startswith(_VECTOR_PREFIX)


def is_image_key(text: str) -> bool:
    return text.startswith((_EXACT_PREFIX, _LEGACY_PREFIX, _VECTOR_PREFIX))


def get_key_digest(key: str) -> str:
    return key.partition(":")[2].partition("@")[0]


def _format_box(box: Box | None) -> str:
    return "@" + "_".join(f"{edge:.8g}" for edge in box) if box else ""
