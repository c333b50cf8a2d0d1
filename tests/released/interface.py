"""Describes the public interface as plain data, for the release and for today's code alike."""

import contextlib
import dataclasses
import inspect
import io
import re
import runpy
from unittest import mock

import fpvit

# Users call these through syntax, as in `len(gallery)` and `if result:`.
SPECIAL_METHODS = ("__init__", "__call__", "__len__", "__bool__")


def run_command(*words):
    """Runs `python -m fpvit` in this process, and returns its exit status and its output."""
    out, status = io.StringIO(), 0
    with mock.patch("sys.argv", ["fpvit", *map(str, words)]), contextlib.redirect_stdout(out):
        try:
            runpy.run_module("fpvit", run_name="__main__")
        except SystemExit as stop:
            status = stop.code or 0
    return status, out.getvalue()


def flags_of(command):
    """Returns each flag that a command's help lists, and whether the flag takes a value."""
    status, text = run_command(*command.split(), "--help")
    assert status == 0
    return {
        flag: bool(value) for flag, value in re.findall(r"^  (--[-a-z]+)( \S)?", text, re.MULTILINE)
    }


def parameters_of(function):
    """Returns the name, kind and default of each parameter, in order."""
    return [
        [one.name, one.kind.name, "required" if one.default is one.empty else repr(one.default)]
        for one in inspect.signature(function).parameters.values()
        if one.name != "self"
    ]


def members_of(kind):
    """Returns the parameters of each public method of a class, and None for each property."""
    members = {}
    for name, member in inspect.getmembers(kind):
        if name.startswith("_") and name not in SPECIAL_METHODS:
            continue
        if inspect.isfunction(member) or inspect.ismethod(member):
            members[name] = parameters_of(member)
        elif isinstance(member, property):
            members[name] = None
    return members


def fields_of(kind):
    return [one.name for one in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []


def public_object(name):
    return getattr(fpvit.plots, name[6:]) if name.startswith("plots.") else getattr(fpvit, name)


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
