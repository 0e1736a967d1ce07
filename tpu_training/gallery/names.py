"""Individuals' names: which cells are names, and which individual a spelling means."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from decimal import Decimal

from tfrecords_tools.common.errors import InputError
from tfrecords_tools.common.labels import (
    NEW_PLACEHOLDERS,
    UNKNOWN_PATTERN,
    is_individual,
    is_new_individual,
    normalize_label,
)
from tpu_training.formats.gallery.log import GalleryLog
from tpu_training.formats.gallery.state import GalleryState

_NEW_ANSWER = re.compile(r"new([ _-]?(individual|animal|id))?\W*", re.IGNORECASE)
_NON_ANSWER = re.compile(
    r"\W*(|unsure|not sure|uncertain|unclear|maybe|skip|skipped|n/?a|n\.a|nan|none|null|no match|no id|tbd|todo|unk"
    r"|unknown|don'?t know|unidentifiable)\W*"
    r"|#(n/a|(ref|value|num|null|div/0|spill|calc)!|name\?)|err:\d+",
    re.IGNORECASE,
)
PLACEHOLDER_PATTERN = "|".join(
    [UNKNOWN_PATTERN.pattern, *sorted(NEW_PLACEHOLDERS), _NEW_ANSWER.pattern, _NON_ANSWER.pattern]
)
"""All that `is_placeholder` matches, in any letter case. The review page applies it too."""
_NUMBER = re.compile(r"[+-]?\d{1,30}([.,]\d{1,30})?(e[+-]?\d{1,3})?")


def is_new_marker(cell: str) -> bool:
    """Whether the cell says that the individual is new, without naming it."""
    return is_new_individual(cell) or bool(_NEW_ANSWER.fullmatch(normalize_label(cell)))


def is_placeholder(cell: str) -> bool:
    return bool(re.fullmatch(PLACEHOLDER_PATTERN, normalize_label(cell), re.IGNORECASE))


def fold_spelling(name: str) -> str:
    """Returns one spelling for all letter cases, and for all the ways in which a spreadsheet rewrites a number."""
    folded = normalize_label(name).casefold()
    return str(Decimal(folded.replace(",", ".")).normalize()) if _NUMBER.fullmatch(folded) else folded


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.casefold()))


def is_plain_number(cell: str) -> bool:
    """Whether a spreadsheet would save this number unchanged, unlike 007 or 1.10."""
    return is_number(cell) and cell == f"{Decimal(fold_spelling(cell)):f}"


def to_name_keys(names: str | Iterable[str]) -> set[str]:
    return {normalize_label(name) for name in ([names] if isinstance(names, str) else names)}


class NameIndex:
    """The names of one version of a gallery: current, former and removed."""

    def __init__(self, state: GalleryState, further_labels: Iterable[str] = ()) -> None:
        """`further_labels` are those of embeddings that have no log."""
        live_labels = (image.label for image in state.images.values() if not image.is_removed)
        labels = dict.fromkeys([*live_labels, *further_labels])
        self.current = {normalize_label(label): label for label in labels if is_individual(label)}
        self._removed = state.removed_names
        self._targets = state.removed_names | state.aliases | self.current
        self._keys_by_spelling: dict[str, list[str]] = {}
        for key in self._targets:
            self._keys_by_spelling.setdefault(fold_spelling(key), []).append(key)

    def resolve_name(self, name: str) -> str | None:
        """Returns the individual's name today, or None if the gallery has never had this exact name."""
        return self._targets.get(normalize_label(name))

    def find_variants(self, name: str) -> list[str]:
        """Returns the individuals whose names equal `name` under `fold_spelling`."""
        return sorted({self._targets[key] for key in self._keys_by_spelling.get(fold_spelling(name), ())})

    def is_removed(self, name: str) -> bool:
        return normalize_label(name) in self._removed and normalize_label(name) not in self.current

    def is_name(self, cell: str) -> bool:
        """A placeholder such as "Skip" is a name only if an individual has exactly that name."""
        return not is_placeholder(cell) or normalize_label(cell) in self._targets

    def describe_unknown(self, name: str) -> str:
        nearest = self.find_variants(name) or difflib.get_close_matches(name, self.current.values(), n=1)
        return f"{name!r}" + (f" (did you mean {nearest[0]!r}?)" if nearest else "")

    def resolve_label(self, label: str, is_marked_new: bool = False) -> str:
        """Returns the name for a label that the user gave with an image. An unknown label starts an individual."""
        if name := self.resolve_name(label):
            return name
        if not is_individual(label) or (is_placeholder(label) and not is_marked_new):
            raise InputError(f"{label!r} is a placeholder, not an individual's name.")
        if not is_marked_new and (variants := self.find_variants(label)):
            raise InputError(
                f"{label!r} is spelt almost like the gallery's {variants[0]!r}. Use that spelling or, if it is "
                f"another individual, pass --new {label!r}."
            )
        return label.strip()


def find_reassigned_names(
    history: GalleryLog, state: GalleryState, labels_checksum: str | None, resolved: Mapping[str, str]
) -> dict[str, str | None]:
    """Finds the names that have passed to another individual since some version, as when two are swapped.

    Args:
        labels_checksum: Identifies that version.
        resolved: For each name as it was used then, the individual that it would mean today.

    Returns:
        For each such name, what its individual is called now, or None if it has been removed.
    """
    version = history.find_version(labels_checksum)
    if version in (None, history.version):
        return {}
    labels_by_key = {image.key: image.label for image in state.get_live_images().values()}
    successors: dict[str, Counter[str | None]] = {}
    for image in history.replay_entries(version).get_live_images().values():
        successors.setdefault(fold_spelling(image.label), Counter())[labels_by_key.get(image.key)] += 1
    inherited_names = {name for counts in successors.values() for name in counts}
    reassigned = {}
    for used_name, name in resolved.items():
        counts = successors.get(fold_spelling(used_name))
        if counts and name not in counts:
            successor = next((label for label, _ in counts.most_common() if label), None)
            if successor or name in inherited_names:
                reassigned[used_name] = successor
    return reassigned
