"""Describes the fpvit commands that a launch starts, and packs the user's code that they need.

A config or a plug-in travels with the Python files of its folder. The workers unpack those into a
folder that is named after their content, so a later launch with other content never sees them.
"""

import ast
import dataclasses
import glob
import hashlib
import io
import json
import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fpvit.base.errors import InputError
from fpvit.base.hardware import Hardware
from fpvit.base.plugins import running_file
from fpvit.base.storage import is_remote
from fpvit.base.terminal import printable
from fpvit.cli.launchers import shell
from fpvit.cli.launchers.package import PYTHON, PYTHON_VERSION, modules_on_workers
from fpvit.cli.launchers.shell import Access

if TYPE_CHECKING:
    from fpvit.cli.launchers.preflight import DataPreflight, Preflight

log = logging.getLogger(__name__)

MAKING_DATA = ("synthesize", "prepare")
DISTRIBUTED = (*MAKING_DATA, "train", "evaluate", "embed", "reproduce")
MOST_BYTES, MOST_FILES = 20_000_000, 1000  # A launch sends at most this much of one folder.
_SECRET = re.compile(r"secret|credential|passw(or)?d|(api|private)_?key", re.IGNORECASE)
_TRIAL_S = 600


class LibraryMissing(InputError):
    """The user's code needs a library that is not among fpvit's dependencies."""


@dataclasses.dataclass(frozen=True)
class Command:
    """Holds one fpvit command, with the paths that it reads and writes."""

    words: Sequence[str]  # These follow "fpvit" on the command line.
    inputs: Sequence[str] = ()  # What an earlier command of the job writes is not listed.
    outputs: Sequence[str] = ()
    plugins: Sequence[str] = ()  # These are the values of --plugin.
    preflight: "Preflight | None" = None  # Only a command that trains has one.
    data_preflight: "DataPreflight | None" = None  # Only a command that makes data has one.
    from_hub: Sequence[str] = ()  # These are the models that it fetches from the hub.
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def line(self, program: str) -> list[str]:
        """Returns the words for a machine that lacks this one's environment."""
        settings = [f"{name}={value}" for name, value in self.environment.items()]
        return [*(["env", *settings] if settings else []), program, *self.words]


@dataclasses.dataclass(frozen=True)
class Archive:
    """Holds the files that are sent of one folder, as a zip archive."""

    folder: str  # The workers unpack the archive here, and put this folder on PYTHONPATH.
    content: bytes

    @property
    def name(self) -> str:
        """Returns the archive's file name on the workers."""
        return f"{self.folder}.zip"

    @property
    def unzip(self) -> list[str]:
        """Returns the command that unpacks the archive on a worker."""
        return ["python3", "-m", "zipfile", "-e", self.name, self.folder]


@dataclasses.dataclass(frozen=True)
class Job:
    """Holds the commands of one launch, which run in turn on the same machines."""

    commands: Sequence[Command]
    archives: Sequence[Archive] = ()

    @property
    def inputs(self) -> list[str]:
        """Returns the paths that must exist when the job starts."""
        return [path for command in self.commands for path in command.inputs]

    @property
    def outputs(self) -> list[str]:
        """Returns the paths that the job writes."""
        return [path for command in self.commands for path in command.outputs]

    @property
    def preflights(self) -> list["Preflight"]:
        """Returns the checks of the commands that train."""
        return [command.preflight for command in self.commands if command.preflight]

    @property
    def bucket_documents(self) -> list[str]:
        """Returns the objects that `check` reads if it may reach buckets."""
        checks = [one for c in self.commands for one in (c.data_preflight, c.preflight) if one]
        return [url for check in checks for url in check.bucket_documents]

    def with_code(self, requirements: Sequence[str], include: Sequence[str]) -> "Job":
        """Returns a copy whose config and plug-in files travel in `archives`.

        `requirements` name the libraries that the workers have besides fpvit's dependencies, and
        `include` holds patterns of further files to send from the same folders.
        """
        commands, archives, included = [], {}, set()
        for command in self.commands:
            words = list(command.words)
            for flag, given in _code_of(command, requirements):
                file = Path(given).expanduser().resolve()
                extra = {pattern: _matches(file.parent, pattern) for pattern in include}
                included |= {pattern for pattern, found in extra.items() if found}
                others = [path for found in extra.values() for path in found]
                archive, there = pack(file, requirements, others, is_config=flag == "--config")
                archives[archive.folder] = archive
                for index, word in enumerate(words):
                    if word == f"{flag}={given}":
                        words[index] = f"{flag}={there}"
                    elif word == given and words[index - 1] == flag:
                        words[index] = there
            commands.append(dataclasses.replace(command, words=words))
        if unmatched := [pattern for pattern in include if pattern not in included]:
            raise InputError(
                f"--include {unmatched[0]} matches no file in the folder of a config or a plug-in."
            )
        return Job(commands, list(archives.values()))

    def check_size(self, many_processes: bool, devices: int | None) -> None:
        """Refuses a command or a batch that cannot be shared out. This takes no time."""
        for command in self.commands:
            if many_processes and "--distributed" not in command.words:
                raise InputError(
                    f"'{command.words[0]}' is one process's work, and this launch would start "
                    f"many. Run it here or on a single host. Only {', '.join(DISTRIBUTED)} share "
                    "their work, and not with --beam."
                )
            if command.preflight and devices:
                command.preflight.require_divisible(devices)

    def check(self, hardware: Hardware | None, cores: int | None, access: Access) -> None:
        """Estimates the data on `cores`, and builds each training step for `hardware`.

        This takes seconds. None stands for machines that are not known.
        """
        for command in self.commands:
            for model in command.from_hub:
                from fpvit.cli.launchers.preflight import check_on_hub

                check_on_hub(model, access)
            if command.data_preflight:
                command.data_preflight.run(cores, access)
            if command.preflight:
                command.preflight.run(hardware, access)


