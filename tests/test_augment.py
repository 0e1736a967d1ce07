"""The values of crop, flip, rotation, shear and colour change, on the host and on the engine."""

import functools

import numpy as np
import oracles
import pytest
from helpers import get_engine
from hypothesis import given
from hypothesis import strategies as st

from tpu_training.config import Augment
from tpu_training.data import warp
from tpu_training.data.augment import compute_augmentation_parameters, compute_max_sampling_stride, make_canvas
from tpu_training.data.loader import RANDOM_VALUES_PER_IMAGE
from tpu_training.models.preprocessing import Preprocessing

DISABLED = {"flip": False, "min_area": 1, "stretch": 1, "rotation_degrees": 0, "shear": 0, "colour": 0}
ROUNDING_TOLERANCE = 0.51


def make_batch(settings, preprocessing, seed=0, count=3):
    random = np.random.default_rng(seed)
    uniform_samples = random.random((count, RANDOM_VALUES_PER_IMAGE))
    uniform_samples[0] = uniform_samples[0].round()  # The extremes.
    canvases = random.integers(256, size=(count, *make_canvas(preprocessing, settings).image_shape), dtype=np.uint8)
    parameters = compute_augmentation_parameters(uniform_samples, settings, preprocessing)
    return {"inputs": canvases, **parameters}, uniform_samples


def compute_expected(batch, uniform_samples, settings, preprocessing):
    return [
        oracles.augment_image(canvas, preprocessing.height, preprocessing.width, samples, settings)
        for canvas, samples in zip(batch["inputs"], uniform_samples, strict=True)
    ]


def list_samplers(settings):
    max_stride = compute_max_sampling_stride(settings)
    return [warp.sample_by_gathering, functools.partial(warp.sample_by_tiles, max_stride=max_stride)]


@pytest.mark.parametrize("name", DISABLED)
def test_each_change_equals_the_oracle(name):
    settings, preprocessing = Augment(**DISABLED | {name: getattr(Augment(), name)}), Preprocessing(16, 20)
    batch, uniform_samples = make_batch(settings, preprocessing, count=6)
    actual = warp.augment_images(np, batch)
    expected = compute_expected(batch, uniform_samples, settings, preprocessing)
    np.testing.assert_allclose(actual, expected, atol=ROUNDING_TOLERANCE)
    assert not np.array_equal(actual, batch["inputs"])


@given(
    st.builds(
        Augment,
        flip=st.booleans(),
        min_area=st.floats(0.01, 1),
        stretch=st.floats(1, 3),
        rotation_degrees=st.floats(0, 180),
        shear=st.floats(0, 1),
        colour=st.floats(0, 1),
    ),
    st.builds(Preprocessing, st.integers(16, 70), st.integers(16, 70)),
    st.integers(0, 1000),
)
def test_both_samplers_equal_the_oracle(settings, preprocessing, seed):
    batch, uniform_samples = make_batch(settings, preprocessing, seed, count=2)
    expected = compute_expected(batch, uniform_samples, settings, preprocessing)
    for sampler in list_samplers(settings):
        np.testing.assert_allclose(warp.augment_images(np, batch, sampler), expected, atol=ROUNDING_TOLERANCE)


def test_a_right_angle_equals_rot90():
    settings, preprocessing = Augment(**DISABLED | {"rotation_degrees": 90}), Preprocessing(16, 16)
    batch, _ = make_batch(settings, preprocessing, count=1)
    batch |= compute_augmentation_parameters(np.ones((1, RANDOM_VALUES_PER_IMAGE)), settings, preprocessing)
    np.testing.assert_array_equal(warp.augment_images(np, batch)[0], np.rot90(batch["inputs"][0]))


def test_a_crop_of_a_padded_image_keeps_its_aspect_ratio_and_is_never_empty():
    settings = Augment(**DISABLED | {"min_area": 0.01, "stretch": 2})
    batch, _ = make_batch(settings, Preprocessing(32, 32, "pad"), count=200)
    batch["inputs"][:] = 0
    batch["inputs"][:, 18:22] = 255
    assert warp.augment_images(np, batch).max(axis=(1, 2, 3)).min() == 255
    row_steps, column_steps = np.diff(batch["row_offsets"][..., 0]), np.diff(batch["column_offsets"][..., 1])
    np.testing.assert_allclose(row_steps, column_steps, atol=1e-5)


@pytest.mark.engine
@pytest.mark.parametrize("sampler", list_samplers(Augment()), ids=["gathering", "tiles"])
def test_the_compiled_augmentation_equals_the_oracle(sampler):
    from keras import ops

    settings, preprocessing, engine = Augment(), Preprocessing(24, 40), get_engine(1)
    batch, uniform_samples = make_batch(settings, preprocessing)
    program = engine.compile_program(
        lambda _, tensors, replicas: ({}, {"pixels": warp.augment_images(ops, tensors, sampler)}),
        engine.create_device_state({}),
        exact=True,
    )
    actual = program({name: values[None] for name, values in batch.items()})["pixels"]
    expected = compute_expected(batch, uniform_samples, settings, preprocessing)
    np.testing.assert_allclose(actual, expected, atol=ROUNDING_TOLERANCE)
