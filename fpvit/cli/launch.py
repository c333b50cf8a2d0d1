"""Start commands on TPU VMs, GKE or Slurm."""

import dataclasses
import os
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from fpvit.base.errors import InputError
from fpvit.base.storage import absolute, local_path
from fpvit.cli import prepare, synthesize
from fpvit.cli.arguments import split_settings
from fpvit.cli.host_flags import is_dry_run
from fpvit.cli.parser import WORK_COMMANDS, parser_of

if TYPE_CHECKING:
    from fpvit.cli.launchers.command import Command, Job
    from fpvit.cli.launchers.preflight import DataPreflight, Preflight

# These options of the other commands name what those commands read and write.
_INPUTS = (
    *("data", "paths", "source", "first", "second", "pretrain", "finetune", "distractors"),
    *("fit", "model", "init_from", "test_of", "scores", "fit_scores", "minutiae", "errata"),
    *("real", "pairs", "gallery_data"),
)
_MODELS = ("model", "init_from")
_OUTPUTS = ("workdir", "out", "gallery")
_THEN = "--then"
_RECREATIONS, _RESTARTS = 3, 10  # A restart on GKE is cheaper than a new TPU VM.


def add_arguments(parser: ArgumentParser) -> None:
    """Adds the three routes, each with its own flags."""
    routes = parser.add_subparsers(required=True, metavar="ROUTE")
    for name, tool, summary, add_own, build in (
        ("tpu-vm", "gcloud's create", "Run on a Cloud TPU VM or pod.", _add_tpu_vm, _tpu_vm),
        ("gke", "xpk", "Run on a GKE cluster that exists, through xpk.", _add_gke, _gke),
        ("slurm", "sbatch", "Submit a Slurm job, with a task for each GPU.", _add_slurm, _slurm),
    ):
        route = routes.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        route.usage = "%(prog)s --name NAME [OPTIONS] -- COMMAND ARGUMENTS [--then COMMAND ...]"
        add = route.add_argument
        add("--name", required=True, help="the name of the TPU, workload or job")
        add(
            "--dry-run",
            action="store_true",
            help="check the job and print the commands, without running them",
        )
        add(
            "--ignore-memory",
            action="store_true",
            help="launch even if the training step is estimated not to fit the devices' memory",
        )
        add_own(add)
        add(
            "--extra",
            action="append",
            default=[],
            metavar="FLAG",
            help=f"pass a flag on to {tool}, as in --extra=--X=Y; repeatable",
        )
        route.set_defaults(build=build)


def run(options: Namespace) -> int:
    """Runs the launch, or with --dry-run checks it and prints its commands."""
    launch = options.build(options)
    if options.dry_run:
        launch.check_offline()
        print(launch.describe())
        return 0
    return launch.run()


def _add_place(add: Any) -> None:
    """Adds the flags that say where in Google Cloud the job runs."""
    add("--zone", required=True, help="the Google Cloud zone, such as us-east5-b")
    add("--project", help="the Google Cloud project (default: the one that gcloud is set to)")
    add(
        "--allow-unlisted",
        action="store_true",
        help="accept a zone or a TPU type that fpvit does not know",
    )


def _add_code(add: Any, meaning: str) -> None:
    """Adds the flags that say what a config needs besides the Python files of its folder."""
    add(
        "--include",
        action="append",
        default=[],
        metavar="PATTERN",
        help="also send these files of the config's folder, as in 'tables/*.json'; repeatable",
    )
    add(
        "--requirement",
        dest="requirements",
        action="append",
        default=[],
        metavar="SPEC",
        help=f"a library that the config imports, {meaning}; repeatable",
    )


def _add_tpu_vm(add: Any) -> None:
    _add_place(add)
    add("--create", action="store_true", help="request the TPU unless it exists; it is billed")
    add("--accelerator-type", metavar="TYPE", help="with --create: the type of TPU, such as v6e-16")
    add(
        "--runtime-version",
        metavar="IMAGE",
        help="with --create: the TPU VM's software image (default: chosen by the type)",
    )
    add("--spot", action="store_true", help="create a cheaper TPU that may be preempted")
    add(
        "--recreate",
        type=int,
        metavar="N",
        help="with --create: get the TPU back and resume, after at most N interruptions "
        f"(default: {_RECREATIONS})",
    )
    add(
        "--package",
        metavar="WHEEL|URL",
        help="the fpvit package to install on the workers (default: this one)",
    )
    _add_code(add, "to install on the workers")
    add("--detach", action="store_true", help="return once the command has started")
    add(
        "--delete",
        action="store_true",
        help="delete the TPU once the job ends, or at once if there is no command",
    )
    add(
        "--follow",
        action="store_true",
        help="with no command: show the latest job's output until it ends",
    )
    add("--stop", action="store_true", help="with no command: have the job save and end")


