"""Prepares shards from labelled images, or straight from the generator.

A command first plans its shards, and then writes those that are missing, on every core of every
host or on Apache Beam. So it resumes, and a synthetic set can be extended.
"""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fpvit import __version__
from fpvit.base import hosts, storage
from fpvit.base.deadline import stop_if_due
from fpvit.base.errors import InputError
from fpvit.base.storage import StrPath, absolute, any_path, join_path
from fpvit.base.terminal import progress
from fpvit.base.workers import ordered_map, worker_count
from fpvit.data import records
from fpvit.data.dataset import BEGUN, UNFINISHED, Dataset, holds_shards
from fpvit.data.synthesis import generator
from fpvit.data.synthesis.generator import Generator
from fpvit.data_prep import shard_writer
from fpvit.data_prep.layouts import Entry, Listing, ListingOptions, canvas_for, list_prints
from fpvit.data_prep.shard_writer import DatasetPlan, ImageFiles, ShardPlan, SyntheticFingers
from fpvit.front_ends.sources import with_absolute_paths
from fpvit.prints.canvas import CanvasSettings, as_flags, differing_settings

if TYPE_CHECKING:
    from fpvit.data_prep.beam import BeamJob

# A shard holds this share of the prints before it, within these bounds. A small set thus keeps
# many cores busy, a large one has few files, and no boundary depends on the size of the set.
_SHARE, _FEWEST_PRINTS, _MOST_PRINTS = 1 / 64, 16, 1024

_KIND, _VERSION = "fpvit unfinished shards", 1
_BEGUN_KEYS = ("canvas", "layout", "input_digest")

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
) -> Dataset:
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
    job = _beam_job(beam, beam_options, distributed)
    plan = plan_preparation(source, out, options=options, canvas=canvas, pictures=pictures)
    return write_set(plan, workers, job, distributed)


def synthesize_shards(
    out: StrPath,
    *,
    fingers: int,
    impressions: int = 2,
    seed: int = 0,
    wear: float = 0.8,
    varied: bool = True,
    look_alikes: bool = True,
    canvas: CanvasSettings | Mapping[str, Any] | None = None,
    pictures: bool = True,
    places: bool = False,
    workers: int | None = None,
    distributed: bool = False,
    beam: bool = False,
    beam_options: Sequence[str] = (),
) -> Dataset:
    """Writes synthetic prints straight to TFDS shards for training, with no image files.

    A second call finishes the set, or extends it if `fingers` is larger. The records do not depend
    on who wrote them, or in how many steps. A print that screening refuses is replaced by the next
    print of its finger.

    Args:
        out: The folder for the shards, on a disk or in a bucket.
        fingers: The number of different fingers.
        impressions: The number of prints of each finger.
        seed: The random seed. Different seeds give different fingers.
        wear: How poor the prints are, from 0 to 1.
        varied: Whether to vary the touch, the skin and the sensor widely.
        look_alikes: Whether each two fingers belong to one subject, and share their pattern.
        canvas: The settings of the canvases, or some of them by name.
        pictures: Whether to store the image and the map, which some networks do not read.
        places: Whether to store where each minutia lies on its finger.
        workers: The number of processes. The default is as many as the cores and the job can use.
        distributed: Whether the hosts of a JAX job share the work. Each must make this call.
        beam: Whether Apache Beam writes the shards. They are the same either way.
        beam_options: Options for the pipeline, such as "runner=DataflowRunner". They imply `beam`.

    Returns:
        The shards, which have a `path` and a length.
    """
    job = _beam_job(beam, beam_options, distributed)
    prints = {"seed": seed, "wear": wear, "varied": varied, "look_alikes": look_alikes}
    form = {"canvas": canvas, "pictures": pictures, "places": places}
    plan = plan_synthesis(out, fingers, impressions=impressions, **prints, **form)
    return write_set(plan, workers, job, distributed)


def prepare_listing(
    listing: Listing, out: Path, settings: CanvasSettings, workers: int | None
) -> Dataset:
    """Does the work of `prepare` for images that are listed already."""
    return write_set(_plan_listing(listing, out, records.RecordForm(settings)), workers)


def synthetic_origin(listing: Listing) -> dict[str, Any] | None:
    """Returns the generator's settings if the listing is of a folder that `synthesize` wrote."""
    return generator.settings_in(listing.root) if listing.layout == "fvc" else None


def plan_preparation(
    source: StrPath,
    out: StrPath,
    *,
    options: ListingOptions | None = None,
    canvas: CanvasSettings | Mapping[str, Any] | None = None,
    pictures: bool = True,
) -> DatasetPlan:
    """Lists the images and plans what `prepare` would write, without writing anything."""
    folder = any_path(out)
    if holds_shards(any_path(source)):
        raise InputError(f"{source} holds shards already. Give the folder of the images.")
    listing = list_prints(source, options or ListingOptions())
    form = records.RecordForm(_canvas_of(listing, folder, canvas or {}), pictures)
    place = str(any_path(source).resolve())
    return dataclasses.replace(_plan_listing(listing, folder, form), place=place)


