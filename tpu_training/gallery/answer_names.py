"""Which individual each answer in a decision table means. What is ambiguous is refused, with its row."""

import re
from collections.abc import Sequence

from tfrecords_tools.common.errors import InputError, format_list
from tfrecords_tools.common.labels import normalize_label
from tpu_training.formats import sheets
from tpu_training.formats.gallery.log import GalleryLog
from tpu_training.formats.gallery.state import GalleryState
from tpu_training.gallery.decisions import Decision, DecisionTable
from tpu_training.gallery.names import NameIndex, find_reassigned_names, fold_spelling, is_plain_number

_AUTOMATIC_NAME = re.compile(r"new-[0-9a-f]{6}-\d+")
"""What the review page calls a new individual. Downloads of format version 2 have no other mark."""


def is_automatic_name(name: str) -> bool:
    return bool(_AUTOMATIC_NAME.fullmatch(name))


def resolve_answers(
    table: DecisionTable, decisions: Sequence[Decision], names: NameIndex, new_keys: set[str], created_names: set[str]
) -> dict[str, str]:
    """Returns the individual's name for each distinct answer in `decisions`.

    Args:
        new_keys: The `normalize_label` of each name that the command marks as new.
        created_names: The `fold_spelling` of each name that an earlier `confirm` of this table created. Its mark as
            new is no conflict.
    """
    marked = new_keys | {normalize_label(each.answer) for each in table.decisions if each.is_marked_new}
    first_lines: dict[str, int] = {}
    for decision in decisions:
        first_lines.setdefault(decision.answer, decision.line)
    new_names: dict[str, set[str]] = {}
    for key in map(normalize_label, first_lines):
        starts_gallery = not names.current and not marked and not key.endswith("?")
        is_new = key in marked or is_automatic_name(key) or starts_gallery
        if is_new and names.resolve_name(key) is None:
            new_names.setdefault(fold_spelling(key), set()).add(key)

    resolved, problems, may_have_lost_zeros = {}, [], table.can_have_lost_zeros()
    for answer, line in first_lines.items():
        key, exact, variants = normalize_label(answer), names.resolve_name(answer), names.find_variants(answer)
        candidates = sorted({*variants, *new_names.get(fold_spelling(answer), ())})
        is_created = fold_spelling(answer) in created_names
        if key in marked and (exact or (variants and key not in new_keys)) and not is_created:
            problems.append(f"row {line}: {answer!r} is marked as new, but {exact or variants[0]!r} exists")
        elif exact and len(variants) > 1 and may_have_lost_zeros and is_plain_number(key):
            problems.append(
                f"row {line}: {answer!r} could be {' or '.join(map(repr, variants))}. "
                f"For exactly {answer}, write '{answer} in a text editor"
            )
        elif exact or key in new_keys:
            resolved[answer] = exact or key
        elif len(candidates) == 1:
            resolved[answer] = candidates[0]
        elif candidates:
            problems.append(f"row {line}: {answer!r} could be {' or '.join(map(repr, candidates))}")
        else:
            problems.append(f"row {line}: {names.describe_unknown(answer)} is not in the gallery")
    if problems:
        raise InputError(
            f"{table.path}: some answers do not name one individual. Correct them. To create an individual, put x in "
            f"the `{sheets.NEW_COLUMN}` column of one of its rows, or pass `confirm --new NAME`:{format_list(problems)}"
        )
    return resolved


def require_same_meaning(
    table: DecisionTable, resolved: dict[str, str], history: GalleryLog, state: GalleryState
) -> None:
    """Raises if a name has passed to another individual since the table was written, as when two are swapped."""
    common_version = table.get_constant(sheets.GALLERY_VERSION_COLUMN) or ""
    answers_by_version: dict[str, set[str]] = {}  # A review can span several versions.
    for version, decision in zip(
        table.table.columns.get(sheets.GALLERY_VERSION_COLUMN, ()), table.decisions, strict=False
    ):
        answers_by_version.setdefault(version or common_version, set()).add(decision.answer)
    reassigned: dict[str, str | None] = {}
    for version, answers in answers_by_version.items():
        used = {answer: name for answer, name in resolved.items() if answer in answers}
        reassigned |= find_reassigned_names(history, state, version or None, used)
    if reassigned:
        lines = [
            f"{answer!r} was the individual that is now {repr(name) if name else 'removed'}"
            for answer, name in reassigned.items()
        ]
        raise InputError(
            f"{table.path} was written for an earlier version of the gallery, and names have changed hands since. "
            f"Write today's names, and delete its `{sheets.GALLERY_VERSION_COLUMN}` column:{format_list(lines)}"
        )
