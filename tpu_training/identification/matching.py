"""How images are matched with a gallery. Queries and the gallery's own probes are matched alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tpu_training.formats.embeddings import Embeddings, has_compatible_local_features
from tpu_training.identification.candidates import CANDIDATE_COUNT, Candidates, CentreScores, ClassCentres, GroupIds
from tpu_training.reranking.filters import make_column_filter
from tpu_training.reranking.fusion import FusionWeights
from tpu_training.reranking.fusion_weights import fit_fusion_weights, select_unlabelled_weights
from tpu_training.reranking.stages import MIN_RERANK_CANDIDATES, RerankMethod, apply_stages, parse_stages
from tpu_training.reranking.task import SearchTask, build_local_index
from tpu_training.search.exact import split_query_batches
from tpu_training.search.index import CandidateFilter, combine_filters, make_group_exclusion_filter
from tpu_training.search.local_index import LocalIndex
from tpu_training.search.per_label import find_nearest_labels
from tpu_training.search.ranking import Ranking, mark_first_occurrences


@dataclass(frozen=True)
class IdentityMatcher:
    centre_weight: float = 0.0
    stages: RerankMethod = "none"
    same_columns: Sequence[str] = ()
    different_columns: Sequence[str] = ()
    """The columns in which a match must agree with its query, and those in which it must differ."""
    local_index: LocalIndex | None = None
    """The gallery's. Every search with this matcher shares it."""
    fusion_weights: FusionWeights | None = None

    @property
    def is_reranking(self) -> bool:
        return bool(parse_stages(self.stages))

    def with_local_features(
        self, queries: Embeddings, gallery: Embeddings, group: str | None, can_read_labels: bool = True
    ) -> "IdentityMatcher":
        """Resolves the stage "auto" to local matching, if both sides allow it, and fits its weights to `gallery`."""
        stages, is_auto = parse_stages(self.stages), self.stages == "auto"
        local_index = build_local_index(gallery, group) if has_compatible_local_features(queries, gallery) else None
        if local_index is None or not {"auto", "local"} & set(stages):
            return replace(self, stages="none" if is_auto else self.stages, local_index=local_index)
        weights = fit_fusion_weights(gallery, local_index, group) if can_read_labels else None
        if is_auto:
            weights = weights or select_unlabelled_weights(gallery.vectors, local_index)
            stages = ["local"] if any(weights) else []
        return replace(self, stages=stages or "none", local_index=local_index, fusion_weights=weights)

    def make_task(self, queries: Embeddings, gallery: Embeddings, allowed: CandidateFilter | None = None) -> SearchTask:
        return SearchTask(
            queries.vectors,
            gallery.vectors,
            candidate_filter=allowed,
            query_local_features=queries.local_features,
            local_index=self.local_index,
            fusion_weights=self.fusion_weights,
        )

    def find_candidates(
        self,
        queries: Embeddings,
        gallery: Embeddings,
        labels: np.ndarray,
        excluded_groups: GroupIds | None = None,
        excluded_labels: np.ndarray | None = None,
        on_ranking: Callable[[np.ndarray, Ranking], None] | None = None,
    ) -> Candidates:
        """Returns the best individuals among each query's 100 nearest images, and further ones if those are too few.

        Args:
            labels: (gallery rows,) codes, of which −1 is no individual.
            excluded_labels: (queries,) the individual that each query is matched without.
            on_ranking: Receives each batch's query indices and its ranking of images.
        """
        column_filter = make_column_filter(queries, gallery, self.same_columns, self.different_columns)
        allowed = combine_filters(column_filter, excluded_groups and make_group_exclusion_filter(*excluded_groups))
        label_filter = None if excluded_labels is None else make_group_exclusion_filter(excluded_labels, labels)
        task = self.make_task(queries, gallery, combine_filters(allowed, label_filter))
        # A search without a whole individual would deepen with its image count, so that filter is applied afterwards.
        search_task = self.make_task(queries, gallery, column_filter if label_filter else allowed)
        centres = ClassCentres(gallery.vectors, labels, excluded_groups) if self.centre_weight else None
        label_count = len(np.unique(labels[labels >= 0])) - (excluded_labels is not None)

        parts = []
        for batch in split_query_batches(np.arange(len(queries)), CANDIDATE_COUNT * MIN_RERANK_CANDIDATES):
            batch_task, ranking = (
                task.select_queries(batch),
                search_task.select_queries(batch).search_knn(MIN_RERANK_CANDIDATES),
            )
            if label_filter and batch_task.candidate_filter:
                is_allowed = batch_task.candidate_filter(np.arange(len(batch)), ranking.rows)
                ranking = ranking.filter_candidates(is_allowed, ranking.rows.shape[1])
            ranking = _append_further_labels(batch_task, ranking, labels, min(CANDIDATE_COUNT, label_count))
            ranking = apply_stages(batch_task, self.stages, ranking)
            if on_ranking:
                on_ranking(batch, ranking)
            centre_scores = CentreScores(centres, self.centre_weight, queries.vectors, batch) if centres else None
            parts.append(Candidates.from_ranking(ranking, labels, batch_task.match_scores, centre_scores))
        return Candidates.concatenate_queries(parts)


def _append_further_labels(task: SearchTask, ranking: Ranking, labels: np.ndarray, label_count: int) -> Ranking:
    """Extends each list that has fewer than `label_count` labels with the nearest image of the next ones."""
    is_first = mark_first_occurrences(np.where(ranking.rows >= 0, labels[ranking.rows], -1))
    listed_counts = is_first.sum(axis=1)
    short = np.flatnonzero(listed_counts < label_count)
    if not len(short):
        return ranking
    short_task = task.select_queries(short)
    nearest = find_nearest_labels(short_task.queries, task.index, labels, label_count, short_task.candidate_filter)
    both = Ranking(*(np.hstack([listed[short], further]) for listed, further in zip(ranking, nearest, strict=True)))
    is_kept = mark_first_occurrences(np.where(both.rows >= 0, labels[both.rows], -1))
    is_kept[:, : ranking.rows.shape[1]] = ranking.rows[short] >= 0
    width = min(both.rows.shape[1], len(labels))
    extended = ranking.filter_candidates(ranking.rows >= 0, width)
    extended.scores[short], extended.rows[short] = both.filter_candidates(is_kept, width)
    return extended
