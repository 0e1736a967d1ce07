"""A finished set of records: its manifest, its index, and checked reads of any rows."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import pandas as pd

from tfrecords_tools.common import storage
from tfrecords_tools.common.columns import EXIF_COLUMNS
from tfrecords_tools.common.errors import InputError, format_list, make_unknown_name_error
from tfrecords_tools.common.labels import is_individual
from tfrecords_tools.common.manifests import Manifest
from tfrecords_tools.common.messages import logger
from tfrecords_tools.common.outputs import read_manifest
from tfrecords_tools.common.path_like import PathLikeResult
from tfrecords_tools.common.progress import track_progress
from tfrecords_tools.common.spreadsheets import parse_parquet
from tfrecords_tools.images.boxes import WHOLE_IMAGE_CROP, PixelBox
from tfrecords_tools.images.decoding import prepare_image, reencode_image
from tfrecords_tools.images.keys import make_image_key, make_legacy_key
from tfrecords_tools.images.signatures import MISSING_THUMBNAIL, make_signatures
from tfrecords_tools.records import examples
from tfrecords_tools.records.fetching import RecordLocations

RECORDS_FORMAT_VERSION = 1
RECORDS_MANIFEST_FILE = "manifest.json"
NO_BOX: PixelBox = (0, 0, 0, 0)
COLUMN_PREFIX = "column/"
"""Marks the source table's other columns among a set's items."""
KEY_PREFIX = "key/"
"""Marks each crop source's image keys. They are stored only where they do not follow from `digest`."""
MAX_THUMBNAIL_BACKFILL_COUNT, THUMBNAIL_BATCH_SIZE = 100_000, 256

EncodedImage = tuple[bytes, PixelBox]
"""A JPEG or PNG, and the box to crop from it."""
ReadWindow = tuple[np.ndarray, Sequence[str]]
"""Some rows, and the crop source of each."""


class ImageSet(Protocol):
    """What training and embedding need of records, or of any other image set."""

    items: pd.DataFrame
    """One row per image, with `id` and `label` at least."""
    fingerprint: str

    def read_images(self, rows: np.ndarray, crops: Sequence[str]) -> Iterator[EncodedImage]: ...

    def stream_windows(self, windows: Iterable[ReadWindow]) -> Iterator[Iterator[EncodedImage]]:
        """`read_images` for each window. It may prefetch."""

    def load_signatures(self) -> np.ndarray:
        """Each image's digest and thumbnail."""


def get_extra_columns(items: pd.DataFrame) -> dict[str, list[str]]:
    """The source table's other columns, such as a species or an encounter."""
    names = [name for name in items if name.startswith(COLUMN_PREFIX)]
    return {name.removeprefix(COLUMN_PREFIX): items[name].fillna("").tolist() for name in names}


@dataclass(kw_only=True)
class RecordsManifest(Manifest):
    """`manifest.json`. Its field names are stored."""

    format_version: int = RECORDS_FORMAT_VERSION
    fingerprint: str
    count: int
    max_side: int | None
    features: dict[str, Any]
    """The names of the features: `image`, and under `boxes` that of each crop source."""
    box_counts: dict[str, int]
    index: dict[str, str]
    """The `file` name and the `sha256` of the Parquet index."""
    shards: list[dict[str, Any]]
    """Each shard's `file`, `count`, `bytes` and `sha256`."""
    skipped: list[str]
    labels: list[str]


