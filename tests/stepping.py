"""A small training problem that the step's tests, and their child processes, share."""

import numpy as np
from helpers import get_engine

from tpu_training import config
from tpu_training.models.objectives import TrainingTask, make_objective
from tpu_training.models.objectives.margin import SecondHeadObjective
from tpu_training.training.step import TrainStep

CLASS_COUNT, UPDATE_COUNT, ROWS_PER_UPDATE = 43, 4, 32
OPTIMISATION_SETTINGS = {
    "learning_rate": 0.02,
    "clip_norm": 0.5,
    "weight_decay": 0.1,
    "warmup_share": 0.5,
    "ema_momentum": 0.9,
}


def build_small_model(batch_norm=False):
    import keras

    from tpu_training.models.layers import ConvNorm
    from tpu_training.models.networks import get_parameter_values, set_parameter_values
    from tpu_training.models.pooling import GeM

    inputs = keras.Input((4, 4, 3))
    x = (
        ConvNorm(6, 3, 1, "norm", name="conv")
        if batch_norm
        else keras.layers.Conv2D(6, 3, activation="softplus", name="conv")
    )(inputs)
    model = keras.Model(inputs, keras.layers.Dense(8, name="dense")(GeM()(x)))
    random = np.random.default_rng(0)
    set_parameter_values(
        model,
        {
            name: random.normal(0, 0.3, value.shape) if "kernel" in name else value
            for name, value in get_parameter_values(model).items()
        },
    )
    return model


def make_training_data(classes=CLASS_COUNT):
    random = np.random.default_rng(1)
    labels = random.integers(classes, size=(UPDATE_COUNT, ROWS_PER_UPDATE), dtype=np.int32)
    return {
        "inputs": random.normal(size=(UPDATE_COUNT, ROWS_PER_UPDATE, 4, 4, 3)).astype(np.float32),
        "labels": labels,
        "second_labels": labels % 4 - 1,
        "margins": (0.1 + labels % 5 / 10).astype(np.float32),
        "is_real": (random.random((UPDATE_COUNT, ROWS_PER_UPDATE)) > 0.1).astype(np.float32),
    }


def make_step(accum_steps=1, batch_norm=False, class_count=CLASS_COUNT, second_class_count=3, **settings):
    chosen = config.load_settings(
        config.Optimisation,
        OPTIMISATION_SETTINGS,
        {"batch_size": ROWS_PER_UPDATE // accum_steps, "accum_steps": accum_steps},
        settings,
    )
    return make_step_for_model(build_small_model(batch_norm), chosen, class_count, second_class_count)


def make_step_for_model(model, chosen, classes, second_classes):
    task = TrainingTask(chosen, np.ones(classes), UPDATE_COUNT)
    second = [SecondHeadObjective(task, None, second_classes, 0.2)] if second_classes else []
    return TrainStep(model, chosen, [make_objective(task), *second], UPDATE_COUNT)


def iterate_batches(step, replicas, steps_per_call=1):
    for start in range(0, UPDATE_COUNT, steps_per_call):
        shape = (steps_per_call, replicas, step.config.accum_steps, -1)
        rows = np.arange(start, start + steps_per_call) % UPDATE_COUNT
        batch = {
            name: array[rows].reshape(*shape, *array.shape[2:]).swapaxes(0, 1)
            for name, array in make_training_data(len(step.objectives[0].task.class_sizes)).items()
        }
        yield batch | {
            "count": np.full(replicas, min(steps_per_call, UPDATE_COUNT - start), np.int32),
            "stop": np.zeros(replicas, np.int32),
        }


def run_updates(step, replicas=1, steps_per_call=1, engine=None):
    """The state on the devices after all updates, and fetched."""
    engine = engine or get_engine(replicas)
    state = engine.create_device_state(step.build_initial_state(), step.layout)
    update = engine.compile_program(step, state)
    for batch in iterate_batches(step, replicas, steps_per_call):
        update(batch)
    return state, engine.fetch_state(state)
