"""Training records, joined by further images under predicted labels."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from tfrecords_tools.common import storage
from tfrecords_tools.common.columns import ID_COLUMNS, LABEL_COLUMNS
from tfrecords_tools.common.errors import InputError, format_list
from tfrecords_tools.common.matching import match_names
from tfrecords_tools.common.tables import read_table
from tfrecords_tools.records.reader import EncodedImage, ReadWindow, Records
from tpu_training.config import PseudoLabels


@dataclass
class PseudoLabelledImageSet:
    """An `ImageSet` whose first rows are the labelled records' own."""

    labelled_records: Records
    pseudo_labelled_records: Records
    added_items: pd.DataFrame
    """The id, digest and label of each further image, and its row in `pseudo_labelled_records`."""
    fingerprint: str

    def __post_init__(self) -> None:
        self._pseudo_labelled_rows = self.added_items["row"].to_numpy()
        self.items = pd.concat([self.labelled_records.items, self.added_items.drop(columns="row")], ignore_index=True)

    def exclude_unseen_classes(self, held_out: np.ndarray) -> "PseudoLabelledImageSet":
        """A class whose labelled images are all `held_out` would leak through its pseudo labels."""
        labels = self.labelled_records.items["label"]
        unseen_labels = set(labels[held_out]) - set(labels[~held_out])
        return replace(self, added_items=self.added_items[~self.added_items["label"].isin(unseen_labels)])

    def load_signatures(self) -> np.ndarray:
        return np.concatenate(
            [
                self.labelled_records.load_signatures(),
                self.pseudo_labelled_records.load_signatures()[self._pseudo_labelled_rows],
            ]
        )

    def read_images(self, rows: np.ndarray, crops: Sequence[str]) -> Iterator[EncodedImage]:
        return next(self.stream_windows([(rows, crops)]))

    def stream_windows(self, windows: Iterable[ReadWindow]) -> Iterator[Iterator[EncodedImage]]:
        first_extra = len(self.labelled_records)

        def select_window(window: ReadWindow, is_extra: bool) -> ReadWindow:
            rows, crops = window
            is_picked = (rows >= first_extra) == is_extra
            own_rows = self._pseudo_labelled_rows[rows[is_picked] - first_extra] if is_extra else rows[is_picked]
            return own_rows, list(itertools.compress(crops, is_picked))

        windows, for_labelled, for_extra = itertools.tee(windows, 3)
        labelled = self.labelled_records.stream_windows(select_window(window, False) for window in for_labelled)
        extra = self.pseudo_labelled_records.stream_windows(select_window(window, True) for window in for_extra)
        for (rows, _), *sources in zip(windows, labelled, extra, strict=True):
            yield iter([next(sources[is_extra]) for is_extra in (rows >= first_extra).tolist()])


TrainingImages = Records | PseudoLabelledImageSet


def get_labelled_records(images: TrainingImages) -> Records:
    return images if isinstance(images, Records) else images.labelled_records


def add_pseudo_labelled_images(labelled: Records, settings: PseudoLabels) -> TrainingImages:
    """Returns `labelled` itself where `settings` names no pseudo labels."""
    if not settings.records and not settings.table:
        return labelled
    if not settings.records or not settings.table:
        raise InputError("pseudo_labels needs both records and table.")
    records, table = Records.open(settings.records), read_table(settings.table, (*ID_COLUMNS, *LABEL_COLUMNS))
    ids = table.get_unique_ids(table.require_column(ID_COLUMNS))
    labels = table.get_nonempty_column(table.require_column(LABEL_COLUMNS))
    matched = match_names(ids, records.items["id"], table.path)
    rows = pd.Index(records.items["id"]).get_indexer([matched.get(id_, "") for id_ in ids])
    if (rows < 0).any():
        absent = [f"{table.format_location(i)}: {ids[i]!r}" for i in np.flatnonzero(rows < 0).tolist()]
        raise InputError(f"These pseudo-labelled images are not in {settings.records}:{format_list(absent)}")
    added = records.items.iloc[rows][["id", "digest"]].assign(label=labels, row=rows).sort_values("row")
    # A copy of a held-out image would leak.
    added = added[~added["digest"].isin(labelled.items["digest"])]
    assignments = sorted(zip(ids, labels, strict=True))
    fingerprint = storage.compute_fingerprint(labelled.fingerprint, records.fingerprint, assignments)
    return PseudoLabelledImageSet(labelled, records, added, fingerprint)
