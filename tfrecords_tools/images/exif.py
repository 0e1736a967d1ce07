"""When and where an image was taken, from its EXIF data."""

from datetime import datetime
from typing import Any

from PIL import ExifTags, Image

from tfrecords_tools.common.columns import EXIF_LATITUDE_COLUMN, EXIF_LONGITUDE_COLUMN, EXIF_TIME_COLUMN

TIME_LENGTH, MIN_YEAR = len("2000:01:01 00:00:00"), 1000


def read_exif_columns(image: Image.Image) -> dict[str, str]:
    """Returns the `EXIF_COLUMNS` that the image states. Coordinates are in decimal degrees."""
    exif = image.getexif()
    return _read_time(exif.get_ifd(ExifTags.IFD.Exif)) | _read_position(exif.get_ifd(ExifTags.IFD.GPSInfo))


def _read_time(tags: dict[int, Any]) -> dict[str, str]:
    try:
        time = datetime.strptime(tags[ExifTags.Base.DateTimeOriginal][:TIME_LENGTH], "%Y:%m:%d %H:%M:%S")
    except (KeyError, TypeError, ValueError):  # A camera whose clock is unset writes zeros or spaces.
        return {}
    return {EXIF_TIME_COLUMN: time.isoformat(" ")} if time.year >= MIN_YEAR else {}


def _read_position(tags: dict[int, Any]) -> dict[str, str]:
    gps = ExifTags.GPS
    try:
        latitude = _to_degrees(tags[gps.GPSLatitude]) * {"N": 1, "S": -1}[tags[gps.GPSLatitudeRef][:1].upper()]
        longitude = _to_degrees(tags[gps.GPSLongitude]) * {"E": 1, "W": -1}[tags[gps.GPSLongitudeRef][:1].upper()]
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError):
        return {}
    # A camera without a satellite fix writes zeros, or 0/0, which is NaN.
    is_valid = abs(latitude) <= 90 and abs(longitude) <= 180 and (latitude, longitude) != (0, 0)
    return {EXIF_LATITUDE_COLUMN: f"{latitude:.6f}", EXIF_LONGITUDE_COLUMN: f"{longitude:.6f}"} if is_valid else {}


def _to_degrees(value: Any) -> float:
    degrees, minutes, seconds = map(float, value)
    return degrees + minutes / 60 + seconds / 3600
