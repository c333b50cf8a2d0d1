"""Parses the command line, and turns a user's mistake into a message and exit status 2."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence

from fpvit.base.deadline import TERMINATED, Terminated
from fpvit.base.errors import InputError
from fpvit.base.machine import allocate_on_demand
from fpvit.base.plugins import load_plugin
from fpvit.cli import adapt, launch, quickstart, recipe, reproduce, train
from fpvit.cli.arguments import split_settings
from fpvit.cli.host_flags import has_many_hosts, on_all_hosts
from fpvit.cli.parser import WORK_COMMANDS, name_of, parser_of
from fpvit.cli.startup import start_quickly

_TRAINING = (train, adapt, reproduce, recipe, quickstart)


def make_parser() -> argparse.ArgumentParser:
    """Builds the parser of the `fpvit` command and all its subcommands."""
    return parser_of(*WORK_COMMANDS, launch)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command that `arguments` or else `sys.argv` give, and returns its exit status."""
    log, handler = logging.getLogger("fpvit"), _Messages()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False  # absl, which JAX's libraries use, prints whatever reaches the root.
    logging.getLogger("absl").addFilter(_is_news)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Its encoding may not cover every file name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        words = list(sys.argv[1:] if arguments is None else arguments)
        named = [module for module in WORK_COMMANDS if words[:1] == [name_of(module)]]
        parser = parser_of(*named) if named else make_parser()
        # What follows "--" in a launch is another command's, with its own settings.
        end = words.index("--") if words[:1] == ["launch"] and "--" in words else len(words)
        plain, settings = split_settings(words[:end])
        options = parser.parse_args(plain)
        options.command = words[end + 1 :]
        options.settings = settings.pop(getattr(options, "settings_group", ""), {})
        if settings:
            parser.error(f"this command takes no --{min(settings)}.KEY settings")
        if options.run is not launch.run:  # A launch hands its environment on to the job.
            trains = any(options.run is module.run for module in _TRAINING)
            if not trains or getattr(options, "dry_run", False):
                allocate_on_demand()
            # Hosts that each have their own compilation cache can deadlock.
            if not has_many_hosts(options):
                start_quickly()
        with on_all_hosts(options):
            for plugin in getattr(options, "plugin", []):
                load_plugin(plugin)
            status = options.run(options) or 0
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
    return status


def _is_news(record: logging.LogRecord) -> bool:
    """Drops the traceback that Orbax logs from each thread of a failed save. We name the cause."""
    return not (record.exc_info and "orbax" in record.pathname)


class _Messages(logging.Handler):
    """Writes log messages to standard error without breaking a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # Only a command that shows a bar has imported tqdm, which takes a while.
        write = sys.modules["tqdm"].tqdm.write if "tqdm" in sys.modules else print
        write(prefix + record.getMessage(), file=sys.stderr)
