"""The user's own parts, named on the command line as MODULE:ATTRIBUTE. No file's content leads here."""

import os
import pkgutil
import re
import sys
from typing import Any

from tfrecords_tools.common.errors import InputError

REFERENCE_PATTERN = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")
registered_references: list[str] = []
"""For a subprocess that needs the same parts."""


def is_reference(value: object) -> bool:
    return isinstance(value, str) and bool(REFERENCE_PATTERN.fullmatch(value))


def import_part(reference: str) -> Any:
    """The module may also be in the current directory."""
    if not is_reference(reference):
        raise InputError(f"Expected MODULE:ATTRIBUTE, not {reference!r}.")
    sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(reference)
    except (ImportError, AttributeError) as error:
        raise InputError(f"{reference}: {error}.") from None


def register_part(reference: str) -> str:
    """Returns the name by which settings refer to the backbone or objective."""
    part = import_part(reference)
    from tpu_training.models.backbones import Backbone, register_backbone
    from tpu_training.models.objectives import Objective, register_objective

    registered_references.append(reference)
    if isinstance(part, Backbone):
        return register_backbone(part)
    if isinstance(part, type) and issubclass(part, Objective):
        return register_objective(part)
    raise InputError(f"{reference} is a {type(part).__name__}, not a Backbone or a subclass of Objective.")
