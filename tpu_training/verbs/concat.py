"""The `concat` verb."""

from collections.abc import Sequence
from dataclasses import replace

from tfrecords_tools.common import storage
from tfrecords_tools.common.arguments import check_argument_types
from tfrecords_tools.common.outputs import reject_input_overlap
from tpu_training.data.joining import JoinedEmbeddings
from tpu_training.formats.embeddings import Embeddings
from tpu_training.formats.embeddings_writer import load_if_up_to_date, open_embeddings_writer


@check_argument_types
def concat(*embeddings: storage.PathLike, out: storage.PathLike, weights: Sequence[float] | None = None) -> Embeddings:
    """Joins embeddings by id. The result's cosine is the mean of the parts' cosines, under `weights`."""
    reject_input_overlap(out, embeddings)
    _write_joined(JoinedEmbeddings(embeddings, weights), out)
    return Embeddings.open(out)  # By now, the local copies of remote parts are gone.


def _write_joined(joined: JoinedEmbeddings, out: storage.PathLike) -> None:
    made_from = storage.compute_fingerprint("concat", joined.content_key)
    if not load_if_up_to_date(out, made_from):
        with open_embeddings_writer(out, replace(joined.manifest, model=joined.model, made_from=made_from)) as writer:
            writer.write_files(joined.items, joined.iterate_blocks())
