"""Defines the error for a user's mistake, and checks the types of the settings that users give."""

import difflib
from collections.abc import Iterable
from typing import Any

_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_TRUTH = {"true": True, "1": True, "false": False, "0": False}


class InputError(ValueError):
    """A file, setting or argument cannot be used. The message names it and gives the remedy."""


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """Returns the error for a mistyped name, which suggests the nearest valid one."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(str(name), choices, n=1)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else f" Choose from: {', '.join(choices)}."
    return InputError(f"Unknown {kind} '{name}'.{hint if choices else ''}")


def convert(key: str, value: Any, kind: type) -> Any:
    """Returns `value` as a `kind`, or refuses it by its `key`. Text is put in lower case."""
    text = str(value).strip().lower()
    try:
        if kind is bool:
            return _TRUTH[text]
        if kind is str:
            return text
        number = float(text)
        if kind is float or number.is_integer():
            return kind(number)
    except (KeyError, ValueError):
        pass
    raise InputError(f"{key} must be {_WORDS[kind]}, not '{value}'.")
