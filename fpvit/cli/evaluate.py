"""Measure models, or other matchers' scores, on every pair of labelled prints."""

from argparse import ArgumentParser, Namespace

import fpvit
from fpvit.cli.arguments import (
    add_listing_options,
    add_scoring_options,
    listing_options,
    scoring_options,
)
from fpvit.reports.summary import summary_text


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", nargs="?", metavar="DATA", help="shards, a folder or a manifest")
    parser.add_argument(
        "--model",
        action="append",
        default=[],
        metavar="M",
        help="a bundle, a workdir or 'default'; repeatable",
    )
    parser.add_argument(
        "--scores",
        action="append",
        default=[],
        metavar="CSV",
        help="probe,gallery,score; repeatable",
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="for metrics.json, report.html")
    parser.add_argument("--save-matrix", action="store_true", help="also write all scores as .npy")
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="chooses who is enrolled")
    add_scoring_options(parser)
    add_listing_options(parser)


def run(options: Namespace) -> None:
    metrics = fpvit.evaluate(
        options.data,
        out=options.out,
        models=options.model,
        scores=options.scores,
        options=fpvit.ListingOptions(**listing_options(options)),
        save_matrix=options.save_matrix,
        seed=options.seed,
        workers=options.workers,
        **scoring_options(options),
    )
    print(summary_text(metrics))
