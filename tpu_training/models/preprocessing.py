"""How an image becomes a network's input. It is stored with embeddings, so that later images are treated alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tfrecords_tools.common.errors import InputError

MIN_IMAGE_SIDE, MAX_IMAGE_SIDE = 16, 8192
JPEG_DOWNSCALE_RATIOS = (1, 2, 4, 8)
"""libjpeg skips most of its work at a half, quarter or eighth of the size."""
BORDER_GREY = 127.5
ROUNDING_OFFSET = 0.501
"""Just over a half, so that an exact half rounds up whichever library resized the image."""

ImageSize = int | Sequence[int]
"""The side of a square, or a height and a width."""


@dataclass(frozen=True)
class Preprocessing:
    height: int
    width: int
    fit: str = "squeeze"
    """`squeeze` fills the frame. `pad` keeps the aspect ratio, with grey borders."""
    scales: tuple[float, ...] = (1.0,)
    """The image is embedded at each of these shares of the frame, and the vectors are averaged."""
    flip: bool = False
    """Whether its mirror image is averaged in too."""
    size_multiple: int = 1
    """The backbone takes only sides that are a multiple of this."""

    @classmethod
    def from_size(cls, size: ImageSize, fit: str = "squeeze", multiple: int = 1) -> "Preprocessing":
        height, width = (size, size) if isinstance(size, int) else size
        return cls(height, width, fit, size_multiple=multiple).with_scales([1.0])

    def with_scales(self, scales: Sequence[float]) -> "Preprocessing":
        """The frame grows to the largest scale, as the others are made by shrinking it."""
        for side in (side * scale for side in (self.height, self.width) for scale in scales):
            if not MIN_IMAGE_SIDE <= side <= MAX_IMAGE_SIDE:
                raise InputError(f"A side of {side:.0f} pixels is outside {MIN_IMAGE_SIDE} to {MAX_IMAGE_SIDE:,}.")
        height, width = self.compute_scaled_size(max(scales))
        shares = sorted({scale / max(scales) for scale in scales}, reverse=True)
        return replace(self, height=height, width=width, scales=tuple(shares))

    def compute_scaled_size(self, scale: float) -> tuple[int, int]:
        height, width = (
            max(1, round(side * scale / self.size_multiple)) * self.size_multiple for side in (self.height, self.width)
        )
        return height, width

    def require_min_side(self, least: int, backbone: str) -> None:
        side = min(self.compute_scaled_size(min(self.scales)))
        if side < least:
            raise InputError(f"{backbone} needs images of at least {least} pixels a side, not {side}.")

    @property
    def image_shape(self) -> tuple[int, int, int]:
        return self.height, self.width, 3

    @property
    def image_size(self) -> int | list[int]:
        return self.height if self.height == self.width else [self.height, self.width]

    def to_manifest(self) -> dict[str, Any]:
        return {"image_size": self.image_size, "fit": self.fit, "scales": list(self.scales), "flip": self.flip}

    def with_manifest(self, manifest: Mapping[str, Any]) -> "Preprocessing":
        """What `manifest` states takes the place of this one's own."""
        stated = {**self.to_manifest(), **manifest}
        frame = Preprocessing.from_size(stated["image_size"], stated["fit"], self.size_multiple)
        return replace(frame, scales=tuple(stated["scales"]), flip=stated["flip"])
