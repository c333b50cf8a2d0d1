"""Defines `fpvit launch` with its three routes, and parses the commands that it is to start."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fpvit.base.errors import InputError
from fpvit.cli import data, training
from fpvit.cli.flags import Flags, command, flag, group, repeatable, subcommands
from fpvit.cli.parser import parse

if TYPE_CHECKING:
    from fpvit.cli.launchers.command import Command, Job

# These flags of the other commands name what those commands read and write.
_INPUTS = (
    *("data", "prints", "runs", "source", "first", "second", "pretrain", "finetune", "distractors"),
    *("fit", "test_of", "scores", "fit_scores", "minutiae", "errata", "real", "pairs"),
    *("gallery_data", "validate"),
)
_MODELS = ("model", "init_from")
_OUTPUTS = ("workdir", "out", "gallery")
_THEN = "--then"
_RECREATIONS, _RESTARTS = 3, 10  # A restart on GKE is cheaper than a new TPU VM.

_PLACE = group(
    flag("--zone ZONE", "the Google Cloud zone, such as us-east5-b", required=True),
    flag("--project PROJECT", "the Google Cloud project (default: the one that gcloud is set to)"),
    flag("--allow-unlisted", "accept a zone or a TPU type that fpvit does not know"),
)


def _route(tool: str, *own: Flags) -> Any:
    """Declares a route, which has the flags of all routes around its `own`."""
    return command(
        flag("--name NAME", "the name of the TPU, workload or job", required=True),
        flag("--dry-run", "check the job and print the commands, without running them"),
        flag(
            "--ignore-memory",
            "launch even if the training step is estimated not to fit the devices' memory",
        ),
        *own,
        repeatable("--extra FLAG", f"pass a flag on to {tool}, as in --extra=--X=Y; repeatable"),
        plugins=False,
    )


def _code(meaning: str) -> Flags:
    """Declares the flags that say what a config needs besides the Python files of its folder."""
    return group(
        repeatable(
            "--include PATTERN",
            "also send these files of the config's folder, as in 'tables/*.json'; repeatable",
        ),
        repeatable(
            "--requirement SPEC",
            f"a library that the config imports, {meaning}; repeatable",
            dest="requirements",
        ),
    )


@_route(
    "gcloud's create",
    _PLACE,
    flag("--create", "request the TPU unless it exists; it is billed"),
    flag("--accelerator-type TYPE", "with --create: the type of TPU, such as v6e-16"),
    flag(
        "--runtime-version IMAGE",
        "with --create: the TPU VM's software image (default: chosen by the type)",
    ),
    flag("--spot", "create a cheaper TPU that may be preempted"),
    flag(
        "--recreate N",
        "with --create: get the TPU back and resume, after at most N interruptions "
        f"(default: {_RECREATIONS})",
        type=int,
    ),
    flag("--package WHEEL|URL", "the fpvit package to install on the workers (default: this one)"),
    _code("to install on the workers"),
    flag("--detach", "return once the command has started"),
    flag("--delete", "delete the TPU once the job ends, or at once if there is no command"),
    flag("--follow", "with no command: show the latest job's output until it ends"),
    flag("--stop", "with no command: have the job save and end"),
)
def tpu_vm(words: list[str], dry_run: bool, ignore_memory: bool, **flags: Any) -> int:
    """Run on a Cloud TPU VM or pod."""
    from fpvit.cli.launchers.gcloud import Gcloud, Request
    from fpvit.cli.launchers.tpu_vm import Launch, Options

    _check_tpu_flags(flags, bool(words))
    job = _job(words, ignore_memory) if words else None
    if flags["create"] and "--dry-run" in words:
        raise InputError("--dry-run after -- would still create a billed TPU. Put it before --.")
    gcloud = Gcloud(*map(flags.pop, ("name", "zone", "project")))
    request = Request(*map(flags.pop, ("accelerator_type", "runtime_version", "spot", "extra")))
    if not flags.pop("detach") and job:
        flags["follow"] = True
    if flags["recreate"] is None:
        flags["recreate"] = _RECREATIONS if flags["create"] and flags["follow"] else 0
    flags["create"] = request if flags["create"] else None
    return _carry_out(Launch(gcloud, job, Options(**flags)), dry_run)


@_route(
    "xpk",
    _PLACE,
    flag("--cluster CLUSTER", "the name of an existing GKE cluster", required=True),
    flag("--accelerator-type TYPE", "the cluster's type of TPU, such as v6e-16", required=True),
    flag(
        "--image IMAGE",
        "the container image, built from fpvit's Dockerfile and pushed to a registry",
        required=True,
    ),
    _code("which the image has"),
    flag(
        "--max-restarts N",
        f"how often to restart the job after a preemption (default: {_RESTARTS})",
        type=int,
        default=_RESTARTS,
    ),
)
def gke(words: list[str], dry_run: bool, ignore_memory: bool, **flags: Any) -> int:
    """Run on a GKE cluster that exists, through xpk."""
    from fpvit.cli.launchers.gke import Workload

    return _carry_out(Workload(_job(words, ignore_memory), **flags), dry_run)


@_route(
    "sbatch",
    flag("--time LIMIT", "the job's time limit, as minutes, H:MM:SS or D-H:MM:SS", required=True),
    flag("--nodes N", "the number of nodes (default: 1)", type=int, default=1),
    flag(
        "--gpus-per-node N",
        "the number of GPUs on each node, or 0 for CPUs only",
        type=int,
        required=True,
    ),
    flag(
        "--gpu-type GPU",
        "the kind of GPU, such as h100, to check that the training step fits its memory",
    ),
)
def slurm(words: list[str], dry_run: bool, ignore_memory: bool, **flags: Any) -> int:
    """Submit a Slurm job, with a task for each GPU."""
    from fpvit.cli.launchers.slurm import BatchJob

    return _carry_out(BatchJob(_job(words, ignore_memory), **flags), dry_run)


_USAGE = "%(prog)s --name NAME [OPTIONS] -- COMMAND ARGUMENTS [--then COMMAND ...]"


@command(subcommands("ROUTE", tpu_vm, gke, slurm, usage=_USAGE), plugins=False)
def launch() -> None:
    """Start commands on TPU VMs, GKE or Slurm."""
    # The chosen route runs in this function's place, and gets the words after "--".


def _carry_out(launcher: Any, dry_run: bool) -> int:
    """Runs a launch, or else only checks it and prints its commands."""
    if not dry_run:
        return launcher.run()
    print(launcher.dry_run())
    return 0


def _check_tpu_flags(flags: Mapping[str, Any], has_command: bool) -> None:
    """Refuses flags of tpu-vm that contradict one another or would have no effect."""

    def refuse(names: str, reason: str) -> None:
        for name in names.split():
            if flags[name.replace("-", "_")]:
                raise InputError(f"--{name} {reason}.")

    if flags["recreate"] is not None and flags["recreate"] < 0:
        raise InputError("--recreate must be at least 0.")
    if not flags["create"]:
        refuse("accelerator-type runtime-version spot recreate extra", "needs --create")
    elif not flags["accelerator_type"]:
        raise InputError("--create needs --accelerator-type, such as v6e-16.")
    if flags["detach"]:
        refuse("delete recreate follow", "needs this command to keep running. Leave out --detach")
    if has_command:
        refuse("stop", "takes no command. Stop the old job, then launch the new one")
        return
    refuse("recreate package detach include", "needs a command after --")
    if flags["requirements"]:
        raise InputError("--requirement needs a command after --.")
    if flags["create"]:
        refuse("delete follow stop", "with --create needs a command after --")
    elif not (flags["follow"] or flags["stop"] or flags["delete"]):
        raise InputError("Give a command after --, or --create, --follow, --stop or --delete.")


def _job(words: Sequence[str], ignore_memory: bool) -> "Job":
    """Splits the words after -- into the job's commands."""
    from fpvit.cli.launchers.command import Job

    lines: list[list[str]] = [[]]
    for word in words:
        if word == _THEN:
            lines.append([])
        else:
            lines[-1].append(word)
    commands: list[Command] = []
    for line in lines:
        commands.append(_command(line, commands, ignore_memory))
    return Job(commands)


