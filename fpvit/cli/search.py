"""Find the enrolled ids that are most like each print, and decide whether the best one matches."""

import dataclasses
import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fpvit.cli.arguments import add_image_options, add_paths, add_rerank, image_options
from fpvit.cli.gallery_flags import add_gallery, existing_gallery

if TYPE_CHECKING:
    from fpvit.inference.gallery_search import SearchResult


def add_arguments(parser: ArgumentParser) -> None:
    add_gallery(parser)
    add_paths(parser)
    parser.add_argument(
        "--top",
        type=int,
        default=5,
        metavar="K",
        help="the number of ids to list for each print (default: 5)",
    )
    add_rerank(parser)
    parser.add_argument(
        "--shortlist",
        type=int,
        default=100,
        metavar="N",
        help="the number of ids that are re-ranked, and never fewer than --top (default: 100)",
    )
    parser.add_argument(
        "--fpir",
        type=float,
        metavar="F",
        help="the false-positive identification rate: the share of people who are not enrolled "
        "and may still match (default: aim for 0.01)",
    )
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="T",
        help="the lowest score that is a match, in place of --fpir; it is a cosine unless you "
        "give --rerank",
    )
    parser.add_argument(
        "--exact",
        action="store_true",
        help="score every entry of a large gallery, and not only those that its codes shortlist",
    )
    parser.add_argument(
        "--json", action="store_true", help="print a JSON list with one object for each print"
    )
    add_image_options(parser)


def run(options: Namespace) -> None:
    from fpvit.inference.gallery_search import Query

    query = Query(
        options.top,
        options.rerank,
        options.shortlist,
        options.fpir,
        options.threshold,
        options.exact,
    )
    gallery = existing_gallery(options, options.workers)
    results = gallery.search(options.paths, **vars(query), **image_options(options))
    if options.json:
        print(json.dumps([dataclasses.asdict(result) for result in results]))
    else:
        print("\n".join(line for result in results for line in _lines(result)))


def _lines(result: "SearchResult") -> Iterator[str]:
    """Yields the lines that show one probe's decision and its candidates."""
    from fpvit.base.terminal import printable

    if result.failure:
        verdict = f"failed: {result.failure}"
    elif result.match is None:
        verdict = "no decision"
    else:
        rate = "" if result.fpir is None else f", FPIR about {100 * result.fpir:.2g}%"
        verdict = f"match {printable(result.id)}" if result.id else "no match"
        verdict += f" (threshold {result.threshold:.4f}{rate})"
    yield f"{printable(result.probe)}: {verdict}"
    for rank, candidate in enumerate(result.candidates, 1):
        yield f"{rank:>4}  {candidate.score:7.4f}  {printable(candidate.id)}"
