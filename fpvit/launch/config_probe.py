"""Runs a config file in a process of its own, and reports the config and what it imported.

`fpvit.launch.config_files` starts this script with the name of a JSON file. The file holds the
request, and the answer takes its place. The script imports only the standard library, so every
other module that it reports was imported by the config.
"""

import json
import os
import runpy
import sys
import sysconfig
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any


class _Filtered:
    """Wraps one of Python's module finders, and hides the modules that a worker would lack."""

    def __init__(self, finder: Any, is_visible: Callable[[str], bool]) -> None:
        self._finder, self._is_visible = finder, is_visible

    def __getattr__(self, name: str) -> Any:
        return getattr(self._finder, name)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = self._finder.find_spec(name, path, target)
        if spec and spec.has_location and name.partition(".")[0] != "fpvit":
            return spec if self._is_visible(os.path.abspath(spec.origin)) else None
        return spec


def is_standard(file: str) -> bool:
    """Says whether a module's file belongs to Python's standard library."""
    return not is_installed(file) and Path(file).is_relative_to(sysconfig.get_path("stdlib"))


def is_installed(file: str) -> bool:
    """Says whether a module's file was put there by an installer such as pip."""
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def _probe(
    config: str, has_values: bool, path: list[str], visible: list[str] | None
) -> dict[str, Any]:
    """Runs a config file, and reports its values and the modules that it imported.

    If `visible` is given, only those files, fpvit and the standard library can be imported.
    """
    sys.path[:] = path
    if visible is not None:
        files = set(visible)
        sys.meta_path[:] = [
            _Filtered(finder, lambda file: file in files or is_standard(file))
            for finder in sys.meta_path
        ]
    before = set(sys.modules)
    try:
        names = runpy.run_path(config)
        values: Any = names["get_config"]() if has_values else None
        values = values.to_dict() if hasattr(values, "to_dict") else values
    except Exception as error:  # This is the user's own code.
        return {"error": f"{type(error).__name__}: {error}"}
    modules = {
        name: file
        for name, module in list(sys.modules.items())
        if name not in before and isinstance(file := _file_of(module), str)
    }
    return {"values": values, "modules": modules, "path": list(map(os.path.abspath, sys.path))}


def _file_of(module: object) -> object:
    return getattr(module, "__dict__", {}).get("__file__")  # A lazy module must not be woken.


def _plain(value: Any) -> Any:
    return value.to_dict() if hasattr(value, "to_dict") else str(value)


if __name__ == "__main__":
    exchange = Path(sys.argv[1])
    exchange.write_text(json.dumps(_probe(**json.loads(exchange.read_text())), default=_plain))
