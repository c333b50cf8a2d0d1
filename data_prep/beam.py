"""Has Apache Beam write the shards. This process still plans the set and assembles it.

Each shard's work is a task file. The job's graph names only the list of those files, so its size
does not grow with the data.
"""

import dataclasses
import difflib
import json
import logging
import os
from argparse import ArgumentParser
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NoReturn

import apache_beam as beam
from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions, StandardOptions

from fpvit import __version__
from fpvit.base.checksums import damaged, is_intact, naming_damage, sealed
from fpvit.base.errors import InputError, unknown
from fpvit.base.storage import is_remote, path_of, write_bytes, write_json
from fpvit.base.workers import core_count
from fpvit.data.records import Label, RecordForm
from fpvit.data.synthesis.generator import VERSION, Generator
from fpvit.data_prep import shard_writer
from fpvit.data_prep.layouts import Entry
from fpvit.data_prep.shard_writer import ImageFiles, LabelledOutcome, ShardPlan, SyntheticFingers
from fpvit.front_ends.sources import SETTING, Source

# Beam's own default runner would download a program.
_DEFAULT_RUNNER = "FnApiRunner"
_WAYS_TO_INSTALL = ("sdk_container_image", "extra_packages", "setup_file", "requirements_file")
# These runners take further options, which only their job server knows.
_WITH_JOB_SERVER = ("flink", "spark", "portable")

_AGAIN = "The same command writes it again."
_RESUME = "Finished shards are kept, and the same command goes on from there."

_log = logging.getLogger(__name__)


class BeamJob:
    """A Beam job holds checked pipeline options, and writes shards on the runner they name."""

    def __init__(self, options: Sequence[str]) -> None:
        self._options = _pipeline_options(options)
        self._runner = self._options.view_as(StandardOptions).runner
        if shard_writer.on_devices() and not self._one_at_a_time():
            raise InputError(
                f"With {SETTING}=devices, each of Beam's workers would open the same accelerator. "
                "Unset that variable, or leave out Beam."
            )

    def require_reachable(self, shards: Sequence[ShardPlan], out: Path) -> None:
        """Refuses files that the workers are known not to reach.

        Some clusters share a disk with this machine, so on those the workers check for themselves.
        """
        if _runner_kind(self._runner) != "dataflow":
            return
        files = (file for shard in shards for file in _local_files(shard))
        if local := next(files, None) if is_remote(out) else out:
            raise InputError(
                f"Dataflow's workers cannot see {local}. Give gs:// paths for the prints, any "
                "minutiae files and --out."
            )

    def write(self, shards: Sequence[ShardPlan], out: Path, workers: int | None) -> None:
        """Writes the shards with Beam. `workers` is the number of processes for each shard."""
        if workers is None:
            workers = core_count() if self._one_at_a_time() else 1
        try:
            pipeline = beam.Pipeline(options=self._options)
        except (ImportError, ValueError) as error:
            raise InputError(f"Beam cannot start {self._runner}: {error}") from error
        (
            pipeline
            | "Start" >> beam.Create([_write_tasks(shards)])
            | "List shards" >> beam.FlatMap(_read)
            # A runner would otherwise fuse the steps, and leave every shard to one worker.
            | "Spread" >> beam.Reshuffle()
            | "Write shards" >> beam.Map(run_task, workers)
        )
        _log.info("Writing %d shard(s) with Beam's %s.", len(shards), self._runner)
        try:
            state = pipeline.run().wait_until_finish()
        except Exception as error:  # Each runner wraps a worker's error in its own.
            raise InputError(f"The Beam job failed: {error}\n{_RESUME}") from error
        if left := len(shard_writer.unwritten(shards, out)):
            raise InputError(
                f"The Beam job ended as {state} with {left} shard(s) unwritten. {_RESUME}"
            )

    def _one_at_a_time(self) -> bool:
        """Tells whether the runner writes one shard at a time, which may then use every core."""
        local = _runner_kind(self._runner) == "fnapi"
        return local and self._options.view_as(DirectOptions).direct_num_workers == 1


