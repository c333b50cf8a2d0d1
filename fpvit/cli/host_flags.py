"""Defines the flags that spread a command over many hosts, or over Beam's workers."""

import contextlib
from argparse import ArgumentParser, Namespace
from typing import Any

from fpvit.base.errors import InputError


def add_hosts(parser: ArgumentParser) -> None:
    """Adds the flags for running on many hosts to the parser of a command."""
    add = parser.add_argument_group("many hosts, each of which runs this command").add_argument
    add(
        "--distributed",
        action="store_true",
        help="join the other hosts of a TPU pod or a GKE, Slurm or MPI job, which is detected",
    )
    add(
        "--coordinator",
        metavar="HOST:PORT",
        help="the address of process 0, to join a job without detecting it",
    )
    add(
        "--num-processes",
        type=int,
        metavar="N",
        help="with --coordinator: the number of processes in the job",
    )
    add(
        "--process-id",
        type=int,
        metavar="I",
        help="with --coordinator: the number of this process, counting from 0",
    )
    add(
        "--local-device-ids",
        metavar="I,J",
        help="the GPUs of this process (default: a machine's processes divide them evenly)",
    )
    add(
        "--peer-timeout",
        type=int,
        default=300,
        metavar="SECONDS",
        help="how long to wait for a missing or silent host (default: 300)",
    )


def add_shard_writing(parser: ArgumentParser) -> None:
    """Adds the flags that the commands which write shards have in common."""
    add = parser.add_argument
    add(
        "--no-pictures",
        dest="pictures",
        action="store_false",
        help="leave the image and the map out of the shards, for networks that read neither",
    )
    add(
        "--dry-run",
        action="store_true",
        help="measure a small sample, and print the time and the storage without writing",
    )
    add("--cores", type=int, metavar="N", help="with --dry-run: also give the time on N cores")
    add("--beam", action="store_true", help="write the shards with Apache Beam")
    add(
        "--beam-option",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a Beam option, such as runner=DataflowRunner; repeatable, and implies --beam",
    )
    add_hosts(parser)
    parser.set_defaults(settings_group="canvas")


def is_dry_run(options: Namespace) -> bool:
    """Checks --cores, and tells whether a command that writes shards is only to estimate."""
    if options.cores is not None and not (options.dry_run and options.cores > 0):
        raise InputError("--cores takes a number above 0 and needs --dry-run. See also --workers.")
    return options.dry_run


def spreading(options: Namespace) -> dict[str, Any]:
    """Returns the keywords that say who writes the shards."""
    beam = {"beam": options.beam, "beam_options": options.beam_option}
    return {"workers": options.workers, "distributed": has_many_hosts(options), **beam}


def has_many_hosts(options: Namespace) -> bool:
    """Tells whether the command line asks to join a job."""
    return "distributed" in options and (options.distributed or options.coordinator is not None)


def on_all_hosts(options: Namespace) -> contextlib.AbstractContextManager[None]:
    """Checks the flags, and returns a context in which the command runs as one host of a job."""
    if "distributed" not in options:
        return contextlib.nullcontext()
    given = options.coordinator, options.num_processes, options.process_id
    if given.count(None) not in (0, len(given)):
        raise InputError("--coordinator, --num-processes and --process-id go together.")
    if not has_many_hosts(options):
        if options.local_device_ids is not None:
            raise InputError(
                "--local-device-ids needs --coordinator or --distributed. A lone process takes the "
                "GPUs that CUDA_VISIBLE_DEVICES names."
            )
        return contextlib.nullcontext()
    if options.peer_timeout < 5:
        raise InputError("--peer-timeout must be at least 5 seconds.")
    from fpvit.base.cluster import as_one_job, explicit

    arguments = {} if options.coordinator is None else explicit(*given)
    if options.local_device_ids is not None:
        arguments["local_device_ids"] = _device_ids(options.local_device_ids)
    return as_one_job(arguments, options.peer_timeout)


def _device_ids(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() for word in words):
        raise InputError(f"--local-device-ids must be numbers such as 0 or 2,3, not '{text}'.")
    return sorted({int(word) for word in words})