@dataclass(repr=False)
class Records(PathLikeResult):
    path: str
    manifest: RecordsManifest
    items: pd.DataFrame
    fingerprint: str
    computed_boxes: dict[str, np.ndarray] = field(default_factory=dict)
    """By crop source, (N, 4) pixel boxes that the shards do not store."""

    @classmethod
    def open(cls, path: storage.PathLike) -> "Records":
        manifest = RecordsManifest.from_dict(
            read_manifest(path, RECORDS_MANIFEST_FILE, "records", RECORDS_FORMAT_VERSION)
        )
        index = storage.join_path(path, manifest.index["file"])
        parquet = storage.read_bytes(index) if storage.exists(index) else b""
        if storage.compute_digest(parquet) != manifest.index["sha256"]:
            raise InputError(f"{index} is missing or altered. Run `records` again.")
        records = cls(storage.to_absolute_path(path), manifest, parse_parquet(parquet), manifest.fingerprint)
        records._check_shard_sizes()
        return records

    def __len__(self) -> int:
        return len(self.items)

    def __repr__(self) -> str:
        classes = len(self.manifest.labels)
        lines = [
            f"{self.path}: {len(self):,} images, {f'{classes:,} classes' if classes else 'unlabelled'}, "
            f"{len(self.manifest.shards):,} shards"
        ]
        lines += [
            f"  {name}: {len(self) - count:,} images have no box and are used whole"
            for name, count in self.manifest.box_counts.items()
        ]
        if self.manifest.skipped:
            lines.append(f"  {len(self.manifest.skipped):,} unusable images skipped")
        return "\n".join(lines)

    @property
    def skipped(self) -> list[str]:
        return self.manifest.skipped

    def get_box_counts(self) -> dict[str, int]:
        computed_counts = {name: int(boxes.any(axis=1).sum()) for name, boxes in self.computed_boxes.items()}
        return self.manifest.box_counts | computed_counts

    def check_crop(self, name: str) -> None:
        if name != WHOLE_IMAGE_CROP and name not in self.get_box_counts():
            error = make_unknown_name_error("crop source", name, [WHOLE_IMAGE_CROP, *self.manifest.box_counts])
            raise InputError(f"{self.path}: {error}")

    def read_images(self, rows: np.ndarray, crops: Sequence[str]) -> Iterator[EncodedImage]:
        """Each row's image under its crop source, or whole where it has no such box."""
        return self._decode_records(rows, crops, self._locations.fetch_records(rows))

    def stream_windows(self, windows: Iterable[ReadWindow]) -> Iterator[Iterator[EncodedImage]]:
        if not storage.is_remote(self._locations.paths[0]):
            return itertools.starmap(self.read_images, windows)
        windows, ahead = itertools.tee(windows)
        fetched = self._locations.prefetch_windows(rows for rows, _ in ahead)
        return (self._decode_records(*window, records) for records, window in zip(fetched, windows, strict=True))

    def _decode_records(
        self, rows: np.ndarray, crops: Sequence[str], records: Iterator[bytes]
    ) -> Iterator[EncodedImage]:
        crcs = self.items["crc"].to_numpy()[rows]
        is_flawed = self.items["flawed"].to_numpy()[rows] if "flawed" in self.items else np.zeros(len(rows), bool)
        for row, record, crc, crop, needs_mending in zip(rows, records, crcs, crops, is_flawed, strict=True):
            if examples.compute_masked_crc(record) != crc:
                path, image = self._locations.paths[self._locations.shard_indices[row]], self.items["id"].iloc[row]
                raise InputError(f"{path} is damaged at image {image!r}. Run `records` again.")
            image, box = self._select_crop(examples.decode_example(record), crop)
            if crop in self.computed_boxes:
                box = tuple(self.computed_boxes[crop][row].tolist())
            yield reencode_image(image) if needs_mending else image, box

    def load_signatures(self) -> np.ndarray:
        if "sketch" not in self.items or self.items["sketch"].isna().any():
            self.items["sketch"] = self._compute_missing_thumbnails()
        return make_signatures(self.items["digest"].tolist(), self.items["sketch"].tolist())

    def get_keys(self, crop: str) -> list[str]:
        """Returns each image's key under the crop source `crop`."""
        names = ["digest", f"box/{crop}", KEY_PREFIX + crop, KEY_PREFIX + WHOLE_IMAGE_CROP]
        table = self.items.reindex(columns=names, fill_value="").astype(object).fillna("")
        return [
            box_key or whole_key or (make_legacy_key(digest) if has_box else make_image_key(digest))
            for digest, has_box, box_key, whole_key in table.to_numpy().tolist()
        ]

    def _compute_missing_thumbnails(self) -> list[bytes]:
        """For an index that holds no thumbnails."""
        if len(self) > MAX_THUMBNAIL_BACKFILL_COUNT:
            logger.warning(
                f"{self.path} cannot tell near-identical frames apart. For that, build the records in a new directory."
            )
            return [MISSING_THUMBNAIL] * len(self)
        thumbnails = []
        with track_progress("thumbnails", len(self)) as advance:
            for start in range(0, len(self), THUMBNAIL_BATCH_SIZE):
                rows = np.arange(start, min(start + THUMBNAIL_BATCH_SIZE, len(self)))
                thumbnails += [
                    prepare_image(image).thumbnail
                    for image, _ in self.read_images(rows, [WHOLE_IMAGE_CROP] * len(rows))
                ]
                advance(len(rows))
        return thumbnails

    def _select_crop(self, features: dict[str, Sequence[Any]], crop: str) -> EncodedImage:
        if features.get(f"crop/{crop}"):
            return features[f"crop/{crop}"][0], NO_BOX
        names = self.manifest.features
        box = features.get(names["boxes"].get(crop, ""), ())
        return features[names["image"]][0], (box[0], box[1], box[2], box[3]) if is_valid_box(box) else NO_BOX

    @functools.cached_property
    def _locations(self) -> RecordLocations:
        files = [shard["file"] for shard in self.manifest.shards]
        paths = [file if storage.is_remote(file) else storage.join_path(self.path, file) for file in files]
        shards, offsets, lengths = (self.items[name].to_numpy() for name in ("shard", "offset", "length"))
        return RecordLocations(paths, shards, offsets, offsets + lengths)

    def _check_shard_sizes(self) -> None:
        paths = self._locations.paths
        faults = [
            f"{path}: " + ("missing" if actual_size is None else f"{actual_size:,} bytes, not {shard['bytes']:,}")
            for path, actual_size, shard in zip(paths, storage.get_file_sizes(paths), self.manifest.shards, strict=True)
            if actual_size != shard["bytes"]
        ]
        if faults:
            raise InputError(f"Damaged shards. Run `records` again:{format_list(faults)}")


