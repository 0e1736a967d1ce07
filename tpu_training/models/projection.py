"""The network's last two layers, a projection and a batch norm, worked on in NumPy."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import scipy.linalg

from tpu_training.models.networks import EMBEDDING_LAYER_NAME, NORM_EPSILON, PROJECTION_LAYER_NAME

EPSILON, REGRESSION_SHRINKAGE = 1e-12, 0.3
_PARAMETER_NAMES_BY_FIELD = {
    "kernel": f"{PROJECTION_LAYER_NAME}/kernel",
    "gamma": f"{EMBEDDING_LAYER_NAME}/gamma",
    "beta": f"{EMBEDDING_LAYER_NAME}/beta",
    "mean": f"{EMBEDDING_LAYER_NAME}/moving_mean",
    "variance": f"{EMBEDDING_LAYER_NAME}/moving_variance",
}


@dataclass
class Projection:
    kernel: np.ndarray
    gamma: np.ndarray
    beta: np.ndarray
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def from_parameter_values(cls, values: Mapping[str, np.ndarray]) -> "Projection":
        return cls(**{field: values[name] for field, name in _PARAMETER_NAMES_BY_FIELD.items()})

    @classmethod
    def fit_discriminant(
        cls, features: np.ndarray, class_means: np.ndarray, width: int, shrinkage: float
    ) -> "Projection":
        """See `compute_discriminant_directions`."""
        variances, directions = compute_discriminant_directions(features, class_means, width, shrinkage)
        kernel = (directions / np.linalg.norm(directions, axis=0)).astype(np.float32)
        # Batch norm gives every direction unit spread, which would make noise as loud as signal.
        spread = np.sqrt(variances.clip(EPSILON), dtype=np.float32)
        gamma, zeros = spread / np.sqrt(np.mean(spread**2)), np.zeros(width, np.float32)
        return cls(kernel, gamma, zeros, zeros, zeros).with_feature_statistics(features)

    @classmethod
    def fit_regression(cls, features: np.ndarray, targets: np.ndarray) -> "Projection":
        """The ridge regression from (N, feature count) `features` to (N, width) unit `targets`."""
        centred = features - features.mean(axis=0, dtype=np.float64)
        total = centred.T @ centred
        ridge = (REGRESSION_SHRINKAGE * np.trace(total) / len(total) + EPSILON) * np.eye(len(total))
        kernel = scipy.linalg.solve(total + ridge, centred.T @ targets, assume_a="pos")
        kernel = (kernel / np.linalg.norm(kernel, axis=0).clip(EPSILON)).astype(np.float32)
        scaled = (targets * np.sqrt(targets.shape[1])).astype(np.float32)
        gamma, beta = scaled.std(axis=0), scaled.mean(axis=0)
        return cls(kernel, gamma, beta, beta, gamma).with_feature_statistics(features)

    def with_feature_statistics(self, features: np.ndarray) -> "Projection":
        projected = features @ self.kernel
        return replace(self, mean=projected.mean(axis=0), variance=projected.var(axis=0))

    def to_parameter_values(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, field) for field, name in _PARAMETER_NAMES_BY_FIELD.items()}

    def __call__(self, features: np.ndarray) -> np.ndarray:
        scale = self.gamma / np.sqrt(self.variance + NORM_EPSILON)
        return (features @ self.kernel - self.mean) * scale + self.beta


def compute_discriminant_directions(
    features: np.ndarray, class_means: np.ndarray, width: int, shrinkage: float
) -> tuple[np.ndarray, np.ndarray]:
    """The `width` largest variances and their directions, once the spread within classes is partly whitened.

    `class_means` holds, for each row of `features`, the mean of its class. Both arrays are (N, feature count).
    """
    centred = features - features.mean(axis=0, dtype=np.float64)
    residuals = features.astype(np.float64) - class_means
    within, total = residuals.T @ residuals / len(features), centred.T @ centred / len(features)
    floor = shrinkage * np.trace(total) / len(total) + EPSILON
    variances, directions = scipy.linalg.eigh(total, within + floor * np.eye(len(total)))
    return variances[-width:], directions[:, -width:]
