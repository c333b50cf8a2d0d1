"""Keeps the tables to which users add networks, losses and augmentations from their own files.

Code is run only when the user names it. A stored model records where its network came from, but
that name is only ever shown in a message.
"""

import contextlib
import dataclasses
import importlib
import inspect
import os
import re
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from fpvit.base.errors import InputError, unknown

Entry = TypeVar("Entry", bound=type)

_SETTING_TYPES = (bool, int, float, str)
# This holds each class that a user has added, by table and name, with its import path.
_added: dict[tuple[str, str], tuple[type, list[str]]] = {}
_tables: dict[str, "Table"] = {}


class Table:
    """Maps names to classes. The settings of a class are its `Config`, or else its own fields."""

    def __init__(
        self, key: str, base: type, built_in: Mapping[str, type], reserved: tuple[str, ...] = ()
    ) -> None:
        """Makes a table of subclasses of `base`. Messages call a choice from it `key`."""
        self.key, self.built_in, self._base = key, dict(built_in), base
        self._entries, self._reserved = dict(built_in), {*built_in, *reserved}
        _tables[key] = self

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __getitem__(self, name: str) -> Any:
        if name not in self._entries:
            raise InputError(
                f"{unknown(self.key, name, self._entries)} To use one of your own, import its file "
                "first, or add --plugin FILE."
            )
        return self._entries[name]

    def defaults(self, name: str) -> dict[str, Any]:
        """Returns the config keys of an entry, with their default values."""
        return {field.name: field.default for field in dataclasses.fields(_settings(self[name]))}

    def own_keys(self, name: str) -> set[str]:
        """Returns the config keys that a user's entry declares itself, and not through fpvit."""
        classes = () if name in self.built_in else _settings(self[name]).__mro__
        own = [one for one in classes if not one.__module__.startswith("fpvit.")]
        return {key for one in own for key in inspect.get_annotations(one)}

    def register(self, name: str) -> Callable[[Entry], Entry]:
        """Makes a decorator that adds a class. A user's earlier class of that name is replaced."""
        if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
            raise InputError(
                f"The name for {self.key} must be text of lower-case letters, digits and "
                f"underscores, not {name!r}."
            )
        if name in self._reserved:
            raise InputError(f"fpvit itself uses the name '{name}'. Choose another.")

        def add(entry: Entry) -> Entry:
            if not (isinstance(entry, type) and issubclass(entry, self._base)):
                raise InputError(f"'{name}' must be a subclass of fpvit.{self._base.__name__}.")
            _require_plain_settings(name, settings := _settings(entry))
            inherited = _settings(self._base)
            if dataclasses.fields(inherited) and not issubclass(settings, inherited):
                raise InputError(
                    f"The Config of '{name}' must be a subclass of "
                    f"fpvit.{self._base.__name__}.Config."
                )
            self._entries[name] = entry
            _added[self.key, name] = entry, list(sys.path)
            return entry

        return add


def _settings(entry: type) -> Any:
    return getattr(entry, "Config", entry)


def _require_plain_settings(name: str, settings: Any) -> None:
    """Refuses settings that are not a frozen dataclass of plain values with defaults.

    Settings are typed on command lines, stored as JSON and hashed by `jax.jit`.
    """
    parameters = vars(settings).get("__dataclass_params__")
    if not (parameters and parameters.frozen):
        raise InputError(f"Put @dataclass(frozen=True) above {settings.__qualname__} of '{name}'.")
    for field in dataclasses.fields(settings):
        wanted = next((t for t in _SETTING_TYPES if field.type in (t, t.__name__)), None)
        if type(field.default) is not wanted or field.name == "name":
            raise InputError(
                f"The setting '{field.name}' of '{name}' must be a bool, int, float or str with a "
                "default of just that type, and cannot be called 'name'."
            )


def load_plugin(source: str) -> None:
    """Runs a Python file, or imports a module, so that what it registers can be used."""
    path = Path(source).expanduser()
    try:
        if path.suffix == ".py":
            with running_file(path):
                pass
        else:
            with _importing_from(os.getcwd()):
                importlib.import_module(source)
    except Exception as error:  # The user's own code can raise anything.
        raise InputError(f"--plugin {source} raised {type(error).__name__}: {error}") from error


@contextlib.contextmanager
def running_file(path: Path) -> Iterator[dict[str, Any]]:
    """Runs a user's file, and yields the names that it defines.

    Until the block ends, its code can import modules beside it or in the working directory.
    """
    with _importing_from(str(path.resolve().parent), os.getcwd()):
        yield runpy.run_path(str(path), run_name=f"<{path.stem}>")


@contextlib.contextmanager
def _importing_from(*folders: str) -> Iterator[None]:
    """Lets the block import from `folders`. Afterwards their files cannot shadow an import."""
    sys.path[:0] = folders
    importlib.invalidate_caches()  # A notebook may have written a module a moment ago.
    try:
        yield
    finally:
        for folder in folders:
            with contextlib.suppress(ValueError):
                sys.path.remove(folder)


def registered() -> tuple[type, ...]:
    """Returns every class that users have added, so that a cache can tell when one is replaced."""
    return tuple(entry for entry, _ in _added.values())


def code_of(entry: type) -> str:
    """Names the file or module that defines a class, as `--plugin` would take it."""
    return re.sub(r"^<(.*)>$", r"\1.py", entry.__module__)


class RegisteredClasses:
    """Carries this process's registered classes to a child process. It is never stored."""

    def __init__(self) -> None:
        import cloudpickle

        self._entries = [
            (key, name, folders, cloudpickle.dumps(entry))
            for (key, name), (entry, folders) in _added.items()
        ]

    def receive(self) -> None:
        """Registers the classes in the child process, for the tables that it has imported."""
        import cloudpickle

        for key, name, folders, entry in self._entries:
            if key in _tables:
                with _importing_from(*folders):
                    _tables[key].register(name)(cloudpickle.loads(entry))
