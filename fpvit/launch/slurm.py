"""A launch on Slurm, with one process for each GPU.

Flags follow the manual pages of sbatch and srun 22.05.8, which were not run.
"""

import dataclasses
import logging
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from fpvit.errors import InputError
from fpvit.launch import shell
from fpvit.launch.job import Job, on_disk

log = logging.getLogger(__name__)

_TIME = r"(\d+-)?\d+(:\d+){0,2}"
# JAX takes a task's number on its node for the number of its GPU.
_OURS = r"-[GNn]|--(gpus|gpu-bind|ntasks|nodes|gres$|gres=(.*,)?gpu\b)"


@dataclasses.dataclass(frozen=True)
class BatchJob:
    job: Job
    name: str
    time: str
    nodes: int = 1
    gpus_per_node: int = 0
    extra: Sequence[str] = ()

    def __post_init__(self) -> None:
        shell.require_form("--name", self.name, r"\w[-\w.]*", "letters, digits, '.', '-' and '_'")
        shell.require_form("--time", self.time, _TIME, "minutes, H:MM:SS or D-H:MM:SS")
        if self.nodes < 1 or self.gpus_per_node < 0:
            raise InputError("--nodes must be at least 1, and --gpus-per-node at least 0.")
        if clash := [word for word in self.extra if re.match(_OURS, word)]:
            raise InputError(
                f"--extra={clash[0]} would upset the one task for each GPU that JAX needs. Use "
                "--nodes and --gpus-per-node, and a partition or constraint for the GPU's type."
            )
        tasks = self.nodes * (self.gpus_per_node or 1)
        self.job.check_size(tasks > 1, tasks)
        for path in on_disk(self.job.inputs):
            if not Path(path).expanduser().exists():
                raise InputError(f"{path} does not exist. The job would queue only to fail.")
        for path in on_disk(self.job.outputs):
            if os.path.abspath(path).startswith(("/tmp/", "/var/tmp/", "/dev/shm/")):
                log.warning("Each node usually has its own %s. Choose a shared folder.", path)

    def command(self) -> list[str]:
        """Options go here and not into #SBATCH lines, which have quoting rules of their own."""
        # A second --gres would take the place of the first, and leave the job without GPUs.
        gres = [f"gpu:{self.gpus_per_node}"] * bool(self.gpus_per_node)
        gres += [word.removeprefix("--gres=") for word in self.extra if word.startswith("--gres=")]
        return [
            "sbatch",
            "--parsable",
            f"--job-name={self.name}",
            f"--time={self.time}",
            f"--nodes={self.nodes}",
            f"--ntasks-per-node={self.gpus_per_node or 1}",
            *[f"--gres={','.join(gres)}"] * bool(gres),
            "--signal=TERM@120",
            "--requeue",
            "--dependency=singleton",
            f"--output={self.name}-%j.log",
            "--open-mode=append",
            *(word for word in self.extra if not word.startswith("--gres=")),
        ]

    def script(self) -> str:
        # A task that ends first must not get those killed that are still saving.
        words = ["srun", "--kill-on-bad-exit=0", sys.executable, "-m", "fpvit", *self.job.words]
        return (
            "#!/bin/bash\n"
            "export PYTHONUNBUFFERED=1\n"
            # srun does not inherit this from sbatch.
            '[ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK\n'
            f"{shell.join(words)}\n"
        )

    def describe(self) -> str:
        end = "END"
        while end in self.script().split("\n"):
            end += "_"
        return f"{shell.join(self.command())} <<'{end}'\n{self.script()}{end}"

    def run(self) -> int:
        shell.require_tool("sbatch")
        done = subprocess.run(self.command(), input=os.fsencode(self.script()), capture_output=True)
        said = done.stderr.decode(errors="replace").strip()
        if done.returncode:
            raise InputError(f"sbatch refused the job:\n{said}")
        number = done.stdout.decode().strip().partition(";")[0]
        if said:
            log.info(said)
        log.info("Its log will be %s-%s.log. To end it: scancel %s", self.name, number, number)
        print(number)
        return 0
