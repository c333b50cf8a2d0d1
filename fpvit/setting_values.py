"""Gives a setting's value its type, whether it was typed on a command line or set in Python."""

from typing import Any

from fpvit.errors import InputError

_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_TRUTH = {"true": True, "1": True, "false": False, "0": False}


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
