"""Writes a planned set of shards on every core of every host, or on Apache Beam, and can resume."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fpvit import __version__
from fpvit.base import hosts
from fpvit.base.deadline import stop_if_due
from fpvit.base.errors import InputError
from fpvit.base.storage import (
    exclusive,
    read_document,
    remove_folder,
    require_empty,
    write_document,
)
from fpvit.base.terminal import progress
from fpvit.base.workers import ordered_map, worker_count
from fpvit.data import records
from fpvit.data.shards import UNFINISHED, Shards, holds_shards
from fpvit.data_prep.shard_writer import (
    Part,
    ShardSet,
    assemble,
    on_devices,
    unwritten,
    write_shard,
)

if TYPE_CHECKING:
    from fpvit.data_prep.beam import BeamJob

_BEGUN, _KIND, _VERSION = f"{UNFINISHED}/begun.json", "fpvit unfinished shards", 1

_log = logging.getLogger(__name__)


def finished_in(out: Path) -> Shards | None:
    """Returns the last finished set in `out`, if any. It refuses a folder with other files."""
    if (out / records.DOCUMENT).is_file():
        # An extension that was cut off may have replaced the small files already.
        return Shards(out, whole=not (out / UNFINISHED).is_dir())
    if not holds_shards(out):
        require_empty(out, "fpvit shards")
    return None


def begun_in(out: Path) -> dict[str, Any] | None:
    """Returns the form and the origin of the unfinished work in `out`, if there is any."""
    if not (out / _BEGUN).is_file():
        return None
    try:
        return read_document(out / _BEGUN, _KIND, _VERSION, ["canvas", "layout", "input_digest"])
    except InputError as error:
        raise InputError(f"{error} Or delete it, and run the same command again.") from error


def write_set(
    wanted: ShardSet, workers: int | None, job: "BeamJob | None" = None, distributed: bool = False
) -> Shards:
    """Writes the shards that are missing, and assembles the set.

    Each worker process writes whole shards, so nothing but a receipt passes between processes.
    The hosts take the missing shards in turn, and the first one assembles them.
    """
    out, parts = wanted.out, wanted.parts
    worker_count(workers, 1)
    if job:
        job.require_reachable(parts, out)
    with hosts.together(distributed), contextlib.ExitStack() as stack:
        facts = {"the prints": [wanted.about["input_digest"], len(parts)]}
        hosts.require_alike({"version": __version__, **facts, **dataclasses.asdict(wanted.form)})
        hosts.on_writer(lambda: stack.enter_context(exclusive(out)))
        hosts.on_writer(lambda: _claim(wanted))
        if parts:
            hosts.require_shared(out, "--out")
            # The largest go first, so that no core is left alone with one at the end.
            pending = [parts[index] for index in hosts.on_writer(lambda: unwritten(parts, out))]
            pending.sort(key=lambda part: -len(part.prints))
            if done := len(parts) - len(pending):
                _log.info("Resuming: %d of %d shards are done.", done, len(parts))
            if job and pending:
                job.write(pending, out, workers)
            else:
                _write_here(pending[hosts.index() :: hosts.count()], workers)
            hosts.on_writer(lambda: _finish(wanted))
    return Shards(out)


def _claim(wanted: ShardSet) -> None:
    """Notes in the locked folder what is being written, or else that it is finished."""
    out, before = wanted.out, wanted.before
    now, begun = finished_in(out), begun_in(out)
    if (now and now.identity) != (before and before.identity):
        raise InputError(f"Another fpvit process has just changed {out}. Run this command again.")
    if not wanted.parts:
        retry = "" if wanted.can_grow else " To try any failed images again, delete it."
        _log.info("%s is finished already.%s", out, retry)
        if not begun or begun["input_digest"] == wanted.about["input_digest"]:
            remove_folder(out / UNFINISHED)
        return
    if begun and (begun["layout"] == records.SYNTHETIC) != wanted.can_grow:
        raise InputError(
            f"{out} holds the unfinished shards of another command. Choose another --out."
        )
    origin = {key: wanted.about[key] for key in ("layout", "input_digest", "synthetic")}
    write_document(out / _BEGUN, _KIND, _VERSION, dataclasses.asdict(wanted.form) | origin)


def _write_here(parts: Sequence[Part], workers: int | None) -> None:
    prints = sum(len(part.prints) for part in parts)
    count = worker_count(workers, prints)
    if on_devices():
        written = ordered_map(functools.partial(_write, workers=count), parts, 1)
    else:
        # After a crash, the shards that were under way are written with their prints kept apart.
        count = min(count, max(2, len(parts)))
        again = functools.partial(_write, workers=count)
        written = ordered_map(_write, parts, count, again, long_items=True)
    with contextlib.closing(written), progress("shards", prints, "print") as bar:
        for number, size in enumerate(written, start=1):
            bar.update(size)
            if number < len(parts):
                stop_if_due()


def _write(part: Part, workers: int = 1) -> int:
    write_shard(part, part.prints.made(part.form, workers))
    return len(part.prints)


def _finish(wanted: ShardSet) -> None:
    assemble(wanted)
    remove_folder(wanted.out / UNFINISHED)


def beam_job(beam: bool, options: Sequence[str], distributed: bool) -> "BeamJob | None":
    """Checks the options for Beam, and returns the job that they ask for, if any."""
    if not (beam or options):
        return None
    if distributed:
        raise InputError("Beam starts its own workers. Leave out the flags for many hosts.")
    # Importing Beam warns that its client for BigQuery is missing.
    logging.root.addFilter(_not_about_bigquery)
    try:
        from fpvit.data_prep.beam import BeamJob
    except ModuleNotFoundError as error:
        raise InputError(
            f"--beam needs Apache Beam ({error}). Install fpvit with its extra: "
            'pip install ".[beam]"'
        ) from error
    return BeamJob(options)


def _not_about_bigquery(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith("apitools not found")
