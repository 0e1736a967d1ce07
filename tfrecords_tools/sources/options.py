"""The options for reading a source. The command line and recipes derive theirs from this one declaration."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from tfrecords_tools.common.arguments import require_type
from tfrecords_tools.common.errors import InputError, make_unknown_name_error


def _make_option_field(description: str, metavar: str | None = None, default: Any = None) -> Any:
    return field(default=default, metadata={"help": description, "metavar": metavar})


@dataclass
class SourceOptions:
    """What `records`, `embed` and `gallery add` all take."""

    images: str | os.PathLike[str] | None = _make_option_field("The directory of a table's images.", "DIR")  # noqa: RUF009
    boxes: Mapping[str, Any] | None = _make_option_field(
        "Named boxes: a table, JSON or a directory. May be repeated.", "NAME=PATH"
    )
    id_column: str | None = _make_option_field("The column of image ids, if it has an unusual name.")
    label_column: str | None = _make_option_field("The column of labels, if it has an unusual name.")
    where: Mapping[str, str] | None = _make_option_field("Take only such rows, as in split=train.", "COLUMN=VALUE")
    label_level: int | Sequence[int] | None = _make_option_field(
        "The level of subdirectories, from 1, that is the label; 0 for none.", "N"
    )
    box_format: str | None = _make_option_field("xyxy, xywh or cxcywh, where the file does not settle it.", "FORM")
    box_unit: str | None = _make_option_field("pixels or percent, where the file does not settle it.", "UNIT")
    box_confidence: float | None = _make_option_field("The lowest confidence of a box that is used.", "X")
    box_category: str | None = _make_option_field("The categories to crop to, or 'all'.", "LIST")
    every_box: bool = _make_option_field("Make an item of each box in an image.", default=False)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "SourceOptions":
        types = {each.name: each.type for each in fields(SourceOptions)}
        for name, value in keywords.items():
            if name not in types:
                raise make_unknown_name_error("argument", name, types)
            require_type(name, value, types[name])
        return cls(**keywords)

    def reject_options(self, source_kind: str, *names: str) -> None:
        """Raises if one of the named options, or without names any option, was given for this kind of source."""
        reject_inapplicable_options(source_kind, **{name: getattr(self, name) for name in names or vars(self)})


def reject_inapplicable_options(source_kind: str, **options: Any) -> None:
    for name, value in options.items():
        if value is not None and value is not False and value not in ({}, [], ()):
            raise InputError(f"--{name.replace('_', '-')} does not apply to {source_kind}.")
