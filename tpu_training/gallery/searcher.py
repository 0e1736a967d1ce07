"""Ranking a gallery's images for one query at a time, by the fused score that `identify` uses."""

import functools
from dataclasses import dataclass

import numpy as np

from tpu_training.formats.embeddings import Embeddings
from tpu_training.identification.matching import IdentityMatcher
from tpu_training.reranking.stages import MIN_RERANK_CANDIDATES, apply_stages
from tpu_training.search.index import Index


@dataclass
class GallerySearcher:
    gallery: Embeddings
    index: Index
    """Of the gallery's vectors."""
    can_read_labels: bool = True
    """Whether the fusion's weights are fitted to the gallery."""

    def find_best_rows(self, query: Embeddings, k: int) -> np.ndarray:
        """`query` has one row. The first call with local features indexes the gallery's, and fits their weights."""
        if query.local_features is None or not self._matcher.is_reranking:
            return self.index.search(query.vectors, k).rows[0]
        neighbours = self.index.search(query.vectors, max(k, MIN_RERANK_CANDIDATES))
        return apply_stages(self._matcher.make_task(query, self.gallery), self._matcher.stages, neighbours).rows[0, :k]

    @functools.cached_property
    def _matcher(self) -> IdentityMatcher:
        return IdentityMatcher(stages="auto").with_local_features(
            self.gallery, self.gallery, None, self.can_read_labels
        )
