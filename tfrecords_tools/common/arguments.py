"""Checking a public function's arguments against its annotations, before it does any work."""

import collections.abc
import functools
import inspect
import numbers
import os
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, ParamSpec, TypeVar, Union

from tfrecords_tools.common.errors import InputError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
_TYPE_NAMES = {
    str: "text",
    int: "an integer",
    float: "a number",
    bool: "True or False",
    types.NoneType: "None",
    os.PathLike: "a path",
    collections.abc.Sequence: "a list",
    collections.abc.Mapping: "a dictionary",
    collections.abc.Callable: "a function",
}


def check_argument_types(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """`Annotated[T, predicate, description]` replaces the check of T."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call_checked(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        for name, value in signature.bind(*arguments, **keywords).arguments.items():
            parameter = signature.parameters[name]
            if parameter.kind != parameter.VAR_KEYWORD and parameter.annotation is not parameter.empty:
                for each in value if parameter.kind == parameter.VAR_POSITIONAL else [value]:
                    require_type(name, each, parameter.annotation)
        return function(*arguments, **keywords)

    return call_checked


def require_type(name: str, value: Any, annotation: Any) -> None:
    if not _is_instance(value, annotation):
        raise InputError(f"{name} must be {_describe_type(annotation)}, not {type(value).__name__} {value!r:.60}.")


def _is_instance(value: Any, annotation: Any) -> bool:
    origin, parts = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin is Annotated:
        return parts[1](value)
    if origin in (Union, types.UnionType):
        return any(_is_instance(value, part) for part in parts)
    if origin is Literal:
        return isinstance(value, str) and value in parts
    if origin in (int, float):
        return isinstance(value, numbers.Integral if origin is int else numbers.Real) and not isinstance(value, bool)
    if origin is bool:
        return getattr(value, "ndim", 0) == 0 and value in (True, False)
    if origin in (collections.abc.Sequence, tuple):  # Also an array, a set, and one name in place of several.
        is_collection = isinstance(value, collections.abc.Collection) and not isinstance(value, Mapping)
        return is_collection and all(_is_instance(item, parts[0]) for item in value)
    return origin is Any or isinstance(value, origin)


def _describe_type(annotation: Any) -> str:
    origin, parts = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin in (Union, types.UnionType):
        return " or ".join(dict.fromkeys(map(_describe_type, parts)))
    if origin in (Annotated, Literal):
        return parts[2] if origin is Annotated else " or ".join(map(repr, parts))
    return _TYPE_NAMES.get(origin) or f"a {origin.__name__}"
