"""TFRecords that another tool wrote are indexed in place, not copied."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pandas as pd
from google.protobuf.message import DecodeError

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError, format_list, make_unknown_name_error
from tfrecords_tools.common.matching import match_names
from tfrecords_tools.common.messages import logger
from tfrecords_tools.common.outputs import lock_output_directory
from tfrecords_tools.common.progress import track_progress
from tfrecords_tools.images.decoding import PNG_SIGNATURE, is_well_formed, prepare_image
from tfrecords_tools.images.signatures import compute_image_digest
from tfrecords_tools.records import examples
from tfrecords_tools.records.reader import COLUMN_PREFIX, RECORDS_MANIFEST_FILE, Records, commit_records, is_valid_box
from tfrecords_tools.sources.label_tables import LabelTable

DEFAULT_FEATURE_NAMES = {
    "image": ("image", "image/encoded"),
    "id": ("image_name", "image/id", "id"),
    "label": ("target", "image/class/label", "label"),
}


def is_tfrecords(source: storage.PathLike) -> bool:
    name = storage.get_base_name(storage.to_absolute_path(source))
    return "*" in name or (".tfrec" in name and not storage.is_directory(source))


def index_tfrecords(
    pattern: str, out: storage.PathLike, features: Mapping[str, str] | None = None, labels: LabelTable | None = None
) -> Records:
    """`features` names the `image`, `id` and `label` features where they are not in `DEFAULT_FEATURE_NAMES`.

    `labels` replaces the records' own, which are often codes, and brings the table's other columns.
    """
    paths = storage.expand_glob(pattern)
    if not paths:
        raise InputError(f"{pattern}: no such files.")
    names = _resolve_feature_names(paths[0], features or {})
    if labels:
        names["label_table"] = storage.compute_fingerprint(labels.ids, labels.labels, labels.extra_columns)
    out = storage.to_absolute_path(out)
    with lock_output_directory(out, "records", paths) as check_owner:
        shards = [
            {"file": path, "bytes": storage.get_file_size(path), "version": storage.get_file_signature(path)}
            for path in paths
        ]
        if storage.exists(storage.join_path(out, RECORDS_MANIFEST_FILE)):
            previous_manifest = storage.read_json(storage.join_path(out, RECORDS_MANIFEST_FILE))
            if (previous_manifest["shards"], previous_manifest["features"]) == (shards, names):
                return Records.open(out)
        tables = []
        with ThreadPoolExecutor() as pool, track_progress("indexing", len(paths)) as advance:
            for number, table in enumerate(pool.map(lambda path: _index_shard(path, names), paths)):
                tables.append(table.assign(shard=number))
                advance(1)
        items = pd.concat([table for table in tables if len(table)], ignore_index=True)
        invalid_ids = items["id"][
            items["id"].duplicated() | (items["id"].str.strip() != items["id"]) | (items["id"] == "")
        ]
        if len(invalid_ids):
            raise InputError(
                f"{pattern}: ids that repeat, are empty, or start or end with a space:"
                f"{format_list(invalid_ids.tolist())}"
            )
        if labels:
            items = _apply_label_table(items, labels)
        elif items["label"].str.fullmatch(r"\d*").all() and items["label"].any():
            logger.warning(
                f"{pattern}: the labels are numbers. If they are codes for names, pass the names' table as --labels."
            )
        check_owner()
        return commit_records(out, items.assign(position=items.index), shards, names)


def _apply_label_table(items: pd.DataFrame, table: LabelTable) -> pd.DataFrame:
    rows_by_id = {id_: row for row, id_ in enumerate(table.ids)}
    matched = {id_: rows_by_id[name] for name, id_ in match_names(table.ids, items["id"], table.path).items()}
    rows = [matched.get(id_, -1) for id_ in items["id"]]
    if max(rows) < 0:
        raise InputError(
            f"{table.path} has no row for any record. Its ids look like {table.ids[0]!r}, "
            f"and the records' like {items['id'][0]!r}."
        )
    if missing := rows.count(-1):
        logger.warning(f"{missing:,} of {len(rows):,} records are not in {table.path}, and have no label.")
    columns = {"label": table.labels, **{COLUMN_PREFIX + name: cells for name, cells in table.extra_columns.items()}}
    return items.assign(**{name: [cells[row] if row >= 0 else "" for row in rows] for name, cells in columns.items()})


def _read_examples(path: str) -> Any:
    with storage.open_for_reading(path) as file:
        try:
            for serialized, offset, crc in examples.read_records(file):
                yield examples.decode_example(serialized), offset, len(serialized), crc
        except (EOFError, DecodeError) as error:
            raise InputError(f"{path} is damaged, compressed or not a TFRecord file: {error}.") from None


def _resolve_feature_names(path: str, given: Mapping[str, str]) -> dict[str, Any]:
    first = next(_read_examples(path), None)
    if first is None:
        raise InputError(f"{path} holds no records.")
    present: dict[str, Sequence[Any]] = first[0]
    for role, name in given.items():
        if role not in DEFAULT_FEATURE_NAMES:
            raise make_unknown_name_error("feature role", role, DEFAULT_FEATURE_NAMES)
        if name not in present:
            raise InputError(f"{path}: {make_unknown_name_error('feature', name, present)}")
    names: dict[str, Any] = {
        role: given.get(role) or next((name for name in default_names if name in present), None)
        for role, default_names in DEFAULT_FEATURE_NAMES.items()
    }
    if names["image"] is None:
        raise InputError(f"{path}: which of {', '.join(present)} is the image? Pass --features image=NAME.")
    boxes = [name for name, values in present.items() if "box" in name and len(values) == 4]
    return {**names, "boxes": {name.removeprefix("box/").removesuffix("_box"): name for name in sorted(boxes)}}


def _index_shard(path: str, names: dict[str, Any]) -> pd.DataFrame:
    rows = []
    for number, (features, offset, length, crc) in enumerate(_read_examples(path)):
        missing = [names[role] for role in DEFAULT_FEATURE_NAMES if names[role] and not features.get(names[role])]
        if missing:
            raise InputError(f"{path}, record {number + 1}: no {missing[0]!r} feature.")
        image = features[names["image"]][0]
        if not isinstance(image, bytes) or not image.startswith((b"\xff\xd8\xff", PNG_SIGNATURE)):
            raise InputError(f"{path}, record {number + 1}: {names['image']!r} is neither JPEG nor PNG.")
        id_ = _decode_text(features[names["id"]][0]) if names["id"] else f"{storage.get_base_name(path)}:{number}"
        try:
            thumbnail = prepare_image(image).thumbnail
        except InputError as error:
            raise InputError(f"{path}, record {number + 1} ({id_}): {error}.") from None
        rows.append(
            {
                "id": id_,
                "label": _decode_label(features[names["label"]][0]) if names["label"] else "",
                "digest": compute_image_digest(image),
                "sketch": thumbnail,
                "flawed": not is_well_formed(image),
                "offset": offset,
                "length": length,
                "crc": crc,
                **{f"box/{name}": is_valid_box(features.get(key, ())) for name, key in names["boxes"].items()},
            }
        )
    return pd.DataFrame(rows)


def _decode_label(value: bytes | int) -> str:
    """Test sets carry a negative code in place of a label."""
    return "" if isinstance(value, int) and value < 0 else _decode_text(value).strip()


def _decode_text(value: bytes | int) -> str:
    """A table could hold neither bytes that are not UTF-8 nor NUL, so they are spelt out."""
    return value.replace(b"\0", rb"\x00").decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
