"""The flags that spread a command over many hosts."""

import contextlib
from argparse import ArgumentParser, Namespace

from fpvit.errors import InputError


def add_hosts(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("many hosts, each of which runs this command").add_argument
    add("--distributed", action="store_true", help="detect the TPU pod, GKE, Slurm or MPI job")
    add("--coordinator", metavar="HOST:PORT", help="or give the address of process 0")
    add("--num-processes", type=int, metavar="N")
    add("--process-id", type=int, metavar="I", help="counting from 0")
    add(
        "--peer-timeout",
        type=int,
        default=300,
        metavar="SECONDS",
        help="how long to wait for a missing or silent host (default: 300)",
    )


def has_many_hosts(options: Namespace) -> bool:
    return "distributed" in options and (options.distributed or options.coordinator is not None)


def on_all_hosts(options: Namespace) -> contextlib.AbstractContextManager[None]:
    if "distributed" not in options:
        return contextlib.nullcontext()
    given = options.coordinator, options.num_processes, options.process_id
    if given.count(None) not in (0, len(given)):
        raise InputError("--coordinator, --num-processes and --process-id go together.")
    if not has_many_hosts(options):
        return contextlib.nullcontext()
    if options.peer_timeout < 5:
        raise InputError("--peer-timeout must be at least 5 seconds.")
    from fpvit.parallel.cluster import explicit, joined

    return joined({} if options.coordinator is None else explicit(*given), options.peer_timeout)
