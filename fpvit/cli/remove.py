"""Erase ids, with all their prints, from a gallery."""

from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("gallery", metavar="GALLERY")
    parser.add_argument("ids", nargs="+", metavar="ID")


def run(options: Namespace) -> None:
    from fpvit.gallery.removal import remove

    print(f"{remove(options.gallery, options.ids):,} print(s) erased from {options.gallery}")
