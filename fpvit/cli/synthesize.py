"""Make labelled synthetic prints, as a folder of images or straight as shards for training."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from typing import TYPE_CHECKING, Any

import fpvit
from fpvit.base.errors import InputError
from fpvit.cli.arguments import add_workers
from fpvit.cli.host_flags import add_shard_writing, has_many_hosts, is_dry_run, spreading

if TYPE_CHECKING:
    from fpvit.data_prep.costs import Estimate


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--fingers", type=int, required=True, metavar="N", help="the number of different fingers"
    )
    parser.add_argument(
        "--impressions",
        type=int,
        default=2,
        metavar="K",
        help="the number of prints of each finger (default: 2)",
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder for the set")
    parser.add_argument(
        "--shards", action="store_true", help="write shards for training, and no image files"
    )
    parser.add_argument(
        "--seed",
        type=int,
        default=0,
        metavar="S",
        help="the random seed; different seeds give different fingers (default: 0)",
    )
    parser.add_argument(
        "--wear",
        type=float,
        metavar="W",
        help="how poor the prints are, from 0 to 1 (default: 0, or 0.8 with --shards)",
    )
    parser.add_argument(
        "--varied",
        action=BooleanOptionalAction,
        help="vary the touch, the skin and the sensor widely (the default with --shards)",
    )
    parser.add_argument(
        "--look-alikes",
        action=BooleanOptionalAction,
        help="give each two fingers one subject and one pattern (the default with --shards)",
    )
    parser.add_argument("--truth", action="store_true", help="also write the true minutiae as .xyt")
    parser.add_argument(
        "--places",
        action="store_true",
        help="with --shards: also store the place of each minutia on its finger",
    )
    add_workers(parser)
    add_shard_writing(parser)
    parser.epilog = "With --shards, --canvas.KEY=VALUE sets the canvas as in 'fpvit prepare'."


def run(options: Namespace) -> None:
    if is_dry_run(options):
        estimate(options).report(options.out, options.workers, options.cores)
    elif options.shards:
        from fpvit.data.dataset import describe_shards

        print(describe_shards(fpvit.synthesize_shards(**_wanted(options), **spreading(options))))
    else:
        distributed = has_many_hosts(options)
        out = fpvit.synthesize(**_wanted(options), workers=options.workers, distributed=distributed)
        print(f"{options.fingers:,} fingers x {options.impressions:,} impressions in {out}")


def estimate(options: Namespace) -> "Estimate":
    """Measures a sample, and returns what the rest of the command's work would take."""
    from fpvit.data_prep.costs import estimate_images, estimate_shards
    from fpvit.data_prep.preparation import plan_synthesis

    if options.shards:
        return estimate_shards(plan_synthesis(**_wanted(options)))
    return estimate_images(**_wanted(options))


def _wanted(options: Namespace) -> dict[str, Any]:
    """Returns the keywords that describe the set. A flag that is not given leaves its default."""
    names = ("out", "fingers", "impressions", "seed", "wear", "varied", "look_alikes")
    wanted = {name: vars(options)[name] for name in names if vars(options)[name] is not None}
    if options.shards:
        if options.truth:
            raise InputError("--truth writes files beside images. With --shards, see --places.")
        stored = {"pictures": options.pictures, "places": options.places}
        return wanted | stored | {"canvas": options.settings}
    uses_beam = options.beam or options.beam_option
    if options.places or options.settings or uses_beam or not options.pictures:
        raise InputError("--places, --no-pictures, --beam and --canvas.KEY need --shards.")
    return wanted | {"truth": options.truth}
