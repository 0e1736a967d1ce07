"""The inputs of an embedding job: images, or the joined embeddings that a fusion run takes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError, make_unknown_name_error
from tfrecords_tools.common.messages import logger
from tfrecords_tools.images.boxes import SUBJECT_CROP
from tfrecords_tools.records.reader import WHOLE_IMAGE_CROP, EncodedImage, Records
from tfrecords_tools.sources.file_dataset import ImageFileDataset
from tpu_training.data.joining import JoinedEmbeddings
from tpu_training.data.loader import BatchLoader, VectorLoader
from tpu_training.formats.items import Items, build_items
from tpu_training.formats.manifests import EmbeddingsManifest
from tpu_training.formats.run import StoredRun, match_training_digests
from tpu_training.inference.embedder import Embedder
from tpu_training.inference.subjects import add_subject_boxes


@dataclass
class EmbeddingSource:
    loader_rows: np.ndarray
    """For each row of the output, its row in the loader."""
    make_loader: Callable[[], BatchLoader]
    make_items: Callable[[], Items]
    """Called last, as files that are read in place give their digests on the way."""
    fingerprint_inputs: object
    """What decides the vectors, besides the model."""
    manifest: EmbeddingsManifest
    """What the manifest says of them."""
    read_images: Callable[[np.ndarray], Iterator[EncodedImage]] | None = None
    """By loader row. None for a fusion run."""


def _resolve_crop(embedder: Embedder, images: Records | ImageFileDataset, crop: str | None) -> str:
    """Unless given: the run's own, or the only boxes that were passed for this."""
    counts, crop_name = images.get_box_counts(), crop or embedder.image_config.main_crop
    if (
        not crop
        and crop_name == WHOLE_IMAGE_CROP
        and counts
        and (isinstance(images, ImageFileDataset) or not embedder.run)
    ):
        if len(counts) > 1:
            raise InputError(
                f"{images.path} has {' and '.join(counts)} boxes. Pick one, or {WHOLE_IMAGE_CROP}, with --crop."
            )
        (crop_name,) = counts
    if crop_name != WHOLE_IMAGE_CROP and crop_name not in counts:
        raise InputError(
            f"{images.path}: {make_unknown_name_error('crop source', crop_name, [WHOLE_IMAGE_CROP, *counts])} "
            f"Pass those --boxes, or --crop {WHOLE_IMAGE_CROP}."
        )
    if crop_name != WHOLE_IMAGE_CROP and (unboxed := len(images.items) - counts[crop_name]):
        logger.warning(f"{unboxed:,} of {len(images.items):,} images have no {crop_name} box, and are used whole.")
    return crop_name


def make_image_source(embedder: Embedder, images: Records | ImageFileDataset, crop: str | None) -> EmbeddingSource:
    if (crop or embedder.image_config.main_crop) == SUBJECT_CROP:
        images = add_subject_boxes(images)
    crop_name = _resolve_crop(embedder, images, crop)
    positions = np.argsort(images.items["position"].to_numpy())

    def make_items() -> Items:
        items = build_items(images, crop_name).select_items(positions)
        run = embedder.run
        if run is None or items.signatures is None:
            return items
        return _mark_training_splits(
            items, run, items.signatures["digest"], images.fingerprint == run.manifest.data.records
        )

    preprocessing = embedder.image_preprocessing
    manifest = EmbeddingsManifest(skipped=images.skipped, source=storage.to_absolute_path(images.path), crop=crop_name)
    key: list[object] = [
        images.fingerprint,
        storage.compute_digest(positions.tobytes()),
        crop_name,
        preprocessing.image_size,
    ]
    key += (
        []
        if (preprocessing.fit, preprocessing.scales) == ("squeeze", (1.0,))
        else [preprocessing.fit, preprocessing.scales]
    )
    return EmbeddingSource(
        positions,
        lambda: embedder.make_loader(images, crop_name),
        make_items,
        key,
        manifest,
        lambda rows: images.read_images(rows, [crop_name] * len(rows)),
    )


def make_fusion_source(run: StoredRun, sources: list[storage.PathLike]) -> EmbeddingSource:
    joined, data = JoinedEmbeddings(sources), run.manifest.data
    models = data.models or []
    same_models = len(joined.models) == len(models) and all(
        a == b for a, b in zip(joined.models, models, strict=True) if a and b
    )
    if joined.widths != data.widths or not same_models:
        raise InputError(
            f"{run.path} needs embeddings from the models that it was trained on, in their order: "
            f"{', '.join(data.paths or ())}."
        )

    def make_items() -> Items:
        return _mark_training_splits(
            joined.items, run, joined.compute_digests(), joined.fingerprint == data.fingerprint
        )

    return EmbeddingSource(
        np.arange(len(joined.items)), lambda: VectorLoader(joined), make_items, joined.content_key, joined.manifest
    )


def _mark_training_splits(items: Items, run: StoredRun, digests: np.ndarray, is_training_set: bool) -> Items:
    """Adds which images the run trained on, and which it held out, to what earlier models did."""
    training_digests = run.load_training_digests()
    if training_digests is None and is_training_set:
        training_digests = run.derive_training_digests(items.ids, digests)
    if training_digests is None:
        logger.warning(f"{run.path} does not know its training images without its training data, so none are marked.")
        return items
    held_out, trained = match_training_digests(training_digests, digests)
    items.trained = items.trained | trained
    items.held_out = (items.held_out | held_out) & ~items.trained
    return items
