"""Erase ids, with all their prints, from a gallery."""

from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("gallery", metavar="GALLERY", help="the gallery file")
    parser.add_argument("ids", nargs="+", metavar="ID", help="an enrolled id to erase")


def run(options: Namespace) -> None:
    from fpvit.inference.gallery import remove

    print(f"{remove(options.gallery, options.ids):,} print(s) erased from {options.gallery}")
