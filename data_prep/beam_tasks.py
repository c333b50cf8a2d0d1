"""Writes the work of a Beam job as one task file for each shard, and runs a task on a worker.

The job's graph names only the list of those files, so its size does not grow with the data.
"""

import dataclasses
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fpvit import __version__
from fpvit.data.schema import Label, RecordForm
from fpvit.data_prep.listing import Entry
from fpvit.data_prep.shard_sources import ImageFiles, Made, SyntheticFingers
from fpvit.data_prep.shard_writer import REQUESTS_AT_ONCE, Part, is_written, write_shard
from fpvit.errors import InputError
from fpvit.files.checksums import damaged, is_intact, naming_damage, sealed
from fpvit.files.storage import is_remote, path_of, write_bytes, write_json
from fpvit.inputs.sources import Source
from fpvit.synthesis.generator import VERSION, Generator

_AGAIN = "The same command writes it again."


def write_tasks(parts: Sequence[Part]) -> str:
    """Writes a task file for each part, and returns the path of the file that lists them."""
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
        tasks = list(threads.map(_write_task, parts))
    write_json(index := parts[0].receipt.with_name("tasks.json"), tasks)
    return str(index)


def _write_task(part: Part) -> str:
    task = {"fpvit": _version(), "shard": part.shard, "digest": part.digest}
    content: dict[str, Any] = {"form": dataclasses.asdict(part.form)}
    if isinstance(prints := part.prints, SyntheticFingers):
        content["generator"] = dataclasses.asdict(prints.generator)
        content["fingers"] = [prints.numbers.start, prints.numbers.stop, prints.impressions]
    else:
        content["sources"] = [_fields_of(entry.source) for entry in prints.entries]
        content["labels"] = [dataclasses.astuple(entry.label) for entry in prints.entries]
    content["absent"] = [file for file in local_files(part) if not os.path.isfile(file)]
    file = part.receipt.with_suffix(".task")
    write_bytes(file, json.dumps(sealed(task | content)).encode())
    return str(file)


def _fields_of(source: Source) -> list[Any]:
    files = [source.minutiae_path, source.minutiae_format]
    options = [source.part, source.raw_size, source.allow_unusable]
    return [source.name, source.path, source.ppi and float(source.ppi), *files, *options]


def _prints_of(task: dict[str, Any]) -> ImageFiles | SyntheticFingers:
    if "generator" in task:
        start, stop, impressions = task["fingers"]
        return SyntheticFingers(Generator(**task["generator"]), range(start, stop), impressions)
    sources = [
        dataclasses.replace(
            Source(*fields), part=part, raw_size=size and tuple(size), allow_unusable=allow
        )
        for *fields, part, size, allow in task["sources"]
    ]
    return ImageFiles(list(map(Entry, sources, (Label(*fields) for fields in task["labels"]))))


def _version() -> str:
    return f"{__version__} with generator {VERSION}"


def list_tasks(index: str) -> list[str]:
    """Returns the paths of the task files that `index` lists."""
    return _read(index)


def run_task(file: str, workers: int | None) -> None:
    """Writes one shard. Attempts may overlap, since all that finish write the same records."""
    if not is_intact(task := _read(file)):
        raise damaged(file, "it does not agree with its checksum", _AGAIN)
    if task["fpvit"] != _version():
        raise InputError(
            f"A worker has fpvit {_version()}, and the job was started with {task['fpvit']}. "
            "Build the workers' wheel or image anew."
        )
    part = Part(task["shard"], _prints_of(task), RecordForm.from_dict(task["form"]), task["digest"])
    for image in local_files(part):
        # It would otherwise be recorded as a missing file, and the shard kept.
        if not os.path.isfile(image) and image not in task["absent"]:
            raise _invisible_to_worker(image)
    if not is_written(part):
        write_shard(part, _raise_temporary_failures(part.prints.made(part.form, workers)))


def _raise_temporary_failures(made: Iterable[Made]) -> Iterator[Made]:
    """Passes outcomes on, but fails the attempt at a read error that may be temporary.

    Another attempt could then write other records, and the receipt of one attempt might end up
    beside the shard of the other.
    """
    for label, outcome in made:
        if outcome.may_pass:
            raise InputError(
                f"A worker could not read {outcome.name}: {outcome.failure}. Give the workers "
                "access, or finish without --beam, which lists such a file as failed."
            )
        yield label, outcome


def local_files(part: Part) -> Iterator[str]:
    """Yields the files on a disk that a part reads."""
    sources = (
        [one.source for one in part.prints.entries] if isinstance(part.prints, ImageFiles) else []
    )
    files = (file for source in sources for file in (source.path, source.minutiae_path))
    return (file for file in files if file and not is_remote(file))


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
