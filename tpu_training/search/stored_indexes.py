"""Loading and saving the neighbour graph and the approximate index that `index` builds."""

import io
import zipfile

import numpy as np

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError
from tpu_training.formats.embeddings import Embeddings
from tpu_training.formats.index_files import (
    FAISS_SUFFIX,
    GRAPH_SUFFIX,
    find_index_file,
    get_index_path,
    list_index_files,
)
from tpu_training.search.approximate import ApproximateIndex, import_faiss
from tpu_training.search.graph import NeighbourGraph


def load_neighbour_graph(index: Embeddings) -> NeighbourGraph | None:
    if not (path := find_index_file(index, GRAPH_SUFFIX)):
        return None
    try:
        return NeighbourGraph(**np.load(io.BytesIO(storage.read_bytes(path))))
    except (zipfile.BadZipFile, ValueError, EOFError):
        raise InputError(f"{path} is damaged. Run `index` again, or remove the file.") from None


def load_approximate_index(index: Embeddings) -> ApproximateIndex | None:
    if not (path := find_index_file(index, FAISS_SUFFIX)):
        return None
    with storage.as_local_file(path) as local_path:
        try:
            return ApproximateIndex(index.vectors, faiss_index=import_faiss().read_index(local_path))
        except RuntimeError:
            raise InputError(f"{path} is damaged. Run `index --approximate` again, or remove the file.") from None


def save_search_index(index: Embeddings, search_index: NeighbourGraph | ApproximateIndex) -> None:
    """Saves `search_index` in the directory of `index`, and removes any other index file there."""
    path = get_index_path(index, GRAPH_SUFFIX if isinstance(search_index, NeighbourGraph) else FAISS_SUFFIX)
    with storage.write_atomically(path) as temporary_path, open(temporary_path, "wb") as file:
        if isinstance(search_index, NeighbourGraph):
            np.savez(file, **vars(search_index))
        else:
            # faiss's own writer ignores a failed flush.
            file.write(import_faiss().serialize_index(search_index.faiss_index).data)
    for name in list_index_files(index):
        if name != storage.get_base_name(path):
            storage.remove_file(storage.join_path(index.path, name))
