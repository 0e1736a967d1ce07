"""Scoring a submission file against a solution file."""

import functools
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from tfrecords_tools.common import storage
from tfrecords_tools.common.columns import ID_COLUMNS, LABEL_COLUMNS
from tfrecords_tools.common.errors import InputError, make_unknown_name_error
from tfrecords_tools.common.labels import NEW_INDIVIDUAL, is_individual, is_new_individual, normalize_label
from tfrecords_tools.common.matching import match_names
from tfrecords_tools.common.messages import logger
from tfrecords_tools.common.names import escape_whitespace
from tfrecords_tools.common.tables import TableSource, get_source_name, is_humpback_layout, read_table
from tpu_training.evaluation.metrics import compute_average_precisions, compute_hit_mask, compute_reciprocal_ranks
from tpu_training.formats.submissions import RETRIEVAL_HEADER, Submission

USAGES = ("Public", "Private", "Ignored")


@dataclass(repr=False)
class Score:
    metric: str
    """`map@100` or `map@5`."""
    value: float
    by_usage: dict[str, float]
    by_id: dict[str, float]
    missing_rows: int
    truths: dict[str, str]

    def as_dict(self) -> dict[str, object]:
        return {
            self.metric: self.value,
            "by_usage": self.by_usage,
            "rows": len(self.by_id),
            "missing_rows": self.missing_rows,
        }

    def __repr__(self) -> str:
        usages = "".join(f", {usage} {value:.4f}" for usage, value in self.by_usage.items())
        missing = f" ({self.missing_rows:,} are missing, and score 0)" if self.missing_rows else ""
        name = "mAP@100" if self.metric == "map@100" else "MAP@5"
        return f"{name} {self.value:.4f} over {len(self.by_id):,} rows{missing}{usages}"


def score_submission(submission: TableSource, solution: TableSource) -> Score:
    """mAP@100 of a retrieval submission or MAP@5 of an identification one, over all rows not ignored."""
    parsed = Submission.read(submission)
    is_retrieval = parsed.header == RETRIEVAL_HEADER
    truths, usages = _read_solution(solution, is_retrieval)
    submission, solution = get_source_name(submission), get_source_name(solution)
    spellings = _match_submitted_spellings(truths, parsed.rankings, solution)
    truths = {spellings.get(id_, id_): truth for id_, truth in truths.items()}
    if is_retrieval:
        answers = {name for ranked in parsed.rankings.values() for name in ranked.split()}
        spellings = _match_submitted_spellings(
            {name for truth in truths.values() for name in truth.split()}, answers, solution
        )
        truths = {id_: " ".join(spellings.get(name, name) for name in truth.split()) for id_, truth in truths.items()}
    else:
        parsed.rankings = {
            id_: " ".join(map(_normalize_submitted_label, ranked.split())) for id_, ranked in parsed.rankings.items()
        }
        truths = {id_: _normalize_submitted_label(truth) for id_, truth in truths.items()}
    missing = len(truths.keys() - parsed.rankings.keys())
    if missing == len(truths):
        raise InputError(
            f"{submission} answers no row of {solution}: its ids look like {next(iter(parsed.rankings))!r}, not "
            f"{next(iter(truths))!r}."
        )
    _require_shared_names(parsed, truths, submission, solution)
    relevant = [set(truth.split()) for truth in truths.values()]
    hits = np.array(
        [
            compute_hit_mask(parsed.rankings.get(id_, "").split(), expected)
            for id_, expected in zip(truths, relevant, strict=True)
        ]
    )
    values = (
        compute_average_precisions(hits, np.array(list(map(len, relevant))))
        if is_retrieval
        else compute_reciprocal_ranks(hits)
    )
    by_usage = {usage: float(values[usages == usage].mean()) for usage in USAGES if usage in usages}
    by_id = dict(zip(truths, values.tolist(), strict=True))
    return Score("map@100" if is_retrieval else "map@5", float(values.mean()), by_usage, by_id, missing, truths)


def _match_submitted_spellings(
    true_names: Collection[str], submitted: Collection[str], location: str
) -> dict[str, str]:
    """The submission's spelling of each true name that it spells another way."""
    absent = [name for name in true_names if name not in submitted]
    return match_names(absent, (name for name in submitted if name not in true_names), location) if absent else {}


@functools.lru_cache(maxsize=2**18)
def _normalize_submitted_label(label: str) -> str:
    return NEW_INDIVIDUAL if is_new_individual(label) else escape_whitespace(normalize_label(label))


def _require_shared_names(
    parsed: Submission, truths: dict[str, str], submission: storage.PathLike, solution: storage.PathLike
) -> None:
    """Raises if the files share no answer: they would score 0, or only on new individuals."""
    true_names = {name for truth in truths.values() for name in truth.split()} - {NEW_INDIVIDUAL}
    answers = (name for ranked in parsed.rankings.values() for name in ranked.split() if name != NEW_INDIVIDUAL)
    example = next(answers, None)
    if example and true_names and example not in true_names and true_names.isdisjoint(answers):
        raise InputError(
            f"No score: no true answer of {solution} occurs anywhere in {submission}. "
            f"The true ones look like {min(true_names)!r}, and the submitted ones like {example!r}."
        )


def _read_solution(path: TableSource, is_retrieval: bool) -> tuple[dict[str, str], np.ndarray]:
    """Returns the expected answer by id, and the usage, of each scored row."""
    answers = ("images",) if is_retrieval else ("predictions", *LABEL_COLUMNS)
    table = read_table(path, (*ID_COLUMNS, *answers, "usage"))
    id_column, column = (
        ("image", "id")
        if is_humpback_layout(table)
        else (table.require_column(ID_COLUMNS), table.require_column(answers))
    )
    ids = table.get_unique_ids(id_column)
    usages = [usage.capitalize() for usage in table.columns.get("usage", [""] * len(table))]
    scored_rows, unknown_count = [], 0
    for position, (truth, usage) in enumerate(zip(table.columns[column], usages, strict=True)):
        if usage and usage not in USAGES:
            raise InputError(f"{table.format_location(position)}: {make_unknown_name_error('Usage', usage, USAGES)}")
        if usage == "Ignored" or (is_retrieval and truth in ("", "None")):  # AP needs a relevant image.
            continue
        if not is_retrieval and not is_individual(truth) and not is_new_individual(truth):
            unknown_count += 1
            continue
        if column == "predictions" and len(truth.split()) != 1:
            raise InputError(f"{table.format_location(position)}: a solution holds one label a row, not {truth!r}.")
        scored_rows.append(position)
    if unknown_count:
        logger.warning(
            f"{table.path}: {unknown_count:,} rows have no label, or one such as 'unknown', and are not scored."
        )
    if not scored_rows:
        raise InputError(f"{table.path}: every row is ignored or has nothing to find.")
    return {ids[i]: table.columns[column][i] for i in scored_rows}, np.array(usages)[scored_rows]
