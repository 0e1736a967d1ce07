"""Filters that restrict which index images a query can match."""

from collections.abc import Sequence

import numpy as np

from tpu_training.evaluation.encounters import find_self_rows
from tpu_training.formats.embeddings import Embeddings
from tpu_training.formats.items import Items
from tpu_training.formats.label_codes import encode_labels
from tpu_training.search.index import CandidateFilter, combine_filters


def make_match_filter(
    query: Embeddings, index: Embeddings, same: Sequence[str], other: Sequence[str]
) -> CandidateFilter | None:
    """As `make_column_filter`, but also excludes the query's own row."""
    self_rows = find_self_rows(query, index)
    is_not_self: CandidateFilter = lambda queries, rows: rows != self_rows[queries, None]  # noqa: E731
    return combine_filters(
        make_column_filter(query, index, same, other), is_not_self if (self_rows >= 0).any() else None
    )


def make_column_filter(query: Items, index: Items, same: Sequence[str], other: Sequence[str]) -> CandidateFilter | None:
    """Allows the matches that agree in the `same` columns and differ in the `other`, whatever the letter case.

    An empty cell passes.
    """
    rules = [
        (
            must_agree,
            encode_labels(*([cell.casefold() for cell in side.get_column(name, option)] for side in (query, index))),
        )
        for must_agree, option, names in ((True, "--same", same), (False, "--other", other))
        for name in ([names] if isinstance(names, str) else names)
    ]

    def is_allowed(queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
        passes = np.ones(rows.shape, bool)
        for must_agree, (query_codes, index_codes) in rules:
            query_values, index_values = query_codes[queries, None], index_codes[rows]
            passes &= ((query_values == index_values) == must_agree) | (query_values < 0) | (index_values < 0)
        return passes

    return is_allowed if rules else None
