"""The open-set model applied to a clustering: the clusters are the gallery, and each image is a query."""

import numpy as np

from tpu_training.identification.candidates import Candidates
from tpu_training.identification.open_set import OpenSetModel
from tpu_training.identification.probes import MIN_ENCOUNTERS_FOR_DECISIONS, Probes, ProbeSet
from tpu_training.identification.significance import EvidenceModel
from tpu_training.reranking.fusion import MatchScores
from tpu_training.search.ranking import Ranking


def estimate_match_probabilities(
    neighbours: Ranking, match_scores: MatchScores | None, clusters: np.ndarray
) -> np.ndarray:
    """(N,) the probability that an image's best match in its own cluster is correct; 1 if that is unknown.

    `neighbours` and `match_scores` hold each image's nearest others. Those in other clusters show what chance scores.
    """
    is_outside = (clusters[neighbours.rows] != clusters[:, None]) & (neighbours.rows >= 0)
    outside = Candidates.from_ranking(
        neighbours.filter_candidates(is_outside, is_outside.shape[1]), clusters, match_scores
    )
    candidates = Candidates.from_ranking(neighbours, clusters, match_scores)
    is_own = candidates.labels == clusters[:, None]
    # An image that was clustered by chance has lost its best chance match, so only the surer half are probes.
    own_evidence = (
        EvidenceModel.from_defaults(candidates).compute_evidence(candidates).max(axis=1, where=is_own, initial=-np.inf)
    )
    is_eligible = is_outside.any(axis=1) & is_own.any(axis=1)
    if is_eligible.sum() < 2 * MIN_ENCOUNTERS_FOR_DECISIONS:
        return np.ones(len(clusters))
    is_probe = is_eligible & (own_evidence >= np.median(own_evidence[is_eligible]))
    non_mated = ProbeSet(outside, clusters, np.arange(len(clusters))).select_probes(is_probe)
    probes = Probes(non_mated.select_probes(np.zeros(0, int)), non_mated, int(clusters.max()) + 1, "encounters")
    estimate = OpenSetModel.fit(probes).predict_probabilities(candidates, np.ones(len(clusters)))
    probabilities = estimate.candidates.sum(axis=1, where=is_own)
    return np.where(is_outside.any(axis=1), probabilities, 1)
