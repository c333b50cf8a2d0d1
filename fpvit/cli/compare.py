"""Decide whether two images show the same finger."""

import dataclasses
import json
from argparse import ArgumentParser, Namespace

import fpvit
from fpvit.cli.arguments import (
    add_image_options,
    add_model,
    add_scoring_options,
    image_options,
    scoring_options,
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("first", metavar="A", help="the first image")
    parser.add_argument("second", metavar="B", help="the second image")
    add_model(parser)
    add_scoring_options(parser)
    parser.add_argument(
        "--far",
        type=float,
        metavar="F",
        help="the false-accept rate that sets the threshold for a match (default: 0.001)",
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help="print JSON with the keys score, threshold, match and far",
    )
    add_image_options(parser, workers=False)


def run(options: Namespace) -> None:
    result = fpvit.compare(
        options.first,
        options.second,
        options.model,
        far=options.far,
        **scoring_options(options),
        **image_options(options),
    )
    if options.json:
        print(json.dumps(dataclasses.asdict(result)))
    elif result.far is None:
        print(f"score {result.score:.4f}")
    else:
        print(
            f"{'match' if result.match else 'no match'}: score {result.score:.4f}, "
            f"threshold {result.threshold:.4f} for FAR {100 * result.far:g}%"
        )