def _canvas_of(
    listing: Listing, out: Path, canvas: CanvasSettings | Mapping[str, Any]
) -> CanvasSettings:
    """Chooses the canvas. A set that was begun keeps any front end and window that it has."""
    chosen = vars(canvas) if isinstance(canvas, CanvasSettings) else canvas
    settings = canvas_for(listing, chosen)
    stored = finished.document if (finished := _finished_in(out)) is not None else _begun_in(out)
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


def _plan_listing(listing: Listing, out: Path, form: records.RecordForm) -> DatasetPlan:
    """Divides the images into shards, or refuses a folder that holds another finished set."""
    stamps, entries = shard_writer.Stamps(listing), listing.entries
    about = {
        "source": listing.root.resolve().name or listing.root.drive,  # A bucket has no name.
        "layout": listing.layout,
        "minutiae_from": sorted({entry.source.minutiae_from for entry in entries}),
        "skipped": listing.skipped,
        "input_digest": shard_writer.input_digest(entries, form.canvas, stamps),
        "synthetic": synthetic_origin(listing),
    }
    if (before := _finished_in(out)) is not None:
        if (before.document["input_digest"], before.form) != (about["input_digest"], form):
            raise InputError(
                f"{out} holds shards of other images, labels or settings. "
                "Choose another --out, or delete that folder."
            )
        return DatasetPlan(out, form, about, [], before)
    # A core writes a whole shard, so there must be many. A reader keeps every one of them open.
    size = min(max(len(entries) // 512, 32), 1024)
    shares = [entries[start : start + size] for start in range(0, len(entries), size)]
    shards = [
        ShardPlan(
            absolute(join_path(out, f"{records.RECORD_FILES}-{index:05d}-of-{len(shares):05d}")),
            # Workers outlive a call, and would resolve relative paths against an earlier directory.
            ImageFiles([Entry(with_absolute_paths(entry.source), entry.label) for entry in share]),
            form,
            f"{shard_writer.input_digest(share, form.canvas, stamps)} {form.pictures}",
        )
        for index, share in enumerate(shares)
    ]
    return DatasetPlan(out, form, about, shards)


def plan_synthesis(out: StrPath, fingers: int, **keywords: Any) -> DatasetPlan:
    """Plans what `synthesize_shards` would write, and refuses a folder that holds another set.

    The keywords, and their defaults, are that function's.
    """
    call = inspect.signature(synthesize_shards).bind(out, fingers=fingers, **keywords)
    call.apply_defaults()
    given = call.arguments
    impressions, seed, canvas = given["impressions"], given["seed"], given["canvas"]
    generator.check_set(fingers, impressions, seed, given["wear"])
    if not isinstance(canvas, CanvasSettings):
        canvas = CanvasSettings.from_dict(canvas or {})
    folder, form = any_path(out), records.RecordForm(canvas, given["pictures"], given["places"])
    maker = Generator(seed, given["wear"], given["varied"], given["look_alikes"])
    origin = generator.settings_of(maker) | {"impressions": impressions}
    settings = _flat_settings({"synthetic": origin, **dataclasses.asdict(form)})
    digest = hashlib.sha256(json.dumps(settings).encode()).hexdigest()
    about = {
        "source": f"synthetic seed {seed}",
        "layout": records.SYNTHETIC,
        "minutiae_from": ["builtin"],
        "skipped": {},
        "input_digest": f"{digest} {fingers}",
        "synthetic": origin | {"fingers": fingers},
    }
    before, done, first = _finished_in(folder), 0, 0
    if stored := _begun_in(folder) if before is None else before.document:
        if stored["layout"] != records.SYNTHETIC:
            raise InputError(f"{folder} holds shards of image files. Choose another --out.")
        if before is not None:
            done, first = stored["synthetic"]["fingers"], len(stored["lengths"])
            settings["fingers"] = min(fingers, done)
        if fingers == done:  # Nothing is added, so the set may be from any generator.
            settings["generator"] = stored["synthetic"]["generator"]
        generator.require_same_set(folder, _flat_settings(stored), settings)
    shards = [
        ShardPlan(
            absolute(join_path(folder, f"{records.RECORD_FILES}-{index:05d}")),
            SyntheticFingers(maker, numbers, impressions),
            form,
            f"{digest} {numbers.start} {numbers.stop}",
        )
        for index, numbers in enumerate(_finger_ranges(done, fingers, impressions), start=first)
    ]
    return DatasetPlan(folder, form, about, shards, before)


def _flat_settings(document: Mapping[str, Any]) -> dict[str, Any]:
    """Lists the settings of a set under the names of their flags."""
    canvas = {f"canvas.{key}": value for key, value in document["canvas"].items()}
    return document["synthetic"] | canvas | {key: document[key] for key in ("pictures", "places")}


def _finger_ranges(done: int, fingers: int, impressions: int) -> Iterator[range]:
    """Yields the numbers of the fingers of each shard, after the first `done` fingers."""
    while done < fingers:
        prints = min(max(int(_SHARE * done * impressions), _FEWEST_PRINTS), _MOST_PRINTS)
        last = min(fingers, done + -(-prints // impressions))
        yield range(done + 1, last + 1)
        done = last


def write_set(
    plan: DatasetPlan, workers: int | None, job: "BeamJob | None" = None, distributed: bool = False
) -> Dataset:
    """Writes the shards that are missing, and assembles the set.

    Each worker process writes whole shards, so nothing but a receipt passes between processes.
    The hosts take the missing shards in turn, and the first one assembles them.
    """
    out, shards = plan.out, plan.shards
    worker_count(workers, 1)
    if job:
        job.require_reachable(shards, out)
    with hosts.together(distributed), contextlib.ExitStack() as stack:
        facts = {"the prints": [plan.about["input_digest"], len(shards)]}
        hosts.require_alike({"version": __version__, **facts, **dataclasses.asdict(plan.form)})
        hosts.on_writer(lambda: stack.enter_context(storage.exclusive(out)))
        hosts.on_writer(lambda: _claim(plan))
        if shards:
            hosts.require_shared(out, "--out")
            missing = hosts.on_writer(lambda: shard_writer.unwritten(shards, out))
            # The largest go first, so that no core is left alone with one at the end.
            pending = sorted((shards[i] for i in missing), key=lambda shard: -len(shard.prints))
            if done := len(shards) - len(pending):
                _log.info("Resuming: %d of %d shards are done.", done, len(shards))
            if job and pending:
                job.write(pending, out, workers)
            else:
                _write_here(pending[hosts.index() :: hosts.count()], workers)
            hosts.on_writer(lambda: shard_writer.assemble(plan))
    return Dataset(out)


def _claim(plan: DatasetPlan) -> None:
    """Notes in the locked folder what is being written, or else that it is finished."""
    out, before = plan.out, plan.before
    now, begun = _finished_in(out), _begun_in(out)
    if (now and now.identity) != (before and before.identity):
        raise InputError(f"Another fpvit process has just changed {out}. Run this command again.")
    if not plan.shards:
        retry = "" if plan.can_grow else " To try any failed images again, delete it."
        _log.info("%s is finished already.%s", out, retry)
        if not begun or begun["input_digest"] == plan.about["input_digest"]:
            storage.remove_folder(out / UNFINISHED)
        return
    if begun and (begun["layout"] == records.SYNTHETIC) != plan.can_grow:
        raise InputError(
            f"{out} holds the unfinished shards of another command. Choose another --out."
        )
    if begun and _is_of_other_images(begun, plan):
        raise InputError(
            f"{out} holds the unfinished shards of {begun.get('place') or 'other images'}. Choose "
            "another --out, or delete that folder."
        )
    origin = {key: plan.about[key] for key in ("layout", "input_digest", "synthetic")}
    content = dataclasses.asdict(plan.form) | origin | {"place": plan.place}
    storage.write_document(out / BEGUN, _KIND, _VERSION, content)


def _is_of_other_images(begun: Mapping[str, Any], plan: DatasetPlan) -> bool:
    """Tells whether a plan would replace others' shards. Its own images may move or be mended."""
    if plan.place in (None, begun.get("place")):
        return False
    keeps_none = len(shard_writer.unwritten(plan.shards, plan.out)) == len(plan.shards)
    is_other = keeps_none and begun["input_digest"] != plan.about["input_digest"]
    return is_other and shard_writer.holds_finished_prints(plan.out)


def _write_here(shards: Sequence[ShardPlan], workers: int | None) -> None:
    prints = sum(len(shard.prints) for shard in shards)
    count = worker_count(workers, prints)
    if shard_writer.on_devices():
        written = ordered_map(functools.partial(_write, workers=count), shards, 1)
    else:
        # After a crash, the shards that were under way are written with their prints kept apart.
        count = min(count, max(2, len(shards)))
        again = functools.partial(_write, workers=count)
        written = ordered_map(_write, shards, count, again, long_items=True)
    with contextlib.closing(written), progress("shards", prints, "print") as bar:
        for number, size in enumerate(written, start=1):
            bar.update(size)
            if number < len(shards):
                stop_if_due()


def _write(shard: ShardPlan, workers: int = 1) -> int:
    shard_writer.write_shard(shard, shard.prints.outcomes(shard.form, workers))
    return len(shard.prints)


def _finished_in(out: Path) -> Dataset | None:
    """Returns the last finished set in `out`, if any. It refuses a folder with other files."""
    if (out / records.DOCUMENT).is_file():
        # An extension that was cut off may have replaced the small files already.
        return Dataset(out, whole=not (out / UNFINISHED).is_dir())
    if not holds_shards(out):
        storage.require_empty(out, "fpvit shards")
    return None


def _begun_in(out: Path) -> dict[str, Any] | None:
    """Returns the form and the origin of the unfinished work in `out`, if there is any."""
    if not (out / BEGUN).is_file():
        return None
    try:
        return storage.read_document(out / BEGUN, _KIND, _VERSION, _BEGUN_KEYS)
    except InputError as error:
        raise InputError(f"{error} Or delete it, and run the same command again.") from error


def _beam_job(beam: bool, options: Sequence[str], distributed: bool) -> "BeamJob | None":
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
