"""The files that `index` stores beside some vectors. They are named after those, so other vectors never use them."""

import re

from tfrecords_tools.common import storage
from tpu_training.formats.embeddings import Embeddings

GRAPH_SUFFIX, FAISS_SUFFIX = "npz", "faiss"
_INDEX_NAME_PATTERN = re.compile(rf"index-[0-9a-f]{{16}}\.({GRAPH_SUFFIX}|{FAISS_SUFFIX})")


def list_index_files(index: Embeddings) -> list[str]:
    return list(filter(_INDEX_NAME_PATTERN.fullmatch, storage.list_directory(index.path))) if index.path else []


def get_index_path(index: Embeddings, ending: str) -> str:
    return storage.join_path(index.path, f"index-{index.checksum[:16]}.{ending}")


def find_index_file(index: Embeddings, ending: str) -> str | None:
    has_any = any(name.endswith(ending) for name in list_index_files(index))  # Spares the checksum.
    return get_index_path(index, ending) if has_any and storage.exists(get_index_path(index, ending)) else None
