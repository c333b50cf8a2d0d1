"""Turn images into unit vectors."""

from argparse import ArgumentParser, Namespace

import fpvit
from fpvit.cli.arguments import add_image_options, image_options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="an image or a folder of images")
    parser.add_argument("--model", metavar="M", help="a bundle or workdir")
    parser.add_argument("--out", required=True, metavar="FILE.npz")
    add_image_options(parser)


def run(options: Namespace) -> None:
    from fpvit.storage import local_path

    if not options.out.lower().endswith(".npz") or local_path(options.out).is_dir():
        raise fpvit.InputError(f"--out must name an .npz file, and {options.out} does not.")
    local_path(options.out).parent.mkdir(parents=True, exist_ok=True)  # Fails before the long part.
    result = fpvit.embed(
        options.paths, options.model, workers=options.workers, **image_options(options)
    )
    result.save(options.out)
    count, width = result.embeddings.shape
    print(
        f"{count:,} embedding(s) of {width} values in {options.out}; {len(result.failed):,} failed"
    )
