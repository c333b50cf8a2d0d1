"""Add prints to a gallery. If it is interrupted, the same command resumes."""

from argparse import ArgumentParser, Namespace

import fpvit
from fpvit.cli.arguments import MODELS, NO_MODEL, add_image_options, add_paths, image_options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "gallery", metavar="GALLERY", help="the gallery file, which is created if it does not exist"
    )
    add_paths(parser)
    parser.add_argument(
        "--model", metavar="M", help=f"the model of a new gallery: {MODELS} {NO_MODEL}"
    )
    parser.add_argument(
        "--id", help="enrol all these prints under this one id (default: each print's name)"
    )
    parser.add_argument(
        "--check-duplicates",
        action="store_true",
        help="warn of each new print that matches a print of another id",
    )
    add_image_options(parser)


def run(options: Namespace) -> None:
    from fpvit.base.terminal import printable

    gallery = fpvit.Gallery(options.gallery, options.model, workers=options.workers)
    result = gallery.enroll(
        options.paths,
        id=options.id,
        check_duplicates=options.check_duplicates,
        **image_options(options),
    )
    print(
        f"{result.added:,} print(s) enrolled, {result.present:,} there already, "
        f"{len(result.failed):,} failed; {options.gallery} holds {len(gallery):,}"
    )
    if result.quality:
        name = min(result.quality, key=result.quality.__getitem__)
        print(f"The lowest quality is {result.quality[name]:.0f}, of {printable(name)}.")
