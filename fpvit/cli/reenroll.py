"""Move a gallery to another model, by enrolling its images again under the same ids."""

import dataclasses
import json
from argparse import ArgumentParser, Namespace

import fpvit
from fpvit.base.errors import InputError
from fpvit.cli.arguments import MODELS, add_image_options, add_paths, image_options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("gallery", metavar="GALLERY", help="the old gallery, which is not changed")
    add_paths(parser)
    parser.add_argument(
        "--model",
        metavar="M",
        help=f"the new model: {MODELS} (default: $FPVIT_MODEL, or else latest)",
    )
    parser.add_argument(
        "--out",
        required=True,
        metavar="FILE",
        help="the new gallery, written once it is whole",
    )
    parser.add_argument(
        "--allow-missing",
        action="store_true",
        help="finish the new gallery even if some prints cannot be moved",
    )
    parser.add_argument(
        "--json", action="store_true", help="print JSON with the keys moved, missing and finished"
    )
    add_image_options(parser)


def run(options: Namespace) -> None:
    from fpvit.base.terminal import printable

    result = fpvit.reenroll(
        options.gallery,
        options.paths,
        options.out,
        options.model,
        allow_missing=options.allow_missing,
        workers=options.workers,
        **image_options(options),
    )
    if options.json:
        print(json.dumps(dataclasses.asdict(result)))
    else:
        for one in result.missing:
            id, name = printable(one["id"]), printable(one["name"])
            print(f"missing: {name} of the id {id}: {one['reason']}")
        print(f"{result.moved:,} print(s) moved, {len(result.missing):,} missing")
    if not result.finished:
        raise InputError(
            f"{options.out} is not finished, because {len(result.missing):,} print(s) are missing. "
            "Run the command again with their images, or with --allow-missing to go without them."
        )
