"""Synthesise prints, train a small model and evaluate it, in a few minutes and with no data."""

from argparse import ArgumentParser, Namespace

import fpvit
from fpvit.cli.arguments import add_workers
from fpvit.evaluation.tables import summary_text


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        required=True,
        metavar="DIR",
        help="an empty folder for the prints, the model and the report",
    )
    add_workers(parser)


def run(options: Namespace) -> None:
    print(summary_text(fpvit.quickstart(options.out, workers=options.workers)))
    print(f"\nModel:  {options.out}/run\nReport: {options.out}/report/report.html")
