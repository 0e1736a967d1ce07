"""What is known of each image besides its vector, and its table, `items.csv`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from tfrecords_tools.common.columns import ID_COLUMNS, LABEL_COLUMNS, find_column, normalize_column_name
from tfrecords_tools.common.errors import InputError, make_unknown_name_error
from tfrecords_tools.common.labels import normalize_label_spellings
from tfrecords_tools.common.tables import read_table
from tfrecords_tools.images.boxes import Box
from tpu_training.formats.label_codes import encode_labels
from tpu_training.formats.rows import concatenate_lazily, select_rows_lazily

if TYPE_CHECKING:
    from tfrecords_tools.records.reader import ImageSet

TRAIN_SPLIT, VALIDATION_SPLIT = "train", "validation"
"""The values of the split column."""
SPLIT_COLUMN, FALLBACK_SPLIT_COLUMN = "split", "run_split"
"""The split column's name, and its name where the user's table has a `split` of its own."""


@dataclass(repr=False)
class Items:
    ids: list[str]
    labels: list[str]
    """Empty where unknown."""
    held_out: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    """True where the model's run kept the image out of training, to validate on it."""
    trained: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    """True where the model trained on the image."""
    columns: dict[str, list[str]] = field(default_factory=dict)
    """The source table's other columns."""
    signatures: np.ndarray | None = None
    """Each image's digest and sketch, unless another tool made the vectors."""
    local_features: np.ndarray | None = None
    """Each image's local features, a row of bytes, where they were asked for."""
    files: np.ndarray | None = None
    """Each image's `path` and `box`, where it was read in place and not from records."""
    keys: np.ndarray | None = None
    """Each image's key, as bytes. Format versions 1 and 2 stored none: see `Embeddings.get_keys`."""

    def __post_init__(self) -> None:
        self.held_out = self.held_out if len(self.held_out) else np.zeros(len(self.ids), bool)
        self.trained = self.trained if len(self.trained) else np.zeros(len(self.ids), bool)

    def __len__(self) -> int:
        return len(self.ids)

    def get_labelled_mask(self) -> np.ndarray:
        """True where the label is an individual's, and no placeholder."""
        return encode_labels(self.labels)[0] >= 0

    def get_nonempty_label_mask(self) -> np.ndarray:
        """What training goes by, once it has emptied the placeholders of the run's format version."""
        return np.array(self.labels, object) != ""

    def get_column(self, name: str, option: str) -> list[str]:
        """The column that the user named with `option`."""
        available = {**self.columns, "id": self.ids, "label": self.labels}
        if not (column := find_column(available, [normalize_column_name(name)])):
            raise InputError(f"{option}: {make_unknown_name_error('column', name, available)}")
        return available[column]

    def select_items(self, rows: np.ndarray) -> "Items":
        def select_cells(cells: list[str]) -> list[str]:
            return [cells[row] for row in rows.tolist()]

        return Items(
            select_cells(self.ids),
            select_cells(self.labels),
            self.held_out[rows],
            self.trained[rows],
            {name: select_cells(cells) for name, cells in self.columns.items()},
            None if self.signatures is None else self.signatures[rows],
            None if self.local_features is None else select_rows_lazily(self.local_features, rows),
            None if self.files is None else self.files[rows],
            None if self.keys is None else self.keys[rows],
        )

    @property
    def split_column(self) -> str | None:
        if not self.held_out.any() and not self.trained.any():
            return None
        return FALLBACK_SPLIT_COLUMN if SPLIT_COLUMN in self.columns else SPLIT_COLUMN

    def get_split_names(self) -> list[str]:
        return np.select([self.trained, self.held_out], [TRAIN_SPLIT, VALIDATION_SPLIT], "").tolist()

    def to_table(self) -> dict[str, Iterable[str]]:
        table: dict[str, Iterable[str]] = {"id": self.ids}
        if any(self.labels):
            table["label"] = self.labels
        if self.split_column:
            table[self.split_column] = self.get_split_names()
        for name, cells in self.columns.items():
            is_taken = name in table or (find_column([name], LABEL_COLUMNS) and "label" not in table)
            table[f"source_{name}" if is_taken else name] = cells
        return table


