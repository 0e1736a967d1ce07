"""The `embed` verb."""

from typing import Any

from tfrecords_tools.common import storage
from tfrecords_tools.common.arguments import check_argument_types
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.outputs import reject_input_overlap
from tfrecords_tools.common.tables import TableSource, is_data_frame
from tfrecords_tools.sources.options import SourceOptions
from tpu_training.formats import embeddings_writer
from tpu_training.formats.embeddings import Embeddings
from tpu_training.inference.embedder import Embedder, Scale
from tpu_training.inference.embedding_job import embed_sources
from tpu_training.models.preprocessing import ImageSize


@check_argument_types
def embed(
    run: storage.PathLike,
    source: TableSource,
    *more_sources: storage.PathLike,
    out: storage.PathLike,
    crop: str | None = None,
    scale: Scale = 1.0,
    flip: bool = False,
    batch_size: int | None = None,
    size: ImageSize | None = None,
    local: bool = False,
    **options: Any,
) -> Embeddings:
    """Writes one unit vector per image to the embeddings directory `out`.

    Args:
        run: A run's directory, or a backbone's name such as `dinov2-s`.
        source: Records, a directory or a table. A fusion run takes embeddings, here and in `more_sources`.
        crop: A box source, "subject" or "whole". By default it is the run's main one.
        scale: One or several factors on the image size. The vectors of all scales are averaged.
        flip: Whether the mirror image's vector is averaged in.
        batch_size: Images per forward pass, over all replicas.
        size: The side, or (height, width), in pixels. By default it is the training size.
        local: Whether local features are stored too, for `search`, `identify` and `cluster`.
        options: How to read the source, as in `records`.
    """
    SourceOptions.from_keywords({name: value for name, value in options.items() if name != "skip_bad"})
    if batch_size is not None and batch_size < 1:
        raise InputError(f"--batch-size must be at least 1, not {batch_size}.")
    reject_input_overlap(out, [each for each in (source, *more_sources) if not is_data_frame(each)])
    embeddings_writer.reject_gallery_output(out)
    embedder = Embedder.open(run, size, scale, flip)
    embedder.has_local_features = local
    embed_sources(out, embedder, [source, *more_sources], crop, batch_size, options)
    return Embeddings.open(out)  # By now, the local copies of remote inputs are gone.
