"""Measure models, or other matchers' scores, on every pair of labelled prints."""

from argparse import ArgumentParser, Namespace

import fpvit
from fpvit.cli.arguments import (
    add_listing_options,
    add_models,
    add_scoring_options,
    listing_options,
    scoring_options,
)
from fpvit.cli.host_flags import add_hosts
from fpvit.reports.headline_table import summary_text


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", nargs="?", metavar="DATA", help="shards, a folder or a manifest")
    add_models(parser)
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
    parser.add_argument("--test-of", metavar="RUN", help="only the test subjects of a --fold run")
    parser.add_argument("--fuse", action="store_true", help="add the fusion of all the systems")
    parser.add_argument("--fit", metavar="DATA", help="other prints, to fit its weights on")
    parser.add_argument(
        "--fit-scores", action="append", default=[], metavar="CSV", help="theirs, for each --scores"
    )
    add_scoring_options(parser)
    add_listing_options(parser)
    add_hosts(parser)


def run(options: Namespace) -> None:
    metrics = fpvit.evaluate(
        options.data,
        out=options.out,
        models=options.model,
        scores=options.scores,
        options=fpvit.ListingOptions(**listing_options(options)),
        save_matrix=options.save_matrix,
        seed=options.seed,
        test_of=options.test_of,
        fuse=options.fuse,
        fit=options.fit,
        fit_scores=options.fit_scores,
        workers=options.workers,
        **scoring_options(options),
    )
    print(summary_text(metrics))
