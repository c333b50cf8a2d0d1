"""The fpvit command that a launch starts, and what can be checked about it beforehand."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from fpvit.errors import InputError
from fpvit.storage import is_remote

DISTRIBUTED = ("train", "evaluate", "embed", "reproduce")


@dataclasses.dataclass(frozen=True)
class Job:
    words: Sequence[str]  # What follows "fpvit".
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    config_file: str | None = None
    checks: Sequence[Callable[[int], None]] = ()  # Of the number of devices.
    files: Mapping[str, bytes] = dataclasses.field(default_factory=dict)  # For its folder.

    def portable(self) -> "Job":
        """With its config file among `files`, under a name that changes with the content."""
        if self.config_file is None:
            return self
        content = Path(self.config_file).expanduser().read_bytes()
        name = f"fpvit-config-{hashlib.sha256(content).hexdigest()[:12]}.py"
        words = list(self.words)
        for index, word in enumerate(words):
            if word == f"--config={self.config_file}":
                words[index] = f"--config={name}"
            elif word == self.config_file and words[index - 1] == "--config":
                words[index] = name
        return dataclasses.replace(self, words=words, config_file=None, files={name: content})

    def check_size(self, many_processes: bool, devices: int | None) -> None:
        if many_processes and self.words[0] not in DISTRIBUTED:
            raise InputError(
                f"'{self.words[0]}' is one process's work, and this launch would start many. Run "
                f"it here or on a single host. Only {', '.join(DISTRIBUTED)} share their work."
            )
        if devices:
            for check in self.checks:
                check(devices)


def on_disk(paths: Iterable[str]) -> list[str]:
    return [path for path in paths if not is_remote(path)]


def require_buckets(paths: Iterable[str], reason: str) -> None:
    if local := on_disk(paths):
        raise InputError(f"{local[0]} is not in a bucket, and {reason}. Give a gs:// path.")


def require_absolute(paths: Iterable[str]) -> None:
    if relative := [path for path in on_disk(paths) if not path.startswith("/")]:
        raise InputError(
            f"The workers cannot see this machine's {relative[0]}. Give a gs:// path, or the "
            "absolute path of a disk that they have mounted."
        )
