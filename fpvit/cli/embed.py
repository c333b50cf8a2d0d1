"""Turn images into embeddings, which are unit vectors that can be compared."""

from argparse import ArgumentParser, Namespace

import fpvit
from fpvit.cli.arguments import add_image_options, add_model, add_paths, image_options, output_file
from fpvit.cli.host_flags import add_hosts, has_many_hosts


def add_arguments(parser: ArgumentParser) -> None:
    add_paths(parser)
    add_model(parser)
    parser.add_argument(
        "--out", required=True, metavar="FILE.npz", help="the NumPy file to write the embeddings to"
    )
    parser.add_argument(
        "--bits",
        action="store_true",
        help="also write codes of at most 128 bytes, which are compared by Hamming distance",
    )
    add_image_options(parser)
    add_hosts(parser)


def run(options: Namespace) -> None:
    from fpvit.matching.codes import require_codes

    out = output_file(options.out, ".npz")
    embedder = fpvit.load(options.model, workers=options.workers)
    if options.bits:
        require_codes(embedder.width)
    distributed = has_many_hosts(options)
    result = embedder.embed(options.paths, distributed=distributed, **image_options(options))
    if distributed:
        from fpvit.base import hosts

        hosts.on_writer(lambda: result.save(out, bits=options.bits))
    else:
        result.save(out, bits=options.bits)
    count, width = result.embeddings.shape
    print(
        f"{count:,} embedding(s) of {width} values in {options.out}; {len(result.failed):,} failed"
    )
