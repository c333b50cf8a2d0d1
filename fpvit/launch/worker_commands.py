"""Builds the commands that take a job to a TPU's workers. A dry run prints the same ones."""

import dataclasses
import secrets
import shutil
import time
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from fpvit.files.storage import is_remote
from fpvit.launch import package, shell, worker
from fpvit.launch.command import Job, on_disk
from fpvit.launch.gcloud import WORKER_FILE, Gcloud, is_pattern, list_objects

_UV, _VENV = f"{worker.HOME}/uv", f"{worker.HOME}/venv"


@dataclasses.dataclass(frozen=True)
class Check:
    """Pairs a command with the problem that its failure shows."""

    command: list[str]
    problem: str


class Steps:
    """Holds one job, and builds the commands that check, install and start it."""

    def __init__(
        self, gcloud: Gcloud, job: Job, source: str | None, requirements: Sequence[str] = ()
    ) -> None:
        self.gcloud, self.package = gcloud, package.Package(source, requirements)
        self.job, self.id = job.portable(requirements), _new_id()
        self.command = [f"{_VENV}/bin/fpvit", *self.job.words]
        self.files = self.package.files
        if self.job.sent:
            self.command = ["env", f"PYTHONPATH={self.job.python_path}", *self.command]
            self.files = [*self.files, *(sent.archive_name for sent in self.job.sent)]

    def renew(self) -> None:
        """Gives the job a new ID, without which a worker would not start it a second time."""
        self.id = _new_id()

    def put_files(self, folder: Path) -> None:
        """Writes the files that `files` names into `folder`."""
        self.package.put_files(folder)
        for sent in self.job.sent:
            (folder / sent.archive_name).write_bytes(sent.archive)

    def bucket_checks(self) -> list[Check]:
        """Returns checks that the inputs in buckets, and the buckets of the outputs, exist."""
        urls = [url for url in self.job.inputs if is_remote(url)]
        urls += ["/".join(url.split("/")[:3]) for url in self.job.outputs if is_remote(url)]
        return [
            Check(list_objects(url), f"{url} cannot be listed. Check the path and your access")
            for url in dict.fromkeys(urls)
            if not is_pattern(url)
        ]

    def disk_checks(self) -> list[Check]:
        """Returns checks that all workers have the inputs on disk, and share the outputs."""
        checks = [
            Check(self._prepare(["test", "-e", path]), f"Not every worker has {path}")
            for path in on_disk(self.job.inputs)
        ]
        for path in map(PurePosixPath, on_disk(self.job.outputs)):
            folder = path.parent if path.suffix in (".npz", ".csv", ".db", ".onnx") else path
            if self.job.words[0] == "export":
                folder = path.parent
            mark = str(folder / f".fpvit-{self.id}")
            write = self._prepare(["mkdir", "-p", str(folder)], ["touch", mark], worker="0")
            checks += [
                Check(write, f"The workers cannot write to {folder}"),
                Check(self._prepare(["test", "-e", mark]), f"The workers do not share {folder}"),
                Check(self._prepare(["rm", "-f", mark], worker="0"), f"{mark} cannot be removed"),
            ]
        return checks

    def install(self) -> list[str]:
        """Returns the command that gives every worker a new environment, with the job's files."""
        uv, installer = [f"{_UV}/bin/uv", "--quiet"], package.installer()
        python = ["--managed-python", f"--python={package.PYTHON}"]
        # The name of a wheel or a URL stays the same when its content changes.
        install = [*uv, "pip", "install", f"--python={_VENV}", "--reinstall-package=fpvit"]
        lines = [
            ["python3", "-m", "pip", "install", "-q", "--upgrade", f"--target={_UV}", installer],
            [*uv, "venv", "--no-project", "--clear", *python, _VENV],
        ]
        if self.package.is_url:  # Its own constraints, if it has any, replace those that were sent.
            own = f"{_VENV}/lib/python{package.PYTHON}/site-packages/{package.PACKAGED_CONSTRAINTS}"
            lines.append([*install, "--no-deps", self.package.requirements[0]])
            lines.append(["sh", "-c", f"test ! -e {own} || cp {own} {package.CONSTRAINTS}"])
        lines.append([*install, f"--constraint={package.CONSTRAINTS}", *self.package.requirements])
        for sent in self.job.sent:
            lines += [["rm", "-rf", sent.folder], sent.unpacking]
        # Without this, systemd removes the job's shared memory whenever an ssh session ends.
        linger = "loginctl enable-linger; "
        return self.gcloud.ask("prepare", linger + " && ".join(map(shell.join, lines)))

    def start(self) -> list[str]:
        """Returns the command that starts the job on every worker, detached from ssh."""
        return self.gcloud.ask("start", self.id, *self.command)

    def _prepare(self, *lines: list[str], worker: str = "all") -> list[str]:
        return self.gcloud.ask("prepare", " && ".join(map(shell.join, lines)), worker=worker)


def _new_id() -> str:
    return time.strftime("%Y%m%d-%H%M%S-", time.gmtime()) + secrets.token_hex(2)


def put_worker_file(folder: Path) -> None:
    """Writes the script that the workers run into `folder`."""
    shutil.copyfile(worker.__file__, folder / WORKER_FILE)
