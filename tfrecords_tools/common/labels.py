"""Which labels name an individual, and which of them name the same one."""

import re
import unicodedata
from collections.abc import Iterable

NEW_INDIVIDUAL = "new_individual"
NEW_PLACEHOLDERS = frozenset({NEW_INDIVIDUAL, "new individual", "new_whale"})
"""Labels that mark an individual as absent from the known identities."""
UNKNOWN_PATTERN = re.compile(
    r"(un(known|identified|identifiable|labell?ed|assigned|named|sorted|matched|determined)|not[ _-]?identified)"
    r"([ _-]?(individual|animal|id|image|photo)s?)?|no[ _-]?(id|label)|[?_–—-]*|-1|n/a|<na>"
    r"|#(n/a|value!|ref!|name\?|div/0!|null!|num!)",
    re.IGNORECASE,
)
"""Labels that are equivalent to a missing label. A numbered one, as `unknown 7`, is a provisional individual."""
AMBIGUOUS_MISSING_VALUES = frozenset({"na", "nan", "none", "null"})
"""In lower case. As a label, each could also be a name."""
_INVISIBLE_CHARACTERS = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff\u00ad"))


def normalize_label(label: str) -> str:
    """Normalizes Unicode, invisible characters and whitespace. Letter case is preserved."""
    if not label.isascii():
        label = unicodedata.normalize("NFC", label.translate(_INVISIBLE_CHARACTERS))
    return " ".join(label.replace("%20", " ").split())


def is_new_individual(label: str) -> bool:
    return normalize_label(label).lower() in NEW_PLACEHOLDERS


def is_individual(label: str) -> bool:
    return not is_unknown(label) and not is_new_individual(label)


def is_unknown(label: str) -> bool:
    return bool(UNKNOWN_PATTERN.fullmatch(normalize_label(label)))


def is_missing_value(cell: str) -> bool:
    """For a cell that cannot be a name, such as a date or an encounter."""
    return is_unknown(cell) or cell.lower() in (*AMBIGUOUS_MISSING_VALUES, "nat")


def collect_individuals(labels: Iterable[str]) -> set[str]:
    return {normalize_label(label) for label in set(labels) if is_individual(label)}


def normalize_label_spellings(labels: list[str]) -> list[str]:
    """Maps each label to its first spelling, and those that mean "unknown" to the empty string."""
    first_spellings: dict[str, str] = {}
    spellings = {}
    for label in dict.fromkeys(labels):
        key = normalize_label(label)
        spellings[label] = "" if UNKNOWN_PATTERN.fullmatch(key) else first_spellings.setdefault(key, label)
    return [spellings[label] for label in labels]


def count_placeholders(labels: list[str]) -> int:
    placeholders = {label for label in set(labels) if not is_individual(label)}
    return sum(label in placeholders for label in labels) if placeholders else 0