def on_disk(paths: Iterable[str]) -> list[str]:
    """Returns the paths that are not in a bucket."""
    return [path for path in paths if not is_remote(path)]


def require_buckets(paths: Iterable[str], reason: str) -> None:
    """Refuses any path that is not in a bucket, and gives the `reason`."""
    if local := on_disk(paths):
        raise InputError(f"{local[0]} is not in a bucket, and {reason}. Give a gs:// path.")


def require_absolute(paths: Iterable[str]) -> None:
    """Refuses a relative path, which would mean another place on the workers."""
    if relative := [path for path in on_disk(paths) if not path.startswith("/")]:
        raise InputError(
            f"The workers cannot see this machine's {relative[0]}. Give a gs:// path, or the "
            "absolute path of a disk that they have mounted."
        )


def pack(
    file: Path,
    requirements: Sequence[str] = (),
    others: Sequence[Path] = (),
    is_config: bool = True,
) -> tuple[Archive, str]:
    """Packs `file`, the Python files of its folder and `others`, and tries them as a worker would.

    Returns:
        The archive, and the path of `file` on the workers.
    """
    folder, installed = file.parent, modules_on_workers(tuple(requirements))
    # On PYTHONPATH, a file with one of these names would hide a library.
    taken = {"fpvit", *sys.stdlib_module_names, *filter(installed.get, installed)}
    modules = _within_limits(_modules_in(folder, taken), folder)
    files = {
        path.relative_to(folder).as_posix(): path
        for path in [*_not_ignored_by_git(modules, file), *others]
    }
    name = file.name
    if name not in files:  # No import can reach the new name.
        name = f"fpvit-config-{re.sub(r'[^-A-Za-z0-9_]', '_', file.stem)}.py"
        files[name] = file
    _within_limits(files.values(), folder)
    archive = _zipped({name: files[name].read_bytes() for name in sorted(files)})
    sent = sorted({printable(path.relative_to(folder).as_posix()) for path in files.values()})
    log.info(
        "For %s, the launch sends %d file(s) of %s, %.1f kB when compressed: %s",
        *(file.name, len(sent), folder, len(archive.content) / 1000, ", ".join(sent)),
    )
    own = {name.partition("/")[0].removesuffix(".py") for name in files}
    lacking = [module for module in installed.keys() - own - taken if module.isidentifier()]
    _try_as_a_worker(file, archive, name, lacking, is_config)
    return archive, f"{archive.folder}/{name}"


