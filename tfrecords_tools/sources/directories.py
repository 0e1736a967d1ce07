"""A directory of images: which files are images, and which level of its subdirectories names the individual."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError, format_list
from tfrecords_tools.common.labels import normalize_label_spellings
from tfrecords_tools.common.messages import logger
from tfrecords_tools.common.names import UNSUPPORTED_IMAGE_EXTENSIONS, is_image_name, normalize_file_name
from tfrecords_tools.common.outputs import OUTPUT_MARKER_FILE, get_output_kind
from tfrecords_tools.sources.items import ImageSource, SourceItem

SYSTEM_DIRECTORY_PATTERN = re.compile(
    r"\..*|__macosx|@eadir|@recycle|@recently-snapshot|#recycle|#snapshot|\$recycle\.bin|recycler|lost\+found"
    r"|system volume information|_?thumbnails|_thumbs|@__thumb|.*\.lrdata",
    re.IGNORECASE,
)
_GLDV2_PATH_PATTERN = re.compile(r"(.)/(.)/(.)/(\1\2\3[^/]*)\.\w+")
_DATE_PATTERN = r"(19|20)\d\d[-_. ]?(0[1-9]|1[0-2])[-_. ]?[0-3]\d([-_ T].*)?|\d\d?[-_.]\d\d?[-_.](19|20)\d\d"
_ENCOUNTER_PATTERN = re.compile(
    rf"{_DATE_PATTERN}|(encounter|enc|sighting|sequence|seq|visit|session|burst|day|trip)[-_ ]?\d+", re.IGNORECASE
)
_NON_LABEL_PATTERN = re.compile(r"(19[5-9]|20\d)\d([-_](\d\d){1,2})?|left|right|front|back", re.IGNORECASE)
_SPLIT_PATTERN = re.compile(
    r"((bounding_box|gt|images?|imgs?)[-_ ])?"
    r"(train(ing|val)?|val|valid|validation|test(ing)?|query|queries|gallery|index|database|bbox)"
    r"([-_ ]?(set|data|images?|all))?",
    re.IGNORECASE,
)


@dataclass
class DirectoryScan:
    images: dict[str, str] = field(default_factory=dict)
    """Each one's path below the root, and its version if the listing gave one."""
    unsupported_images: list[str] = field(default_factory=list)
    system_directories: list[str] = field(default_factory=list)


def scan_image_directory(root: str) -> DirectoryScan:
    scan, pending_directories = DirectoryScan(), [""]
    while pending_directories:
        relative_path = pending_directories.pop()
        entries = storage.list_directory(storage.join_path(root, relative_path))
        if relative_path and OUTPUT_MARKER_FILE in entries:  # An output directory of this package.
            continue
        for name, version in entries.items():
            path = posixpath.join(relative_path, name)
            if version is None:
                (scan.system_directories if SYSTEM_DIRECTORY_PATTERN.fullmatch(name) else pending_directories).append(
                    path
                )
            elif is_image_name(name) and not name.startswith("."):
                scan.images[path] = version
            elif name.lower().endswith(UNSUPPORTED_IMAGE_EXTENSIONS) and not name.startswith("."):
                scan.unsupported_images.append(path)
    return scan


def read_image_directory(directory: str, label_level: Sequence[int] | None = None) -> ImageSource:
    """`label_level` lists the levels of subdirectories, from 1, that make the label. Level 0 stands for none."""
    if get_output_kind(directory) == "embeddings":
        raise InputError(f"{directory} holds embeddings or a gallery, not image files. `records` extracts its images.")
    scan = scan_image_directory(directory)
    _report_skipped_paths(directory, scan)
    names = sorted(scan.images)
    if not names:
        raise InputError(f"{directory}: no images here.")
    for name in names:
        if name != name.encode(errors="replace").decode():
            raise InputError(f"{directory}: the file name {name!r} is not UTF-8 text. Rename it.")
    gldv2 = [_GLDV2_PATH_PATTERN.fullmatch(name) for name in names]
    columns: dict[str, list[str]]
    if all(gldv2) and len(ids := [match[4] for match in gldv2 if match]) == len(set(ids)):
        labels, columns = [""] * len(names), {}
    else:
        ids, (labels, columns) = names, _derive_labels_and_columns(directory, names, label_level)
    paths = [storage.join_path(directory, name) for name in names]
    versions = [scan.images[name] or storage.get_file_version(path) for name, path in zip(names, paths, strict=True)]
    return ImageSource(directory, list(map(SourceItem, ids, labels, paths, versions)), columns)


