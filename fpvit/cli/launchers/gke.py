"""Starts a job on an existing GKE cluster, as a workload of Google's xpk.

Flags and quoting follow the source of xpk 1.16.0, which was not run.
"""

import base64
import dataclasses
import importlib.metadata
import logging
import re
import subprocess
import sys
from collections.abc import Sequence

from fpvit.base.errors import InputError
from fpvit.base.hardware import Hardware, tpu_slice, why_unlisted
from fpvit.cli.launchers import shell
from fpvit.cli.launchers.command import Job, LibraryMissing, require_absolute, require_buckets
from fpvit.cli.launchers.gcloud import read_object
from fpvit.cli.launchers.shell import Access

log = logging.getLogger(__name__)

# The archive travels inside the command, and Linux allows one argument 128 KiB.
MOST_ARCHIVE_BYTES = 64_000
GRACE_S = 120  # A pod gets this long after SIGTERM, unless its node is shutting down.
SPOT_GRACE_S = 15  # GKE gives a pod this long on a spot node that is preempted.


@dataclasses.dataclass
class Workload:
    """Carries out one `fpvit launch gke`. Making one runs the checks that need no tool."""

    job: Job
    name: str
    cluster: str
    zone: str
    project: str | None
    accelerator_type: str
    image: str
    max_restarts: int
    extra: Sequence[str] = ()
    requirements: Sequence[str] = ()
    include: Sequence[str] = ()
    allow_unlisted: bool = False

    def __post_init__(self) -> None:
        # xpk puts these into YAML and shell lines as they are.
        shell.require_name("--name", self.name)
        shell.require_name("--cluster", self.cluster)
        shell.require_form("--image", self.image, r"[a-z0-9][-\w./:@]*", "the name of an image")
        if self.max_restarts < 0:
            raise InputError("--max-restarts must be at least 0.")
        shell.place_flags(self.zone, self.project)
        kind = tpu_slice(self.accelerator_type)
        if not self.allow_unlisted and (problem := why_unlisted(self.zone, kind, on_gke=True)):
            raise InputError(problem)
        self.job.check_size(kind.chips > 4 or self.slices > 1, self.hardware().devices)
        paths = [*self.job.outputs, *self.job.inputs]
        if not any(word.startswith("--storage") for word in self.extra):
            require_buckets(paths, "a container's disk starts empty and ends with it")
        require_absolute(paths)
        try:
            self.job = self.job.with_code(self.requirements, self.include)
        except LibraryMissing as error:  # Only the user knows what the image holds.
            log.warning("%s This launch goes on, and fails unless the image has it.", error)
            installed = {one.name for one in importlib.metadata.distributions()}
            self.job = self.job.with_code(sorted(installed), self.include)
        size = sum(len(archive.content) for archive in self.job.archives)
        if size > MOST_ARCHIVE_BYTES:
            raise InputError(
                f"The files that are listed above take {size // 1000:,} kB when compressed, and a "
                f"launch on GKE sends at most {MOST_ARCHIVE_BYTES // 1000} kB. Give the config and "
                "its modules a folder of their own. Or install a large package here and in the "
                "image, and name it with --requirement."
            )

    @property
    def slices(self) -> int:
        """Returns the number of slices, which xpk's --num-slices sets."""
        counts = re.findall(r"--num-slices[= ](\d+)", " ".join(self.extra))
        return int(counts[-1]) if counts else 1

    def hardware(self) -> Hardware:
        """Returns the devices of all slices."""
        one = tpu_slice(self.accelerator_type).hardware
        return dataclasses.replace(one, devices=one.devices * self.slices)

    def command(self) -> list[str]:
        """Returns the xpk command that creates the workload."""
        lines = []
        for archive in self.job.archives:
            text = base64.b64encode(archive.content).decode()
            lines.append(f"printf %s {text} | base64 -d > {archive.name} || exit")
            lines.append(f"{' '.join(archive.unzip)} || exit")
            lines.append(f"export PYTHONPATH={archive.folder}:$PYTHONPATH")
        commands = [map(_quote, command.line("fpvit")) for command in self.job.commands]
        lines.append(shell.in_turn(list(map(" ".join, commands))))
        return [
            *self._line("create"),
            f"--tpu-type={self.accelerator_type}",
            f"--docker-image={self.image}",
            f"--max-restarts={self.max_restarts}",
            f"--termination-grace-period-seconds={GRACE_S}",
            *self.extra,
            f"--command={'; '.join(lines)}",
        ]

    def dry_run(self) -> str:
        """Checks the job without reaching a bucket, and returns the command that would be run."""
        self._check(Access())
        return shell.join(self.command())

    def run(self) -> int:
        """Checks the job, submits the workload and prints its name."""
        command = self.command()
        shell.require_tool("xpk")
        self._check(Access(read_object))
        try:
            # xpk keeps the terminal, to ask before it replaces a workload of the same name.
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
        log.info("To follow its logs:\n  %s%s", logs, self.name)
        print(self.name)
        return 0

    def _check(self, access: Access) -> None:
        """Checks the training step, and says what a preemption of a spot node would cost."""
        cores = tpu_slice(self.accelerator_type).cores
        self.job.check(self.hardware(), cores * self.slices if cores else None, access)
        trainings = [one for preflight in self.job.preflights for one in preflight.trainings]
        if minutes := [training.config.checkpoint_minutes for training in trainings]:
            log.info(
                "By default, GKE gives a pod on a preempted spot node at most %d seconds, which "
                "may be too short for a last checkpoint. %s",
                SPOT_GRACE_S,
                f"The run also saves every {max(minutes):g} minutes (checkpoint_minutes)."
                if all(minutes)
                else "This run has no timed saves. Set checkpoint_minutes to limit what it loses.",
            )

    def _line(self, verb: str) -> list[str]:
        names = [f"--workload={self.name}", f"--cluster={self.cluster}"]
        return ["xpk", "workload", verb, *names, *shell.place_flags(self.zone, self.project)]


def _quote(word: str) -> str:
    """Quotes a word for bash, on one line of ASCII.

    xpk pastes the command into a YAML block, which a line break would end, and Kubernetes then
    rewrites $$ and $(NAME) in it, whatever the quotes.
    """
    return word if re.fullmatch(r"[-\w./:=,+@%]+", word, re.ASCII) else shell.escaped(word)
