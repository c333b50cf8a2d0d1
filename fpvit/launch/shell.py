"""Quotes words for a shell, and runs the tools that a launch needs."""

import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from fpvit.errors import InputError

_SOURCES = {
    "gcloud": "Install the Google Cloud CLI",
    "xpk": "Install it with 'pip install xpk', in an environment of its own",
    "sbatch": "Launch from a login node of the cluster",
}


def join(words: Iterable[str]) -> str:
    """Like `shlex.join`, but easier to read where a word is itself a quoted command."""
    return " ".join(
        f'"{word}"' if "'" in word and not re.search(r'["$`\\!]', word) else shlex.quote(word)
        for word in words
    )


def require_form(flag: str, value: str, pattern: str, form: str) -> None:
    if not re.fullmatch(pattern, value):
        raise InputError(f"{flag} must be {form}, not {value!r}.")


def require_name(flag: str, value: str) -> None:
    form = "up to 40 lower-case letters, digits and inner hyphens, starting with a letter"
    require_form(flag, value, r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?", form)


def place_flags(zone: str, project: str | None) -> list[str]:
    """gcloud and xpk spell these alike."""
    require_form("--zone", zone, r"[a-z]+-[a-z0-9]+-[a-z0-9]+", "a zone such as us-east5-b")
    if project is None:
        return [f"--zone={zone}"]
    require_form("--project", project, r"[a-z0-9][-a-z0-9.:]*", "a project's ID")
    return [f"--zone={zone}", f"--project={project}"]


def require_tool(name: str) -> None:
    if not shutil.which(name):
        raise InputError(f"{name} is not on the PATH. {_SOURCES[name]}.")


def capture(
    command: Sequence[str], timeout_s: float, folder: Path | None = None
) -> subprocess.CompletedProcess[str]:
    """Runs a command that gets no input. Running out of time is one more way to fail."""
    # Files, because an ssh that outlives its gcloud would hold a pipe open.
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


def complaint(done: subprocess.CompletedProcess[str]) -> str:
    """The end of what a failed command said."""
    return "\n".join(done.stderr.strip().splitlines()[-20:]) or f"Status {done.returncode}."
