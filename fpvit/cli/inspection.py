"""Defines the commands that show what prints and stored files hold."""

from typing import Any

import fpvit
from fpvit.base.errors import InputError
from fpvit.base.terminal import printable
from fpvit.cli.flags import (
    ANY_MODEL,
    DEFAULT_MODEL,
    IMAGE_OPTIONS,
    LISTING,
    PRINTS,
    WORKERS,
    as_json,
    command,
    flag,
    out,
    print_json,
    with_listing,
)


@command(
    PRINTS,
    flag("--model M", f"the model that is to match the prints: {ANY_MODEL} {DEFAULT_MODEL}"),
    as_json("print a JSON list with one object for each print"),
    IMAGE_OPTIONS,
    WORKERS,
)
def quality(as_json: bool, **flags: Any) -> None:
    """Grade prints from 0 to 100, and say why any of them would be refused."""
    results = fpvit.quality(**flags)
    if as_json:
        print_json(results)
        return
    for result in results:
        verdict = "usable" if result else f"unusable: {printable('; '.join(result.reasons))}"
        print(f"{printable(result.name)}: quality {result.quality:.0f}, {verdict}")


@command(
    PRINTS,
    flag("--model M", f"the model whose front end finds the minutiae: {ANY_MODEL} {DEFAULT_MODEL}"),
    out("DIR", "the folder for the minutiae files"),
    flag("--format F", "the format to write: xyt, xyt-m1 or iso (default: xyt)", default="xyt"),
    flag("--overlay", "also draw the minutiae on each print, as NAME.overlay.png"),
    IMAGE_OPTIONS,
    WORKERS,
)
def minutiae(prints: list[str], out: str, **flags: Any) -> None:
    """Extract minutiae to files, and draw them on the prints."""
    print(f"Minutiae of {len(fpvit.write_minutiae(prints, out, **flags)):,} print(s) in {out}")


@command(
    flag("path PATH", "what to describe (default: this machine's devices)", nargs="?"),
    flag("--ids", "list a gallery's ids, one on each line"),
    LISTING,
)
def info(path: str | None, ids: bool, **flags: Any) -> None:
    """Show the devices, or what shards, a model, a run, a gallery, an export or prints hold."""
    if not ids:
        from fpvit.cli.stored import describe

        print(describe(path, with_listing(flags)["options"]))
    elif path is None:
        raise InputError("--ids lists the ids of a gallery. Give its path.")
    else:
        from fpvit.base.storage import local_path
        from fpvit.inference.gallery_upkeep import list_ids

        print(*list_ids(local_path(path)), sep="\n")


@command(
    flag(
        "path PATH",
        "a gallery, model, template, export, workdir or shards, or a folder that holds some",
    ),
    flag("--save-to NEW.db", "copy the intact prints of a gallery to this new file"),
    flag("--model M", "with --save-to, a copy of the gallery's model, in case its own is damaged"),
    as_json("print the findings as JSON"),
)
def check(path: str, as_json: bool, **flags: Any) -> None:
    """Verify anything that fpvit stored, and say what can be saved of it."""
    from fpvit.base.checksums import DAMAGED

    report = fpvit.check(path, **flags)
    if as_json:
        print_json(report)
    else:
        for finding in report.findings:
            print(f"{finding.state:<10} {finding.kind} {printable(finding.path)}")
            for line in filter(None, finding.detail.split("\n")):
                print(f"{'':<10} {printable(line)}")
        if others := report.ignored:
            print(f"{'ignored':<10} {len(others):,} other file(s), such as {printable(others[0])}")
    if count := sum(finding.state == DAMAGED for finding in report.findings):
        raise InputError(f"{count:,} stored thing(s) at {path} are damaged.")
