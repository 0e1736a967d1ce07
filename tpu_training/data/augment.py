"""The geometry of augmentation: each image's canvas, and its warp and colour matrix from uniform random values."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tfrecords_tools.common.errors import InputError
from tpu_training.config import Augment
from tpu_training.data.loader import MIRROR_PROBABILITY, MIRROR_SAMPLE_COLUMN
from tpu_training.models.preprocessing import Preprocessing

LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])
MAX_CANVAS_SCALE = 1.25
"""A canvas's side over the network input's. Small crops keep detail, and no crop shrinks enough to alias."""
SAMPLE_DIGIT_SHIFT = 1024
"""A uniform sample's lower digits are a second, independent sample."""

Augmentation = Callable[[np.ndarray, np.random.Generator], np.ndarray]
"""A user's own: from one image's uint8 pixels, after ours, to others of that shape. It samples from the generator."""


def apply_custom_augmentation(
    augmentation: Augmentation, pixels: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    result = np.asarray(augmentation(pixels, random))
    if (result.shape, result.dtype) != (pixels.shape, pixels.dtype):
        raise InputError(
            f"The augmentation must return uint8 of shape {pixels.shape}, not {result.dtype} of {result.shape}."
        )
    return result


def make_canvas(preprocessing: Preprocessing, settings: Augment) -> Preprocessing:
    """The size at which an image is decoded for training: no larger than its smallest crop can use."""
    scale = min(MAX_CANVAS_SCALE, math.sqrt(settings.stretch / settings.min_area))
    return replace(preprocessing, height=int(preprocessing.height * scale), width=int(preprocessing.width * scale))


def compute_augmentation_parameters(
    uniform_samples: np.ndarray, settings: Augment, preprocessing: Preprocessing
) -> dict[str, np.ndarray]:
    """Uses every column of the (N, 11) `uniform_samples` but the first, which selects the crop source.

    Returns the float32 arrays that `augment_images` takes:
        row_offsets: (N, height, 2), and
        column_offsets: (N, width, 2). Output pixel (i, j) shows the canvas at the (y, x), in pixels, that is the sum
            of row i's and column j's offsets.
        colour_matrices: (N, 4, 3). Row c is input channel c's contribution, and the last row is a constant.
    """
    window_centres, window_sides = _sample_windows(uniform_samples[:, 1:5], settings, preprocessing.fit)
    row_directions, column_directions = _sample_axis_directions(uniform_samples[:, MIRROR_SAMPLE_COLUMN:8], settings)
    canvas = make_canvas(preprocessing, settings)
    canvas_sides = np.array([canvas.height, canvas.width])
    canvas_pixels_per_pixel = window_sides * canvas_sides / [preprocessing.height, preprocessing.width]

    def compute_offsets(directions: np.ndarray, count: int) -> np.ndarray:
        distances_from_centre = np.arange(count) - (count - 1) / 2
        return distances_from_centre[:, None] * (directions * canvas_pixels_per_pixel)[:, None]

    centres = window_centres * canvas_sides - 0.5  # A pixel's index is the coordinate of its centre.
    parameters = {
        "row_offsets": compute_offsets(row_directions, preprocessing.height) + centres[:, None],
        "column_offsets": compute_offsets(column_directions, preprocessing.width),
        "colour_matrices": _sample_colour_matrices(uniform_samples[:, 8:], settings),
    }
    return {name: values.astype(np.float32) for name, values in parameters.items()}


def compute_max_sampling_stride(settings: Augment) -> float:
    """The most that a canvas coordinate changes over one output row plus one output column, in pixels."""
    angle = math.radians(min(settings.rotation_degrees, 45))
    return MAX_CANVAS_SCALE * (math.cos(angle) + math.sin(angle) + settings.shear)


def _sample_windows(uniform_samples: np.ndarray, settings: Augment, fit: str) -> tuple[np.ndarray, np.ndarray]:
    """Each crop window's centre and sides, as (N, 2) fractions of the canvas's height and width."""
    area_samples, aspect_samples, left_samples, top_samples = uniform_samples.T
    side = np.sqrt(settings.min_area + area_samples * (1 - settings.min_area))
    aspect = 1 if fit == "pad" else settings.stretch ** (aspect_samples - 0.5)
    sides = np.minimum(1, np.stack([side / aspect, side * aspect], axis=1))
    # The centre of a padded canvas is the only point that is certain to show the image, so a window includes it.
    free_distances = np.minimum(1 - sides, sides) if fit == "pad" else 1 - sides
    return 0.5 + (np.stack([top_samples, left_samples], axis=1) - 0.5) * free_distances, sides


def _sample_axis_directions(uniform_samples: np.ndarray, settings: Augment) -> tuple[np.ndarray, np.ndarray]:
    """The (N, 2) steps in the crop window, as (y, x), for one output row and for one output column."""
    flip_samples, angle_samples, shear_samples = uniform_samples.T
    mirror = np.where((settings.flip or settings.mirrored_identities) & (flip_samples < MIRROR_PROBABILITY), -1, 1)
    angle = np.radians(_scale_to_symmetric_range(angle_samples, settings.rotation_degrees))
    shear = _scale_to_symmetric_range(shear_samples, settings.shear)
    cos, sin = np.cos(angle), np.sin(angle)
    return np.stack([shear * sin + cos, shear * cos - sin], axis=1), np.stack([mirror * sin, mirror * cos], axis=1)


def _sample_colour_matrices(uniform_samples: np.ndarray, settings: Augment) -> np.ndarray:
    brightness, contrast, saturation = (
        1 + _scale_to_symmetric_range(uniform_samples.T, settings.colour)[..., None, None]
    )
    is_grey = uniform_samples[:, 2] * SAMPLE_DIGIT_SHIFT % 1 < settings.greyscale
    saturation = np.where(is_grey[:, None, None], 0, saturation)
    matrices = (saturation * np.eye(3) + (1 - saturation) * LUMA_WEIGHTS[:, None]) * contrast * brightness
    constants = np.broadcast_to(127.5 * (1 - contrast) * brightness, (len(uniform_samples), 1, 3))
    return np.concatenate([matrices, constants], axis=1)


def _scale_to_symmetric_range(uniform_samples: np.ndarray, limit: float) -> np.ndarray:
    return (2 * uniform_samples - 1) * limit
