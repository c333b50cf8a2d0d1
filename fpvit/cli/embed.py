"""Turn images into embeddings, which are unit vectors that can be compared."""

from argparse import ArgumentParser, Namespace

import fpvit
from fpvit.cli.arguments import add_image_options, add_model, add_paths, image_options, output_file
from fpvit.cli.host_flags import add_hosts


def add_arguments(parser: ArgumentParser) -> None:
    add_paths(parser)
    add_model(parser)
    parser.add_argument(
        "--out", required=True, metavar="FILE.npz", help="the NumPy file to write the embeddings to"
    )
    add_image_options(parser)
    add_hosts(parser)


def run(options: Namespace) -> None:
    from fpvit.parallel import hosts

    out = output_file(options.out, ".npz")
    result = fpvit.embed(
        options.paths,
        options.model,
        workers=options.workers,
        distributed=True,
        **image_options(options),
    )
    hosts.on_writer(lambda: result.save(out))
    count, width = result.embeddings.shape
    print(
        f"{count:,} embedding(s) of {width} values in {options.out}; {len(result.failed):,} failed"
    )
