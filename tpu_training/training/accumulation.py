"""Gradient accumulation: sum on each replica, and all-reduce once an update."""

from collections.abc import Sequence
from typing import Any

from keras import ops, tree

from tpu_training import engines
from tpu_training.engines.quiet_keras import keras
from tpu_training.engines.replicas import Replicas, Tensor
from tpu_training.models.layers import register_serializable

CLIP_SETTINGS = ("clipnorm", "global_clipnorm", "clipvalue")


def add_trees(sums: Any, latest: Any) -> Any:
    return tree.map_structure(ops.add, sums, latest)


def average_across_replicas(sums: Any, micro_batches: int, replicas: Replicas) -> Any:
    count = micro_batches * replicas.count
    return sums if count == 1 else tree.map_structure(lambda total: total / count, replicas.sum_across_replicas(sums))


@register_serializable
class GradientAccumulator(keras.optimizers.Optimizer):
    """Makes `optimizer` update once every `steps` calls, with the mean gradient of all calls and replicas.

    Its schedule, weight decay, clipping and EMA so act once an update. In your own tf.distribute loop,
    pass the gradient of each replica's mean loss.
    """

    def __init__(self, optimizer: keras.optimizers.Optimizer, steps: int, name: str | None = None) -> None:
        if not isinstance(steps, int) or steps < 1:
            raise ValueError(f"steps must be a whole number from 1, not {steps!r}.")
        if optimizer.gradient_accumulation_steps:
            raise ValueError("Leave gradient_accumulation_steps unset on the wrapped optimizer.")
        super().__init__(learning_rate=0.0, name=name)
        self.inner_optimizer, self.steps = optimizer, steps

    def build(self, variables: Sequence[Any]) -> None:
        super().build(variables)
        if not self.inner_optimizer.built:
            self.inner_optimizer.build(variables)
        self._sums = [
            # "on_read" gives each replica its own sum.
            keras.Variable("zeros", v.shape, v.dtype, trainable=False, aggregation="mean", synchronization="on_read")
            for v in variables
        ]

    def apply(self, grads: Sequence[Tensor], trainable_variables: Sequence[Any] | None = None) -> None:
        variables = list(self._trainable_variables if trainable_variables is None else trainable_variables)
        if not self.built:
            self.build(variables)
        pairs = [(grad, variable) for grad, variable in zip(grads, variables, strict=True) if grad is not None]
        variables = [variable for _, variable in pairs]
        sums = [self._sums[self._get_variable_index(variable)] for variable in variables]
        latest = [ops.convert_to_tensor(grad, sparse=False) for grad, _ in pairs]
        for total, value in zip(sums, add_trees([total.value for total in sums], latest), strict=True):
            total.assign(value)
        engine, clipper = (
            engines.import_engine_module(),
            getattr(self.inner_optimizer, "inner_optimizer", self.inner_optimizer),
        )
        limits = {name: getattr(clipper, name) for name in CLIP_SETTINGS if getattr(clipper, name)}

        def update() -> None:
            replicas = engine.get_current_replicas()
            means = average_across_replicas([ops.convert_to_tensor(total) for total in sums], self.steps, replicas)
            # Keras clips each replica's gradient and then sums them: give each its share of both.
            try:
                vars(clipper).update({name: limit / replicas.count for name, limit in limits.items()})
                self.inner_optimizer.apply([mean / replicas.count for mean in means], variables)
            finally:
                vars(clipper).update(limits)
            for total in sums:
                total.assign(ops.zeros(total.shape, total.dtype))

        is_due = ops.equal((self._iterations + 1) % self.steps, 0)
        engine.run_conditionally(is_due, update, [*self._trainable_variables, *self.variables])
        self._iterations.assign_add(1)

    def scale_loss(self, loss: Tensor) -> Tensor:
        """`fit` calls this with a loss that Keras has divided by the replica count, which is undone here."""
        return self.inner_optimizer.scale_loss(loss) * engines.import_engine_module().get_current_replicas().count

    @property
    def variables(self) -> list[Any]:
        return [*self._variables, *self.inner_optimizer.variables]

    @property
    def iterations(self) -> Any:
        """Updates so far."""
        return self.inner_optimizer.iterations

    @property
    def learning_rate(self) -> Any:
        return self.inner_optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        self.inner_optimizer.learning_rate = value

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        self.inner_optimizer.finalize_variable_values(var_list)

    def get_config(self) -> dict[str, Any]:
        return {"optimizer": keras.optimizers.serialize(self.inner_optimizer), "steps": self.steps, "name": self.name}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "GradientAccumulator":
        return cls(**{**config, "optimizer": keras.optimizers.deserialize(config["optimizer"], custom_objects)})
