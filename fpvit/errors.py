"""Defines the error for a mistake that the user can put right."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A file, setting or argument cannot be used. The message names it and gives the remedy."""


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """Returns the error for a mistyped name, which suggests the nearest valid one."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(str(name), choices, n=1)
    hint = f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(choices)}."
    return InputError(f"Unknown {kind} '{name}'.{f' {hint}' * bool(choices)}")
