"""Verify anything that fpvit stored, and say what can be saved of it."""

import dataclasses
import json
from argparse import ArgumentParser, Namespace

import fpvit
from fpvit.base.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "path",
        metavar="PATH",
        help="a gallery, model, template, export, workdir or shards, or a folder that holds some",
    )
    parser.add_argument(
        "--save-to", metavar="NEW.db", help="copy the intact prints of a gallery to this new file"
    )
    parser.add_argument(
        "--model", help="with --save-to, a copy of the gallery's model, in case its own is damaged"
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def run(options: Namespace) -> None:
    from fpvit.base.checksums import DAMAGED
    from fpvit.base.terminal import printable

    report = fpvit.check(options.path, save_to=options.save_to, model=options.model)
    if options.json:
        print(json.dumps(dataclasses.asdict(report)))
    else:
        for finding in report.findings:
            print(f"{finding.state:<10} {finding.kind} {printable(finding.path)}")
            for line in filter(None, finding.detail.split("\n")):
                print(f"{'':<10} {printable(line)}")
        if others := report.ignored:
            print(f"{'ignored':<10} {len(others):,} other file(s), such as {printable(others[0])}")
    if count := sum(finding.state == DAMAGED for finding in report.findings):
        raise InputError(f"{count:,} stored thing(s) at {options.path} are damaged.")
