"""Submits a job to Slurm, with one process for each GPU.

Flags follow the manual pages of sbatch and srun 22.05.8, which were not run.
"""

import dataclasses
import importlib.util
import logging
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from fpvit.base.errors import InputError
from fpvit.base.hardware import Hardware, find_hardware
from fpvit.base.storage import any_path
from fpvit.cli.launchers import shell
from fpvit.cli.launchers.command import MAKING_DATA, Job, on_disk
from fpvit.cli.launchers.shell import Access

log = logging.getLogger(__name__)

_TIME = r"(\d+-)?\d+(:\d+){0,2}"
# JAX takes a task's number on its node for the number of its GPU.
_OURS = r"-[GNn]|--(gpus|gpu-bind|ntasks|nodes|gres$|gres=(.*,)?gpu\b)"
CORES_PER_GPU = 5  # Four read the input, and one runs the training loop.
# Slurm lists the cores of the job's nodes as in "72(x2),36". A task's share must fit on each.
_FEWEST_CORES = "$(tr , '\\n' <<< $SLURM_JOB_CPUS_PER_NODE | cut -d'(' -f1 | sort -n | head -1)"
_NO_CUDA = (
    "This Python lacks JAX's CUDA plug-in, so the job would hold its GPUs and work on the CPUs. "
    "Install fpvit with the extra 'cuda'."
)


