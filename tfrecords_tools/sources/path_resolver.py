"""Resolves a table's file names to paths, listing directories lazily."""

import functools
from typing import NamedTuple

from tfrecords_tools.common import storage
from tfrecords_tools.common.matching import find_best_path_match
from tfrecords_tools.common.names import get_normalized_stem, normalize_file_name, split_path
from tfrecords_tools.sources.directories import scan_image_directory

GLDV2_DIRECTORY_DEPTH = 3


class _DirectoryListing(NamedTuple):
    directory: str
    files: dict[str, list[str]]
    """File names by normalized stem."""
    subdirectories: dict[str, list[str]]
    """Directory names by normalized name."""
    versions: dict[str, str | None]


class PathResolver:
    def __init__(self, root: str, table_path: str) -> None:
        self.root, self.table_path = root, table_path
        self._get_listing = functools.cache(self._list_directory)

    def resolve_path(self, name: str, row: int) -> tuple[str, str]:
        """The file's path and version. A missing file's version is empty."""
        *directories, file = split_path(name)
        error_context, key = f"{self.table_path}, row {row}", get_normalized_stem(file)
        is_absolute = name.startswith("/") or "://" in name or name[1:2] == ":"
        if is_absolute and (version := storage.get_file_version(name)):
            return name, version
        search_paths = [tuple(directories)] if directories else [(), tuple(file[:GLDV2_DIRECTORY_DEPTH])]
        # Leading directories that do not exist under the root belong to the machine that made the table.
        while directories and self._get_listing((directories[0],)) is None:
            directories = directories[1:]
            search_paths.append(tuple(directories))
        for search_path in search_paths:
            listing = self._get_listing(search_path)
            if listing and (names := listing.files.get(key)):
                file_name = (
                    names[0] if len(names) == 1 else names[find_best_path_match(file, names, error_context) or 0]
                )
                path = storage.join_path(listing.directory, file_name)
                return path, listing.versions[file_name] or storage.get_file_version(path)
        nested_paths = self._paths_by_stem.get(key, [])
        if (match_index := find_best_path_match(name, nested_paths, error_context)) is not None:
            path = storage.join_path(self.root, nested_paths[match_index])
            return path, storage.get_file_version(path)
        return storage.join_path(self.root, name), ""

    def _list_directory(self, directories: tuple[str, ...]) -> _DirectoryListing | None:
        directory = self.root
        if directories:
            parent = self._get_listing(directories[:-1])
            names = parent.subdirectories.get(normalize_file_name(directories[-1])) if parent else None
            if not parent or not names:
                return None
            directory = storage.join_path(
                parent.directory, names[find_best_path_match(directories[-1], names, self.table_path) or 0]
            )
        listing = _DirectoryListing(directory, {}, {}, storage.list_directory(directory))
        for name, version in listing.versions.items():
            if version is None:
                listing.subdirectories.setdefault(normalize_file_name(name), []).append(name)
            else:
                listing.files.setdefault(get_normalized_stem(name), []).append(name)
        return listing

    @functools.cached_property
    def _paths_by_stem(self) -> dict[str, list[str]]:
        """For a table that leaves out some of the directories."""
        files: dict[str, list[str]] = {}
        for name in scan_image_directory(self.root).images:
            files.setdefault(get_normalized_stem(split_path(name)[-1]), []).append(name)
        return files
