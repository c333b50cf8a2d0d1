"""Prepares labelled images as shards."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fpvit.base.errors import InputError
from fpvit.base.storage import StrPath, absolute, any_path, joined
from fpvit.data import records
from fpvit.data.shards import UNFINISHED, Shards, holds_shards
from fpvit.data.synthesis.folders import settings_in
from fpvit.data_prep.layouts import ListingOptions, canvas_for, list_prints
from fpvit.data_prep.listing import Entry, Listing
from fpvit.data_prep.shard_jobs import beam_job, begun_in, finished_in, write_set
from fpvit.data_prep.shard_writer import ImageFiles, Part, ShardSet, Stamps, input_digest
from fpvit.front_ends.sources import with_absolute_paths
from fpvit.prints.canvas import CanvasSettings, as_flags, differing_settings

_log = logging.getLogger(__name__)


def prepare(
    source: StrPath,
    out: StrPath,
    *,
    options: ListingOptions | None = None,
    canvas: CanvasSettings | Mapping[str, Any] | None = None,
    pictures: bool = True,
    workers: int | None = None,
    distributed: bool = False,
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
        pictures: Whether to store the image and the map, which some networks do not read.
        workers: The number of processes. The default is as many as the cores and the job can use.
        distributed: Whether the hosts of a JAX job share the work. Each must make this call.
        beam: Whether Apache Beam writes the shards. They are the same either way.
        beam_options: Options for the pipeline, such as "runner=DataflowRunner". They imply `beam`.

    Returns:
        The shards, which have a `path` and a length.
    """
    job = beam_job(beam, beam_options, distributed)
    wanted = plan_preparation(source, out, options=options, canvas=canvas, pictures=pictures)
    return write_set(wanted, workers, job, distributed)


def plan_preparation(
    source: StrPath,
    out: StrPath,
    *,
    options: ListingOptions | None = None,
    canvas: CanvasSettings | Mapping[str, Any] | None = None,
    pictures: bool = True,
) -> ShardSet:
    """Lists the images and plans what `prepare` would write, without writing anything."""
    folder = any_path(out)
    if holds_shards(any_path(source)):
        raise InputError(f"{source} holds shards already. Give the folder of the images.")
    listing = list_prints(source, options or ListingOptions())
    form = records.RecordForm(_settings(listing, folder, canvas or {}), pictures)
    return _planned(listing, folder, form)


def prepare_listing(
    listing: Listing, out: Path, settings: CanvasSettings, workers: int | None
) -> Shards:
    """Does the work of `prepare` for images that are listed already."""
    return write_set(_planned(listing, out, records.RecordForm(settings)), workers)


def synthetic_origin(listing: Listing) -> dict[str, Any] | None:
    """Returns the generator's settings if the listing is of a folder that `synthesize` wrote."""
    return settings_in(listing.root) if listing.layout == "fvc" else None


def _settings(
    listing: Listing, out: Path, canvas: CanvasSettings | Mapping[str, Any]
) -> CanvasSettings:
    """Chooses the canvas. A set that was begun keeps any front end and window that it has."""
    chosen = vars(canvas) if isinstance(canvas, CanvasSettings) else canvas
    settings = canvas_for(listing, chosen)
    stored = finished.document if (finished := finished_in(out)) is not None else begun_in(out)
    begun = records.RecordForm.from_dict(stored).canvas if stored else settings
    if not stored and any((out / UNFINISHED).glob("0*.json")):
        # These are receipts of release 0.1.0, which did not note the settings of unfinished work.
        begun = CanvasSettings.from_dict({"front_end": 1, **chosen})
    if not (differing := differing_settings(begun, settings)):
        return settings
    if set(differing) - ({"front_end", "window_px"} - set(chosen)):
        raise InputError(
            f"{out} holds shards of other images, labels or settings. Give "
            f"{as_flags(begun, differing)} to keep them, or choose another --out."
        )
    _log.info("%s was begun with %s, and keeps that.", out, as_flags(begun, differing))
    return begun


def _planned(listing: Listing, out: Path, form: records.RecordForm) -> ShardSet:
    """Divides the images into shards, or refuses a folder that holds another finished set."""
    stamps, entries = Stamps(listing), listing.entries
    about = {
        "source": listing.root.resolve().name or listing.root.drive,  # A bucket has no name.
        "layout": listing.layout,
        "minutiae_from": sorted({entry.source.minutiae_from for entry in entries}),
        "skipped": listing.skipped,
        "input_digest": input_digest(entries, form.canvas, stamps),
        "synthetic": synthetic_origin(listing),
    }
    if (before := finished_in(out)) is not None:
        if (before.document["input_digest"], before.form) != (about["input_digest"], form):
            raise InputError(
                f"{out} holds shards of other images, labels or settings. "
                "Choose another --out, or delete that folder."
            )
        return ShardSet(out, form, about, [], before)
    # A core writes a whole shard, so there must be many. A reader keeps every one of them open.
    size = min(max(len(entries) // 512, 32), 1024)
    shares = [entries[start : start + size] for start in range(0, len(entries), size)]
    parts = [
        Part(
            absolute(joined(out, f"{records.RECORD_FILES}-{index:05d}-of-{len(shares):05d}")),
            # Workers outlive a call, and would resolve relative paths against an earlier directory.
            ImageFiles([Entry(with_absolute_paths(entry.source), entry.label) for entry in share]),
            form,
            f"{input_digest(share, form.canvas, stamps)} {form.pictures}",
        )
        for index, share in enumerate(shares)
    ]
    return ShardSet(out, form, about, parts)
