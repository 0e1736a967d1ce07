"""Writing one shard: the unit of work on this machine's threads and on Beam's workers."""

import itertools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.parallel import get_core_count
from tfrecords_tools.images.boxes import WHOLE_IMAGE_CROP
from tfrecords_tools.images.decoding import PreparedImage, prepare_image
from tfrecords_tools.images.keys import make_image_key
from tfrecords_tools.images.signatures import compute_image_digest
from tfrecords_tools.records import examples
from tfrecords_tools.sources.items import SourceItem

LOAD_BATCH_SIZE, REMOTE_READER_COUNT, TASKS_PER_CORE = 256, 32, 16


@dataclass
class ShardJob:
    path: str
    """Named after everything that decides its content, so a finished shard is found again."""
    items: list[SourceItem]
    max_side: int | None

    @property
    def metadata_path(self) -> str:
        return f"{self.path}.json"


class LoadedImage(NamedTuple):
    prepared_image: PreparedImage
    digest: str
    keys: dict[str, str]
    """The image key under each crop source that has a box, and under `WHOLE_IMAGE_CROP`."""


def load_image(item: SourceItem, max_side: int | None) -> LoadedImage:
    """Reads and checks an item's file. If the item has an `identity`, the file's digest must match it."""
    try:
        content = storage.read_bytes(item.path)
    except (FileNotFoundError, NotADirectoryError):
        raise InputError("no such file") from None
    except (PermissionError, IsADirectoryError) as error:
        raise InputError(f"cannot be read ({error.strerror})") from None
    file_digest = compute_image_digest(content)
    if item.identity and file_digest != item.identity.file_digest:
        raise InputError(f"its content has changed: the digest is {file_digest}, not {item.identity.file_digest}")
    prepared_image = prepare_image(content, item.boxes, max_side)
    if item.identity:
        return LoadedImage(prepared_image, item.identity.digest, {WHOLE_IMAGE_CROP: item.identity.key})
    keys = {name: make_image_key(file_digest, box) for name, box in prepared_image.source_boxes.items()}
    digest = compute_item_digest(item, content) if item.has_shared_file else file_digest
    return LoadedImage(prepared_image, digest, {WHOLE_IMAGE_CROP: make_image_key(file_digest), **keys})


def compute_item_digest(item: SourceItem, content: bytes) -> str:
    """Two animals in one image are not copies of each other."""
    return compute_image_digest(
        content + storage.compute_fingerprint(item.boxes).encode() if item.has_shared_file else content
    )


def load_images(items: list[SourceItem], max_side: int | None) -> list[LoadedImage | InputError]:
    """`load_image` on all cores (Pillow releases the GIL), with each failure at its item's index."""

    def load_or_return_error(item: SourceItem) -> LoadedImage | InputError:
        try:
            return load_image(item, max_side)
        except InputError as error:
            return error

    is_remote = storage.is_remote(items[0].path)
    # Dispatching a small image to a thread costs as much as validating it, so local images are batched.
    group_size = 1 if is_remote else max(1, len(items) // (TASKS_PER_CORE * get_core_count()))
    with ThreadPoolExecutor(get_core_count() + REMOTE_READER_COUNT * is_remote) as pool:
        groups = (items[start : start + group_size] for start in range(0, len(items), group_size))
        return list(
            itertools.chain.from_iterable(pool.map(lambda group: list(map(load_or_return_error, group)), groups))
        )


def write_shard(job: ShardJob, advance: Callable[[int], None] = lambda _: None) -> None:
    """Writes the readable images, then a metadata file that lists them and the unreadable ones."""
    entries: list[list[Any]] = []
    problems: dict[str, str] = {}
    thumbnails: list[str] = []
    exif: list[dict[str, str]] = []
    keys: list[dict[str, str]] = []
    sources = compute_source_fingerprint(job.items)
    with storage.write_atomically(job.path) as temporary_path:
        with open(temporary_path, "wb") as file:
            for start in range(0, len(job.items), LOAD_BATCH_SIZE):
                items = job.items[start : start + LOAD_BATCH_SIZE]
                for item, result in zip(items, load_images(items, job.max_side), strict=True):
                    if isinstance(result, InputError):
                        problems[item.id] = str(result)
                        continue
                    prepared_image = result.prepared_image
                    location = examples.write_record(file, _serialize_example(item, prepared_image))
                    entries.append([item.id, result.digest, *location, [*prepared_image.boxes, *prepared_image.crops]])
                    thumbnails.append(prepared_image.thumbnail.hex())
                    exif.append(prepared_image.exif)
                    keys.append(result.keys if item.boxes or item.identity else {})
                advance(len(items))
        shard_metadata: dict[str, Any] = {
            "bytes": os.path.getsize(temporary_path),
            "sha256": storage.compute_file_checksum(temporary_path),
        }
    shard_metadata |= {"version": storage.get_file_version(job.path), "sources": sources, "problems": problems}
    shard_metadata |= {"entries": entries, "sketches": thumbnails, "exif": exif, "keys": keys}
    storage.write_json(job.metadata_path, shard_metadata)


def compute_source_fingerprint(items: list[SourceItem]) -> str:
    """Returns a fingerprint that changes if any item's file is modified or replaced."""
    file_signatures = [
        item.file_version if storage.is_remote(item.path) else storage.get_file_signature(item.path) for item in items
    ]
    return storage.compute_fingerprint(file_signatures)


def is_shard_up_to_date(job: ShardJob) -> bool:
    """Whether the shard exists unmodified and matches the current content of its source files."""
    if not storage.exists(job.metadata_path) or not storage.exists(job.path):
        return False
    shard_metadata = storage.read_json(job.metadata_path)
    is_unmodified = storage.get_file_version(job.path) == shard_metadata["version"]
    if not is_unmodified and not storage.verify_checksum(job.path, shard_metadata["sha256"]):
        return False
    # A failure may have been transient, such as a lack of memory or of access.
    failed = [item for item in job.items if item.id in shard_metadata["problems"]]
    if failed and not all(isinstance(result, InputError) for result in load_images(failed, job.max_side)):
        return False
    return _has_same_sources(job, shard_metadata)


def _has_same_sources(job: ShardJob, shard_metadata: dict[str, Any]) -> bool:
    """Local files can share names, sizes and times with others, so any that were not the ones stored are read."""
    sources = compute_source_fingerprint(job.items)
    if shard_metadata.get("sources") == sources or storage.is_remote(job.items[0].path):
        return True
    items = {item.id: item for item in job.items}
    if any(
        compute_item_digest(items[id_], storage.read_bytes(items[id_].path)) != digest
        for id_, digest, *_ in shard_metadata["entries"]
        if not items[id_].identity  # An identity is part of the shard's name.
    ):
        return False
    storage.write_json(job.metadata_path, {**shard_metadata, "sources": sources})
    return True


def _serialize_example(item: SourceItem, prepared_image: PreparedImage) -> bytes:
    return examples.encode_example(
        {
            "id": item.id.encode(),
            "label": item.label.encode(),
            "image": prepared_image.content,
            **{f"box/{name}": box for name, box in prepared_image.boxes.items()},
            **{f"crop/{name}": crop for name, crop in prepared_image.crops.items()},
        }
    )
