"""Show the devices, or what shards, a model, a run, a folder of prints or an image hold."""

from argparse import ArgumentParser, Namespace

import fpvit
from fpvit.cli.arguments import add_listing_options, listing_options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", nargs="?", metavar="PATH")
    add_listing_options(parser)


def run(options: Namespace) -> None:
    from fpvit.experiments.describe import describe

    print(describe(options.path, fpvit.ListingOptions(**listing_options(options))))
