"""What a user's own backbone does, as a few numbers, so that an edit under the same name is noticed."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tfrecords_tools.common.errors import InputError
from tpu_training import engines
from tpu_training.config import TrainConfig

SIGNATURE_LENGTH = 16
TOLERANCE = 2e-3
"""Relative. Engines and processors round differently."""

Signature = list[float]


def compute_signature(values: np.ndarray) -> Signature:
    """A fixed random projection."""
    flat = np.nan_to_num(np.ravel(values).astype(np.float64), posinf=0, neginf=0)
    return (flat @ np.random.default_rng(0).standard_normal((len(flat), SIGNATURE_LENGTH))).tolist()


def is_same_signature(first: Sequence[float], second: Sequence[float]) -> bool:
    return bool(np.linalg.norm(np.subtract(first, second)) <= TOLERANCE * np.linalg.norm(first))


def measure_if_repeatable(measure: Callable[[], np.ndarray]) -> Signature | None:
    """None for a part with randomness of its own, which would seem edited every time."""
    first, second = compute_signature(measure()), compute_signature(measure())
    return first if is_same_signature(first, second) else None


def measure_backbone(config: TrainConfig) -> Signature | None:
    """The pooled features of fixed images under fixed weights, on the CPU, whose arithmetic is the most precise."""
    from tpu_training.engines.quiet_keras import keras
    from tpu_training.models.blocks import get_named_parameters
    from tpu_training.models.networks import build_pooled_network, make_preprocessing

    engines.get_engine()  # It must set the devices up before any operation runs.
    random = np.random.default_rng(0)
    pixels = random.uniform(0, 255, (2, *make_preprocessing(config).image_shape)).astype(np.float32)
    pixels[1] = np.sort(pixels[1], axis=0)
    with keras.device("cpu:0"):
        network = build_pooled_network(config)
        for variable in get_named_parameters(network).values():
            variable.assign(_make_probe_weights(variable.name, tuple(variable.shape), random))
        return measure_if_repeatable(lambda: keras.ops.convert_to_numpy(network(pixels, training=False)))


def require_unchanged_parts(
    path: str, stored: Mapping[str, Signature], current: Mapping[str, Signature | None]
) -> None:
    """Both map a setting, such as `backbone`, to the signature of the part that it names."""
    for key, signature in current.items():
        if key in stored and not is_same_signature(stored[key], signature or [0.0] * SIGNATURE_LENGTH):
            raise InputError(
                f"{path} was trained with another {key} of the same name: its code has changed since. "
                "Restore that code, or train into another --out."
            )


def require_unchanged_backbone(path: str, config: object, stored: Mapping[str, Signature]) -> None:
    if isinstance(config, TrainConfig) and "backbone" in stored:
        require_unchanged_parts(path, stored, {"backbone": measure_backbone(config)})


def _make_probe_weights(name: str, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """Scaled so that the input still shows after many layers."""
    values = random.standard_normal(shape)
    if any(word in name for word in ("gamma", "variance", "scale", "deviation")):
        return np.exp(0.1 * values)
    return values * (np.sqrt(shape[-1] / values.size) if len(shape) > 1 else 0.1)
