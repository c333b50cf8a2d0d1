"""Reads pipeline options, and refuses the mistakes that Beam would pass over or find late."""

import difflib
import logging
from argparse import ArgumentParser
from collections.abc import Sequence
from typing import NoReturn

from apache_beam.options.pipeline_options import PipelineOptions, StandardOptions

from fpvit.errors import InputError, unknown

# Beam's own default runner would download a program.
_DEFAULT_RUNNER = "FnApiRunner"
_WAYS_TO_INSTALL = ("sdk_container_image", "extra_packages", "setup_file", "requirements_file")
# These runners take further options, which only their job server knows.
_WITH_JOB_SERVER = ("flink", "spark", "portable")

_log = logging.getLogger(__name__)


def pipeline_options(given: Sequence[str]) -> PipelineOptions:
    """Parses options that are NAME=VALUE or NAME, with or without Beam's leading dashes."""
    if isinstance(given, str):
        raise InputError('beam_options takes a list, such as ["runner=FlinkRunner"].')
    # The workers need nothing from the caller's script or notebook, which may not pickle.
    flags = [f"--runner={_DEFAULT_RUNNER}", "--no_save_main_session"]
    for option in given:
        name = option.lstrip("-").partition("=")[0]
        if name.split() != [name]:
            raise InputError(f"Give each Beam option by itself, as NAME=VALUE, not '{option}'.")
        flags.append(f"--{option.lstrip('-')}")
    strange = _unknown_flags(flags)
    options = PipelineOptions([flag for flag in flags if flag not in strange])
    values = options.get_all_options()
    kind = runner_kind(values["runner"])
    known = StandardOptions.KNOWN_RUNNER_NAMES
    if "." not in values["runner"] and kind not in map(runner_kind, known):
        raise unknown("Beam runner", values["runner"], known)
    for flag in strange:
        name = flag[2:].partition("=")[0]
        nearest = difflib.get_close_matches(name, values, n=1, cutoff=0)[0]
        problem = f"Beam has no option '{name}'. The nearest is '{nearest}'."
        if kind not in _WITH_JOB_SERVER:
            raise InputError(problem)
        _log.warning("%s It is passed on to the runner.", problem)
    if kind == "dataflow" and not any(map(values.get, _WAYS_TO_INSTALL)):
        raise InputError(
            "Dataflow's workers need fpvit. Give --beam-option sdk_container_image=IMAGE with an "
            "image that has it, or extra_package=FILE with the wheel from 'pip wheel --no-deps .'."
        )
    return PipelineOptions(flags)


def runner_kind(name: str) -> str:
    """Normalises a runner's name, which Beam takes as dataflow, DataflowRunner or a class."""
    return name.rpartition(".")[2].lower().removesuffix("runner")


def _unknown_flags(flags: list[str]) -> list[str]:
    """Returns the flags that Beam does not know, and refuses a bad value for a known one."""

    def refuse(message: str) -> NoReturn:
        raise InputError(f"A Beam option cannot be used: {message}.")

    def parse(parser: ArgumentParser) -> None:
        parser.error = refuse  # type: ignore[method-assign]
        strange.extend(parser.parse_known_args(flags)[1])

    strange: list[str] = []
    PipelineOptions([]).get_all_options(add_extra_args_fn=parse)
    return strange
