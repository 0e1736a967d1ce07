"""The individuals that an image may show, with each one's best scores."""

from dataclasses import dataclass

import numpy as np

from tpu_training.data.vectors import MIN_COSINE_DISTANCE, compute_class_sums, compute_paired_cosines, l2_normalize
from tpu_training.evaluation.metrics import IDENTIFICATION_DEPTH
from tpu_training.formats.label_codes import group_indices
from tpu_training.reranking.fusion import KEYPOINT_SCORE_OFFSET, PATCH_SCORE_OFFSET, MatchScores
from tpu_training.search.ranking import Ranking, compact_rows, mark_first_occurrences

CANDIDATE_COUNT = 2 * IDENTIFICATION_DEPTH
"""Candidates kept for each image. Those past the first five show how high a wrong one scores."""
SCORE_LOWER_BOUND = -2.0
NEW_INDIVIDUAL_CODE, NO_CANDIDATE = -2, -1
"""Label codes for `new_individual`, and for an empty rank."""

GroupIds = tuple[np.ndarray, np.ndarray]
"""The encounter of each query and of each gallery image. No query is matched within its own."""


@dataclass
class Candidates:
    """Arrays of shape (queries, `CANDIDATE_COUNT`), best first."""

    labels: np.ndarray
    scores: np.ndarray
    rows: np.ndarray
    """Each candidate's best gallery image."""
    log_scores: np.ndarray
    """A last axis holds the best score by each matcher, on a logarithmic scale: vectors, then keypoints and patches."""

    @classmethod
    def from_ranking(
        cls,
        ranking: Ranking,
        labels: np.ndarray,
        match_scores: MatchScores | None = None,
        centre_scores: "CentreScores | None" = None,
    ) -> "Candidates":
        """An individual scores as its best image. `labels` has a code for each gallery row, and −1 for none."""
        image_labels = np.where(ranking.rows >= 0, labels[ranking.rows], NO_CANDIDATE)
        is_best_image, scores = mark_first_occurrences(image_labels), ranking.scores.astype(np.float64)
        if centre_scores:
            scores = centre_scores.blend_scores(np.where(is_best_image, image_labels, NO_CANDIDATE), scores)
        order = np.argsort(np.where(is_best_image, -scores, np.inf), axis=1, kind="stable")[:, :CANDIDATE_COUNT]
        is_listed = np.take_along_axis(is_best_image, order, axis=1)
        best_labels, scores, rows = (
            compact_rows(np.take_along_axis(values, order, axis=1), is_listed, CANDIDATE_COUNT, fill_value)
            for values, fill_value in ((image_labels, NO_CANDIDATE), (scores, -np.inf), (ranking.rows, NO_CANDIDATE))
        )
        if match_scores is None:
            return cls(best_labels, scores, rows, _compute_log_proximity(scores)[..., None])

        shows_candidate = (labels[match_scores.rows] == best_labels.T[..., None]) & (match_scores.rows >= 0)
        cosines, keypoint_scores, patch_scores = (
            np.where(shows_candidate, values, lowest).max(axis=2).T
            for values, lowest in zip(match_scores[1:], (SCORE_LOWER_BOUND, 0, 0), strict=True)
        )
        log_scores = (
            _compute_log_proximity(centre_scores.blend_scores(best_labels, cosines) if centre_scores else cosines),
            np.log(keypoint_scores + KEYPOINT_SCORE_OFFSET),
            np.log(patch_scores + PATCH_SCORE_OFFSET),
        )
        return cls(best_labels, scores, rows, np.stack(log_scores, axis=2))

    @classmethod
    def concatenate_queries(cls, parts: list["Candidates"]) -> "Candidates":
        return cls(*(np.concatenate(arrays) for arrays in zip(*(vars(part).values() for part in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def is_listed(self) -> np.ndarray:
        return self.labels != NO_CANDIDATE

    def select_queries(self, query_indices: np.ndarray) -> "Candidates":
        return Candidates(*(values[query_indices] for values in vars(self).values()))

    def reorder_ranks(self, order: np.ndarray) -> "Candidates":
        """`order` holds each query's ranks, in their new order."""
        return Candidates(*(values[np.arange(len(self))[:, None], order] for values in vars(self).values()))

    def pool_by_group(self, groups: np.ndarray) -> "Candidates":
        """Each row gets its group's candidates, by their mean score. Where a row lacks one, its lowest score counts."""
        pooled = self.select_queries(np.arange(len(self)))
        for members in group_indices(groups):
            is_listed = self.labels[members] != NO_CANDIDATE
            if len(members) == 1 or not is_listed.any(axis=1).all():
                continue
            values = np.dstack([self.scores[members], self.log_scores[members]])
            lowest = np.where(is_listed[..., None], values, np.inf).min(axis=1, keepdims=True)
            best_first = np.argsort(-self.scores[members][is_listed], kind="stable")
            labels, firsts, label_indices = np.unique(
                self.labels[members][is_listed][best_first], return_index=True, return_inverse=True
            )
            sums = np.tile(lowest.sum(axis=0), (len(labels), 1))
            np.add.at(sums, label_indices, (values - lowest)[is_listed][best_first])
            kept = np.argsort(-sums[:, 0], kind="stable")[:CANDIDATE_COUNT]
            means, ranks = sums[kept] / len(members), (members, slice(len(kept)))
            pooled.labels[ranks], pooled.rows[ranks] = (
                labels[kept],
                self.rows[members][is_listed][best_first][firsts[kept]],
            )
            pooled.scores[ranks], pooled.log_scores[ranks] = means[:, 0], means[:, 1:]
        return pooled


class ClassCentres:
    """Each individual's mean vector, without the images of the query's own encounter."""

    def __init__(self, gallery: np.ndarray, labels: np.ndarray, excluded_groups: GroupIds | None) -> None:
        self.gallery, self.excluded_groups = gallery, excluded_groups
        self.class_sums = compute_class_sums(gallery, labels, int(labels.max()) + 1, l2_normalize)
        self.rows_by_group_and_label: dict[tuple[int, int], list[int]] = {}
        if excluded_groups:
            for row in np.flatnonzero(np.isin(excluded_groups[1], excluded_groups[0])).tolist():
                self.rows_by_group_and_label.setdefault((excluded_groups[1][row], labels[row]), []).append(row)

    def compute_cosines(self, queries: np.ndarray, query_rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
        cosines = compute_paired_cosines(queries, query_rows, self.class_sums, labels)
        if self.excluded_groups:
            for pair, key in enumerate(zip(self.excluded_groups[0][query_rows].tolist(), labels.tolist(), strict=True)):
                if own := self.rows_by_group_and_label.get(key):
                    centre = self.class_sums[key[1]] - l2_normalize(self.gallery[np.array(own)]).sum(axis=0)
                    cosines[pair] = l2_normalize(centre) @ l2_normalize(queries[query_rows[pair : pair + 1]])[0]
        return cosines


@dataclass
class CentreScores:
    """The cosines of a batch of queries, at `query_rows` of `queries`, to the class centres."""

    centres: ClassCentres
    weight: float
    queries: np.ndarray
    query_rows: np.ndarray

    def blend_scores(self, labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Both arrays are (batch, candidates). A score without a label is unchanged."""
        is_listed, blended = labels != NO_CANDIDATE, scores.astype(np.float64)
        cosines = self.centres.compute_cosines(self.queries, self.query_rows[is_listed.nonzero()[0]], labels[is_listed])
        blended[is_listed] += self.weight * (cosines - scores[is_listed])
        return blended


def _compute_log_proximity(scores: np.ndarray) -> np.ndarray:
    """−ln(1 − cosine), up to a constant. It is also defined for a re-ranking stage's scores of over 1."""
    return np.arcsinh((np.where(np.isfinite(scores), scores, SCORE_LOWER_BOUND) - 1) / MIN_COSINE_DISTANCE)
