"""Turn labelled images into shards for training: TFDS files of canvases with minutiae maps."""

from argparse import ArgumentParser, Namespace

import fpvit
from fpvit.cli.arguments import add_listing_options, listing_options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a folder of prints or a CSV manifest")
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder for the shards")
    add_listing_options(parser)
    parser.add_argument("--beam", action="store_true", help="write the shards with Apache Beam")
    parser.add_argument(
        "--beam-option",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a Beam option, such as runner=DataflowRunner; repeatable, and implies --beam",
    )
    parser.set_defaults(settings_group="canvas")
    parser.epilog = (
        "--canvas.KEY=VALUE sets window_px, size_px, image, centre, map_channels, map_sigma_px or "
        "front_end. The window is 448 px, or 512 px for a set with rolled prints."
    )


def run(options: Namespace) -> None:
    from fpvit.data.describe_shards import describe_shards

    shards = fpvit.prepare(
        options.source,
        options.out,
        options=fpvit.ListingOptions(**listing_options(options)),
        canvas=options.settings,
        workers=options.workers,
        beam=options.beam,
        beam_options=options.beam_option,
    )
    print(describe_shards(shards))
