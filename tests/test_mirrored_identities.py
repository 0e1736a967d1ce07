"""Training mirror images as classes of their own."""

import numpy as np
import pandas as pd
import pytest
from helpers import TINY_SETTINGS
from PIL import Image

import tpu_training as tt
from tpu_training.config import TrainConfig, load_settings
from tpu_training.data.samplers import iter_epoch_requests
from tpu_training.training.planning import plan_training_job

MIRRORED_SETTINGS = TINY_SETTINGS | {"augment.mirrored_identities": True, "validation.share": 0}


def plan_job(records, **settings):
    return plan_training_job(records, load_settings(TrainConfig, MIRRORED_SETTINGS, settings))


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize(("first_step", "columns"), [(0, slice(0, 8)), (1, slice(4, 8))])
def test_an_image_is_mirrored_exactly_where_its_label_is(records, flip, first_step, columns):
    job = plan_job(records, batch_size=8, augment={"flip": flip})
    order, _ = job.sample_epoch(0)
    labels, is_mirrored = job.assign_labels(order, 0)
    requests = iter_epoch_requests(order, first_step, columns, 0, 0, is_mirrored)
    batches = job.inputs.make_training_loader(0).iter_training_batches(requests, columns.stop - columns.start)
    # A mirrored image's first column is read from the right of the canvas's centre.
    reads_right_to_left = np.array([batch["column_offsets"][:, 0, 1] > 0 for batch in batches])
    expected = job.labels[order[first_step:, columns]] + len(job.class_sizes) * reads_right_to_left
    assert np.array_equal(labels[first_step:, columns], expected)
    assert 0.3 < reads_right_to_left.mean() < 0.7


def test_each_class_is_trained_both_ways_and_a_contrastive_pair_stays_together(records):
    job = plan_job(records, images_per_class=2)
    labels = np.concatenate([job.assign_labels(job.sample_epoch(epoch)[0], epoch)[0] for epoch in range(4)])
    assert np.array_equal(labels[:, ::2], labels[:, 1::2])
    assert np.unique(labels).tolist() == list(range(2 * len(job.class_sizes)))


def test_a_teacher_is_refused(records):
    with pytest.raises(tt.InputError, match="no vectors of the mirror images"):
        plan_job(records, teacher={"embeddings": "teacher"})


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    """Five asymmetric classes, and their mirror images under other labels."""
    directory, random, rows = tmp_path_factory.mktemp("mirrored"), np.random.default_rng(0), []
    patterns = random.random((5, 4, 4, 3))
    for number in range(40):
        cells = patterns[number % 5] + 0.3 * random.random((4, 4, 3))
        pixels = (190 * cells).astype(np.uint8).repeat(8, axis=0).repeat(8, axis=1)
        for side, image in {"original": pixels, "mirrored": np.fliplr(pixels)}.items():
            rows.append((str(directory / f"{side}-{number}.png"), f"{side}-{number % 5}"))
            Image.fromarray(image).save(rows[-1][0])
    table = pd.DataFrame(rows, columns=["image", "label"])
    return table[::2], table


def train_and_embed(table, embedded_table, directory, **settings):
    run = tt.train(tt.records(table, directory / "records"), directory / "run", **MIRRORED_SETTINGS | settings)
    return tt.embed(run, embedded_table, out=directory / "vectors")


@pytest.mark.slow
def test_the_fitted_projection_is_that_of_a_table_with_the_mirror_images(tables, tmp_path):
    originals, doubled = tables
    actual = train_and_embed(originals, doubled, tmp_path / "actual", epochs=0).vectors
    settings = {"epochs": 0, "augment.mirrored_identities": False}
    expected = train_and_embed(doubled, doubled, tmp_path / "expected", **settings).vectors
    np.testing.assert_allclose(actual @ actual.T, expected @ expected.T, atol=0.01)


@pytest.mark.slow
@pytest.mark.engine
def test_training_separates_each_class_from_its_mirror_images(tables, tmp_path):
    embedded = train_and_embed(*tables, tmp_path, epochs=20, refit_projection=False)
    assert tt.evaluate(embedded, group="none", threshold=0).scores["map@100"] > 0.95
    by_side = pd.DataFrame(embedded.vectors).groupby(np.array(embedded.labels)).mean().to_numpy().reshape(2, 5, -1)
    # With `augment.flip` instead, a class's cosine with its mirror images is about 0.8.
    assert np.sum(by_side[0] * by_side[1], axis=1).mean() < 0.3
