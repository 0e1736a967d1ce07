"""The `index` verb."""

from dataclasses import dataclass

from tfrecords_tools.common import storage
from tfrecords_tools.common.arguments import check_argument_types
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.path_like import PathLikeResult
from tpu_training.formats.embeddings import Embeddings
from tpu_training.reranking.auto import MIN_GRAPH_INDEX_SIZE
from tpu_training.search.approximate import RECALL_K, ApproximateIndex
from tpu_training.search.graph import NeighbourGraph
from tpu_training.search.stored_indexes import save_search_index


@dataclass(repr=False)
class IndexResult(PathLikeResult):
    path: str
    count: int
    recall: float | None
    """Of the approximate search, on the index's own vectors."""

    def __repr__(self) -> str:
        how = "a neighbour graph" if self.recall is None else f"approximate, recall@{RECALL_K} {self.recall:.3f}"
        return f"{self.path}: {self.count:,} vectors indexed, {how}"


@check_argument_types
def index(embeddings: storage.PathLike, approximate: bool = False) -> IndexResult:
    """Stores the neighbour graph that re-ranking needs or, with `approximate`, cells for quick inexact searches."""
    opened = Embeddings.open(embeddings)
    if len(opened) < MIN_GRAPH_INDEX_SIZE:
        raise InputError(f"{opened.path} has under {MIN_GRAPH_INDEX_SIZE} vectors, and needs no index.")
    search_index, recall = (
        ApproximateIndex.build_with_recall(opened.vectors)
        if approximate
        else (NeighbourGraph.from_vectors(opened.vectors), None)
    )
    save_search_index(opened, search_index)
    return IndexResult(opened.path, len(opened), recall)
