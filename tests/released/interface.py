"""Runs commands, and lists the keys of the JSON that they give."""

import contextlib
import io
import runpy
from unittest import mock


def run_command(*words):
    """Runs `python -m fpvit` in this process, and returns its exit status and its output."""
    out, status = io.StringIO(), 0
    with mock.patch("sys.argv", ["fpvit", *map(str, words)]), contextlib.redirect_stdout(out):
        try:
            runpy.run_module("fpvit", run_name="__main__")
        except SystemExit as stop:
            status = stop.code or 0
    return status, out.getvalue()


def flattened(values, prefix=""):
    """Turns nested dictionaries into one, with dotted keys."""
    flat = {}
    for key, value in values.items():
        nested = isinstance(value, dict)
        flat |= flattened(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


def keys_of(value, prefix=""):
    """Returns the dotted path of every key in a JSON value. The items of a list share one path."""
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item, f"{prefix}[]")}
    if not isinstance(value, dict):
        return set()
    paths = {f"{prefix}.{key}": item for key, item in value.items()}
    return {*paths, *(key for path, item in paths.items() for key in keys_of(item, path))}
