"""The crop source `subject`: a box around each image's foreground."""

from dataclasses import replace

import numpy as np

from tfrecords_tools.common.progress import track_progress
from tfrecords_tools.images.boxes import SUBJECT_CROP, WHOLE_IMAGE_CROP, Box, to_pixel_box
from tfrecords_tools.records.reader import NO_BOX, Records
from tfrecords_tools.sources.file_dataset import ImageFileDataset
from tfrecords_tools.sources.items import ImageSource
from tpu_training.data.pixels import crop_and_resize, read_region
from tpu_training.engines import cache, host
from tpu_training.inference.embedder import Embedder
from tpu_training.inference.foreground import find_subject_box

SUBJECT_BACKBONE, SUBJECT_IMAGE_SIZE = "dinov2-s", 224
"""Always pretrained, so that an image has the same box in training and with every later model."""


def _open_subject_embedder() -> Embedder:
    return replace(Embedder.open(SUBJECT_BACKBONE, SUBJECT_IMAGE_SIZE), has_local_features=True)


class SubjectFinder:
    """For one image at a time, with the model loaded once."""

    def __init__(self) -> None:
        self._embedder = _open_subject_embedder()
        self._runner = self._embedder.make_runner(1)

    def find_box(self, content: bytes) -> Box | None:
        pixels = crop_and_resize(content, NO_BOX, self._embedder.image_preprocessing)
        _, (patch_map,) = self._embedder.split_outputs(self._runner.predict_single(pixels)[None])
        return find_subject_box(patch_map.cosines)


def add_subject_boxes_to_source(source: ImageSource, skip_bad: bool = False) -> None:
    """Boxes that the user passed under that name stay. An image without one subject gets no box."""
    if SUBJECT_CROP in source.box_names:
        return
    images = ImageFileDataset(replace(source), skip_bad)
    for item, box in zip(images.source.items, _find_subject_boxes(images).tolist(), strict=True):
        if any(box):
            item.boxes = {**(item.boxes or {}), SUBJECT_CROP: tuple(box)}
    source.box_names = [*source.box_names, SUBJECT_CROP]


def add_subject_boxes_to_records(records: Records) -> Records:
    """Returns a copy that has the boxes in memory, unless the records store their own."""
    if SUBJECT_CROP in records.get_box_counts():
        return records
    return replace(records, computed_boxes={SUBJECT_CROP: _find_subject_boxes(records).astype(int)})


def add_subject_boxes(images: Records | ImageFileDataset) -> Records | ImageFileDataset:
    if isinstance(images, Records):
        return add_subject_boxes_to_records(images)
    add_subject_boxes_to_source(images.source)
    with_boxes = ImageFileDataset(images.source)
    with_boxes.skipped = images.skipped
    return with_boxes


def _find_subject_boxes(images: Records | ImageFileDataset) -> np.ndarray:
    """(N, 4) boxes, or zeros: in pixels of the stored image for records, and as fractions for files."""
    embedder, rows = _open_subject_embedder(), np.arange(len(images.items))

    def compute_boxes() -> bytes:
        boxes: list[tuple[float, ...]] = []
        with track_progress("finding subjects", len(rows)) as advance:
            for batch in embedder.make_runner(len(rows)).iter_output_batches(embedder.make_loader(images), rows):
                for patch_map in embedder.split_outputs(batch)[1]:
                    box = find_subject_box(patch_map.cosines)
                    if box and isinstance(images, Records):
                        (image,) = images.read_images(rows[len(boxes), None], [WHOLE_IMAGE_CROP])
                        box = to_pixel_box(box, *read_region(*image)[2:])
                    boxes.append(box or NO_BOX)
                advance(len(batch))
        return np.array(boxes, np.float64).tobytes()

    # Hosts run the network together, so none may skip it for what its own cache holds.
    key = SUBJECT_CROP, embedder.model_fingerprint, images.fingerprint
    content = compute_boxes() if host.count_hosts() > 1 else cache.get_or_compute(key, compute_boxes)
    return np.frombuffer(content).reshape(-1, 4)
