"""Grade prints from 0 to 100, and say why any of them would be refused."""

import dataclasses
import json
from argparse import ArgumentParser, Namespace

import fpvit
from fpvit.cli.arguments import MODELS, add_image_options, add_paths, image_options


def add_arguments(parser: ArgumentParser) -> None:
    add_paths(parser)
    parser.add_argument(
        "--model",
        metavar="M",
        help=f"the model that is to match the prints: {MODELS} "
        "(default: $FPVIT_MODEL, or else latest)",
    )
    parser.add_argument(
        "--json", action="store_true", help="print a JSON list with one object for each print"
    )
    add_image_options(parser)


def run(options: Namespace) -> None:
    from fpvit.base.terminal import printable

    results = fpvit.quality(
        options.paths, options.model, workers=options.workers, **image_options(options)
    )
    if options.json:
        print(json.dumps([dataclasses.asdict(result) for result in results]))
        return
    for result in results:
        verdict = "usable" if result else f"unusable: {printable('; '.join(result.reasons))}"
        print(f"{printable(result.name)}: quality {result.quality:.0f}, {verdict}")
