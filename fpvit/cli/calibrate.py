"""Set a model's thresholds on labelled prints."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace

import fpvit
from fpvit.cli.arguments import add_listing_options, add_model, listing_options, print_model


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "data",
        metavar="DATA",
        help="labelled images or shards, of fingers that the model was not trained on",
    )
    add_model(parser)
    parser.add_argument(
        "--out",
        required=True,
        metavar="DIR",
        help="the folder for the calibrated copy of the model",
    )
    parser.add_argument(
        "--cautious",
        action=BooleanOptionalAction,
        default=True,
        help="allow for other fingers of the same person, and extrapolate to a FAR of 0.000001 "
        "(default: on)",
    )
    add_listing_options(parser)


def run(options: Namespace) -> None:
    listing = fpvit.ListingOptions(**listing_options(options))
    print_model(
        fpvit.calibrate(
            options.data,
            options.out,
            options.model,
            options=listing,
            workers=options.workers,
            cautious=options.cautious,
        )
    )
