"""Which of a season's new individuals' images match each other, for a reviewer who names them one by one."""

import numpy as np

from tpu_training.clustering.grouping import NeighbourLists, make_self_search_task
from tpu_training.formats.embeddings import Embeddings
from tpu_training.identification.predictions import Predictions

MIN_NEW_PROBABILITY, MAX_MATCHED_QUERY_COUNT, SIMILAR_QUERY_COUNT = 0.3, 1000, 5


def match_new_queries(queries: Embeddings, predictions: Predictions) -> dict[int, list[int]]:
    """By query row, the best other rows by local features. Empty where there are only vectors."""
    probabilities = np.nan_to_num(predictions.new_probabilities, nan=1)
    rows = np.sort(np.argsort(-probabilities, kind="stable")[:MAX_MATCHED_QUERY_COUNT])
    rows = rows[probabilities[rows] >= MIN_NEW_PROBABILITY]
    if queries.local_features is None or len(rows) <= SIMILAR_QUERY_COUNT:
        return {}
    subset = queries.select_rows(rows)
    neighbours = NeighbourLists.from_task(make_self_search_task(subset), subset, None).ranking.rows
    best_rows = neighbours[:, :SIMILAR_QUERY_COUNT]
    return {int(row): rows[each[each >= 0]].tolist() for row, each in zip(rows, best_rows, strict=True)}
