"""Write a model for other programs, with a list of its inputs and test data to check it by."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace

import fpvit
from fpvit.cli.arguments import MODELS, NO_MODEL


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        metavar="M",
        help=f"the model to export: WORKDIR/checkpoints/STEP, a gallery, {MODELS} {NO_MODEL}",
    )
    parser.add_argument(
        "--format",
        metavar="F",
        help="the format to write: onnx, stablehlo or bundle (default: onnx, unless --out ends in "
        ".stablehlo)",
    )
    parser.add_argument(
        "--out", required=True, metavar="PATH", help="the file to write, or the folder for a bundle"
    )
    parser.add_argument(
        "--pixels",
        action=BooleanOptionalAction,
        help="make the graph take whole 500 ppi images of any size, and give a quality too, or "
        "else canvases (default: images whenever the model allows it)",
    )
    parser.add_argument(
        "--member",
        type=int,
        metavar="N",
        help="export only this network of a fused model, counting from 1",
    )


def run(options: Namespace) -> None:
    from fpvit.inference.export_manifest import describe_export

    choices = {name: getattr(options, name) for name in ("format", "pixels", "member")}
    print(describe_export(fpvit.export(options.out, options.model, **choices)))