def is_valid_box(values: Sequence[int]) -> bool:
    return len(values) == 4 and values[0] != -1 and values[2] > values[0] and values[3] > values[1]


def commit_records(
    out: str,
    items: pd.DataFrame,
    shards: list[dict[str, Any]],
    features: dict[str, Any],
    max_side: int | None = None,
    skipped: Sequence[str] = (),
) -> Records:
    """Writes the index and the manifest, then removes what only earlier builds used."""
    _report_duplicates(items)
    # Made from the content alone, so that a run resumes on records rebuilt elsewhere.
    table_columns = set(items.filter(like=COLUMN_PREFIX)) - {COLUMN_PREFIX + name for name in EXIF_COLUMNS}
    content = items[["id", "label", "digest", "crc", *sorted(table_columns)]]
    hashes = pd.util.hash_pandas_object(content, index=False).to_numpy()
    fingerprint = storage.compute_fingerprint(storage.compute_digest(hashes.tobytes()), features, list(skipped))
    parquet = items.to_parquet(index=False)
    index = {"file": f"index-{storage.compute_digest(parquet)[:16]}.parquet", "sha256": storage.compute_digest(parquet)}
    storage.write_bytes(storage.join_path(out, index["file"]), parquet)
    manifest = RecordsManifest(
        fingerprint=fingerprint,
        count=len(items),
        max_side=max_side,
        features=features,
        box_counts={name: int(items[f"box/{name}"].sum()) for name in features["boxes"]},
        index=index,
        shards=shards,
        skipped=list(skipped),
        labels=sorted(filter(is_individual, items["label"].unique())),
    )
    storage.write_json(storage.join_path(out, RECORDS_MANIFEST_FILE), manifest.to_dict())
    current = {index["file"], *(shard["file"] for shard in shards)}
    for name in storage.list_directory(out):
        match = re.fullmatch(r"(shard-\d{5}-\w{16}\.tfrecord|index-\w{16}\.parquet)(\.json)?", name)
        if match and match[1] not in current:
            storage.remove_file(storage.join_path(out, name))
    return Records(out, manifest, items.reset_index(drop=True), fingerprint)


def _report_duplicates(items: pd.DataFrame) -> None:
    duplicates = items[items["digest"].duplicated(keep=False)]
    if duplicates.empty:
        return
    named = duplicates["id"] + (" (" + duplicates["label"] + ")").where(duplicates["label"] != "", "")
    groups = named.groupby(duplicates["digest"]).agg(" = ".join)
    has_label_conflict = duplicates.groupby("digest")["label"].nunique() > 1
    if not has_label_conflict.all():
        logger.warning(
            f"Identical images, which count as one encounter:{format_list(groups[~has_label_conflict].tolist())}"
        )
    if has_label_conflict.any():
        logger.warning(f"Identical images under different labels:{format_list(groups[has_label_conflict].tolist())}")