def make_file_array(paths: Sequence[str], boxes: Sequence[Sequence[float] | None]) -> np.ndarray:
    """An empty path is none, and so is a box of zeros."""
    names = np.array([path.encode() for path in paths], bytes)
    files = np.zeros(len(names), [("path", names.dtype), ("box", "<f8", 4)])
    files["path"], files["box"] = names, np.reshape([box or (0, 0, 0, 0) for box in boxes], (-1, 4))
    return files


def get_path_and_box(items: Items, row: int) -> tuple[str, Box | None]:
    """Returns an image's path and box. The path is empty if the image was not read in place."""
    if items.files is None:
        return "", None
    file = items.files[row]
    return file["path"].decode(), tuple(file["box"].tolist()) if file["box"].any() else None


def _concatenate_file_arrays(parts: Sequence[Items]) -> np.ndarray | None:
    if all(part.files is None for part in parts):
        return None
    return np.concatenate(
        [make_file_array([""] * len(part), [None] * len(part)) if part.files is None else part.files for part in parts]
    )


def build_items(images: "ImageSet", crop: str | None = None) -> Items:
    """In the order that the images are stored in. With a `crop`, keys and file paths are included."""
    from tfrecords_tools.records.reader import Records, get_extra_columns
    from tfrecords_tools.sources.file_dataset import ImageFileDataset

    contents, table = images.load_signatures(), images.items
    items = Items(table["id"].tolist(), table["label"].tolist(), columns=get_extra_columns(table), signatures=contents)
    if crop and isinstance(images, ImageFileDataset | Records):
        items.keys = np.array(images.get_keys(crop), bytes)
    if crop and isinstance(images, ImageFileDataset):
        loose = images.source.items
        items.files = make_file_array([item.path for item in loose], [(item.boxes or {}).get(crop) for item in loose])
    elif isinstance(images, Records) and crop in images.computed_boxes:
        items.files = make_file_array([""] * len(items), images.computed_boxes[crop].tolist())
    return items


def read_items(path: str, split_column: str | None) -> Items:
    table = read_table(path, (*ID_COLUMNS, *LABEL_COLUMNS))
    id_column, label_column = table.require_column(ID_COLUMNS), table.find_column(LABEL_COLUMNS)
    ids = table.get_unique_ids(id_column)
    labels = normalize_label_spellings(table.columns[label_column]) if label_column else [""] * len(ids)
    splits = np.array(table.columns.get(split_column or "", []), object)
    own = (id_column, label_column, split_column)
    others = {name: cells for name, cells in table.columns.items() if name not in own}
    return Items(ids, labels, splits == VALIDATION_SPLIT, splits == TRAIN_SPLIT, others)


def concatenate_items(parts: Sequence[Items]) -> Items:
    """The parts' rows, one part after another. A column that a part lacks is empty there."""

    def concatenate_cells(get_values: Any) -> list[str]:
        return [cell for part in parts for cell in get_values(part) or [""] * len(part)]

    names = dict.fromkeys(name for part in parts for name in part.columns)
    contents = [part.signatures for part in parts if part.signatures is not None]
    local = [part.local_features for part in parts if part.local_features is not None]
    keys = [part.keys for part in parts if part.keys is not None]
    return Items(
        concatenate_cells(lambda part: part.ids),
        concatenate_cells(lambda part: part.labels),
        np.concatenate([part.held_out for part in parts]),
        np.concatenate([part.trained for part in parts]),
        {name: concatenate_cells(lambda part, name=name: part.columns.get(name)) for name in names},
        np.concatenate(contents) if len(contents) == len(parts) else None,
        concatenate_lazily(local) if len(local) == len(parts) else None,
        _concatenate_file_arrays(parts),
        np.concatenate(keys) if len(keys) == len(parts) else None,
    )
