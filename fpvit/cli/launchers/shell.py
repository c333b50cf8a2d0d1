"""Quotes words for a shell, runs the tools that a launch needs, and says what they can reach."""

import dataclasses
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from fpvit.base.errors import InputError

_SOURCES = {
    "gcloud": "Install the Google Cloud CLI",
    "xpk": "Install it with 'pip install xpk', in an environment of its own",
    "sbatch": "Launch from a login node of the cluster",
}


@dataclasses.dataclass(frozen=True)
class Access:
    """Says how much of a job's data a check may look at."""

    # This returns a bucket's object, or None if it is out of reach. A dry run has no such function.
    read_object: Callable[[str], bytes | None] | None = None
    same_disk: bool = False  # The job sees the disks of the launching machine, as on Slurm.


def join(words: Iterable[str]) -> str:
    """Quotes words for bash, in a form that can be printed, copied and run unchanged."""
    return " ".join(map(_quote, words))


def escaped(word: str) -> str:
    """Quotes a word for bash in ASCII alone, with a hexadecimal escape for each special byte."""
    special = rb"[^-\w./:=,+@% ()\[\]]"
    text = re.sub(special, lambda byte: b"\\x%02x" % byte[0][0], os.fsencode(word))
    return f"$'{text.decode()}'"


def in_turn(lines: Sequence[str]) -> str:
    """Joins quoted commands into one line of bash, which ends at the first that fails.

    SIGTERM reaches whichever command is running, so that it can save its work.
    """
    *earlier, last = lines
    if not earlier:
        return f"exec {last}"
    waits = [f"{line} & wait $! || exit" for line in earlier]
    return "; ".join(["trap 'kill $!; wait $!; exit 143' TERM", *waits, f"exec {last}"])


def _quote(word: str) -> str:
    # Printing would turn a byte that is not text in the output's encoding into other characters.
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    garbled = not word.isascii() and word.encode(encoding, "replace") != os.fsencode(word)
    if garbled or not word.isprintable():
        return escaped(word)
    if "'" in word and not re.search(r'["$`\\!]', word):
        return f'"{word}"'  # This is easier to read where the word is itself a quoted command.
    return shlex.quote(word)


def require_form(flag: str, value: str, pattern: str, form: str) -> None:
    """Refuses a flag's value unless it matches `pattern`, which `form` puts into words."""
    if not re.fullmatch(pattern, value):
        raise InputError(f"{flag} must be {form}, not {value!r}.")


def require_name(flag: str, value: str) -> None:
    """Refuses a value that Google Cloud would not take as the name of a resource."""
    form = "up to 40 lower-case letters, digits and inner hyphens, starting with a letter"
    require_form(flag, value, r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?", form)


def place_flags(zone: str, project: str | None) -> list[str]:
    """Returns the flags for a zone and a project, which gcloud and xpk spell alike."""
    require_form("--zone", zone, r"[a-z]+-[a-z0-9]+-[a-z0-9]+", "a zone such as us-east5-b")
    if project is None:
        return [f"--zone={zone}"]
    require_form("--project", project, r"[a-z0-9][-a-z0-9.:]*", "a project's ID")
    return [f"--zone={zone}", f"--project={project}"]


def require_tool(name: str) -> None:
    """Refuses to go on if a program is not on the PATH, and says where to get it."""
    if not shutil.which(name):
        raise InputError(f"{name} is not on the PATH. {_SOURCES[name]}.")


def capture(
    command: Sequence[str], timeout_s: float, folder: Path | None = None
) -> subprocess.CompletedProcess[str]:
    """Runs a command without input and returns its output. A timeout gives status 124."""
    # The output goes to files, because an ssh that outlives its gcloud would hold a pipe open.
    with tempfile.TemporaryFile("a+b") as out, tempfile.TemporaryFile("a+b") as err:
        try:
            status = subprocess.call(
                command,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                cwd=folder,
                timeout=timeout_s,
            )
        except subprocess.TimeoutExpired:
            status = 124
            err.write(f"No answer in {timeout_s:g} seconds.".encode())
        out.seek(0)
        err.seek(0)
        texts = [file.read().decode(errors="replace") for file in (out, err)]
    return subprocess.CompletedProcess(command, status, *texts)


def stderr_tail(done: subprocess.CompletedProcess[str]) -> str:
    """Returns the last lines that a failed command wrote to standard error."""
    return "\n".join(done.stderr.strip().splitlines()[-20:]) or f"Status {done.returncode}."
