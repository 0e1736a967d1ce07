"""Where a table says its images are: in one column, in a directory's and a file's, or several to a row."""

import re

from tfrecords_tools.common.columns import (
    DIRECTORY_COLUMNS,
    ENCOUNTER_COLUMNS,
    FILE_NAME_COLUMNS,
    PATH_COLUMNS,
    find_columns,
    strip_column_number,
)
from tfrecords_tools.common.messages import logger
from tfrecords_tools.common.names import IMAGE_EXTENSIONS, is_image_name, split_path
from tfrecords_tools.common.tables import Table

_LIST_SEPARATOR_PATTERN = re.compile(rf"({'|'.join(map(re.escape, IMAGE_EXTENSIONS))})\s*[,;|\n]\s*", re.IGNORECASE)


def locate_images(table: Table, id_column: str, label_column: str | None = None) -> tuple[list[str], list[str]]:
    """Returns each row's file, with any directories, and the columns that those are from."""
    others = [name for name in table.columns if name != label_column]
    paths = find_columns(others, PATH_COLUMNS)
    full_paths = [name for name in paths if any(map(is_image_name, table.columns[name]))]
    names = [name for name in find_columns(others, FILE_NAME_COLUMNS) if name != id_column]
    if is_image_name(table.columns[id_column][0]):
        paths = full_paths  # Any other holds directories.
    file_column = [*full_paths, *names, *paths, id_column][0]
    files = table.get_nonempty_column(file_column)
    directory_columns = [
        name for name in find_columns(others, DIRECTORY_COLUMNS) if name not in (file_column, id_column)
    ]
    if not directory_columns or file_column in full_paths or any("/" in file or "\\" in file for file in files):
        return files, [file_column]
    directories = (directory.replace("\\", "/").rstrip("/") for directory in table.columns[directory_columns[0]])
    joined = [f"{directory}/{file}" if directory else file for directory, file in zip(directories, files, strict=True)]
    return joined, [directory_columns[0], file_column]


def make_path_ids(paths: list[str]) -> list[str]:
    return ["/".join(split_path(path)) for path in paths]


def find_multiple_image_columns(table: Table, names: tuple[str, ...]) -> list[str]:
    """The columns that give a row several images, if any. They differ from one of `names` at most by a number."""
    for stem in dict.fromkeys(map(strip_column_number, names)):
        series = [name for name in table.columns if strip_column_number(name) == stem]
        columns = sorted(
            (name for name in series if _has_only_images(table.columns[name])), key=lambda name: (len(name), name)
        )
        if len(columns) > 1 or any(_LIST_SEPARATOR_PATTERN.search("\0".join(table.columns[name])) for name in columns):
            return columns
    return []


def expand_image_columns(table: Table, columns: list[str]) -> Table:
    """Gives each image in `columns` a row of its own, under the first of them. A cell may list several."""
    row_cells = zip(*(table.columns[name] for name in columns), strict=True)
    images = [[name for cell in cells for name in _split_image_list(cell)] or [""] for cells in row_cells]
    expanded = table.select_rows([position for position, names in enumerate(images) for _ in names])
    expanded.columns = {name: cells for name, cells in expanded.columns.items() if name not in columns[1:]}
    expanded.columns[columns[0]] = [name for names in images for name in names]
    encounter_column = table.find_column(ENCOUNTER_COLUMNS) or ENCOUNTER_COLUMNS[0]
    encounters = zip(table.columns.get(encounter_column, [""] * len(table)), images, strict=True)
    expanded.columns[encounter_column] = [encounter or names[0] for encounter, names in encounters for _ in names]
    logger.info(f"{table.path}: {len(expanded):,} images in {len(table):,} rows, from {', '.join(columns)}.")
    return expanded


def _split_image_list(cell: str) -> list[str]:
    return list(filter(None, _LIST_SEPARATOR_PATTERN.sub("\\1\0", cell).split("\0")))


def _has_only_images(cells: list[str]) -> bool:
    return any(cells) and all(is_image_name(cell.rstrip(",;|")) for cell in cells if cell)
