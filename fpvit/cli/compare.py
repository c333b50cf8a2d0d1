"""Decide whether two prints show the same finger."""

import dataclasses
import json
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

import fpvit
from fpvit.cli.arguments import (
    add_image_options,
    add_model,
    add_scoring_options,
    image_options,
    scoring_options,
)

if TYPE_CHECKING:
    from fpvit.inference.results import Comparison


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("first", metavar="A", help="an image, a template or a minutiae file")
    parser.add_argument("second", metavar="B", help="the print to compare it with")
    add_model(parser)
    add_decision_options(parser)


def add_decision_options(parser: ArgumentParser) -> None:
    """Adds the flags of a command that gives a `Comparison`."""
    add_scoring_options(parser, decides=True)
    parser.add_argument(
        "--far",
        type=float,
        metavar="F",
        help="the false-accept rate that sets the threshold for a match (default: 0.001)",
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help="print JSON with the keys score, threshold, match, far and quality",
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
    print(json.dumps(dataclasses.asdict(result)) if options.json else described(result))


def described(result: "Comparison") -> str:
    """Returns the line that shows a decision."""
    line = f"score {result.score:.4f}"
    if result.far is not None:
        verdict = "match" if result.match else "no match"
        line = f"{verdict}: {line}, threshold {result.threshold:.4f} for FAR {100 * result.far:g}%"
    if result.quality != (None, None):
        first, second = ("unknown" if one is None else f"{one:.0f}" for one in result.quality)
        line += f"; quality {first} and {second}"
    return line
