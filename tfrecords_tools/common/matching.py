"""Matches user-written file names to image paths."""

from collections.abc import Iterable, Sequence

from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.names import get_normalized_stem, normalize_file_name, split_path

PathMatchScore = tuple[int, bool, bool, bool]
"""(shared component count, same depth, same extension, same spelling). A larger tuple is a closer match."""


def score_path_match(name: str, target: str) -> PathMatchScore | None:
    """Scores two paths with the same normalized stem. Returns None unless one is a suffix of the other."""
    name_parts, target_parts = split_path(name), split_path(target)
    shared_count = min(len(name_parts), len(target_parts))
    if list(map(normalize_file_name, name_parts[-shared_count:-1])) != list(
        map(normalize_file_name, target_parts[-shared_count:-1])
    ):
        return None
    return (
        shared_count,
        len(name_parts) == len(target_parts),
        normalize_file_name(name_parts[-1]) == normalize_file_name(target_parts[-1]),
        name_parts[-shared_count:] == target_parts[-shared_count:],
    )


def find_best_path_match(name: str, targets: Sequence[str], error_context: str) -> int | None:
    """Returns the index of the best match for `name` in `targets`, which all have its normalized stem."""
    ranked = sorted(
        ((score, index) for index, target in enumerate(targets) if (score := score_path_match(name, target))),
        reverse=True,
    )
    if not ranked:
        return None
    tied_targets = sorted({targets[index] for score, index in ranked if score == ranked[0][0]})
    if len(tied_targets) > 1:
        raise InputError(
            f"{error_context}: {name!r} could be {' or '.join(tied_targets[:5])}. Give its directory and its extension."
        )
    return ranked[0][1]


def match_names(names: Iterable[str], targets: Iterable[str], error_context: str) -> dict[str, str]:
    """Maps each name that has a match to its target. Each target is assigned to at most one name."""
    targets_by_stem: dict[str, list[str]] = {}
    for target in dict.fromkeys(targets):
        targets_by_stem.setdefault(get_normalized_stem(split_path(target)[-1]), []).append(target)
    names_by_target: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        candidates = targets_by_stem.get(get_normalized_stem(split_path(name)[-1]), [])
        if (index := find_best_path_match(name, candidates, error_context)) is not None:
            names_by_target.setdefault(candidates[index], []).append(name)
    matches = {}
    for target, matched_names in names_by_target.items():
        best_index = 0 if len(matched_names) == 1 else find_best_path_match(target, matched_names, error_context) or 0
        matches[matched_names[best_index]] = target
    return matches