def _add_gke(add: Any) -> None:
    _add_place(add)
    add("--cluster", required=True, help="the name of an existing GKE cluster")
    add(
        "--accelerator-type",
        required=True,
        metavar="TYPE",
        help="the cluster's type of TPU, such as v6e-16",
    )
    add(
        "--image",
        required=True,
        help="the container image, built from fpvit's Dockerfile and pushed to a registry",
    )
    _add_code(add, "which the image has")
    add(
        "--max-restarts",
        type=int,
        default=_RESTARTS,
        metavar="N",
        help=f"how often to restart the job after a preemption (default: {_RESTARTS})",
    )


def _add_slurm(add: Any) -> None:
    add(
        "--time",
        required=True,
        metavar="LIMIT",
        help="the job's time limit, as minutes, H:MM:SS or D-H:MM:SS",
    )
    add("--nodes", type=int, default=1, metavar="N", help="the number of nodes (default: 1)")
    add(
        "--gpus-per-node",
        type=int,
        required=True,
        metavar="N",
        help="the number of GPUs on each node, or 0 for CPUs only",
    )
    add(
        "--gpu-type",
        metavar="GPU",
        help="the kind of GPU, such as h100, to check that the training step fits its memory",
    )


def _tpu_vm(options: Namespace) -> Any:
    """Builds the launch on a TPU VM that the flags describe."""
    from fpvit.cli.launchers.gcloud import Gcloud, Request
    from fpvit.cli.launchers.tpu_vm import Launch, Options

    _check_tpu_flags(options)
    job = _job(options) if options.command else None
    if job and options.create and "--dry-run" in options.command:
        raise InputError("--dry-run after -- would still create a billed TPU. Put it before --.")
    request = Request(
        options.accelerator_type, options.runtime_version, options.spot, options.extra
    )
    recreate = options.recreate
    if recreate is None:
        recreate = _RECREATIONS if job and options.create and not options.detach else 0
    chosen = Options(
        create=request if options.create else None,
        recreate=recreate,
        package=options.package,
        follow=not options.detach if job else options.follow,
        stop=options.stop,
        delete=options.delete,
        requirements=options.requirements,
        include=options.include,
        allow_unlisted=options.allow_unlisted,
    )
    return Launch(Gcloud(options.name, options.zone, options.project), job, chosen)


def _check_tpu_flags(options: Namespace) -> None:
    """Refuses flags of tpu-vm that contradict one another or would have no effect."""

    def refuse(names: str, reason: str) -> None:
        for name in names.split():
            if getattr(options, name.replace("-", "_")):
                raise InputError(f"--{name} {reason}.")

    if options.recreate is not None and options.recreate < 0:
        raise InputError("--recreate must be at least 0.")
    if not options.create:
        refuse("accelerator-type runtime-version spot recreate extra", "needs --create")
    elif not options.accelerator_type:
        raise InputError("--create needs --accelerator-type, such as v6e-16.")
    if options.detach:
        refuse("delete recreate follow", "needs this command to keep running. Leave out --detach")
    if options.command:
        refuse("stop", "takes no command. Stop the old job, then launch the new one")
        return
    refuse("recreate package detach include", "needs a command after --")
    if options.requirements:
        raise InputError("--requirement needs a command after --.")
    if options.create:
        refuse("delete follow stop", "with --create needs a command after --")
    elif not (options.follow or options.stop or options.delete):
        raise InputError("Give a command after --, or --create, --follow, --stop or --delete.")


def _gke(options: Namespace) -> Any:
    from fpvit.cli.launchers.gke import Workload

    names = "name cluster zone project accelerator_type image max_restarts extra"
    names += " requirements include allow_unlisted"
    return Workload(_job(options), **{n: getattr(options, n) for n in names.split()})


def _slurm(options: Namespace) -> Any:
    from fpvit.cli.launchers.slurm import BatchJob

    names = "name time nodes gpus_per_node extra gpu_type"
    return BatchJob(_job(options), **{n: getattr(options, n) for n in names.split()})


def _job(launch: Namespace) -> "Job":
    """Splits the words after -- into the job's commands."""
    from fpvit.cli.launchers.command import Job

    lines: list[list[str]] = [[]]
    for word in launch.command:
        if word == _THEN:
            lines.append([])
        else:
            lines[-1].append(word)
    commands: list[Command] = []
    for line in lines:
        commands.append(_command(line, commands, launch.ignore_memory))
    return Job(commands)


