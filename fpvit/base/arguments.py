"""Holds the arguments of public functions to their annotations.

Python would take the text "false" for true, and a text where several are wanted for its letters.
A library for this, such as beartype, would slow the start of `compare`. It would also refuse what
is right here, such as NumPy's numbers, an array for a sequence, or a path in a bucket.
"""

import contextlib
import functools
import inspect
import numbers
import os
import re
import reprlib
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from fpvit.base.errors import InputError
from fpvit.base.storage import is_path

if TYPE_CHECKING:
    import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])


class WrongType(InputError, TypeError):
    """An argument has the wrong type."""


class _Kind(NamedTuple):
    words: str
    fits: Callable[[Any], bool]


def _is_number(kind: type, value: object) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


_ANYTHING = _Kind("anything", lambda value: True)
_PLAIN: dict[object, _Kind] = {
    types.NoneType: _Kind("None", lambda value: value is None),
    bool: _Kind("True or False", lambda value: isinstance(value, bool)),
    int: _Kind("a whole number", functools.partial(_is_number, numbers.Integral)),
    float: _Kind("a number", functools.partial(_is_number, numbers.Real)),
    str: _Kind("text", lambda value: isinstance(value, str)),
    os.PathLike: _Kind("a path", is_path),
}


def checked(function: Function) -> Function:
    """Makes a function, or a dataclass's constructor, refuse an argument of the wrong type.

    A NumPy number becomes a plain one. Prints, arrays and the items of an iterator are left to the
    code that reads them.
    """
    if isinstance(function, type):
        cast(Any, function).__init__ = checked(vars(function)["__init__"])
        return cast(Function, function)
    parameters = inspect.signature(function).parameters
    kinds = {name: _kind_of(parameter.annotation) for name, parameter in parameters.items()}

    def check(name: str, value: Any) -> Any:
        if (kind := kinds.get(name, _ANYTHING)) is _ANYTHING:
            return value
        if not kind.fits(value := _plain(value)):
            raise WrongType(
                f"{function.__qualname__.removesuffix('.__init__')}() takes {kind.words} for "
                f"'{name}', not {reprlib.repr(value)}. {_meaning(function, name)}".strip()
            )
        return value

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        first, surplus = map(check, parameters, arguments), arguments[len(parameters) :]
        return function(*first, *surplus, **{key: check(key, keywords[key]) for key in keywords})

    return cast(Function, call)


def as_numbers(value: object, name: str) -> "np.ndarray":
    """Returns an argument as an array of real numbers. NumPy alone would also convert text."""
    import numpy as np  # The launchers need no numerical library.

    with contextlib.suppress(TypeError, ValueError):  # The rows have different lengths.
        if np.can_cast((array := np.asarray(value)).dtype, float):
            return array
    raise WrongType(f"'{name}' must be an array of numbers, not {reprlib.repr(value)}.")


def _meaning(function: Callable[..., Any], name: str) -> str:
    """Returns what a function's docstring says of a parameter."""
    found = re.search(rf"^    {name}: (.*(\n {{8}}.*)*)", inspect.getdoc(function) or "", re.M)
    return f"({' '.join(found[1].split())})" if found else ""


def _plain(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) == () else value


def _kind_of(hint: Any) -> _Kind:
    origin, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in _PLAIN:
        return _PLAIN[origin]
    if origin in (typing.Union, types.UnionType):
        kinds = list(map(_kind_of, parts))
        if _ANYTHING in kinds:
            return _ANYTHING
        words = " or ".join(kind.words for kind in kinds).replace("text or a path", "a path")
        return _Kind(words, lambda value: any(kind.fits(value) for kind in kinds))
    if origin is typing.Literal:
        words = " or ".join(map(repr, parts))
        return _Kind(words, lambda value: (type(value), value) in [(type(p), p) for p in parts])
    if origin is Mapping:
        keys, values = map(_kind_of, parts)
        words = f"a dict (of {values.words}, by {keys.words})"
        return _Kind(words, functools.partial(_is_mapping, keys, values))
    if origin in (Iterable, Sequence, tuple):
        items = _kind_of(parts[0])
        if items is _ANYTHING:
            return _ANYTHING
        words = f"a list (each {items.words})"
        return _Kind(words, functools.partial(_is_many, items, origin is not Iterable))
    is_open = origin in (Any, inspect.Parameter.empty) or not isinstance(origin, type)
    if is_open or origin.__module__.startswith(("numpy", "jaxtyping", "typing")):
        return _ANYTHING
    return _Kind(f"a {origin.__name__}", lambda value: isinstance(value, origin))


def _is_mapping(keys: _Kind, values: _Kind, value: Any) -> bool:
    """Takes anything with items, since a ConfigDict is no Mapping."""
    return hasattr(value, "items") and all(
        keys.fits(k) and values.fits(v) for k, v in value.items()
    )


def _is_many(items: _Kind, is_ordered: bool, value: object) -> bool:
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | bytearray | memoryview):
        return False
    if is_ordered and isinstance(value, set | frozenset | Mapping):
        return False
    return isinstance(value, Iterator) or all(map(items.fits, map(_plain, value)))
