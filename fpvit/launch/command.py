"""Describes the fpvit command that a launch starts, and checks what the workers need for it."""

import dataclasses
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fpvit.errors import InputError
from fpvit.files.storage import is_remote
from fpvit.hardware import Hardware
from fpvit.launch.access import Access
from fpvit.launch.config_files import ConfigFiles, pack_config
from fpvit.launch.imports import LibraryMissing

if TYPE_CHECKING:
    from fpvit.launch.preflight import Preflight

log = logging.getLogger(__name__)

DISTRIBUTED = ("train", "evaluate", "embed", "reproduce")


@dataclasses.dataclass(frozen=True)
class Job:
    """Holds a command, with the paths that it reads and writes."""

    words: Sequence[str]  # These follow "fpvit" on the command line.
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    config_file: str | None = None  # This is a path on the launching machine.
    preflight: "Preflight | None" = None  # Only a command that trains has one.
    plugins: Sequence[str] = ()  # These are the values of --plugin.
    sent: Sequence[ConfigFiles] = ()

    def portable(self, requirements: Sequence[str] = ()) -> "Job":
        """Returns a copy whose config and plug-in files travel in `sent`, with their imports."""
        files = [("--config", self.config_file)] if self.config_file else []
        files += [("--plugin", plugin) for plugin in self.plugins if plugin.endswith(".py")]
        if not requirements and (modules := [p for p in self.plugins if not p.endswith(".py")]):
            raise LibraryMissing(
                f"The workers lack the module {modules[0]}. Give --plugin a .py file, which is "
                "sent to them, or name the module's library with --requirement."
            )
        words, sent = list(self.words), []
        for flag, file in files:
            packed = pack_config(Path(file).expanduser(), requirements, flag == "--config")
            if packed.names:
                tops = dict.fromkeys(name.partition("/")[0] for name in packed.names)
                log.info("%s is sent with %s.", file, ", ".join(tops))
            for index, word in enumerate(words):
                if word == f"{flag}={file}":
                    words[index] = f"{flag}={packed.config}"
                elif word == file and words[index - 1] == flag:
                    words[index] = packed.config
            sent.append(packed)
        unique = list({packed.folder: packed for packed in sent}.values())
        return dataclasses.replace(self, words=words, config_file=None, plugins=(), sent=unique)

    @property
    def python_path(self) -> str:
        """Returns the folders that the workers unpack `sent` into, as PYTHONPATH lists them."""
        return ":".join(packed.folder for packed in self.sent)

    def check_size(self, many_processes: bool, devices: int | None) -> None:
        """Refuses a command or a batch that cannot be shared out. This takes no time."""
        if many_processes and self.words[0] not in DISTRIBUTED:
            raise InputError(
                f"'{self.words[0]}' is one process's work, and this launch would start many. Run "
                f"it here or on a single host. Only {', '.join(DISTRIBUTED)} share their work."
            )
        if self.preflight and devices:
            self.preflight.require_divisible(devices)

    def rehearse(self, hardware: Hardware | None, access: Access) -> None:
        """Builds each training step of the command for `hardware`, which takes seconds."""
        if self.preflight:
            self.preflight.run(hardware, access)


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
