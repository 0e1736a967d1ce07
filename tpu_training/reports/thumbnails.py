"""Small images for a page."""

import io

from PIL import Image

from tpu_training.formats.embeddings import Embeddings
from tpu_training.gallery.image_resolver import ImageResolver
from tpu_training.reports.pages import encode_data_url

DEFAULT_THUMBNAIL_SIDE, JPEG_QUALITY = 160, 75


def encode_thumbnail(image: Image.Image, side: int = DEFAULT_THUMBNAIL_SIDE) -> str:
    image.thumbnail((side, side))
    buffer = io.BytesIO()
    image.convert("RGB").save(buffer, "JPEG", quality=JPEG_QUALITY)
    return encode_data_url(buffer.getvalue(), "jpeg")


class ThumbnailLoader:
    """Gives None where the images have changed or are not at hand, as for another tool's vectors."""

    def __init__(self, embeddings: Embeddings, side: int = DEFAULT_THUMBNAIL_SIDE) -> None:
        self._resolver, self._side = ImageResolver(embeddings, allow_unverified=True), side

    def __call__(self, row: int) -> str | None:
        thumbnail = self._resolver.load_thumbnail(row, self._side)
        return None if thumbnail is None else encode_thumbnail(thumbnail, self._side)