def _command(line: list[str], earlier: Sequence["Command"], ignore_memory: bool) -> "Command":
    """Says what one command reads and writes, and how it is to be checked before the launch."""
    from fpvit.cli.launchers.command import MAKING_DATA, Command
    from fpvit.inference.model_files import VARIABLE, is_on_hub, packaged_name

    words, flags = _as_on_the_workers(line, _THEN if earlier else "--")
    environment = {}
    # Only the workers see whether the gallery is new. With --model, an old one would be refused.
    if words[0] == "enroll" and not flags["model"] and os.environ.get(VARIABLE):
        environment[VARIABLE] = os.environ[VARIABLE]
    models = [*_values(flags, _MODELS), *environment.values()]
    inputs = _values(flags, _INPUTS)
    inputs += [model for model in models if not (packaged_name(model) or is_on_hub(model))]
    written = [path for one in earlier for path in one.outputs]
    pending = {
        path: _planned_shards(path, earlier)
        for path in inputs
        if any(_is_within(path, folder) for folder in written)
    }
    inputs = [path for path in inputs if path not in pending]
    made = Command(words, inputs, _values(flags, _OUTPUTS), flags.get("plugin", []))
    from_hub = list(filter(is_on_hub, [*_values(flags, ["model"]), *environment.values()]))
    made = dataclasses.replace(made, from_hub=from_hub, environment=environment)
    if words[0] in MAKING_DATA:
        from fpvit.cli.launchers.preflight import for_data

        data.check_cores(flags)
        return dataclasses.replace(made, data_preflight=for_data(flags, bool(pending)))
    if words[0] in ("train", "reproduce", "recipe"):
        from fpvit.cli.launchers.preflight import FOR_TRAINING

        preflight = FOR_TRAINING[words[0]](flags)  # This already finds a mistyped key.
        preflight = dataclasses.replace(preflight, ignore_memory=ignore_memory, pending=pending)
        return dataclasses.replace(made, preflight=preflight)
    return made


