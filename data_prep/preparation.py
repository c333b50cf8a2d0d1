"""Prepares a data set in parallel, on this machine or on Apache Beam, and can resume."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fpvit.canvas.settings import CanvasSettings, as_flags, differing_settings
from fpvit.data import schema
from fpvit.data.shards import UNFINISHED, Shards, holds_shards
from fpvit.data_prep.assembly import assemble, take_back
from fpvit.data_prep.layouts import ListingOptions, canvas_for, list_prints
from fpvit.data_prep.listing import Entry, Listing
from fpvit.data_prep.shard_writer import Part, input_digest, is_written, write_shard
from fpvit.data_prep.stamps import Stamps
from fpvit.deadline import stop_if_due
from fpvit.errors import InputError
from fpvit.files.storage import StrPath, any_path, exclusive, remove_folder, require_empty
from fpvit.inputs.sources import canvases
from fpvit.terminal import progress

if TYPE_CHECKING:
    from fpvit.data_prep.beam_job import BeamJob

_log = logging.getLogger(__name__)


def prepare(
    source: StrPath,
    out: StrPath,
    *,
    options: ListingOptions | None = None,
    canvas: CanvasSettings | Mapping[str, Any] | None = None,
    workers: int | None = None,
    beam: bool = False,
    beam_options: Sequence[str] = (),
) -> Shards:
    """Turns labelled images into TFDS shards for training and evaluation.

    A second call keeps every shard whose images, labels and settings are unchanged.

    Args:
        source: A folder of prints, or a CSV manifest.
        out: The folder for the shards.
        options: What you know about the images.
        canvas: The settings of the canvases, or some of them by name. A model must have those of
            its shards. Unless you choose a window, a set with rolled prints gets a larger one.
        workers: The number of processes. The default is as many as the cores and the job can use.
        beam: Whether Apache Beam writes the shards. They are the same either way.
        beam_options: Options for the pipeline, such as "runner=DataflowRunner". They imply `beam`.

    Returns:
        The shards, which have a `path` and a length.
    """
    job = _beam_job(beam_options) if beam or beam_options else None
    folder = any_path(out)
    if holds_shards(any_path(source)):
        raise InputError(f"{source} holds shards already. Give the folder of the images.")
    listing = list_prints(source, options or ListingOptions())
    if job:
        job.require_reachable(listing, folder)
    return prepare_listing(listing, folder, _settings(listing, folder, canvas or {}), workers, job)


def _settings(
    listing: Listing, out: Path, canvas: CanvasSettings | Mapping[str, Any]
) -> CanvasSettings:
    """Chooses the canvas. A set that was begun keeps any front end and window that it has."""
    chosen = vars(canvas) if isinstance(canvas, CanvasSettings) else canvas
    settings = canvas_for(listing, chosen)
    begun = _begun_with(listing, out, settings) or settings
    if not (differing := differing_settings(begun, settings)):
        return settings
    if set(differing) - ({"front_end", "window_px"} - set(chosen)):
        raise InputError(
            f"{out} holds shards of other images, labels or settings. Give "
            f"{as_flags(begun, differing)} to keep them, or choose another --out."
        )
    _log.info("%s was begun with %s, and keeps that.", out, as_flags(begun, differing))
    return begun


def _begun_with(listing: Listing, out: Path, settings: CanvasSettings) -> CanvasSettings | None:
    """Returns the settings of finished shards, or of unfinished ones that had earlier defaults."""
    if (out / schema.DOCUMENT).is_file():
        return Shards(out).settings
    if not holds_shards(out):
        return None
    # A receipt holds only a digest of its settings.
    for window_px in dict.fromkeys([settings.window_px, CanvasSettings().window_px]):
        earlier = replace(settings, front_end=1, window_px=window_px)
        parts = _divide(out / UNFINISHED, listing.entries, earlier, Stamps(listing))
        if any(map(is_written, parts)):
            return earlier
    return None


def prepare_listing(
    listing: Listing,
    out: Path,
    settings: CanvasSettings,
    workers: int | None,
    job: "BeamJob | None" = None,
) -> Shards:
    """Does the work of `prepare` for images that are listed already."""
    stamps = Stamps(listing)
    digest = input_digest(listing.entries, settings, stamps)
    if not holds_shards(out):
        require_empty(out, "fpvit shards")
    with exclusive(out):
        if not (out / schema.DOCUMENT).is_file():
            take_back(out)
            (out / UNFINISHED).mkdir(exist_ok=True)
            parts = _divide(out / UNFINISHED, listing.entries, settings, stamps)
            pending = [part for part in parts if not is_written(part)]
            if done := len(parts) - len(pending):
                _log.info("Resuming: %d of %d shards are done.", done, len(parts))
            if job and pending:
                job.write(pending, settings, stamps, workers)
            else:
                _write_here(pending, settings, workers)
            assemble(out, [part.shard for part in parts], listing, settings, digest)
        elif Shards(out).document["input_digest"] != digest:
            raise InputError(
                f"{out} holds shards of other images, labels or settings. "
                "Choose another --out, or delete that folder."
            )
        else:
            _log.info("%s is finished already. To try any failed images again, delete it.", out)
        remove_folder(out / UNFINISHED)
    return Shards(out)


def _beam_job(options: Sequence[str]) -> "BeamJob":
    # Importing Beam warns that its client for BigQuery is missing.
    logging.root.addFilter(_not_about_bigquery)
    try:
        from fpvit.data_prep.beam_job import BeamJob
    except ModuleNotFoundError as error:
        raise InputError(
            f"--beam needs Apache Beam ({error}). Install fpvit with its extra: "
            'pip install ".[beam]"'
        ) from error
    return BeamJob(options)


def _not_about_bigquery(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith("apitools not found")


def _divide(
    work: Path, entries: Sequence[Entry], settings: CanvasSettings, stamps: Stamps
) -> list[Part]:
    """Divides the entries into parts, one for each shard."""
    # A large shard loses more work to a kill, and small ones are many for a reader to keep open.
    size = min(max(len(entries) // 16, 32), 2048)
    shares = (entries[start : start + size] for start in range(0, len(entries), size))
    return [
        Part(work / f"{index:05d}.array_record", share, input_digest(share, settings, stamps))
        for index, share in enumerate(shares)
    ]


def _write_here(parts: Sequence[Part], settings: CanvasSettings, workers: int | None) -> None:
    sources = [entry.source for part in parts for entry in part.entries]
    outcomes = iter(
        progress("prepare", len(sources), "print", canvases(sources, settings, workers))
    )
    for part in parts:
        write_shard(part, itertools.islice(outcomes, len(part.entries)), settings)
        if part is not parts[-1]:
            stop_if_due()
    next(outcomes, None)  # This lets the progress bar finish.
