"""Packs a config file with the user's modules that it imports, for workers that have neither.

The files are unpacked into a folder whose name is a hash of their content. A later launch with
other content therefore never sees them.
"""

import dataclasses
import hashlib
import io
import json
import os
import re
import sys
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fpvit.errors import InputError
from fpvit.launch import config_probe, shell
from fpvit.launch.imports import OwnModules, worker_files

MOST_BYTES = 20_000_000
_COMPILED = (".so", ".pyd", ".dylib")
_PROBE_S = 600


@dataclasses.dataclass(frozen=True)
class ConfigFiles:
    """Holds a config file and its modules as a zip archive."""

    folder: str  # The workers unpack the archive here, and put this folder on PYTHONPATH.
    archive: bytes
    names: Sequence[str]  # These are the files other than the config.
    config_name: str

    @property
    def archive_name(self) -> str:
        """Returns the archive's file name on the workers."""
        return f"{self.folder}.zip"

    @property
    def config(self) -> str:
        """Returns the path of the config file on the workers."""
        return f"{self.folder}/{self.config_name}"

    @property
    def unpacking(self) -> list[str]:
        """Returns the command that unpacks the archive on a worker."""
        return ["python3", "-m", "zipfile", "-e", self.archive_name, self.folder]


def pack_config(
    config: Path, requirements: Sequence[str] = (), has_values: bool = True
) -> ConfigFiles:
    """Collects what `config` needs, and tests that it gives the same values from that alone.

    `requirements` name the distributions that the workers have besides fpvit's own dependencies.
    A plug-in file is packed in the same way, but it has no `get_config()` to give values.
    """
    config, on_workers = config.resolve(), worker_files(tuple(requirements))
    here = _probe(config, has_values, [str(config.parent), os.getcwd()], Path.cwd())
    if "error" in here:
        raise InputError(f"{config} raised {here['error']}")
    modules = OwnModules(here["path"], on_workers)
    modules.add_imports_of(config)
    modules.add_loaded(here["modules"])
    # No import can name this file, so it hides no module. A trained model records the name.
    own = f"fpvit-config-{re.sub(r'[^-A-Za-z0-9_]', '_', config.stem)}.py"
    files = modules.files | {own: config}
    _require_sendable(files)
    packed = _zipped({name: files[name].read_bytes() for name in sorted(files)}, own)
    _require_same_without_the_rest(config, packed, here["values"], on_workers)
    return packed


def _require_sendable(files: Mapping[str, Path]) -> None:
    if compiled := [file for file in files.values() if file.suffix in _COMPILED]:
        raise InputError(
            f"The config needs {compiled[0]}, which was compiled for this machine. Install its "
            "package, and name that with --requirement."
        )
    sizes = {file: file.stat().st_size for file in files.values()}
    if (total := sum(sizes.values())) > MOST_BYTES:
        raise InputError(
            f"The config and its modules take {total / 1e6:,.1f} MB, and a launch sends at most "
            f"{MOST_BYTES / 1e6:g} MB. A package is sent whole, so move large files out of it, "
            f"starting with {max(sizes, key=sizes.__getitem__)}."
        )


def _zipped(contents: Mapping[str, bytes], config_name: str) -> ConfigFiles:
    digest, data = hashlib.sha256(), io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, content in contents.items():
            if not name.isprintable():
                raise InputError(f"The config's package holds {name!r}. Give it a plain name.")
            digest.update(f"{name}\0{len(content)}\0".encode() + content)
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    names = [name for name in contents if name != config_name]
    return ConfigFiles(
        f"fpvit-config-{digest.hexdigest()[:12]}", data.getvalue(), names, config_name
    )


def _require_same_without_the_rest(
    config: Path, packed: ConfigFiles, values: Any, on_workers: frozenset[str]
) -> None:
    """Runs the packed config in an empty folder, with only the modules that a worker has."""
    with tempfile.TemporaryDirectory() as name:
        home = Path(name).resolve()
        with zipfile.ZipFile(io.BytesIO(packed.archive)) as archive:
            archive.extractall(folder := home / packed.folder)
        visible = [*on_workers, *(str(folder / name) for name in packed.names)]
        there = _probe(home / packed.config, values is not None, [str(folder)], home, visible)
    if "error" in there:
        problem = f"raise {there['error'].replace(f'{folder}{os.sep}', '')}"
    elif there["values"] != values:
        problem = "give other values than it does here"
    else:
        return
    raise InputError(
        f"On the workers, {config} would {problem}. They get only the modules and packages that "
        "it imports. Keep a data file inside such a package, name a library with --requirement, "
        "and let no value depend on the time or on a file's path."
    )


def _probe(
    config: Path, has_values: bool, first: list[str], folder: Path, visible: list[str] | None = None
) -> dict[str, Any]:
    """Runs a config in `folder`, with `first` at the front of `sys.path`."""
    path = [*first, *map(os.path.abspath, sys.path)]
    with tempfile.TemporaryDirectory() as scratch:
        exchange = Path(scratch, "probe.json")
        request = {"config": str(config), "has_values": has_values, "path": path}
        exchange.write_text(json.dumps(request | {"visible": visible}))
        line = [sys.executable, "-P", "-B", config_probe.__file__, str(exchange)]
        done = shell.capture(line, _PROBE_S, folder)
        answer = json.loads(exchange.read_text())
    if done.returncode or "config" in answer:
        return {"error": f"an error that ended Python: {shell.complaint(done)}"}
    return answer
