"""YOLO's directory: one text file per image, one line per box: class, centre x, centre y, width, height."""

import posixpath

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.images.boxes import CXCYWH_FORMAT, BoxFile, Detection, parse_box_coordinates

CLASS_NAME_FILES = ("classes.txt", "obj.names")


def read_yolo(directory: str, files: list[str]) -> BoxFile:
    categories, detections = _read_categories(directory), []
    files = [file for file in files if posixpath.basename(file) not in CLASS_NAME_FILES]
    for file in files:
        for row, line in enumerate(_read_lines(storage.join_path(directory, file)), start=1):
            if words := line.split():
                try:
                    if len(words) > 6 and not _has_keypoints(words):
                        raise ValueError(
                            f"{len(words)} values are an outline, or keypoints without visibility flags. "
                            "Export the boxes alone"
                        )
                    numbers, confidence = parse_box_coordinates(words[1:5]), float(words[5]) if len(words) == 6 else 0.0
                except ValueError as error:
                    raise InputError(f"{storage.join_path(directory, file)}, row {row}: {error}.") from None
                detections.append(
                    Detection(file[: -len(".txt")], numbers, confidence, categories.get(words[0], words[0]))
                )
    return BoxFile(directory, detections, (CXCYWH_FORMAT,), image_names=[file[: -len(".txt")] for file in files])


def _has_keypoints(words: list[str]) -> bool:
    """Pose labels follow the box with x, y and a visibility flag for each keypoint."""
    values = words[5:]
    return len(values) % 3 == 0 and {float(flag) for flag in values[2::3]} <= {0, 1, 2}


def _read_categories(directory: str) -> dict[str, str]:
    paths = (
        storage.join_path(search_directory, name)
        for search_directory in (directory, storage.get_parent_directory(directory))
        for name in CLASS_NAME_FILES
    )
    path = next(filter(storage.exists, paths), None)
    return {str(number): name.strip() for number, name in enumerate(_read_lines(path))} if path else {}


def _read_lines(path: str) -> list[str]:
    return storage.read_bytes(path).decode("utf-8-sig", errors="replace").splitlines()
