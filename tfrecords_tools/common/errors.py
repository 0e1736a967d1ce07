"""The error that users see."""

import difflib
from collections.abc import Iterable, Sequence


class InputError(ValueError):
    """A mistake that the user can fix. The message names the file, row and cause."""


def format_list(items: Sequence[object], max_count: int = 20) -> str:
    """Formats `items` as indented lines, truncated after `max_count`."""
    lines = [f"\n  {item}" for item in items[:max_count]]
    if len(items) > max_count:
        lines.append(f"\n  … and {len(items) - max_count:,} more")
    return "".join(lines)


def make_unknown_name_error(name_kind: str, name: str, choices: Iterable[str], advice: str = "") -> InputError:
    """Returns an error for an unknown `name` that suggests the closest of `choices`."""
    names = list(choices)
    close_matches = difflib.get_close_matches(name, names, n=1, cutoff=0.5)
    hint = f"Did you mean {close_matches[0]!r}?" if close_matches else f"Known: {', '.join(names) or 'none'}."
    return InputError(f"Unknown {name_kind} {name!r}. {hint} {advice}".strip())
