"""ArcFace and CurricularFace as pure functions, in float32. Centres have the shape (classes, sub-centres, width)."""

import math
from dataclasses import dataclass

from tpu_training.engines.kernels import PORTABLE_KERNELS, Kernels
from tpu_training.engines.quiet_keras import ops
from tpu_training.engines.replicas import Replicas, Tensor

T_MOMENTUM = 0.99
MASKED_LOGIT = -1e4
"""A logit that adds nothing. It is finite, because a TPU's all-gather multiplies by a mask."""


def compute_inverse_norms(vectors: Tensor) -> Tensor:
    return ops.rsqrt(ops.maximum(ops.sum(ops.square(vectors), axis=-1), 1e-12))


def apply_l2_normalization(vectors: Tensor) -> Tensor:
    vectors = ops.cast(vectors, "float32")
    return vectors * compute_inverse_norms(vectors)[..., None]


def compute_dot_products(directions: Tensor, centres: Tensor) -> Tensor:
    """From (batch, width) and (centres, width) to (batch, centres)."""
    return ops.einsum("bd,cd->bc", directions, centres)


def compute_class_cosines(products: Tensor, inverse_norms: Tensor, sub_centres: int) -> Tensor:
    """Scaling the products spares a normalised copy of the centres.

    From (batch, classes × sub_centres) products to (batch, classes) cosines.
    """
    each = products * inverse_norms
    return (
        each
        if sub_centres == 1
        else ops.max(ops.reshape(each, (-1, each.shape[1] // sub_centres, sub_centres)), axis=-1)
    )


def compute_target_cosines(directions: Tensor, centres: Tensor, rows: Tensor, sub_centres: int) -> Tensor:
    """Taken apart from the matrix product, which a TPU rounds to bfloat16.

    Returns (batch,): each embedding's cosine to its own class.
    """
    own = ops.take(centres, rows[:, None] * sub_centres + ops.arange(sub_centres, dtype=rows.dtype), axis=0)
    return ops.max(ops.sum(directions[:, None] * apply_l2_normalization(own), axis=-1), axis=-1)


def compare_with_centres(
    directions: Tensor, centres: Tensor, rows: Tensor, sub_centres: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Every use of the flattened centres, so that their gradient can be built up in one buffer.

    Returns the cosine to each row's own class, the products with all centres, and those centres' inverse norms.
    """
    return (
        compute_target_cosines(directions, centres, rows, sub_centres),
        compute_dot_products(directions, centres),
        compute_inverse_norms(centres),
    )


def flatten_centres(centres: Tensor) -> Tensor:
    return ops.reshape(centres, (-1, centres.shape[-1]))


def update_t(t: Tensor, mean_true_cosine: Tensor) -> Tensor:
    """CurricularFace's t, a scalar moving average of the cosine to the true class, after one update."""
    return T_MOMENTUM * t + (1 - T_MOMENTUM) * ops.stop_gradient(mean_true_cosine)


def apply_angular_margin(true: Tensor, margin: Tensor) -> tuple[Tensor, Tensor]:
    """cos(θ + m), and the true class's cosine, which goes on falling where θ + m passes π."""
    sine = ops.sqrt(ops.maximum(1 - ops.square(true), 1e-12))  # The floor keeps the gradient finite at ±1.
    shifted = true * ops.cos(margin) - sine * ops.sin(margin)
    return shifted, ops.where(true > ops.cos(math.pi - margin), shifted, true - margin * ops.sin(margin))


@dataclass(frozen=True)
class MarginLoss:
    is_curricular: bool
    scale: float

    def compute_negative_logits(self, all_cosines: Tensor, shifted: Tensor, t: Tensor) -> Tensor:
        if self.is_curricular:
            all_cosines = ops.where(all_cosines > shifted[:, None], all_cosines * (t + all_cosines), all_cosines)
        return self.scale * all_cosines

    def compute_losses(
        self,
        embeddings: Tensor,
        labels: Tensor,
        centres: Tensor,
        classes: Tensor,
        class_count: int,
        margin: Tensor,
        t: Tensor,
        shards: Replicas | None = None,
        kernels: Kernels = PORTABLE_KERNELS,
    ) -> tuple[Tensor, Tensor]:
        """Each row's cross-entropy and true cosine.

        `classes` gives the class of each centre, ascending; those from `class_count` on are padding.
        With `shards`, each replica passes all replicas' rows and its own part of the centres.

        `embeddings` is (batch, width), `labels` (batch,) and `centres` (classes, sub_centres, width).
        `margin` is in radians. Both results are float32 (batch,).
        """
        directions, sub_centres, centres = (
            apply_l2_normalization(embeddings),
            centres.shape[1],
            flatten_centres(centres),
        )
        rows = ops.minimum(ops.searchsorted(classes, labels), classes.shape[0] - 1)

        def from_centres(directions: Tensor, centres: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            return compare_with_centres(directions, centres, rows, sub_centres)

        def compute_negative_logsumexp(
            products: Tensor, inverse_norms: Tensor, classes: Tensor, labels: Tensor, shifted: Tensor, t: Tensor
        ) -> Tensor:
            logits = self.compute_negative_logits(
                compute_class_cosines(products, inverse_norms, sub_centres), shifted, ops.stop_gradient(t)
            )
            is_wrong = ops.logical_and(classes != labels[:, None], classes < class_count)
            return ops.logsumexp(ops.where(is_wrong, logits, MASKED_LOGIT), axis=1)

        true, all_products, inverse_norms = kernels.fuse(from_centres)(directions, centres, rows)
        true = ops.where(ops.take(classes, rows) == labels, true, 0.0)
        true = shards.sum_across_replicas(true) if shards else true
        shifted, target = apply_angular_margin(true, margin)
        wrong = kernels.fuse(compute_negative_logsumexp)(all_products, inverse_norms, classes, labels, shifted, t)
        wrong = ops.logsumexp(shards.gather_across_replicas(wrong), axis=0) if shards else wrong
        return ops.softplus(wrong - self.scale * target), true
