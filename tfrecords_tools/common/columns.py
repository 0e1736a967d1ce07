"""What other tools call their columns. Each tuple is in order of preference.

Letter case, spaces, hyphens and underscores do not matter, so `event_id` also stands for `eventID`.
"""

import functools
import re
from collections.abc import Collection, Iterable

EXIF_TIME_COLUMN, EXIF_LATITUDE_COLUMN, EXIF_LONGITUDE_COLUMN = EXIF_COLUMNS = (
    "exif_time",
    "exif_latitude",
    "exif_longitude",
)

# fmt: off
ID_COLUMNS = (
    "id", "image", "image_id", "image_name", "filename", "file", "path", "image_path", "file_path", "photo",
    "image_file", "image_filename", "photo_file", "img", "img_path", "media_asset", "encounter.media_asset0",
)
PATH_COLUMNS = ("path", "image_path", "file_path", "img_path", "full_path", "relative_path")
"""Those that hold a file's name with its directories."""
FILE_NAME_COLUMNS = ("filename", "file", "image", "photo", "image_file", "image_filename", "photo_file", "img")
DIRECTORY_COLUMNS = (
    "relative_path", "directory", "dir", "folder", "subfolder", "subdirectory", "folder_name", "folder_path",
    "image_dir", "image_folder", *PATH_COLUMNS,
)
"""Those that hold only the directories, where the file's name has a column of its own."""
LABEL_COLUMNS = (
    "label", "landmark_id", "individual_id", "identity", "individual", "animal_id", "target", "class", "class_id",
    "marked_individual.individual_id", "encounter.individual_id", "marked_individual.name0.value",
)
ENCOUNTER_COLUMNS = (
    "encounter", "encounter_id", "sequence", "sequence_id", "seq_id", "sighting", "sighting_id", "burst",
    "burst_id", "event_id", "encounter_uuid", "enc_id", "trigger_id", "video_id", "visit_id", "occurrence_id",
    "encounter.catalog_number", "encounter.occurrence_id", "occurrence.occurrence_id",
)
DATE_COLUMNS = (
    "date", "datetime", "timestamp", "event_date", "capture_date", "date_time_original", "date_captured",
    "event_start", EXIF_TIME_COLUMN,
)
SITE_COLUMNS = (
    "site", "site_id", "site_name", "location", "location_id", "location_name", "locality", "station",
    "encounter.location_id",
)
LATITUDE_COLUMNS = ("latitude", "lat", "decimal_latitude", "encounter.decimal_latitude", EXIF_LATITUDE_COLUMN)
LONGITUDE_COLUMNS = (
    "longitude", "lon", "long", "lng", "decimal_longitude", "encounter.decimal_longitude", EXIF_LONGITUDE_COLUMN,
)

BOX_CELL_COLUMNS = ("bbox", "box", "bboxes", "boxes", "bounding_box")
"""Those that hold all four numbers."""
BOX_COLUMN_PREFIXES = ("bbox_", "box_", "")
BOX_CORNER_COLUMNS = (
    ("xmin", "ymin", "xmax", "ymax"), ("x1", "y1", "x2", "y2"), ("x0", "y0", "x1", "y1"),
    ("left", "top", "right", "bottom"), ("xtl", "ytl", "xbr", "ybr"),
)
BOX_CENTRE_COLUMNS = (
    ("cx", "cy"), ("xc", "yc"), ("x_center", "y_center"), ("center_x", "center_y"), ("x_centre", "y_centre"),
    ("centre_x", "centre_y"),
)
BOX_SIZE_COLUMNS = (("w", "h"), ("width", "height"))
LABEL_STUDIO_SIZE_COLUMNS = ("original_width", "original_height")
IMAGE_SIZE_COLUMNS = (
    LABEL_STUDIO_SIZE_COLUMNS, ("image_width", "image_height"), ("img_width", "img_height"), ("img_w", "img_h"),
    ("width", "height"),
)
ROTATION_RADIANS_COLUMNS = ("theta", "bbox_theta", "rotation_radians")
ROTATION_DEGREES_COLUMNS = ("rotation", "bbox_rotation", "rotation_degrees", "bbox_angle", "box_angle")
CONFIDENCE_COLUMNS = ("confidence", "conf", "score")
CATEGORY_COLUMNS = ("category", "category_name", "class_name", "name", "category_id", "class", "cls")
COCO_COLUMNS = ("identity", "image_id", "file_name", "category_id")
"""Beside one of these, `bbox` is as COCO and WildlifeDatasets write it."""
# fmt: on


def normalize_column_name(heading: str) -> str:
    """The name under which a column is stored."""
    return re.sub(r"[\s_-]+", "_", heading.strip().lower())


def make_column_key(heading: str) -> str:
    """Equal for all spellings of a name."""
    return normalize_column_name(heading).replace("_", "")


def strip_column_number(name: str) -> str:
    """The key that `photo_1` and `photo_2` share."""
    return make_column_key(name).rstrip("0123456789")


def find_columns(present: Collection[str], candidates: Iterable[str]) -> list[str]:
    """Those of the `present` names that spell one of `candidates`, in the order of `candidates`."""
    return list(_find_columns(tuple(present), tuple(candidates)))


def find_column(present: Collection[str], candidates: Iterable[str]) -> str | None:
    return next(iter(find_columns(present, candidates)), None)


@functools.lru_cache(maxsize=1024)  # A gallery asks once per image.
def _find_columns(present: tuple[str, ...], candidates: tuple[str, ...]) -> tuple[str, ...]:
    names_by_key: dict[str, list[str]] = {}
    for name in sorted(present, key=lambda name: name not in candidates):
        names_by_key.setdefault(make_column_key(name), []).append(name)
    keys = dict.fromkeys(map(make_column_key, candidates))
    return tuple(name for key in keys for name in names_by_key.get(key, ()))
