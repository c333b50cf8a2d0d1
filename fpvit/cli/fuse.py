"""Join models into one that gives one vector."""

from argparse import ArgumentParser, Namespace

import fpvit
from fpvit.cli.arguments import print_model


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--model", action="append", required=True, metavar="M", help="twice or more"
    )
    parser.add_argument(
        "--weight", action="append", type=float, metavar="W", help="one a model (default: equal)"
    )
    parser.add_argument("--out", required=True, metavar="DIR")


def run(options: Namespace) -> None:
    print_model(fpvit.fuse(options.model, options.out, weights=options.weight))
