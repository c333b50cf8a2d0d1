"""Show the devices, or what shards, a model, a run, a gallery, an export or prints hold."""

from argparse import ArgumentParser, Namespace

import fpvit
from fpvit.cli.arguments import add_listing_options, listing_options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "path", nargs="?", metavar="PATH", help="what to describe (default: this machine's devices)"
    )
    parser.add_argument("--ids", action="store_true", help="list a gallery's ids, one on each line")
    add_listing_options(parser)


def run(options: Namespace) -> None:
    from fpvit.cli.stored import describe, gallery_ids

    if options.ids:
        print(*gallery_ids(options.path), sep="\n")
    else:
        print(describe(options.path, fpvit.ListingOptions(**listing_options(options))))