def _derive_labels_and_columns(
    directory: str, names: list[str], label_levels: Sequence[int] | None
) -> tuple[list[str], dict[str, list[str]]]:
    paths = [name.split("/")[:-1] for name in names]
    levels = {
        level: [path[level - 1].strip() if level <= len(path) else "" for path in paths]
        for level in range(1, max(map(len, paths)) + 1)
    }
    encounter_levels = [level for level, cells in levels.items() if _are_all_matching(_ENCOUNTER_PATTERN, cells)]
    if label_levels is None:
        label_levels = _infer_label_levels(
            directory, {level: cells for level, cells in levels.items() if level not in encounter_levels}, len(levels)
        )
    if invalid_levels := [level for level in label_levels if level and level not in levels]:
        raise InputError(
            f"{directory} has {len(levels)} levels of subdirectories, so --label-level cannot be {invalid_levels[0]}."
        )
    parts = [levels[level] for level in label_levels if level]
    labels = ["/".join(filter(None, cells)) for cells in zip(*parts, strict=True)] if parts else [""] * len(names)
    columns = {f"folder{level}": cells for level, cells in levels.items() if level not in label_levels}
    if date_levels := [level for level in encounter_levels if level not in label_levels]:
        columns["encounter"] = ["/".join(path) if len(path) >= date_levels[0] else "" for path in paths]
    if columns:
        source = (
            f"The labels are the directories at level {','.join(map(str, label_levels))}"
            if parts
            else "There are no labels"
        )
        logger.info(f"{directory}: {source}. The other levels are the columns {', '.join(columns)}.")
    return normalize_label_spellings(labels), columns


def _infer_label_levels(directory: str, levels: dict[int, list[str]], depth: int) -> list[int]:
    split_levels = [level for level, cells in levels.items() if _are_mostly_splits(cells)]
    if depth == 1 and split_levels:
        logger.warning(
            f"{directory}: the directories {', '.join(sorted(set(levels[1]) - {''})[:5])} are splits, not individuals, "
            "so the images have no labels. List the labels in a table, or pass --label-level 1."
        )
    levels = {level: cells for level, cells in levels.items() if level not in split_levels}
    if depth <= 1:
        return list(levels)
    plausible = {level: cells for level, cells in levels.items() if not _are_all_matching(_NON_LABEL_PATTERN, cells)}
    varying = [level for level, cells in plausible.items() if len(set(cells)) > 1] or list(plausible)
    if len(varying) > 1:
        examples = [f"level {level}: {', '.join(sorted(set(levels[level]) - {''})[:3])}" for level in varying]
        raise InputError(
            f"{directory}: which level of subdirectories names the individual? Pass --label-level with its number, "
            f"with several, such as 1,2, or with 0 for none:{format_list(examples)}"
        )
    return varying


def _are_mostly_splits(cells: list[str]) -> bool:
    """One class among several may be called `train`."""
    names = set(cells) - {""}
    return 2 * sum(bool(_SPLIT_PATTERN.fullmatch(name)) for name in names) > len(names)


def _are_all_matching(pattern: re.Pattern[str], cells: list[str]) -> bool:
    return all(pattern.fullmatch(cell) for cell in set(cells) - {""})


def _report_skipped_paths(directory: str, scan: DirectoryScan) -> None:
    if scan.unsupported_images:
        supported_stems = {normalize_file_name(posixpath.splitext(name)[0]) for name in scan.images}
        unpaired_paths = sorted(
            name
            for name in scan.unsupported_images
            if normalize_file_name(posixpath.splitext(name)[0]) not in supported_stems
        )
        if unpaired_paths:
            logger.warning(
                f"{directory}: {len(unpaired_paths):,} RAW or other unreadable images have no JPEG counterpart, "
                f"and are left out:{format_list(unpaired_paths)}"
            )
    if visible := [path for path in scan.system_directories if not posixpath.basename(path).startswith(".")]:
        logger.warning(
            f"{directory}: {len(visible):,} directories of thumbnails or deleted files are left out:"
            f"{format_list(sorted(visible), 3)}"
        )
