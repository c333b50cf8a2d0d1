"""Finds the files of the user's own modules that a config file imports, directly or not.

A module is the user's own if it is not part of Python, of fpvit or of an installed distribution.
"""

import ast
import contextlib
import csv
import functools
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from fpvit.errors import InputError
from fpvit.launch.config_probe import is_installed, is_standard
from fpvit.launch.package import PYTHON, PYTHON_VERSION, parse_requirement

_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}
_NEVER_TRUE = {"TYPE_CHECKING", "typing.TYPE_CHECKING", "__name__ == '__main__'"}


class LibraryMissing(InputError):
    """The user's code needs a library that is not among fpvit's dependencies."""


@functools.cache
def worker_files(requirements: tuple[str, ...]) -> frozenset[str]:
    """Returns this machine's module files of every distribution that the workers will have too.

    Those are fpvit's dependencies, the `requirements`, and whatever these depend on.
    """
    asked = list(map(parse_requirement, requirements))
    for one in asked:
        if not any(importlib.metadata.distributions(name=one.name)):
            raise InputError(
                f"--requirement {one} is not installed here. Install it, so that the config can be "
                "checked with it."
            )
    waiting, seen = [Requirement("fpvit[tpu]"), *asked], set()
    files: set[str] = set()
    while waiting:
        wanted = waiting.pop()
        if (key := (canonicalize_name(wanted.name), frozenset(wanted.extras))) in seen:
            continue
        seen.add(key)
        for found in importlib.metadata.distributions(name=wanted.name):
            record = csv.reader((found.read_text("RECORD") or "").splitlines())
            root = str(found.locate_file(""))
            files.update(os.path.abspath(os.path.join(root, row[0])) for row in record if row)
            extras = [{"extra": extra} for extra in ("", *wanted.extras)]
            needs = map(Requirement, found.requires or [])
            waiting += [n for n in needs if not n.marker or any(map(n.marker.evaluate, extras))]
    return frozenset(file for file in files if file.endswith((".py", ".so", ".pyd")))


class OwnModules:
    """Follows import statements, including those inside functions, without running any.

    `files` maps each path below a folder on the workers' `sys.path` to its file on this machine.
    """

    def __init__(self, path: list[str], on_workers: frozenset[str]) -> None:
        self._path, self._on_workers = path, on_workers
        self._read: set[Path] = set()
        self.files: dict[str, Path] = {}
        importlib.invalidate_caches()

    def add_imports_of(self, file: Path, package: str = "") -> None:
        """Adds what a source file imports. Refuses an import that would fail on the workers."""
        if file in self._read or file.suffix != ".py":
            return
        self._read.add(file)
        try:
            tree = ast.parse(file.read_bytes(), str(file), feature_version=PYTHON_VERSION)
        except SyntaxError as error:
            raise InputError(f"{file} is not valid Python {PYTHON}: {error}") from None
        for module, names, optional in _imports([tree], package):
            for name in [module, *(f"{module}.{name}" for name in names)]:
                # A name after "from ... import" need not be a module.
                self._follow(name, file, optional, may_be_absent=name != module)

    def add_loaded(self, modules: Mapping[str, str]) -> None:
        """Adds those of the modules that are the user's. This finds imports by a computed name."""
        for name, file in modules.items():
            is_fpvit = name.partition(".")[0] == "fpvit"
            if not is_fpvit and self._is_own(file) and os.path.isfile(file):
                self._follow(name, Path(file), optional=True, may_be_absent=True)

    def _follow(self, name: str, importer: Path, optional: bool, may_be_absent: bool) -> None:
        parts, folders = name.split("."), self._path
        if parts[0] in ("fpvit", "__main__") or parts[0] in sys.stdlib_module_names:
            return
        for depth, part in enumerate(parts):
            spec = PathFinder.find_spec(part, folders) or (None if depth else _by_any_finder(part))
            if spec is None:
                if optional or (may_be_absent and depth == len(parts) - 1):
                    return
                raise InputError(f"{importer} imports {name}, which cannot be found.")
            folders = list(spec.submodule_search_locations or [])
            if not (spec.has_location and spec.origin):
                continue  # This is a namespace package, which has no file of its own.
            if not self._is_own(origin := os.path.abspath(spec.origin)):
                if optional or origin in self._on_workers or is_standard(origin):
                    return
                raise LibraryMissing(
                    f"{importer} imports {'.'.join(parts[: depth + 1])}, which the workers will "
                    "lack, because fpvit does not depend on it. Name its distribution with "
                    "--requirement."
                )
            self._add(Path(origin), parts[:depth], is_package=bool(folders), name=part)

    def _add(self, file: Path, parents: list[str], is_package: bool, name: str) -> None:
        package = [*parents, name] if is_package else parents
        if (place := "/".join([*package, file.name])) not in self.files:
            self.files[place] = file
            # A package goes whole, since it may read its data files or list its own modules.
            for other in _files_in(file.parent) if is_package else ():
                self.files["/".join([*package, *other.relative_to(file.parent).parts])] = other
        self.add_imports_of(file, ".".join(package))

    def _is_own(self, file: str) -> bool:
        return not (file in self._on_workers or is_installed(file) or is_standard(file))


def _by_any_finder(name: str) -> ModuleSpec | None:
    """Finds a module that is not on `sys.path`, such as one of an editable install."""
    return next(filter(None, (finder.find_spec(name, None) for finder in sys.meta_path)), None)


def _files_in(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "__pycache__")):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not folder.resolve().is_relative_to(path.resolve()):  # Skip a loop.
            yield from _files_in(path)


def _imports(
    nodes: Iterable[ast.AST], package: str, optional: bool = False
) -> Iterator[tuple[str, list[str], bool]]:
    """Yields each imported module, the names taken from it, and whether the code can go without."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((alias.name, [], optional) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):  # It climbs above its top-level package.
                module = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), package
                )
                yield module, [alias.name for alias in node.names], optional
        elif isinstance(node, ast.Call) and (module := _imported_by_call(node)):
            yield module, [], optional
        else:
            # The "else" of a condition that is never true always runs.
            certain = node.orelse if isinstance(node, ast.If) else []
            guarded = _is_guard(node)
            for child in ast.iter_child_nodes(node):
                yield from _imports(
                    [child], package, optional or (guarded and child not in certain)
                )


def _imported_by_call(call: ast.Call) -> str:
    if ast.unparse(call.func) not in ("importlib.import_module", "import_module", "__import__"):
        return ""
    name = getattr(call.args[0], "value", None) if call.args else None
    return name if isinstance(name, str) and not name.startswith(".") else ""


def _is_guard(node: ast.AST) -> bool:
    """Says whether the imports inside a statement may fail, or never run."""
    if isinstance(node, ast.If):
        return ast.unparse(node.test) in _NEVER_TRUE
    if isinstance(node, ast.Try):
        caught = [handler.type or ast.Name("BaseException") for handler in node.handlers]
    elif isinstance(node, ast.With):  # This finds contextlib.suppress.
        caught = [item.context_expr for item in node.items]
    else:
        return False
    return any(
        getattr(part, "id", "") in _IMPORT_ERRORS for one in caught for part in ast.walk(one)
    )
