"""Defines the commands that make data, or estimate what that would take."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import fpvit
from fpvit.base.errors import InputError
from fpvit.cli.flags import (
    HOSTS,
    LISTING,
    WORKERS,
    command,
    flag,
    group,
    on_or_off,
    out,
    repeatable,
    with_listing,
)

if TYPE_CHECKING:
    from fpvit.data_prep.costs import Estimate

_SHARD_WRITING = group(
    flag(
        "--no-pictures",
        "leave the image and the map out of the shards, for networks that read neither",
    ),
    flag("--dry-run", "measure a small sample, and print the time and the storage without writing"),
    flag("--cores N", "with --dry-run: also give the time on N cores", type=int),
    flag("--beam", "write the shards with Apache Beam"),
    repeatable(
        "--beam-option NAME=VALUE",
        "a Beam option, such as runner=DataflowRunner; repeatable, and implies --beam",
    ),
    HOSTS,
)


@command(
    flag("--fingers N", "the number of different fingers", type=int, required=True),
    flag(
        "--impressions K", "the number of prints of each finger (default: 2)", type=int, default=2
    ),
    out("DIR", "the folder for the set"),
    flag("--shards", "write shards for training, and no image files"),
    flag(
        "--seed S",
        "the random seed; different seeds give different fingers (default: 0)",
        type=int,
        default=0,
    ),
    flag(
        "--wear W",
        "how poor the prints are, from 0 to 1 (default: 0, or 0.8 with --shards)",
        type=float,
    ),
    on_or_off(
        "--varied", "vary the touch, the skin and the sensor widely (the default with --shards)"
    ),
    on_or_off(
        "--look-alikes",
        "give each two fingers one subject and one pattern (the default with --shards)",
    ),
    flag("--truth", "also write the true minutiae as .xyt"),
    flag("--places", "with --shards: also store the place of each minutia on its finger"),
    WORKERS,
    _SHARD_WRITING,
    settings="canvas",
    plugins=False,
)
def synthesize(distributed: bool, **flags: Any) -> None:
    """Make labelled synthetic prints, as a folder of images or straight as shards for training.

    With --shards, --canvas.KEY=VALUE sets the canvas as in 'fpvit prepare'.
    """
    _make(flags, distributed)


@command(
    flag("source SOURCE", "a folder of prints or a CSV manifest"),
    out("DIR", "the folder for the shards"),
    LISTING,
    _SHARD_WRITING,
    settings="canvas",
    plugins=False,
)
def prepare(distributed: bool, **flags: Any) -> None:
    """Turn labelled images into shards for training: TFDS files of canvases with minutiae maps.

    --canvas.KEY=VALUE sets window_px, size_px, image, centre, map_channels, map_sigma_px or
    front_end. The window is 448 px, or 512 px for a set with rolled prints.
    """
    _make(flags, distributed)


def check_cores(flags: Mapping[str, Any]) -> None:
    """Refuses a --cores that would have no effect."""
    if flags["cores"] is not None and not (flags["dry_run"] and flags["cores"] > 0):
        raise InputError("--cores takes a number above 0 and needs --dry-run. See also --workers.")


def estimate(flags: Mapping[str, Any]) -> "Estimate":
    """Measures a sample, and returns what the rest of either command's work would take."""
    from fpvit.data_prep import costs, preparation

    if "source" in flags:
        return costs.estimate_shards(preparation.plan_preparation(**_wanted(flags)))
    if flags["shards"]:
        return costs.estimate_shards(preparation.plan_synthesis(**_wanted(flags)))
    return costs.estimate_images(**_wanted(flags))


def _make(flags: Mapping[str, Any], distributed: bool) -> None:
    """Runs either command."""
    check_cores(flags)
    keywords = _wanted(flags)
    keywords.update(workers=flags["workers"], distributed=distributed)
    if flags["dry_run"]:
        estimate(flags).report(flags["out"], flags["workers"], flags["cores"])
    elif "source" in flags or flags["shards"]:
        from fpvit.data.dataset import describe_shards

        write: Any = fpvit.prepare if "source" in flags else fpvit.synthesize_shards
        shards = write(**keywords, beam=flags["beam"], beam_options=flags["beam_option"])
        print(describe_shards(shards))
    else:
        folder = fpvit.synthesize(**keywords)
        print(f"{flags['fingers']:,} fingers x {flags['impressions']:,} impressions in {folder}")


def _wanted(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keywords that describe the set. A flag that is not given leaves its default."""
    stored = {"canvas": flags["canvas"], "pictures": not flags["no_pictures"]}
    if "source" in flags:
        options = with_listing(flags)["options"]
        return {"source": flags["source"], "out": flags["out"], "options": options, **stored}
    names = ("out", "fingers", "impressions", "seed", "wear", "varied", "look_alikes")
    wanted = {name: flags[name] for name in names if flags[name] is not None}
    if flags["shards"]:
        if flags["truth"]:
            raise InputError("--truth writes files beside images. With --shards, see --places.")
        return wanted | stored | {"places": flags["places"]}
    if any(flags[name] for name in ("places", "no_pictures", "beam", "beam_option", "canvas")):
        raise InputError("--places, --no-pictures, --beam and --canvas.KEY need --shards.")
    return wanted | {"truth": flags["truth"]}
