"""Keeping the confident boxes of animals, and not those of the people and vehicles beside them."""

from tfrecords_tools.common.errors import InputError
from tfrecords_tools.images.boxes import BoxFile, Detection

NON_ANIMAL_CATEGORIES = frozenset(
    {
        "person",
        "people",
        "human",
        "diver",
        "vehicle",
        "car",
        "truck",
        "bus",
        "boat",
        "bicycle",
        "motorcycle",
        "motorbike",
        "train",
        "airplane",
        "aeroplane",
        "empty",
    }
)
ALL_CATEGORIES = "all"


def drop_unconfident_detections(file: BoxFile, min_confidence: float | None) -> int:
    """`min_confidence` replaces the file's own threshold. Returns how many detections were dropped."""
    if min_confidence is not None:
        if not any(detection.confidence for detection in file.detections):
            raise InputError(f"--box-confidence does not apply to {file.path}, which has no confidences.")
        file.min_confidence = min_confidence
    total_count = len(file.detections)
    if file.min_confidence is not None:
        file.detections = [detection for detection in file.detections if detection.confidence >= file.min_confidence]
    return total_count - len(file.detections)


def filter_detections(file: BoxFile, box_category: str | None) -> list[Detection]:
    """`box_category` lists those to keep, with commas between."""
    present = {detection.category.casefold() for detection in file.detections}
    listed = ", ".join(sorted(present)[:10])
    if box_category == ALL_CATEGORIES or present <= {""}:
        return file.detections
    if box_category:
        selected_categories = {name.strip().casefold() for name in box_category.split(",")}
    elif len(present) > 1 and all(name.isdigit() for name in present):
        raise InputError(
            f"{file.path}: its categories are only numbers ({listed}), and some may be people or vehicles. "
            f"Pass those to keep as --box-category, or --box-category {ALL_CATEGORIES}."
        )
    else:
        selected_categories = present - NON_ANIMAL_CATEGORIES
    if not selected_categories & present:
        raise InputError(f"{file.path} has only the categories {listed}. Pass those to crop to as --box-category.")
    return [detection for detection in file.detections if detection.category.casefold() in selected_categories]
