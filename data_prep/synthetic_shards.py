"""Goes straight from a seed to shards, and extends such a set."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fpvit.base.errors import InputError
from fpvit.base.storage import StrPath, absolute, any_path, joined
from fpvit.data import records
from fpvit.data.shards import Shards
from fpvit.data.synthesis.folders import check_set, require_same_set, settings_of
from fpvit.data.synthesis.generator import Generator
from fpvit.data_prep.shard_jobs import beam_job, begun_in, finished_in, write_set
from fpvit.data_prep.shard_writer import Part, ShardSet, SyntheticFingers
from fpvit.prints.canvas import CanvasSettings

_WEAR = 0.8
# A shard holds this share of the prints before it, within these bounds. A small set thus keeps
# many cores busy, a large one has few files, and no boundary depends on the size of the set.
_SHARE, _FEWEST_PRINTS, _MOST_PRINTS = 1 / 64, 16, 1024


def synthesize_shards(
    out: StrPath,
    *,
    fingers: int,
    impressions: int = 2,
    seed: int = 0,
    wear: float = _WEAR,
    varied: bool = True,
    look_alikes: bool = True,
    canvas: CanvasSettings | Mapping[str, Any] | None = None,
    pictures: bool = True,
    places: bool = False,
    workers: int | None = None,
    distributed: bool = False,
    beam: bool = False,
    beam_options: Sequence[str] = (),
) -> Shards:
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
    job = beam_job(beam, beam_options, distributed)
    wanted = plan_synthesis(
        out, fingers, impressions, seed, wear, varied, look_alikes, canvas, pictures, places
    )
    return write_set(wanted, workers, job, distributed)


def plan_synthesis(
    out: StrPath,
    fingers: int,
    impressions: int = 2,
    seed: int = 0,
    wear: float = _WEAR,
    varied: bool = True,
    look_alikes: bool = True,
    canvas: CanvasSettings | Mapping[str, Any] | None = None,
    pictures: bool = True,
    places: bool = False,
) -> ShardSet:
    """Plans what `synthesize_shards` would write, and refuses a folder that holds another set."""
    check_set(fingers, impressions, seed, wear)
    if not isinstance(canvas, CanvasSettings):
        canvas = CanvasSettings.from_dict(canvas or {})
    folder, form = any_path(out), records.RecordForm(canvas, pictures, places)
    generator = Generator(seed, wear, varied, look_alikes)
    origin = settings_of(generator) | {"impressions": impressions}
    settings = _flat({"synthetic": origin, **dataclasses.asdict(form)})
    digest = hashlib.sha256(json.dumps(settings).encode()).hexdigest()
    about = {
        "source": f"synthetic seed {seed}",
        "layout": records.SYNTHETIC,
        "minutiae_from": ["builtin"],
        "skipped": {},
        "input_digest": f"{digest} {fingers}",
        "synthetic": origin | {"fingers": fingers},
    }
    before, done, shards = finished_in(folder), 0, 0
    if stored := begun_in(folder) if before is None else before.document:
        if stored["layout"] != records.SYNTHETIC:
            raise InputError(f"{folder} holds shards of image files. Choose another --out.")
        if before is not None:
            done, shards = stored["synthetic"]["fingers"], len(stored["lengths"])
            settings["fingers"] = min(fingers, done)
        if fingers == done:  # Nothing is added, so the set may be from any generator.
            settings["generator"] = stored["synthetic"]["generator"]
        require_same_set(folder, _flat(stored), settings)
    parts = [
        Part(
            absolute(joined(folder, f"{records.RECORD_FILES}-{index:05d}")),
            SyntheticFingers(generator, numbers, impressions),
            form,
            f"{digest} {numbers.start} {numbers.stop}",
        )
        for index, numbers in enumerate(_divided(done, fingers, impressions), start=shards)
    ]
    return ShardSet(folder, form, about, parts, before)


def _flat(document: Mapping[str, Any]) -> dict[str, Any]:
    """Lists the settings of a set under the names of their flags."""
    canvas = {f"canvas.{key}": value for key, value in document["canvas"].items()}
    return document["synthetic"] | canvas | {key: document[key] for key in ("pictures", "places")}


def _divided(done: int, fingers: int, impressions: int) -> Iterator[range]:
    """Yields the numbers of the fingers of each shard, after the first `done` fingers."""
    while done < fingers:
        prints = min(max(int(_SHARE * done * impressions), _FEWEST_PRINTS), _MOST_PRINTS)
        last = min(fingers, done + -(-prints // impressions))
        yield range(done + 1, last + 1)
        done = last
