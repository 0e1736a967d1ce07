"""Dispatches a box source to the reader for its type."""

import posixpath
from collections.abc import Iterator

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.tables import MAX_TABLE_BYTES, TableSource, get_source_name, is_data_frame
from tfrecords_tools.images.boxes import BoxFile
from tfrecords_tools.sources.boxes.coco import read_coco
from tfrecords_tools.sources.boxes.megadetector import read_megadetector
from tfrecords_tools.sources.boxes.table import read_box_table
from tfrecords_tools.sources.boxes.xml_files import read_xml_boxes
from tfrecords_tools.sources.boxes.yolo import read_yolo

FORMATS_NOTE = "Export the boxes as COCO, MegaDetector, YOLO, Pascal VOC, CVAT for images, or a table."


def read_box_file(source: TableSource, is_label_table: bool = False) -> BoxFile:
    path = get_source_name(source)
    if not is_data_frame(source) and storage.is_directory(path):
        return _read_box_directory(path)
    if path.lower().endswith(".json") and storage.exists(path):
        return _read_json_boxes(path)
    if path.lower().endswith(".xml") and storage.exists(path):
        return read_xml_boxes(storage.get_parent_directory(path), [storage.get_base_name(path)])
    return read_box_table(source, is_label_table)


def _read_json_boxes(path: str) -> BoxFile:
    if storage.get_file_size(path) > MAX_TABLE_BYTES:
        raise InputError(f"{path}: larger than the {MAX_TABLE_BYTES // 2**30} GiB limit for boxes.")
    content = storage.read_json(path)
    if not isinstance(content, dict) or "images" not in content:
        raise InputError(
            f"{path}: neither COCO's JSON nor MegaDetector's, which both list the `images`. {FORMATS_NOTE}"
        )
    kind, read = ("COCO", read_coco) if "annotations" in content else ("MegaDetector", read_megadetector)
    try:
        return read(path, content)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{path}: not as {kind} writes it: {cause}.") from None


def _read_box_directory(directory: str) -> BoxFile:
    files = sorted(_list_files_recursively(directory, ""))
    if in_xml := [file for file in files if file.lower().endswith(".xml")]:
        return read_xml_boxes(directory, in_xml)
    if in_text := [file for file in files if file.lower().endswith(".txt")]:
        return read_yolo(directory, in_text)
    raise InputError(f"{directory} holds neither YOLO's .txt files nor Pascal VOC's .xml files. {FORMATS_NOTE}")


def _list_files_recursively(directory: str, relative_path: str) -> Iterator[str]:
    for name, version in storage.list_directory(storage.join_path(directory, relative_path)).items():
        if not name.startswith("."):
            yield from (
                _list_files_recursively(directory, posixpath.join(relative_path, name))
                if version is None
                else [posixpath.join(relative_path, name)]
            )
