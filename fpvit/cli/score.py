"""Score every pair of images."""

import math
from argparse import ArgumentParser, Namespace

import fpvit
from fpvit.cli.arguments import (
    add_image_options,
    add_model,
    add_paths,
    add_scoring_options,
    image_options,
    output_file,
    scoring_options,
)


def add_arguments(parser: ArgumentParser) -> None:
    add_paths(parser)
    add_model(parser)
    parser.add_argument(
        "--out", required=True, metavar="FILE.csv", help="the CSV file to write the scores to"
    )
    add_scoring_options(parser)
    add_image_options(parser)


def run(options: Namespace) -> None:
    out = output_file(options.out, ".csv")
    result = fpvit.score(
        options.paths,
        options.model,
        workers=options.workers,
        **scoring_options(options),
        **image_options(options),
    )
    result.save(out)
    pairs = math.comb(len(result.names), 2)
    print(f"{pairs:,} score(s) in {options.out}; {len(result.failed):,} print(s) failed")
