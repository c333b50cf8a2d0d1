"""The commands that take a job to a TPU's workers. A dry run prints what a launch runs."""

import dataclasses
import secrets
import shutil
import time
from pathlib import Path, PurePosixPath

from fpvit.launch import package, shell, worker
from fpvit.launch.gcloud import WORKER_FILE, Gcloud, list_objects
from fpvit.launch.job import Job, on_disk
from fpvit.storage import is_remote

_UV, _VENV = f"{worker.HOME}/uv", f"{worker.HOME}/venv"


@dataclasses.dataclass(frozen=True)
class Check:
    command: list[str]
    problem: str


class Steps:
    def __init__(self, gcloud: Gcloud, job: Job, source: str | None) -> None:
        self.gcloud, self.job, self.source = gcloud, job.portable(), source
        self.id = time.strftime("%Y%m%d-%H%M%S-", time.gmtime()) + secrets.token_hex(2)
        self.command = [f"{_VENV}/bin/fpvit", *self.job.words]
        self.files = [*filter(None, [package.wheel_name(source)]), *self.job.files]

    def put_files(self, folder: Path) -> None:
        package.put_wheel(self.source, folder)
        for name, content in self.job.files.items():
            (folder / name).write_bytes(content)

    def bucket_checks(self) -> list[Check]:
        urls = [url for url in self.job.inputs if is_remote(url)]
        urls += ["/".join(url.split("/")[:3]) for url in self.job.outputs if is_remote(url)]
        return [
            Check(list_objects(url), f"{url} cannot be listed. Check the path and your access")
            for url in dict.fromkeys(urls)
            if not set(url) & set("*?[#")  # gcloud would take it for a pattern.
        ]

    def disk_checks(self) -> list[Check]:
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
        """uv fetches a Python where the image's is too old."""
        uv = [f"{_UV}/bin/uv", "--quiet"]
        into = [f"--python={_VENV}", "--reinstall-package=fpvit"]
        lines = [
            ["python3", "-m", "pip", "install", "--quiet", "--upgrade", f"--target={_UV}", "uv"],
            [*uv, "venv", "--no-project", "--allow-existing", "--python=>=3.11,<3.13", _VENV],
            [*uv, "pip", "install", *into, *package.requirements(self.source)],
        ]
        # Or systemd removes the job's shared memory whenever an ssh session ends.
        linger = "loginctl enable-linger; "
        return self.gcloud.ask("prepare", linger + " && ".join(map(shell.join, lines)))

    def start(self) -> list[str]:
        return self.gcloud.ask("start", self.id, *self.command)

    def _prepare(self, *lines: list[str], worker: str = "all") -> list[str]:
        return self.gcloud.ask("prepare", " && ".join(map(shell.join, lines)), worker=worker)


def put_worker_file(folder: Path) -> None:
    shutil.copyfile(worker.__file__, folder / WORKER_FILE)
