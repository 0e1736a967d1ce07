import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfrecords_tools.images.signatures import MISSING_THUMBNAIL, make_signatures
from tfrecords_tools.records.reader import get_extra_columns
from tpu_training.config import Validation
from tpu_training.data import splits
from tpu_training.data.samplers import iter_epoch_requests, sample_shuffled_epoch
from tpu_training.evaluation.encounters import find_encounters
from tpu_training.formats.items import Items


def select_validation_split(table, settings):
    contents = make_signatures(table["digest"].tolist(), [MISSING_THUMBNAIL] * len(table))
    items = Items(table["id"].tolist(), table["label"].tolist(), columns=get_extra_columns(table), signatures=contents)
    return splits.compute_validation_split_mask(items, find_encounters([items], settings.group).codes[0], settings)


def make_image_table(seed, count=600):
    random = np.random.default_rng(seed)
    labels = random.integers(150, size=count)
    return pd.DataFrame(
        {
            "id": [f"image{n}" for n in range(count)],
            "label": labels.astype(str),
            "digest": random.integers(count * 10, size=count).astype(str),
            "column/encounter": [f"{label // 2}-{random.integers(6)}" for label in labels],
        }
    )


@given(st.integers(0, 999), st.sampled_from(["none", None, "Encounter"]), st.sampled_from([0, 0.3]))
def test_nothing_leaks_across_the_split(seed, group, unseen_share):
    items, settings = make_image_table(seed), Validation(share=0.2, unseen_share=unseen_share, group=group)
    held = select_validation_split(items, settings)
    assert 110 <= held.sum() <= 135
    for name in ["digest"] if group == "none" else ["digest", "column/encounter"]:
        assert not set(items[name][held]) & set(items[name][~held])
    unseen = held & ~items["label"].isin(items["label"][~held])
    assert unseen.any() == bool(unseen_share)
    assert unseen_share or not held[items["label"].map(items["label"].value_counts()) == 1].any()
    shuffled = items.sample(frac=1, random_state=0).reset_index(drop=True)
    assert set(shuffled["id"][select_validation_split(shuffled, settings)]) == set(items["id"][held])


@given(st.integers(0, 999), st.integers(2, 10), st.sampled_from(["none", None]), st.sampled_from([0, 0.3, 1]))
def test_folds_partition_the_images(seed, count, group, unseen_share):
    items = make_image_table(seed, 200)
    settings = {"share": round(1 / count, 3), "group": group, "unseen_share": unseen_share, "max_images": 5}
    folds = np.array([select_validation_split(items, Validation(fold=fold, **settings)) for fold in range(count)])
    assert (folds.sum(axis=0) == 1).all() and np.ptp(folds.sum(axis=1)) < 25


@pytest.mark.parametrize(("count", "expected"), [(200, 20), (1000, 60), (4000, 120)])
def test_a_small_set_holds_out_a_larger_share(count, expected):
    assert select_validation_split(make_image_table(0, count), Validation(group="none")).sum() == pytest.approx(
        expected, abs=2
    )


@given(st.integers(1, 500), st.integers(1, 64), st.integers(0, 9))
def test_an_epoch_holds_every_row_once(count, size, epoch):
    rows = np.arange(count) * 2
    order, is_real = sample_shuffled_epoch(rows, size, 0, epoch)
    assert sorted(order[is_real]) == rows.tolist() and order.shape == (-(-count // size), size)
    assert np.ptp(is_real.sum(axis=1)) <= 1


def test_a_resumed_host_asks_for_its_own_remaining_rows_only():
    order, _ = sample_shuffled_epoch(np.arange(200), 8, 0, 0)

    def list_requests(step, columns):
        rows, uniform_samples = zip(*iter_epoch_requests(order, step, columns, 0, 0), strict=True)
        return np.column_stack([np.concatenate(rows), np.concatenate(uniform_samples)]).reshape(25 - step, -1, 12)

    np.testing.assert_array_equal(list_requests(11, slice(4, 8)), list_requests(0, slice(0, 8))[11:, 4:])
    assert not np.array_equal(order, sample_shuffled_epoch(np.arange(200), 8, 0, 1)[0])