def _as_on_the_workers(line: list[str], mark: str) -> tuple[list[str], dict[str, Any]]:
    """Parses a command as the workers will, so that a mistake in it costs nothing.

    Returns the words that they are to run, and the values of the command's flags.
    """
    from fpvit.base.plugins import load_plugin
    from fpvit.cli.launchers.command import DISTRIBUTED
    from fpvit.inference.model_files import VARIABLE

    words = line[1:] if line[:1] == ["fpvit"] else line
    if not words or words[0] == "launch":
        raise InputError(
            f"Give the command to start after {mark}, as in: {mark} train --config ..."
        )
    chosen, flags = parse(words)
    if any(flags.get(name) is not None for name in ("coordinator", "num_processes", "process_id")):
        raise InputError(
            "Every process gets the same command, and finds its own place. Leave out "
            "--coordinator, --num-processes and --process-id."
        )
    uses_beam = flags.get("beam") or flags.get("beam_option")
    if uses_beam and flags["distributed"]:
        raise InputError("Beam starts its own workers. Leave out --distributed.")
    if words[0] in DISTRIBUTED and not (flags["distributed"] or uses_beam):
        words = [words[0], "--distributed", *words[1:]]
    for plugin in flags.get("plugin", []):
        load_plugin(plugin)
    # The workers do not get this machine's environment.
    if _takes_default_model(words[0], flags) and (model := os.environ.get(VARIABLE)):
        words = [words[0], f"--model={model}", *words[1:]]
        flags["model"] = model
    if chosen is training.reproduce:
        flags |= training.chosen_runs(flags)
    return words, flags


def _takes_default_model(name: str, flags: Mapping[str, Any]) -> bool:
    """Tells whether a command would use the model that FPVIT_MODEL names."""
    if "model" not in flags or flags["model"] or name == "check":
        return False
    if flags.get("scores"):  # Score files are evaluated alone, unless a way of scoring is given.
        return any(flags[way] for way in ("rerank", "minutiae_only", "bits"))
    return name == "reenroll" or not flags.get("gallery")  # A gallery brings its own model.


def _planned_shards(path: str, earlier: Sequence["Command"]) -> dict[str, Any] | None:
    """Returns what is known of the shards that an earlier command writes to `path`, if one does."""
    for one in reversed(earlier):
        made = one.data_preflight
        if made and _is_within(path, made.out) and _is_within(made.out, path):
            return made.planned
    return None


def _is_within(path: str, folder: str) -> bool:
    from fpvit.base.storage import absolute

    path, folder = (absolute(one).rstrip("/") + "/" for one in (path, folder))
    return path.startswith(folder)


def _values(flags: Mapping[str, Any], names: Sequence[str]) -> list[str]:
    """Returns the values of the named flags as one flat list."""
    found: list[str] = []
    for value in filter(None, map(flags.get, names)):
        if isinstance(value, dict):
            value = value.values()
        found += [value] if isinstance(value, str) else value
    return found
