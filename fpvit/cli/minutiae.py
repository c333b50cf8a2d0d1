"""Extract minutiae to files, and draw them on the prints."""

from argparse import ArgumentParser, Namespace

import fpvit
from fpvit.cli.arguments import add_image_options, add_paths, image_options


def add_arguments(parser: ArgumentParser) -> None:
    add_paths(parser)
    parser.add_argument(
        "--out", required=True, metavar="DIR", help="the folder for the minutiae files"
    )
    parser.add_argument(
        "--format",
        default="xyt",
        metavar="F",
        help="the format to write: xyt, xyt-m1 or iso (default: xyt)",
    )
    parser.add_argument(
        "--overlay",
        action="store_true",
        help="also draw the minutiae on each print, as NAME.overlay.png",
    )
    add_image_options(parser)


def run(options: Namespace) -> None:
    written = fpvit.write_minutiae(
        options.paths,
        options.out,
        format=options.format,
        overlay=options.overlay,
        workers=options.workers,
        **image_options(options),
    )
    print(f"Minutiae of {len(written):,} print(s) in {options.out}")
