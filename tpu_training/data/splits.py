"""The validation split. It follows from the images alone, so all crops and all models of a set share it.

A unit is a set of images that stays on one side: an encounter or, for `unseen_share`, a whole class.
The units are put in one fixed order, and each fold is a stretch of that order.
"""

import math

import numpy as np
import pandas as pd

from tfrecords_tools.common.names import compute_stable_hash
from tpu_training.config import Validation
from tpu_training.data.components import find_connected_components
from tpu_training.formats.items import Items

DEFAULT_VALIDATION_FRACTION, MAX_DEFAULT_VALIDATION_FRACTION, TARGET_MIN_VALIDATION_IMAGES = 0.03, 0.1, 60
HASH_RANGE = 2.0**63


def compute_validation_split_mask(items: Items, encounters: np.ndarray, settings: Validation) -> np.ndarray:
    """True for each held-out row."""
    labelled = np.flatnonzero(items.get_nonempty_label_mask())
    if len(labelled) < len(items):
        return np.isin(
            np.arange(len(items)),
            labelled[compute_validation_split_mask(items.select_items(labelled), encounters[labelled], settings)],
        )
    count = len(items)
    share = _compute_validation_fraction(settings, count)
    held = np.zeros(count, bool)
    if not share:
        return held
    labels, label_names = pd.factorize(np.array(items.labels, object))
    rows = pd.DataFrame({"label": labels, "unit": encounters, "luck": _hash_to_unit_interval(items.ids)})
    rows["class_luck"] = _hash_to_unit_interval(label_names.tolist())[labels]
    rows["offset"] = _hash_to_unit_interval([f"offset {name}" for name in label_names])[labels]
    rows["is_whole"] = _compute_unseen_class_mask(rows, settings.unseen_share, needs_match=settings.fold is None)
    rows["unit"] = _merge_unseen_class_units(rows)
    units = _sort_units_stratified(rows)
    for is_whole, stratum in units.groupby("is_whole"):
        if settings.fold is None:
            target_count = share * stratum["size"].sum()
            chosen = _select_units_greedily(stratum, rows, target_count, 2 * share * count, may_empty=bool(is_whole))
        else:
            chosen = _select_fold_units(stratum, share, settings.fold)
        held |= np.isin(rows["unit"], chosen)
    return held


def _compute_validation_fraction(settings: Validation, count: int) -> float:
    share = settings.share
    if share is None:
        share = min(
            max(DEFAULT_VALIDATION_FRACTION, TARGET_MIN_VALIDATION_IMAGES / count), MAX_DEFAULT_VALIDATION_FRACTION
        )
    return min(share, settings.max_images / count) if settings.fold is None else share


def _hash_to_unit_interval(names: list[str]) -> np.ndarray:
    """A fixed number in [0, 1) for each name."""
    return np.array([compute_stable_hash(f"split {name}") for name in names]) / HASH_RANGE


def _compute_unseen_class_mask(rows: pd.DataFrame, unseen_share: float, needs_match: bool) -> np.ndarray:
    """True for the rows, `unseen_share` of all, whose class is held out whole or not at all."""
    if not unseen_share:
        return np.zeros(len(rows), bool)
    classes = rows.groupby("label").agg(size=("unit", "size"), units=("unit", "nunique"), luck=("class_luck", "first"))
    if needs_match:
        classes = classes[classes["size"] > 1]
    # A class of one encounter gives no query anything to find, so it comes last.
    classes = classes.assign(is_alone=classes["units"] == 1).sort_values(["is_alone", "luck"])
    images_before = classes["size"].cumsum() - classes["size"]
    return rows["label"].isin(classes.index[images_before < unseen_share * len(rows)]).to_numpy()


def _merge_unseen_class_units(rows: pd.DataFrame) -> np.ndarray:
    units, whole = rows["unit"].to_numpy(), rows[rows["is_whole"]]
    first_of_class = whole.groupby("label")["unit"].transform("first")
    return find_connected_components(units.max() + 1, [(whole["unit"].to_numpy(), first_of_class.to_numpy())])[units]


def _sort_units_stratified(rows: pd.DataFrame) -> pd.DataFrame:
    """Each class's units are spread evenly along the order, so that every fold takes its share of every class."""
    by_unit = rows.sort_values("luck").groupby("unit", sort=False)
    units = by_unit.first().assign(size=by_unit.size(), is_whole=by_unit["is_whole"].any())
    by_class = units.groupby("label")
    units["place"] = (by_class.cumcount() + units["offset"]) / by_class["luck"].transform("size")
    return units.sort_values(["place", "luck"])


def _select_fold_units(units: pd.DataFrame, share: float, fold: int) -> pd.Index:
    """At a share of 1/k, folds 0 to k − 1 take every unit once. Further folds start over."""
    fold_count = round(1 / share)
    if math.isclose(fold_count * share, 1, rel_tol=0.02):  # As 0.33 stands for a third.
        share = 1 / fold_count
    else:
        fold_count = math.floor(1 / share)
    middles = (units["size"].cumsum() - units["size"] / 2) / units["size"].sum()
    return units.index[middles // share == fold % fold_count]


def _select_units_greedily(
    units: pd.DataFrame, rows: pd.DataFrame, target_count: float, max_count: float, may_empty: bool
) -> list[int]:
    """As fold 0, but passing over units that are too large, or that a class cannot spare."""
    labels, members = rows["label"].to_numpy(), rows.groupby("unit").indices
    left, count = np.bincount(labels), 0
    chosen: list[int] = []
    for unit, size in units["size"].items():
        if count + size > max_count:
            continue
        if count + size / 2 >= target_count and (chosen or target_count < 0.5):
            break
        classes, taken = np.unique(labels[members[unit]], return_counts=True)
        if may_empty or (left[classes] > taken).all():
            left[classes] -= taken
            chosen.append(unit)
            count += size
    return chosen
