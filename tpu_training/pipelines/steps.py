"""The steps that a recipe is made of."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Verbs(NamedTuple):
    """The package's verbs. The `pipeline` verb passes them in, as they belong to a layer above this one."""

    records: Callable[..., Any]
    train: Callable[..., Any]
    embed: Callable[..., Any]
    concat: Callable[..., Any]
    fuse: Callable[..., Any]
    search: Callable[..., Any]
    identify: Callable[..., Any]
    balance: Callable[..., Any]
    score: Callable[..., Any]
    report: Callable[..., Any]
