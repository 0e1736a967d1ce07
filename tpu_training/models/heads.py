"""The margin heads as Keras layers, for use in your own models."""

from typing import Any

from tpu_training.engines.quiet_keras import keras, ops
from tpu_training.engines.replicas import Tensor
from tpu_training.models import margins
from tpu_training.models.layers import register_serializable


class MarginHead(keras.layers.Layer):
    """`head(embeddings, labels)` gives logits for a cross-entropy; without labels, no margin is applied."""

    def __init__(
        self, num_classes: int, scale: float, margin: float, sub_centres: int, curricular: bool, **kwargs: Any
    ) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.num_classes, self.margin, self.sub_centres = num_classes, margin, sub_centres
        self.margin_loss = margins.MarginLoss(curricular, scale)

    def build(self, embeddings_shape: tuple[Any, ...]) -> None:
        shape = (self.num_classes, self.sub_centres, embeddings_shape[-1])
        self.centres = self.add_weight(
            name="centres", shape=shape, initializer=keras.initializers.RandomNormal(stddev=shape[-1] ** -0.5)
        )
        self.t = self.add_weight(name="t", shape=(), initializer="zeros", trainable=False, aggregation="mean")

    def call(self, embeddings: Tensor, labels: Tensor = None, training: bool = False) -> Tensor:
        directions, centres = margins.apply_l2_normalization(embeddings), margins.flatten_centres(self.centres)
        rows = (
            ops.zeros_like(directions[:, 0], "int32")
            if labels is None
            else ops.reshape(ops.cast(labels, "int32"), (-1,))
        )
        true, products, inverse_norms = margins.compare_with_centres(directions, centres, rows, self.sub_centres)
        cosines = margins.compute_class_cosines(products, inverse_norms, self.sub_centres)
        if labels is None:
            return self.margin_loss.scale * cosines
        shifted, target = margins.apply_angular_margin(true, ops.array(self.margin, "float32"))
        t = ops.convert_to_tensor(self.t) + 0.0  # A copy: the loss uses t as it was before this batch.
        wrong = self.margin_loss.compute_negative_logits(cosines, shifted, t)
        if training and self.margin_loss.is_curricular:
            self.t.assign(margins.update_t(t, ops.mean(true)))
        is_true = ops.arange(self.num_classes, dtype="int32") == rows[:, None]
        return ops.where(is_true, self.margin_loss.scale * target[:, None], wrong)

    def compute_output_shape(self, embeddings_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return embeddings_shape[0], self.num_classes


@register_serializable
class CurricularFace(MarginHead):
    """Huang et al. 2020. `t` moves after each training call, never during evaluation."""

    def __init__(
        self, num_classes: int, scale: float = 64.0, margin: float = 0.5, sub_centres: int = 1, **kwargs: Any
    ) -> None:
        super().__init__(num_classes, scale, margin, sub_centres, True, **kwargs)


@register_serializable
class ArcFace(MarginHead):
    """Deng et al. 2019."""

    def __init__(
        self, num_classes: int, scale: float = 30.0, margin: float = 0.3, sub_centres: int = 1, **kwargs: Any
    ) -> None:
        super().__init__(num_classes, scale, margin, sub_centres, False, **kwargs)
