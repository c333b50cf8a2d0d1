"""Write a model for other programs, with a list of its inputs and golden data."""

from argparse import ArgumentParser, Namespace

import fpvit
from fpvit.cli.arguments import MODELS, NO_MODEL


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        metavar="M",
        help=f"WORKDIR/checkpoints/STEP, a gallery, {MODELS} {NO_MODEL}",
    )
    parser.add_argument("--format", required=True, metavar="F", help="bundle, stablehlo or onnx")
    parser.add_argument(
        "--out", required=True, metavar="PATH", help="a file; for a bundle, a folder"
    )
    parser.add_argument(
        "--raw", action="store_true", help="take a centred 500 ppi image and ISO minutiae"
    )
    parser.add_argument(
        "--member", type=int, metavar="N", help="one network of a fused model, from 1"
    )


def run(options: Namespace) -> None:
    from fpvit.exporting.manifest import describe_export

    choices = {name: getattr(options, name) for name in ("format", "raw", "member")}
    print(describe_export(fpvit.export(options.out, options.model, **choices)))
