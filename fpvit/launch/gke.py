"""A launch on a GKE cluster that exists, through xpk.

Flags and quoting follow the source of xpk 1.16.0, which was not run.
"""

import dataclasses
import logging
import os
import re
import subprocess
import sys
from collections.abc import Sequence

from fpvit.errors import InputError
from fpvit.launch import shell
from fpvit.launch.accelerators import accelerator
from fpvit.launch.job import Job, require_absolute, require_buckets

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Workload:
    job: Job
    name: str
    cluster: str
    zone: str
    project: str | None
    accelerator_type: str
    image: str
    max_restarts: int = 0
    extra: Sequence[str] = ()

    def __post_init__(self) -> None:
        # xpk puts these into YAML and shell lines as they are.
        shell.require_name("--name", self.name)
        shell.require_name("--cluster", self.cluster)
        shell.require_form("--image", self.image, r"[a-z0-9][-\w./:@]*", "the name of an image")
        if self.max_restarts < 0:
            raise InputError("--max-restarts must be at least 0.")
        kind = accelerator(self.accelerator_type)
        self.job.check_size((kind.chips or kind.size) > 4, kind.devices)
        paths = [*self.job.outputs, *self.job.inputs]
        if not any(word.startswith("--storage") for word in self.extra):
            require_buckets(paths, "a container's disk starts empty and ends with it")
        require_absolute(paths)

    def command(self) -> list[str]:
        job = self.job.portable()
        lines = [f"printf %s {_quote(content)} > {name}" for name, content in job.files.items()]
        # With exec, the SIGTERM that xpk passes on reaches fpvit and not a shell.
        lines.append(" ".join(["exec fpvit", *(_quote(os.fsencode(word)) for word in job.words)]))
        return [
            *self._line("create"),
            f"--tpu-type={self.accelerator_type}",
            f"--docker-image={self.image}",
            f"--max-restarts={self.max_restarts}",
            "--termination-grace-period-seconds=120",
            *self.extra,
            f"--command={' && '.join(lines)}",
        ]

    def describe(self) -> str:
        return shell.join(self.command())

    def run(self) -> int:
        command = self.command()
        shell.require_tool("xpk")
        try:
            # It keeps the terminal, to ask before it replaces a workload of the same name.
            status = subprocess.call(command, stdout=sys.__stderr__)
        finally:
            log.warning(
                "The cluster is billed until it is deleted, with or without a workload. To end "
                "this workload:\n  %s",
                shell.join(self._line("delete")),
            )
        if status:
            raise InputError(f"xpk ended with status {status}. Its message is above.")
        # Unless told otherwise, kubectl refuses to follow more than five pods.
        logs = "kubectl logs -f --prefix --max-log-requests=1000 -l xpk.google.com/workload="
        log.info("Its logs:\n  %s%s", logs, self.name)
        print(self.name)
        return 0

    def _line(self, verb: str) -> list[str]:
        names = [f"--workload={self.name}", f"--cluster={self.cluster}"]
        return ["xpk", "workload", verb, *names, *shell.place_flags(self.zone, self.project)]


def _quote(word: bytes) -> str:
    """For bash, on one line of ASCII.

    xpk pastes the command into a YAML block, which a line break would end, and Kubernetes then
    rewrites $$ and $(NAME) in it, whatever the quotes.
    """
    if re.fullmatch(rb"[-\w./:=,+@%]+", word):
        return word.decode()
    escaped = re.sub(rb"[^-\w./:=,+@% ()\[\]]", lambda byte: b"\\x%02x" % byte[0][0], word)
    return f"$'{escaped.decode()}'"
