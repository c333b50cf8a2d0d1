"""Prepares a data set on this machine: in parallel, and resumably."""

import itertools
import logging
import shutil
from pathlib import Path

from fpvit.canvas.settings import CanvasSettings
from fpvit.canvas.sources import canvases
from fpvit.data import schema
from fpvit.data.shards import UNFINISHED, Shards, holds_shards
from fpvit.data_prep.assembly import assemble, take_back
from fpvit.data_prep.layouts import ListingOptions, list_prints
from fpvit.data_prep.listing import Listing
from fpvit.data_prep.shard_writer import input_digest, is_written, write_shard
from fpvit.deadline import stop_if_due
from fpvit.errors import InputError
from fpvit.storage import StrPath, exclusive, local_path, require_empty
from fpvit.terminal import progress

_log = logging.getLogger(__name__)


def prepare(
    source: StrPath,
    out: StrPath,
    *,
    options: ListingOptions | None = None,
    canvas: CanvasSettings | None = None,
    workers: int | None = None,
) -> Shards:
    """Writes the prints of a folder or a manifest to `out` as TFDS shards.

    A rerun keeps every shard whose images, labels and settings are unchanged.
    """
    if holds_shards(local_path(source)):
        raise InputError(f"{source} holds shards already. Give the folder of the images.")
    listing = list_prints(source, options or ListingOptions())
    return prepare_listing(listing, local_path(out), canvas or CanvasSettings(), workers)


def prepare_listing(
    listing: Listing, out: Path, settings: CanvasSettings, workers: int | None
) -> Shards:
    digest = input_digest(listing.entries, settings)
    if not holds_shards(out):
        require_empty(out, "fpvit shards")
    with exclusive(out):
        if not (out / schema.DOCUMENT).exists():
            take_back(out)
            shards = _write_shards(out / UNFINISHED, listing, settings, workers)
            assemble(out, shards, listing, settings, digest)
        elif Shards(out).document["input_digest"] != digest:
            raise InputError(
                f"{out} holds shards of other images, labels or settings. "
                "Choose another --out, or delete that folder."
            )
        else:
            _log.info("%s is finished already. To try any failed images again, delete it.", out)
        shutil.rmtree(out / UNFINISHED, ignore_errors=True)
    return Shards(out)


def _write_shards(
    work: Path, listing: Listing, settings: CanvasSettings, workers: int | None
) -> list[Path]:
    entries = listing.entries
    # A kill loses the shard in progress, and a reader keeps every shard open.
    size = min(max(len(entries) // 16, 32), 2048)
    parts = {
        work / f"{start // size:05d}.array_record": entries[start : start + size]
        for start in range(0, len(entries), size)
    }
    work.mkdir(exist_ok=True)
    digests = {shard: input_digest(part, settings) for shard, part in parts.items()}
    pending = [shard for shard in parts if not is_written(shard, digests[shard])]
    if len(pending) < len(parts):
        _log.info("Resuming: %d of %d shards are done.", len(parts) - len(pending), len(parts))
    sources = [entry.source for shard in pending for entry in parts[shard]]
    outcomes = iter(
        progress("prepare", len(sources), "print", canvases(sources, settings, workers))
    )
    for shard in pending:
        share = itertools.islice(outcomes, len(parts[shard]))
        write_shard(shard, parts[shard], share, settings, digests[shard])
        if shard != pending[-1]:
            stop_if_due()
    next(outcomes, None)  # Lets the progress bar finish.
    return list(parts)
