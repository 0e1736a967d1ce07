"""MegaDetector's JSON: `bbox` is left, top, width and height, in fractions."""

from typing import Any

from tfrecords_tools.images.boxes import XYWH_FORMAT, BoxFile, Detection, parse_box_coordinates

DEFAULT_CATEGORIES = {"1": "animal", "2": "person", "3": "vehicle"}
DEFAULT_MIN_CONFIDENCE, VERSION_4_MIN_CONFIDENCE = 0.1, 0.8
"""For a file that states no threshold. It also lists low-confidence detections, which are mostly false positives."""


def read_megadetector(path: str, content: dict[str, Any]) -> BoxFile:
    names = content.get("detection_categories") or DEFAULT_CATEGORIES
    detections = [
        Detection(
            str(image["file"]),
            parse_box_coordinates(each["bbox"]),
            float(each["conf"]),
            str(names[str(each["category"])]),
        )
        for image in content["images"]
        for each in image.get("detections") or ()  # An image that it failed on has none.
    ]
    image_names = [str(image["file"]) for image in content["images"]]
    min_confidence = _read_min_confidence(content.get("info") or {})
    return BoxFile(path, detections, (XYWH_FORMAT,), image_names=image_names, min_confidence=min_confidence)


def _read_min_confidence(info: dict[str, Any]) -> float:
    default = VERSION_4_MIN_CONFIDENCE if "v4" in str(info.get("detector", "")).lower() else DEFAULT_MIN_CONFIDENCE
    return float((info.get("detector_metadata") or {}).get("typical_detection_threshold") or default)
