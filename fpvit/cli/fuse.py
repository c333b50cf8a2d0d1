"""Join several models into one, which gives a single embedding for each print."""

from argparse import ArgumentParser, Namespace

import fpvit
from fpvit.cli.arguments import MODELS, add_listing_options, listing_options, print_model


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        action="append",
        required=True,
        metavar="M",
        help=f"a model to join: {MODELS}; give two or more",
    )
    parser.add_argument(
        "--weight",
        action="append",
        type=float,
        metavar="W",
        help="a model's weight in the score; give one for each --model (default: equal)",
    )
    parser.add_argument(
        "--fit",
        metavar="DATA",
        help="fit the weights on these labelled prints, which the models were not trained on",
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder for the new model")
    add_listing_options(parser)


def run(options: Namespace) -> None:
    bundle = fpvit.fuse(
        options.model,
        options.out,
        weights=options.weight,
        fit=options.fit,
        options=fpvit.ListingOptions(**listing_options(options)),
        workers=options.workers,
    )
    print_model(bundle)
