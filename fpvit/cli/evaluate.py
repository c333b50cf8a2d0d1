"""Measure the error rates of models, or of other matchers' scores, on labelled prints."""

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
from fpvit.evaluation.tables import summary_text


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "data",
        nargs="?",
        metavar="DATA",
        help="the labelled prints: shards, a folder of images or a CSV manifest",
    )
    add_models(parser)
    parser.add_argument(
        "--scores",
        action="append",
        default=[],
        metavar="CSV",
        help="another matcher's scores, with the columns probe,gallery,score; repeatable",
    )
    parser.add_argument(
        "--out",
        required=True,
        metavar="DIR",
        help="the folder for metrics.json, report.html, and the tables, plots and curves",
    )
    parser.add_argument(
        "--protocol",
        default="all",
        metavar="all|fvc",
        help="compare all pairs (the default), or those of the FVC competitions",
    )
    parser.add_argument(
        "--pairs", metavar="CSV", help="compare only these pairs, in the columns probe,gallery"
    )
    parser.add_argument(
        "--gallery",
        dest="gallery_data",  # In other commands, `gallery` is a file of enrolled prints.
        metavar="DATA",
        help="other labelled prints, against which each print of DATA is a probe",
    )
    parser.add_argument(
        "--no-pictures",
        action="store_true",
        help="list the prints whose labels are in doubt, but write no pictures of them",
    )
    parser.add_argument(
        "--save-matrix",
        action="store_true",
        help="also write the matrix of all scores as a .npy file, or a protocol's scores as CSV",
    )
    parser.add_argument(
        "--seed",
        type=int,
        default=0,
        metavar="S",
        help="the seed that chooses who is enrolled for the search metrics (default: 0)",
    )
    parser.add_argument(
        "--test-of",
        metavar="RUN",
        help="evaluate only the test subjects of this workdir, which was trained with --fold",
    )
    parser.add_argument(
        "--fuse",
        action="store_true",
        help="also evaluate the weighted mean of all the models' and files' scores",
    )
    parser.add_argument(
        "--fit", metavar="DATA", help="other labelled prints, on which to fit the weights of --fuse"
    )
    parser.add_argument(
        "--fit-scores",
        action="append",
        default=[],
        metavar="CSV",
        help="a matcher's scores on the prints for fitting; give one for each --scores",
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
        protocol=options.protocol,
        pairs=options.pairs,
        gallery=options.gallery_data,
        pictures=not options.no_pictures,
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
