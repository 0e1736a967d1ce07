"""A backbone is a chain of blocks. A block is the unit that is frozen, given its own rate, or rematerialised."""

from collections.abc import Iterator
from typing import Any

from tpu_training.engines.kernels import Kernels, bind_kernels, get_current_kernels
from tpu_training.engines.quiet_keras import keras
from tpu_training.engines.replicas import Tensor
from tpu_training.models.layers import BackboneLayer, register_serializable


@register_serializable
class Block(keras.layers.Layer):
    def __init__(self, body: keras.layers.Layer, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.body, self.has_fixed_statistics = body, False

    def build(self, input_shape: tuple[Any, ...]) -> None:
        if not self.body.built:
            self.body(keras.Input(input_shape[1:]))

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        chosen, learns = get_current_kernels(), training and self.trainable
        body_trains = learns and not self.has_fixed_statistics
        if learns and chosen.rematerialise:
            output = self._call_rematerialised(x, body_trains, chosen)
        else:
            output = self.body(x, training=body_trains)
        if training and not body_trains:
            # Keras hands the `training` that it was last given to all later layers, so it is given the true one again.
            output = keras.layers.Identity(autocast=False)(output, training=True)
        return output

    def _call_rematerialised(self, x: Tensor, training: bool, chosen: Kernels) -> Tensor:
        assert chosen.rematerialise
        parameters, others = self.body.trainable_variables, self.body.non_trainable_variables
        statistics = self.body.non_trainable_weights
        constants = [(variable, variable.value) for variable in others]

        def call_stateless(x: Tensor, *values: Tensor) -> list[Tensor]:
            with (
                bind_kernels(chosen),
                keras.StatelessScope([*zip(parameters, values, strict=True), *constants]) as scope,
            ):
                output = self.body(x, training=training)
            return [output, *(scope.get_current_value(variable) for variable in statistics)]

        output, *moved = chosen.rematerialise(call_stateless)(x, *(variable.value for variable in parameters))
        for variable, value in zip(statistics, moved, strict=True):
            variable.assign(keras.ops.stop_gradient(value))
        return output

    def compute_output_spec(self, x: Tensor, training: bool = False) -> Tensor:
        return self.body.compute_output_spec(x)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "body": keras.layers.serialize(self.body)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Block":
        return cls(keras.layers.deserialize(config["body"]), name=config["name"])


def get_blocks(model: keras.Model) -> list[Block]:
    """In order. A network that has no backbone has none."""
    nested = [get_blocks(layer) if isinstance(layer, keras.Model) else [layer] for layer in model.layers]
    return [layer for layers in nested for layer in layers if isinstance(layer, Block)]


def iter_leaf_layers(layer: keras.layers.Layer) -> Iterator[keras.layers.Layer]:
    """The layers in it that are neither models nor blocks."""
    if isinstance(layer, Block):
        yield from iter_leaf_layers(layer.body)
    elif isinstance(layer, keras.Model):
        yield from (leaf for inner in layer.layers for leaf in iter_leaf_layers(inner))
    else:
        yield layer


def get_named_parameters(layer: keras.layers.Layer) -> dict[str, keras.Variable]:
    """Under the names that runs store. Keras's own paths vary with its version and with nesting."""
    if isinstance(layer, Block):
        if all(isinstance(leaf, BackboneLayer) or not leaf.weights for leaf in iter_leaf_layers(layer)):
            return get_named_parameters(layer.body)
        # Other layers are named by a count that differs from one build to the next, so their order must serve.
        return {f"{layer.name}/{number}.{variable.name}": variable for number, variable in enumerate(layer.weights)}
    if isinstance(layer, keras.Model):
        return {name: variable for inner in layer.layers for name, variable in get_named_parameters(inner).items()}
    return {f"{layer.name}/{variable.name}": variable for variable in layer.weights}
