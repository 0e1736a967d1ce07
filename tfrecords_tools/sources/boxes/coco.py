"""COCO's JSON: `bbox` is left, top, width and height, in pixels. COCO Camera Traps' `bbox_relative` is in fractions."""

from typing import Any

from tfrecords_tools.images.boxes import (
    XYWH_FORMAT,
    BoxFile,
    Detection,
    parse_box_coordinates,
    parse_rotation,
    parse_stated_size,
)


def read_coco(path: str, content: dict[str, Any]) -> BoxFile:
    files = {image["id"]: str(image["file_name"]) for image in content["images"]}
    sizes = {image["id"]: parse_stated_size(image.get("width"), image.get("height")) for image in content["images"]}
    names = {category["id"]: str(category["name"]) for category in content.get("categories", ())}
    detections = [
        Detection(
            files[each["image_id"]],
            parse_box_coordinates(box),
            float(each.get("score", 0)),
            names.get(each.get("category_id"), str(each.get("category_id", ""))),
            id=str(each.get("id", "")),
            stated_size=sizes[each["image_id"]],
            rotation_radians=_read_rotation(each),
        )
        for each in content["annotations"]
        if (box := each.get("bbox") or each.get("bbox_relative")) and not each.get("iscrowd")
    ]
    return BoxFile(path, detections, (XYWH_FORMAT,), image_names=list(files.values()))


def _read_rotation(annotation: dict[str, Any]) -> float:
    """Wildbook writes `theta`, and CVAT an attribute."""
    attributes = annotation.get("attributes")
    return parse_rotation(annotation.get("theta"), attributes.get("rotation") if isinstance(attributes, dict) else 0)
