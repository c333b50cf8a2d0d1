"""Defines the commands that make data, or estimate what that would take."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import fpvit
from fpvit.base.errors import InputError
from fpvit.cli import flags
from fpvit.cli.flags import command, flag, group, on_or_off, out, repeatable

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
    flags.HOSTS,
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
    flags.WORKERS,
    _SHARD_WRITING,
    settings="canvas",
    plugins=False,
)
def synthesize(distributed: bool, **given: Any) -> None:
    """Make labelled synthetic prints, as a folder of images or straight as shards for training.

    With --shards, --canvas.KEY=VALUE sets the canvas as in 'fpvit prepare'.
    """
    _make(given, distributed)


@command(
    flag("source SOURCE", "a folder of prints or a CSV manifest"),
    out("DIR", "the folder for the shards"),
    flags.LISTING,
    _SHARD_WRITING,
    settings="canvas",
    plugins=False,
)
def prepare(distributed: bool, **given: Any) -> None:
    """Turn labelled images into shards for training: TFDS files of canvases with minutiae maps.

    --canvas.KEY=VALUE sets window_px, size_px, image, centre, map_channels, map_sigma_px or
    front_end. The window is 448 px, or 512 px for a set with rolled prints.
    """
    _make(given, distributed)


def check_cores(given: Mapping[str, Any]) -> None:
    """Refuses a --cores that would have no effect."""
    if given["cores"] is not None and not (given["dry_run"] and given["cores"] > 0):
        raise InputError("--cores takes a number above 0 and needs --dry-run. See also --workers.")


def estimate(given: Mapping[str, Any]) -> "Estimate":
    """Measures a sample, and returns what the rest of either command's work would take."""
    from fpvit.data_prep import costs, preparation

    if "source" in given:
        return costs.estimate_shards(preparation.plan_preparation(**_wanted(given)))
    if given["shards"]:
        return costs.estimate_shards(preparation.plan_synthesis(**_wanted(given)))
    return costs.estimate_images(**_wanted(given))


def _make(given: Mapping[str, Any], distributed: bool) -> None:
    """Runs either command."""
    check_cores(given)
    keywords = _wanted(given)
    keywords.update(workers=given["workers"], distributed=distributed)
    if given["dry_run"]:
        estimate(given).report(given["out"], given["workers"], given["cores"])
    elif "source" in given or given["shards"]:
        from fpvit.data.dataset import describe_shards

        write: Any = fpvit.prepare if "source" in given else fpvit.synthesize_shards
        shards = write(**keywords, beam=given["beam"], beam_options=given["beam_option"])
        print(describe_shards(shards))
    else:
        folder = fpvit.synthesize(**keywords)
        fingers, impressions = (
            f"{given[name]:,} {name if given[name] > 1 else name[:-1]}"
            for name in ("fingers", "impressions")
        )
        print(f"{fingers} x {impressions} in {folder}")


def _wanted(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keywords that describe the set. A flag that is not given leaves its default."""
    stored = {"canvas": given["canvas"], "pictures": not given["no_pictures"]}
    if "source" in given:
        options = flags.with_listing(given)["options"]
        return {"source": given["source"], "out": given["out"], "options": options, **stored}
    names = ("out", "fingers", "impressions", "seed", "wear", "varied", "look_alikes")
    wanted = {name: given[name] for name in names if given[name] is not None}
    if given["shards"]:
        if given["truth"]:
            raise InputError("--truth writes files beside images. With --shards, see --places.")
        return wanted | stored | {"places": given["places"]}
    if any(given[name] for name in ("places", "no_pictures", "beam", "beam_option", "canvas")):
        raise InputError("--places, --no-pictures, --beam and --canvas.KEY need --shards.")
    return wanted | {"truth": given["truth"]}
