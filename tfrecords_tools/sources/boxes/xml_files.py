"""Corners in pixels, in XML: Pascal VOC's file per image, or CVAT's one file for all."""

import posixpath
from xml.etree import ElementTree

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.images.boxes import (
    XYXY_FORMAT,
    BoxFile,
    Detection,
    parse_box_coordinates,
    parse_rotation,
    parse_stated_size,
)

VOC_EDGE_TAGS, CVAT_EDGE_ATTRIBUTES = ("xmin", "ymin", "xmax", "ymax"), ("xtl", "ytl", "xbr", "ybr")


def read_xml_boxes(directory: str, files: list[str]) -> BoxFile:
    detections_by_image: dict[str, list[Detection]] = {}
    for file in files:
        path = storage.join_path(directory, file)
        try:
            root = ElementTree.fromstring(storage.read_bytes(path))
            if root.tag == "annotation":  # The file's own name, as its `filename` goes stale when images are renamed.
                name = posixpath.splitext(file)[0]
                detections_by_image[name] = _read_voc_image(name, root)
            elif root.tag == "annotations" and root.find("track") is None:
                detections_by_image |= {image.attrib["name"]: _read_cvat_image(image) for image in root.iter("image")}
            else:
                raise ValueError("it holds video tracks" if root.tag == "annotations" else f"its root is <{root.tag}>")
        except (ElementTree.ParseError, ValueError, TypeError, LookupError) as error:
            raise InputError(f"{path}: not Pascal VOC's XML, nor CVAT's for images ({error}).") from None
    detections = [detection for each in detections_by_image.values() for detection in each]
    return BoxFile(directory, detections, (XYXY_FORMAT,), image_names=list(detections_by_image))


def _read_voc_image(name: str, root: ElementTree.Element) -> list[Detection]:
    return [
        Detection(
            name,
            parse_box_coordinates([each.findtext(f"bndbox/{edge}") for edge in VOC_EDGE_TAGS]),
            category=each.findtext("name", "").strip(),
            stated_size=parse_stated_size(*(root.findtext(f"size/{side}", "").strip() for side in ("width", "height"))),
            rotation_radians=parse_rotation(degrees=each.findtext("attributes/attribute[name='rotation']/value")),
        )
        for each in root.findall("object")
    ]


def _read_cvat_image(image: ElementTree.Element) -> list[Detection]:
    return [
        Detection(
            image.attrib["name"],
            parse_box_coordinates([box.get(edge) for edge in CVAT_EDGE_ATTRIBUTES]),
            category=box.get("label", ""),
            stated_size=parse_stated_size(image.get("width"), image.get("height")),
            rotation_radians=parse_rotation(degrees=box.get("rotation")),
        )
        for box in image.findall("box")
    ]
