"""AdamW and its schedule as pure functions. Keras's optimizers have no stateless form under TensorFlow."""

from collections.abc import Callable

import keras
from keras import ops

from tpu_training.config import Optimisation
from tpu_training.engines.replicas import Tensor

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-7


def make_learning_rate_schedule(config: Optimisation, total_steps: int) -> Callable[[Tensor], Tensor]:
    """Maps an update's index to its rate: linear warm-up, then cosine decay. No update has rate 0."""
    warmup_steps = max(1, round(config.warmup_share * total_steps))
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, total_steps + 1 - warmup_steps, warmup_target=config.learning_rate, warmup_steps=warmup_steps
    )
    return lambda step: schedule(step + 1)


def compute_bias_correction(step: Tensor) -> Tensor:
    count = ops.cast(step + 1, "float32")
    return ops.sqrt(1 - ops.power(BETA_2, count)) / (1 - ops.power(BETA_1, count))


def apply_adamw(
    weight: Tensor,
    momentum: Tensor,
    velocity: Tensor,
    gradient: Tensor,
    multiplier: Tensor,
    step_size: Tensor,
    decay: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """`multiplier` clips the gradient. `step_size` is the rate times the bias correction, and `decay` the rate times
    the weight decay.
    """
    gradient = gradient * multiplier
    momentum = momentum + (gradient - momentum) * (1 - BETA_1)
    velocity = velocity + (gradient * gradient - velocity) * (1 - BETA_2)
    return weight * (1 - decay) - step_size * momentum / (ops.sqrt(velocity) + EPSILON), momentum, velocity