def _code_of(command: Command, requirements: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yields the flag and the value of each of the user's files that a command runs."""
    if command.preflight and command.preflight.config_file:
        yield "--config", command.preflight.config_file
    for plugin in command.plugins:
        if plugin.endswith(".py"):
            yield "--plugin", plugin
        elif not requirements:
            raise LibraryMissing(
                f"The workers lack the module {plugin}. Give --plugin a .py file, which is sent to "
                "them, or name the module's library with --requirement."
            )


def _modules_in(folder: Path, taken: Iterable[str] = ()) -> Iterator[Path]:
    """Yields the Python files that an import could name, unless their names suggest a secret.

    It enters only subfolders that directly hold Python files. That keeps it out of data sets, runs
    and virtual environments, however large they are.
    """
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        stem, path = entry.name.removesuffix(".py"), Path(entry)
        if not stem.isidentifier() or stem in taken or _SECRET.search(stem):
            continue
        if entry.is_dir(follow_symlinks=False):
            is_environment = any(os.path.exists(path / n) for n in ("pyvenv.cfg", "conda-meta"))
            if not is_environment and any(path.glob("*.py")):
                yield from _modules_in(path)
        elif entry.is_file() and path.suffix == path.resolve().suffix == ".py":
            yield path


def _not_ignored_by_git(paths: Sequence[Path], file: Path) -> list[Path]:
    """Leaves out what git ignores, unless it ignores `file` too, as in a folder of experiments."""
    if not shutil.which("git"):
        return list(paths)
    line = ["git", "check-ignore", "--no-index", "--stdin", "-z"]
    asked = b"\0".join(map(os.fsencode, [file, *paths]))
    answer = subprocess.run(line, input=asked, capture_output=True, cwd=file.parent).stdout
    ignored = {Path(os.fsdecode(name)) for name in answer.split(b"\0")}
    return [path for path in paths if file in ignored or path not in ignored]


def _matches(folder: Path, pattern: str) -> list[Path]:
    """Returns the files that a pattern of --include names. A wildcard matches no hidden file."""
    if not pattern or os.path.isabs(pattern) or ".." in Path(pattern).parts:
        raise InputError(f"--include {pattern!r} must be a path inside the config's folder.")
    found = (folder / name for name in glob.iglob(pattern, root_dir=folder, recursive=True))
    return _within_limits(filter(Path.is_file, found), folder)


def _within_limits(paths: Iterable[Path], folder: Path) -> list[Path]:
    """Lists the paths, and refuses them as soon as they are too many or too large."""
    sizes: dict[Path, int] = {}
    for path in paths:
        sizes[path] = path.stat().st_size
        if len(sizes) > MOST_FILES or sum(sizes.values()) > MOST_BYTES:
            raise InputError(
                f"A launch sends at most {MOST_FILES:,} files and {MOST_BYTES / 1e6:g} MB of "
                f"{folder}, which has more. The largest so far is "
                f"{max(sizes, key=sizes.__getitem__)}. Give the config and its modules a folder of "
                "their own, and keep large files in a bucket."
            )
    return list(sizes)


def _zipped(contents: Mapping[str, bytes]) -> Archive:
    digest, data = hashlib.sha256(), io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, content in contents.items():
            if not name.isprintable():
                raise InputError(f"{name!r} cannot be sent. Give it a plain name.")
            digest.update(f"{name}\0{len(content)}\0".encode() + content)
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return Archive(f"fpvit-config-{digest.hexdigest()[:12]}", data.getvalue())


def _try_as_a_worker(
    file: Path, archive: Archive, name: str, lacking: list[str], is_config: bool
) -> None:
    """Runs the packed file in a new process and an empty folder, without the modules `lacking`."""
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch).resolve()
        with zipfile.ZipFile(io.BytesIO(archive.content)) as zipped:
            zipped.extractall(folder := home / archive.folder)
        (home / "request").write_text(json.dumps([str(folder / name), lacking, is_config]))
        code = f"import {__name__} as launch; launch.answer_trial()"
        line = ["env", f"PYTHONPATH={folder}", sys.executable, "-P", "-B", "-c", code]
        done = shell.capture(line, _TRIAL_S, home)
        if (home / "answer").exists():
            answer = json.loads((home / "answer").read_text())
        else:
            answer = {"error": f"an error that ended Python: {shell.stderr_tail(done)}"}
    if answer.get("module") in lacking:
        raise LibraryMissing(
            f"{file} needs {answer['module']}, which the workers will lack, because fpvit does not "
            "depend on it. Name its distribution with --requirement."
        )
    if "error" in answer:
        problem = f"raise {answer['error'].replace(f'{folder}{os.sep}', '')}"
    elif is_config and answer["values"] != _values_of(file, is_config):
        problem = "give other values than it does here"
    else:
        return
    raise InputError(
        f"On the workers, {file} would {problem}. They get Python {PYTHON} and only the files that "
        "are listed above. Keep its modules in its folder, name other files there with --include, "
        "name a library with --requirement, and let no value depend on the time or on a path."
    )


def answer_trial() -> None:
    """Is the new process of `_try_as_a_worker`. It reads "request" and writes "answer"."""
    home = Path.cwd()
    file, lacking, is_config = json.loads((home / "request").read_text())
    sys.modules.update(dict.fromkeys(lacking))  # Python refuses to import a name that maps to None.
    try:
        answer = {"values": _values_of(Path(file), is_config)}
        # A lazy module must not be woken, so its attributes are not asked for.
        loaded = [getattr(one, "__dict__", {}).get("__file__") for one in [*sys.modules.values()]]
        for path in map(str, {file, *loaded}):
            if path.startswith(str(home)) and path.endswith(".py"):
                ast.parse(Path(path).read_bytes(), path, feature_version=PYTHON_VERSION)
    except Exception as error:  # This is the user's own code.
        answer = {"error": f"{type(error).__name__}: {error}"}
        if isinstance(error, ModuleNotFoundError) and error.name:
            answer["module"] = error.name.partition(".")[0]
    (home / "answer").write_text(json.dumps(answer))


def _values_of(file: Path, is_config: bool) -> str:
    """Runs a user's file, and returns the config that it gives as text."""

    def plain(value: Any) -> Any:
        return value.to_dict() if hasattr(value, "to_dict") else str(value)

    with running_file(file) as names:
        return json.dumps(names["get_config"]() if is_config else None, default=plain)