def _command(line: list[str], earlier: list["Command"], ignore_memory: bool) -> "Command":
    """Parses a command as the workers will, so that a mistake in it costs nothing."""
    from fpvit.base.plugins import load_plugin
    from fpvit.cli.launchers.command import DISTRIBUTED, MAKING_DATA, Command
    from fpvit.inference.model_files import VARIABLE, packaged_name

    words = line[1:] if line[:1] == ["fpvit"] else line
    if not words or words[0] == "launch":
        mark = _THEN if earlier else "--"
        raise InputError(
            f"Give the command to start after {mark}, as in: {mark} train --config ..."
        )
    plain, settings = split_settings(words)
    options = parser_of(*WORK_COMMANDS).parse_args(plain)
    overrides = settings.pop(getattr(options, "settings_group", ""), {})
    if settings:
        raise InputError(f"'{words[0]}' takes no --{min(settings)}.KEY settings.")
    given = vars(options)
    if any(given.get(name) is not None for name in ("coordinator", "num_processes", "process_id")):
        raise InputError(
            "Every process gets the same command, and finds its own place. Leave out "
            "--coordinator, --num-processes and --process-id."
        )
    uses_beam = given.get("beam") or given.get("beam_option")
    if uses_beam and given["distributed"]:
        raise InputError("Beam starts its own workers. Leave out --distributed.")
    if words[0] in DISTRIBUTED and not (given.get("distributed") or uses_beam):
        words = [words[0], "--distributed", *words[1:]]
    plugins = given.get("plugin", [])
    for plugin in plugins:
        load_plugin(plugin)
    # The workers do not get this machine's environment. A gallery brings its own model.
    has_own = any(given.get(name) for name in ("model", "gallery", "scores"))
    if "model" in given and not has_own and (model := os.environ.get(VARIABLE)):
        words = [words[0], f"--model={model}", *words[1:]]
        given["model"] = model
    preflight = _preflight(words[0], given, overrides)
    if words[0] == "reproduce":
        given["init_from"] = [start.partition("=")[2] for start in options.init_from]
    inputs = [
        path
        for name in _INPUTS
        for path in _values(given, (name,))
        if not (name in _MODELS and (packaged_name(path) or path.startswith("hf:")))
    ]
    written = [path for command in earlier for path in command.outputs]
    pending = {
        path: _planned_shards(path, earlier)
        for path in inputs
        if any(_is_within(path, folder) for folder in written)
    }
    if preflight:
        preflight = dataclasses.replace(preflight, ignore_memory=ignore_memory, pending=pending)
    data_preflight = None
    if words[0] in MAKING_DATA:
        data_preflight = _data_preflight(words[0], options, overrides, bool(pending))
    inputs = [path for path in inputs if path not in pending]
    return Command(words, inputs, _values(given, _OUTPUTS), plugins, preflight, data_preflight)


def _data_preflight(
    command: str, options: Namespace, canvas: dict[str, str], is_source_pending: bool
) -> "DataPreflight":
    """Checks the flags of a command that makes data, and says how to estimate its work."""
    from fpvit.cli.launchers.preflight import DataPreflight, planned_document

    is_dry_run(options)  # This checks --cores.
    given, planned = vars(options), None
    if command == "prepare" or options.shards:
        planned = planned_document(given, canvas)
    else:
        local_path(options.out)  # Image files cannot go to a bucket.
    module = prepare if command == "prepare" else synthesize

    def estimate(out: str) -> Any:
        return module.estimate(Namespace(**given | {"out": out, "settings": canvas}))

    return DataPreflight(options.out, estimate, given.get("source"), planned, is_source_pending)


def _planned_shards(path: str, earlier: list["Command"]) -> dict[str, Any] | None:
    """Returns what is known of the shards that an earlier command writes to `path`, if one does."""
    for command in reversed(earlier):
        made = command.data_preflight
        if made and _is_within(path, made.out) and _is_within(made.out, path):
            return made.planned
    return None


def _is_within(path: str, folder: str) -> bool:
    path, folder = (absolute(one).rstrip("/") + "/" for one in (path, folder))
    return path.startswith(folder)


def _values(given: dict[str, Any], names: tuple[str, ...]) -> list[str]:
    """Returns the values of the named options as one flat list."""
    found = [given[name] for name in names if given.get(name)]
    return [item for value in found for item in (value if isinstance(value, list) else [value])]


def _preflight(
    command: str, given: dict[str, Any], overrides: dict[str, str]
) -> "Preflight | None":
    """Loads the config of a command that trains, which already finds a mistyped key."""
    if command not in ("train", "reproduce", "recipe"):
        return None
    from fpvit.cli.launchers.preflight import for_recipe, for_reproduce, for_train

    load = {"train": for_train, "reproduce": for_reproduce, "recipe": for_recipe}[command]
    return load(given, overrides)
