"""Make a whole model in the way that the packaged ones were made. The same command resumes."""

from argparse import ArgumentParser, Namespace

import fpvit
from fpvit.cli.arguments import (
    add_listing_options,
    add_minutes,
    listing_options,
    paused,
    print_model,
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        required=True,
        metavar="NAME",
        help="the recipe to follow: v2, v1, large for a GPU, or front_end",
    )
    parser.add_argument(
        "--real",
        metavar="DATA",
        help="labelled real images, of which some train the networks and others set the thresholds",
    )
    parser.add_argument(
        "--workdir",
        required=True,
        metavar="DIR",
        help="the folder for the data, the runs and the model",
    )
    add_minutes(parser)
    add_listing_options(parser)
    parser.set_defaults(settings_group="config")
    parser.epilog = (
        "--config.KEY=VALUE overrides a key, as in --config.synthetic.fingers=5000 or "
        "--config.minutiae_transformer.train.total_steps=2000."
    )


def run(options: Namespace) -> int:
    bundle = fpvit.run_recipe(
        options.config,
        options.workdir,
        real=options.real,
        options=fpvit.ListingOptions(**listing_options(options)),
        overrides=options.settings,
        minutes=options.minutes,
        workers=options.workers,
    )
    if bundle is None:
        return paused()
    if bundle.is_file():
        print(f"The front end's weights are in {bundle}")
    else:
        print_model(bundle)
    return 0
