"""Turn images into templates, which are small files that can be matched in their place."""

from argparse import ArgumentParser, Namespace

import fpvit
from fpvit.cli.arguments import add_image_options, add_model, add_paths, image_options


def add_arguments(parser: ArgumentParser) -> None:
    add_paths(parser)
    add_model(parser)
    parser.add_argument(
        "--out", required=True, metavar="DIR", help="the folder to write each NAME.fpt to"
    )
    add_image_options(parser)


def run(options: Namespace) -> None:
    written = fpvit.write_templates(
        options.paths, options.out, options.model, workers=options.workers, **image_options(options)
    )
    print(f"{len(written):,} template(s) in {options.out}")
