"""Writes a source as shuffled shards, then an index, then the manifest that commits them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd

from tfrecords_tools.common import storage
from tfrecords_tools.common.columns import EXIF_TIME_COLUMN
from tfrecords_tools.common.errors import InputError, format_list
from tfrecords_tools.common.messages import logger
from tfrecords_tools.common.names import compute_stable_hash
from tfrecords_tools.common.outputs import lock_output_directory
from tfrecords_tools.common.progress import track_progress
from tfrecords_tools.common.tables import write_table
from tfrecords_tools.records.contact_sheet import write_contact_sheet
from tfrecords_tools.records.reader import COLUMN_PREFIX, KEY_PREFIX, RECORDS_FORMAT_VERSION, Records, commit_records
from tfrecords_tools.records.shards import ShardJob, is_shard_up_to_date, write_shard
from tfrecords_tools.sources.items import ImageSource, SourceItem

IMAGES_PER_SHARD = 2048
BAD_IMAGES_FILE = "bad-images.csv"


def write_shards_locally(jobs: Sequence[ShardJob]) -> None:
    with track_progress("records", sum(len(job.items) for job in jobs)) as advance:
        for job in jobs:
            write_shard(job, advance)


def build_records(
    source: ImageSource,
    out: storage.PathLike,
    max_side: int | None = None,
    skip_bad: bool = False,
    write_shards: Callable[[Sequence[ShardJob]], None] = write_shards_locally,
) -> Records:
    """Shards that an earlier attempt finished are kept."""
    if max_side is not None and max_side < 8:
        raise InputError(f"--max-side must be at least 8 pixels, not {max_side}.")
    out = storage.to_absolute_path(out)
    with lock_output_directory(out, "records", source.input_paths) as check_owner:
        jobs = _plan_shards(source.items, out, max_side)
        unfinished = [job for job in jobs if not is_shard_up_to_date(job)]
        if unfinished:
            write_shards(unfinished)
        shards, tables, problems = [], [], {}
        for shard_index, job in enumerate(jobs):
            shard_metadata = storage.read_json(job.metadata_path)
            problems.update(shard_metadata["problems"])
            tables.append(_build_shard_index(shard_metadata, shard_index, source.box_names))
            name, count = storage.get_base_name(job.path), len(shard_metadata["entries"])
            shards.append(
                {"file": name, "count": count, "bytes": shard_metadata["bytes"], "sha256": shard_metadata["sha256"]}
            )
        skipped = _report_image_errors(source, problems, out, skip_bad)
        source_table = pd.DataFrame(
            {
                "id": [item.id for item in source.items],
                "label": [item.label for item in source.items],
                "position": range(len(source.items)),
                **{f"column/{name}": cells for name, cells in source.columns.items()},
            }
        )
        items = pd.concat([table for table in tables if len(table)]).drop(
            columns=source_table.columns[1:], errors="ignore"
        )
        items = items.merge(source_table, on="id")
        check_owner()
        boxes = {name: f"box/{name}" for name in source.box_names}
        records = commit_records(out, items, shards, {"image": "image", "boxes": boxes}, max_side, skipped)
        for name in source.box_names:
            logger.info(f"Look at {write_contact_sheet(records, name)} to check the {name} boxes.")
        return records


def _plan_shards(items: list[SourceItem], out: str, max_side: int | None) -> list[ShardJob]:
    """An id's hash determines its shard and position, so fixing one image rewrites one shard."""
    bits = max(0, math.ceil(math.log2(len(items) / IMAGES_PER_SHARD)))
    groups: dict[int, list[SourceItem]] = {}
    for item in sorted(items, key=lambda item: compute_stable_hash(item.id)):
        groups.setdefault(compute_stable_hash(item.id) >> (63 - bits), []).append(item)
    jobs = []
    for shard_index, group in groups.items():
        content = [
            (item.id, item.label, storage.get_base_name(item.path), item.identity or item.file_version, item.boxes)
            for item in group
        ]
        name = (
            f"shard-{shard_index:05d}-{storage.compute_fingerprint(RECORDS_FORMAT_VERSION, max_side, content)}.tfrecord"
        )
        jobs.append(ShardJob(storage.join_path(out, name), group, max_side))
    return jobs


def _build_shard_index(shard_metadata: dict[str, Any], shard: int, box_names: list[str]) -> pd.DataFrame:
    table = pd.DataFrame(shard_metadata["entries"], columns=["id", "digest", "offset", "length", "crc", "boxes"])
    if "sketches" in shard_metadata:
        table["sketch"] = list(map(bytes.fromhex, shard_metadata["sketches"]))
    if any(shard_metadata.get("times", ())):
        table[COLUMN_PREFIX + EXIF_TIME_COLUMN] = shard_metadata["times"]  # Written by format version 2.
    for prefix, rows in ((COLUMN_PREFIX, shard_metadata.get("exif", [])), (KEY_PREFIX, shard_metadata.get("keys", []))):
        for name in dict.fromkeys(name for row in rows for name in row):
            table[prefix + name] = [row.get(name, "") for row in rows]
    has_box = {f"box/{name}": [name in row_box_names for row_box_names in table["boxes"]] for name in box_names}
    return table.drop(columns="boxes").assign(shard=shard, **has_box)


def format_image_errors(source: ImageSource, problems: dict[str, str]) -> str:
    lines = [
        f"{item.path}{f' (row {item.row})' if item.row else ''}: {problems[item.id]}"
        for item in source.items
        if item.id in problems
    ]
    return f"{source.name}: {len(lines):,} of {len(source.items):,} images cannot be used:{format_list(lines, 100)}"


def _report_image_errors(source: ImageSource, problems: dict[str, str], out: str, skip_bad: bool) -> list[str]:
    report = storage.join_path(out, BAD_IMAGES_FILE)
    if not problems:
        storage.remove_file(report)
        return []
    failed_items = [item for item in source.items if item.id in problems]
    ids = [item.id for item in failed_items]
    write_table(report, {"path": (item.path for item in failed_items), "cause": (problems[id_] for id_ in ids)})
    message = f"{format_image_errors(source, problems)}\nAll are listed in {report}."
    if not skip_bad or len(failed_items) == len(source.items):
        raise InputError(f"{message} Fix them or pass --skip-bad; finished shards are kept.")
    logger.warning(f"{message} They are skipped.")
    return ids
