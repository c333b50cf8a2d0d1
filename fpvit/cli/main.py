"""Runs a command, and turns a user's mistake into a message and exit status 2."""

import atexit
import contextlib
import gc
import inspect
import io
import logging
import os
import sys
import traceback
from collections.abc import Sequence
from typing import Any

from fpvit.base.deadline import TERMINATED, Terminated
from fpvit.base.errors import InputError
from fpvit.cli.launch import launch
from fpvit.cli.parser import WORK_COMMANDS, parse

COMMANDS = (*WORK_COMMANDS, launch)
_CACHE_BYTES = 256 << 20


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command that `arguments` or else `sys.argv` give, and returns its exit status."""
    log, handler = logging.getLogger("fpvit"), _Messages()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False  # absl, which JAX's libraries use, prints whatever reaches the root.
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(_is_news)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Its encoding may not cover every file name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        words = list(sys.argv[1:] if arguments is None else arguments)
        status = _launch(words) if words[:1] == [launch.name] else _work(words)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader of our output, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (InputError, OSError) as error:
        print(f"fpvit: error: {error}", file=sys.stderr)
        return 2
    except Terminated as error:
        print(f"fpvit: {error}", file=sys.stderr)
        return TERMINATED
    except KeyboardInterrupt:
        print("\nfpvit: interrupted. The same command goes on from here.", file=sys.stderr)
        return 130
    finally:
        log.removeHandler(handler)
        log.propagate = True
    return status or 0


def _launch(words: list[str]) -> int | None:
    """Runs a launch. It sets no variable, because it hands its environment on to the job."""
    end = words.index("--") if "--" in words else len(words)
    route, flags = parse(words[:end], COMMANDS)
    return route.run(words[end + 1 :], **flags)


def _work(words: list[str]) -> int | None:
    """Prepares this process for any other command, and runs it."""
    command, flags = parse(words, COMMANDS)
    from fpvit.base.machine import allocate_on_demand, naming_unusable_devices
    from fpvit.base.plugins import load_plugin

    if not command.trains or flags.get("dry_run"):
        allocate_on_demand()
    job = _job_to_join(flags) if "distributed" in flags else None
    if "distributed" in inspect.signature(command.run).parameters:
        flags["distributed"] = job is not None
    if job is None:  # Hosts that each have their own compilation cache can deadlock.
        start_quickly()
    with naming_unusable_devices(), job or contextlib.nullcontext():
        for plugin in flags.pop("plugin", []):
            load_plugin(plugin)
        return command.run(**flags)


def _job_to_join(flags: dict[str, Any]) -> contextlib.AbstractContextManager[None] | None:
    """Takes the hosts' flags out of `flags`, and returns the context of their job, if any."""
    given = [flags.pop(name) for name in ("coordinator", "num_processes", "process_id")]
    devices, timeout_s = flags.pop("local_device_ids"), flags.pop("peer_timeout")
    if given.count(None) not in (0, len(given)):
        raise InputError("--coordinator, --num-processes and --process-id go together.")
    if not flags.pop("distributed") and None in given:
        if devices is not None:
            raise InputError(
                "--local-device-ids needs --coordinator or --distributed. A lone process takes the "
                "GPUs that CUDA_VISIBLE_DEVICES names."
            )
        return None
    if timeout_s < 5:
        raise InputError("--peer-timeout must be at least 5 seconds.")
    from fpvit.base.cluster import as_one_job, explicit

    arguments = {} if None in given else explicit(*given)
    if devices is not None:
        if not all(word.strip().isdecimal() for word in devices.split(",")):
            raise InputError(
                f"--local-device-ids must be numbers such as 0 or 2,3, not '{devices}'."
            )
        arguments["local_device_ids"] = sorted(set(map(int, devices.split(","))))
    return as_one_job(arguments, timeout_s)


def start_quickly() -> None:
    """Shortens importing and compiling, which take most of the time of a short command."""
    if "jax" in sys.modules:
        return  # JAX is loaded already, so fpvit is running inside somebody else's program.
    # Imports make many lasting objects, which the collector would walk again and again.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        with contextlib.suppress(OSError):  # A service's account may have no home.
            cache_programs()


def cache_programs() -> None:
    """Turns on JAX's compilation cache, through variables that JAX reads when it is imported."""
    import platformdirs

    folder = platformdirs.user_cache_path("fpvit") / "compiled"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        return
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    if os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_CACHE_BYTES)) == "-1":
        return
    # In a cache of limited size, JAX writes KEY-cache and then KEY-atime. A kill or a full disk can
    # leave only a part of the first, which JAX never replaces and which makes every write fail.
    names = set(os.listdir(folder))
    for name in names:
        if name.endswith("-cache") and name.removesuffix("cache") + "atime" not in names:
            (folder / name).unlink(missing_ok=True)


def _is_news(record: logging.LogRecord) -> bool:
    """Drops the tracebacks of the threads and tasks of a failed save, since we name the cause.

    Orbax logs those of its threads, and asyncio those of the writes that fail after the first.
    """
    if not record.exc_info:
        return True
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(record.exc_info[2])]
    return not any("orbax" in file.split(os.sep) for file in (record.pathname, *files))


class _Messages(logging.Handler):
    """Writes log messages to standard error without breaking a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # Only a command that shows a bar has imported tqdm, which takes a while.
        write = sys.modules["tqdm"].tqdm.write if "tqdm" in sys.modules else print
        write(prefix + record.getMessage(), file=sys.stderr)
