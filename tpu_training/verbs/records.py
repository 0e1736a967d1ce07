"""The `records` verb."""

import functools
import tempfile
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tfrecords_tools.common import storage
from tfrecords_tools.common.arguments import check_argument_types
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.messages import logger
from tfrecords_tools.common.tables import TableSource, get_source_name, is_data_frame
from tfrecords_tools.images.boxes import SUBJECT_CROP
from tfrecords_tools.records.beam import write_shards_on_beam
from tfrecords_tools.records.reader import Records
from tfrecords_tools.records.writer import build_records, write_shards_locally
from tfrecords_tools.sources import tfds
from tfrecords_tools.sources.external_tfrecords import index_tfrecords, is_tfrecords
from tfrecords_tools.sources.items import ImageSource
from tfrecords_tools.sources.label_tables import read_label_table
from tfrecords_tools.sources.options import SourceOptions, reject_inapplicable_options
from tfrecords_tools.sources.reading import read_source
from tpu_training.engines import host
from tpu_training.formats.embeddings import EMBEDDINGS_MANIFEST_FILE, Embeddings, is_gallery
from tpu_training.gallery.image_resolver import ImageResolver

if TYPE_CHECKING:
    from tpu_training.reports.pages import Html


class DisplayableRecords(Records):
    def show(self, count: int = 8, **settings: Any) -> "Html":
        """In a notebook: an augmented batch under these training settings, with a row for each crop source."""
        from tpu_training.reports.grids import render_training_batch

        return render_training_batch(self, count, settings)

    def _repr_html_(self) -> str:
        from tpu_training.reports.pages import render_macro

        return str(render_macro("with_text", text=repr(self), body=self.show()))


@check_argument_types
def records(
    source: TableSource,
    out: storage.PathLike,
    images: storage.PathLike | None = None,
    boxes: Mapping[str, TableSource] | None = None,
    max_side: int | None = None,
    skip_bad: bool = False,
    *,
    features: Mapping[str, str] | None = None,
    beam: Sequence[str] | None = None,
    labels: TableSource | None = None,
    crop: str | None = None,
    **source_options: Any,
) -> DisplayableRecords:
    """Stores a table, a directory, a gallery or `tfds:NAME` as TFRecords, or indexes another tool's TFRecords.

    Args:
        images: The directory of a table's images.
        boxes: By crop source name, a file or table of boxes.
        max_side: Larger images and crops are shrunk to this longer side, in pixels.
        skip_bad: Whether unusable images are left out. By default they are an error.
        features: For existing TFRecords, the names of the `image`, `id` and `label` features.
        beam: Apache Beam's pipeline options, to write the shards on Beam.
        labels: For existing TFRecords, a table of labels that is joined by id.
        crop: "subject" stores a box around each image's foreground, as the crop source of that name.
        source_options: The other fields of `SourceOptions`, such as `label_column` and `where`.
    """
    options, name = SourceOptions(images, boxes, **source_options), get_source_name(source)
    if crop not in (None, SUBJECT_CROP):
        raise InputError(f"--crop takes only {SUBJECT_CROP!r} here, not {crop!r}. Pass other boxes with --boxes.")
    if is_tfrecords(name):
        reject_inapplicable_options("existing TFRecords", max_side=max_side, skip_bad=skip_bad, beam=beam, crop=crop)
        options.reject_options(
            "existing TFRecords", *vars(options).keys() - (() if labels is None else ("id_column", "label_column"))
        )
        table = None if labels is None else read_label_table(labels, options.id_column, options.label_column)
        return _to_displayable_records(index_tfrecords(name, out, features, table))
    reject_inapplicable_options("anything but existing TFRecords", features=features, labels=labels is not None)
    with tempfile.TemporaryDirectory() as scratch:
        if name.startswith(tfds.TFDS_PREFIX):
            reject_inapplicable_options("a tfds source", beam=beam)
            options.reject_options("a tfds source", *vars(options).keys() - {"label_column"})
            host.import_tensorflow_for_reading()
            images_source = tfds.unpack_dataset(name, scratch, options.label_column)
        elif not is_data_frame(source) and (
            is_gallery(source) or storage.exists(storage.join_path(source, EMBEDDINGS_MANIFEST_FILE))
        ):
            options.reject_options("a gallery")
            images_source = _read_embedded_images(source, scratch, skip_bad)
        else:
            images_source = read_source(source, **vars(options))
        if crop:
            from tpu_training.inference.subjects import add_subject_boxes_to_source

            add_subject_boxes_to_source(images_source, skip_bad)
        write_shards = functools.partial(write_shards_on_beam, options=beam) if beam else write_shards_locally
        return _to_displayable_records(build_records(images_source, out, max_side, skip_bad, write_shards))


def _read_embedded_images(directory: storage.PathLike, temporary_directory: str, skip_bad: bool) -> ImageSource:
    embeddings = Embeddings.open(directory)
    if embeddings.gallery_version and (unnamed_count := int((~embeddings.get_labelled_mask()).sum())):
        logger.warning(f"{embeddings.path}: {unnamed_count:,} images have no reviewed name, and are left out.")
        embeddings = embeddings.select_labelled_rows()
    resolver = ImageResolver(embeddings, allow_unverified=not is_gallery(directory))
    return resolver.build_source(temporary_directory, skip_bad)


def _to_displayable_records(made: Records) -> DisplayableRecords:
    return DisplayableRecords(made.path, made.manifest, made.items, made.fingerprint)
