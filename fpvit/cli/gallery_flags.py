"""Defines the arguments of the commands that read an existing gallery."""

from argparse import ArgumentParser, Namespace

import fpvit


def add_gallery(parser: ArgumentParser) -> None:
    """Adds GALLERY and --model to a command."""
    parser.add_argument("gallery", metavar="GALLERY", help="the gallery file, from 'fpvit enroll'")
    parser.add_argument(
        "--model",
        metavar="M",
        help="a calibrated copy of the gallery's model, whose thresholds are then used",
    )


def existing_gallery(options: Namespace, workers: int | None = None) -> "fpvit.Gallery":
    """Opens the gallery. A mistyped path must not look like a new one in which nobody is found."""
    from fpvit.base.checksums import damaged
    from fpvit.base.storage import local_path
    from fpvit.inference.gallery_store import no_gallery

    if not (path := local_path(options.gallery)).exists():
        raise no_gallery(path)
    if path.is_file() and not path.stat().st_size:
        raise damaged(path, "the file is empty")
    return fpvit.Gallery(path, options.model, workers=workers)
