"""Draw where each model looks on a print: saliency, and a ViT's attention."""

from argparse import ArgumentParser, Namespace

import fpvit
from fpvit.cli.arguments import add_image_options, add_models, add_paths, image_options


def add_arguments(parser: ArgumentParser) -> None:
    add_paths(parser)
    add_models(parser)
    parser.add_argument(
        "--out",
        required=True,
        metavar="DIR",
        help="the folder for a picture of each print, and explanation.json",
    )
    add_image_options(parser, workers=False)


def run(options: Namespace) -> None:
    from fpvit.base.terminal import columns, printable

    found = fpvit.explain(options.paths, options.out, options.model, **image_options(options))
    shares = {name: entry["share_of_print"] for name, entry in found["prints"].items()}
    rows = [["Share of the print used", *map(printable, next(iter(shares.values())))]]
    rows += [[printable(name), *map("{:.0%}".format, of.values())] for name, of in shares.items()]
    print(columns(rows))