@dataclasses.dataclass(frozen=True)
class BatchJob:
    """Carries out one `fpvit launch slurm`. Making one runs the checks that take no time."""

    job: Job
    name: str
    time: str
    nodes: int = 1
    gpus_per_node: int = 0
    extra: Sequence[str] = ()
    gpu_type: str | None = None  # Only the check uses it.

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
        tasks = self.hardware().devices
        self.job.check_size(tasks > 1, tasks)
        for path in on_disk(self.job.inputs):
            # A path such as card.an2#right-thumb names one print of a file.
            if not any(Path(one).expanduser().exists() for one in (path, path.rsplit("#", 1)[0])):
                raise InputError(f"{path} does not exist. The job would queue only to fail.")
        for path in on_disk(self.job.outputs):
            if os.path.abspath(path).startswith(("/tmp/", "/var/tmp/", "/dev/shm/")):
                log.warning("Each node usually has its own %s. Choose a shared folder.", path)

    def hardware(self) -> Hardware:
        """Returns the job's devices, of which each task has one."""
        kind = "gpu" if self.gpus_per_node else "cpu"
        if self.gpu_type is not None:
            one = find_hardware(self.gpu_type)
            if not self.gpus_per_node:
                raise InputError("--gpu-type needs --gpus-per-node of at least 1.")
            if one.kind.platform != "gpu" or one.devices > 1:
                raise InputError(f"--gpu-type must name one GPU, such as h100, not {one.name}.")
            kind = one.name.removesuffix("-1")
        return find_hardware(f"{kind}-{self.nodes * (self.gpus_per_node or 1)}")

    def command(self) -> list[str]:
        """Returns the sbatch command, which reads the script from standard input.

        The options go here and not into #SBATCH lines, which have quoting rules of their own.
        """
        resources = []
        # A second --gres would take the place of the first, and leave the job without GPUs.
        gres = [word.removeprefix("--gres=") for word in self.extra if word.startswith("--gres=")]
        if self.gpus_per_node:
            gres.insert(0, f"gpu:{self.gpus_per_node}")
        if gres:
            resources.append(f"--gres={','.join(gres)}")
        # Left to itself, Slurm gives each task one core.
        if self._takes_whole_nodes():
            resources.append("--exclusive")
            if not any(word.startswith("--mem") for word in self.extra):
                resources.append("--mem=0")  # This means all of a node's memory.
        elif self._given_cores() is None:
            resources.append(f"--cpus-per-task={CORES_PER_GPU}")
        return [
            "sbatch",
            "--parsable",
            f"--job-name={self.name}",
            f"--time={self.time}",
            f"--nodes={self.nodes}",
            f"--ntasks-per-node={self.gpus_per_node or 1}",
            *resources,
            "--signal=TERM@120",
            "--requeue",
            "--dependency=singleton",
            f"--output={self.name}-%j.log",
            "--open-mode=append",
            *(word for word in self.extra if not word.startswith("--gres=")),
        ]

    def script(self) -> str:
        """Returns the batch script, which starts one task for each GPU."""
        lines = ["#!/bin/bash", "export PYTHONUNBUFFERED=1"]
        if self._uses_gpus():  # A node without CUDA then fails, and does not train on its CPUs.
            lines.append("export JAX_PLATFORMS=cuda,cpu")
        elif not self.gpus_per_node:
            lines.append("export JAX_PLATFORMS=cpu")
        if self._takes_whole_nodes():
            lines.append(f"cores={_FEWEST_CORES}")
            lines.append(f"export SLURM_CPUS_PER_TASK=$((cores / {self.gpus_per_node or 1}))")
        # srun does not inherit this from sbatch.
        lines.append(
            '[ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK'
        )
        # When the first task ends, Slurm must not kill those that are still saving.
        srun = ["srun", "--kill-on-bad-exit=0", sys.executable, "-m", "fpvit"]
        lines.append(" &&\n".join(shell.join([*srun, *one.words]) for one in self.job.commands))
        return "\n".join(lines) + "\n"

    def dry_run(self) -> str:
        """Checks the job without reaching a bucket, and returns a shell command that submits it."""
        self._check(Access(same_disk=True))
        if self._lacks_cuda():  # A dry run may be tried away from the cluster.
            log.warning("A launch from here would be refused. %s", _NO_CUDA)
        return f"{shell.join(self.command())} <<'END'\n{self.script()}END"

    def run(self) -> int:
        """Checks the job, submits it and prints its number."""
        shell.require_tool("sbatch")
        if self._lacks_cuda():
            raise InputError(_NO_CUDA)
        self._check(Access(_read_object, same_disk=True))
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

    def _check(self, access: Access) -> None:
        hardware, cores = self.hardware(), self._given_cores()
        self.job.check(hardware, cores * hardware.devices if cores else None, access)
        if self.job.preflights and self.gpus_per_node and self.gpu_type is None:
            log.info("Give --gpu-type, such as h100, to check that the step fits in its memory.")

    def _given_cores(self) -> int | None:
        """Returns the cores of each task, if the user has chosen them."""
        found = re.findall(r"(?:^| )(?:-c|--cpus-per-(?:task|gpu))[= ]?(\d+)", " ".join(self.extra))
        return int(found[-1]) if found else None

    def _takes_whole_nodes(self) -> bool:
        """Tells whether the job's pace depends on its cores, and the user has chosen none."""
        makes_data = any(command.words[0] in MAKING_DATA for command in self.job.commands)
        return self._given_cores() is None and (makes_data or not self.gpus_per_node)

    def _uses_gpus(self) -> bool:
        names = {command.words[0] for command in self.job.commands}
        return self.gpus_per_node > 0 and not names.issubset(MAKING_DATA)

    def _lacks_cuda(self) -> bool:
        return self._uses_gpus() and not has_cuda_plugin()


def has_cuda_plugin() -> bool:
    """Tells whether JAX can reach NVIDIA's GPUs from this Python. It opens none."""
    plugins = importlib.util.find_spec("jax_plugins")
    folders = plugins.submodule_search_locations if plugins else None
    return any(any(Path(folder).glob("xla_cuda*")) for folder in folders or ())


def _read_object(url: str) -> bytes | None:
    """Reads from a bucket as the job will, since a cluster need not have gcloud."""
    try:
        return any_path(url).read_bytes()
    except FileNotFoundError:
        raise
    except OSError as error:  # The compute nodes may have access that this one lacks.
        log.warning("%s could not be read: %s", url, error)
        return None
