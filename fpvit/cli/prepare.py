"""Turn labelled images into shards for training: TFDS files of canvases with minutiae maps."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

import fpvit
from fpvit.cli.arguments import add_listing_options, listing_options
from fpvit.cli.host_flags import add_shard_writing, is_dry_run, spreading

if TYPE_CHECKING:
    from fpvit.data_prep.costs import Estimate


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a folder of prints or a CSV manifest")
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder for the shards")
    add_listing_options(parser)
    add_shard_writing(parser)
    parser.epilog = (
        "--canvas.KEY=VALUE sets window_px, size_px, image, centre, map_channels, map_sigma_px or "
        "front_end. The window is 448 px, or 512 px for a set with rolled prints."
    )


def run(options: Namespace) -> None:
    from fpvit.data.dataset import describe_shards

    if is_dry_run(options):
        estimate(options).report(options.out, options.workers, options.cores)
    else:
        print(describe_shards(fpvit.prepare(**_wanted(options), **spreading(options))))


def estimate(options: Namespace) -> "Estimate":
    """Measures a sample, and returns what the rest of the command's work would take."""
    from fpvit.data_prep.costs import estimate_shards
    from fpvit.data_prep.preparation import plan_preparation

    return estimate_shards(plan_preparation(**_wanted(options)))


def _wanted(options: Namespace) -> dict[str, Any]:
    return {
        "source": options.source,
        "out": options.out,
        "options": fpvit.ListingOptions(**listing_options(options)),
        "canvas": options.settings,
        "pictures": options.pictures,
    }
