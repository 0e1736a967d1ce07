"""The base of every typed manifest: a dataclass that is stored as JSON."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Self


@dataclass(kw_only=True)
class Manifest:
    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Keys that are not fields are ignored, and missing ones take their defaults."""
        return cls(**{field.name: values[field.name] for field in fields(cls) if field.name in values})

    def to_dict(self) -> dict[str, Any]:
        """A field that is None is left out if that is its default."""
        optional_names = {field.name for field in fields(self) if field.default is None}
        return {name: value for name, value in asdict(self).items() if value is not None or name not in optional_names}