def run_task(file: str, workers: int | None) -> None:
    """Writes one shard. Attempts may overlap, since all that finish write the same records."""
    if not is_intact(task := _read(file)):
        raise damaged(file, "it does not agree with its checksum", _AGAIN)
    if task["fpvit"] != _version():
        raise InputError(
            f"A worker has fpvit {_version()}, and the job was started with {task['fpvit']}. "
            "Build the workers' wheel or image anew."
        )
    shard = ShardPlan(
        task["shard"], _prints_of(task), RecordForm.from_dict(task["form"]), task["digest"]
    )
    for image in _local_files(shard):
        # It would otherwise be recorded as a missing file, and the shard kept.
        if not os.path.isfile(image) and image not in task["absent"]:
            raise _invisible_to_worker(image)
    if not shard_writer.is_written(shard):
        outcomes = shard.prints.outcomes(shard.form, workers)
        shard_writer.write_shard(shard, _raise_temporary_failures(outcomes))


def _pipeline_options(given: Sequence[str]) -> PipelineOptions:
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
    kind = _runner_kind(values["runner"])
    known = StandardOptions.KNOWN_RUNNER_NAMES
    if "." not in values["runner"] and kind not in map(_runner_kind, known):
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


def _runner_kind(name: str) -> str:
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


def _write_tasks(shards: Sequence[ShardPlan]) -> str:
    """Writes a task file for each shard, and returns the path of the file that lists them."""
    with ThreadPoolExecutor(shard_writer.REQUESTS_AT_ONCE) as threads:
        tasks = list(threads.map(_write_task, shards))
    write_json(index := shards[0].receipt.with_name("tasks.json"), tasks)
    return str(index)


def _write_task(shard: ShardPlan) -> str:
    task = {"fpvit": _version(), "shard": shard.path, "digest": shard.digest}
    content: dict[str, Any] = {"form": dataclasses.asdict(shard.form)}
    if isinstance(prints := shard.prints, SyntheticFingers):
        content["generator"] = dataclasses.asdict(prints.generator)
        content["fingers"] = [prints.numbers.start, prints.numbers.stop, prints.impressions]
    else:
        content["sources"] = [dataclasses.asdict(entry.source) for entry in prints.entries]
        content["labels"] = [dataclasses.astuple(entry.label) for entry in prints.entries]
    content["absent"] = [file for file in _local_files(shard) if not os.path.isfile(file)]
    file = shard.receipt.with_suffix(".task")
    write_bytes(file, json.dumps(sealed(task | content)).encode())
    return str(file)


def _prints_of(task: dict[str, Any]) -> ImageFiles | SyntheticFingers:
    if "generator" in task:
        start, stop, impressions = task["fingers"]
        return SyntheticFingers(Generator(**task["generator"]), range(start, stop), impressions)
    sources = [
        Source(**fields | {"raw_size": fields["raw_size"] and tuple(fields["raw_size"])})
        for fields in task["sources"]
    ]
    return ImageFiles(list(map(Entry, sources, (Label(*fields) for fields in task["labels"]))))


def _version() -> str:
    return f"{__version__} with generator {VERSION}"


def _raise_temporary_failures(outcomes: Iterable[LabelledOutcome]) -> Iterator[LabelledOutcome]:
    """Passes outcomes on, but fails the attempt at a read error that may be temporary.

    Another attempt could then write other records, and the receipt of one attempt might end up
    beside the shard of the other.
    """
    for label, outcome in outcomes:
        if outcome.may_pass:
            raise InputError(
                f"A worker could not read {outcome.name}: {outcome.failure}. Give the workers "
                "access, or finish without --beam, which lists such a file as failed."
            )
        yield label, outcome


def _local_files(shard: ShardPlan) -> Iterator[str]:
    """Yields the files on a disk that a shard reads."""
    if isinstance(shard.prints, ImageFiles):
        for entry in shard.prints.entries:
            files = entry.source.path, entry.source.minutiae_path
            yield from (file for file in files if file and not is_remote(file))


def _read(file: str) -> Any:
    try:
        with naming_damage(file, _AGAIN):
            return json.loads(path_of(file).read_bytes())
    except FileNotFoundError:
        raise _invisible_to_worker(file) from None


def _invisible_to_worker(file: str) -> InputError:
    return InputError(
        f"A worker cannot see {file}. Put the prints and --out in a bucket, or on a disk that "
        "every worker mounts at the same path."
    )
