"""Defines the commands that show what prints and stored files hold."""

from typing import Any

import fpvit
from fpvit.base.errors import InputError
from fpvit.base.terminal import printable
from fpvit.cli import flags
from fpvit.cli.flags import as_json, command, flag, out


@command(
    flags.PRINTS,
    flags.model("the model that is to match the prints"),
    as_json("print a JSON list with one object for each print"),
    flags.IMAGE_OPTIONS,
    flags.WORKERS,
)
def quality(as_json: bool, **given: Any) -> None:
    """Grade prints from 0 to 100, and say why any of them would be refused."""
    results = fpvit.quality(**given)
    if as_json:
        flags.print_json(results)
        return
    for result in results:
        verdict = "usable" if result else f"unusable: {printable('; '.join(result.reasons))}"
        print(f"{printable(result.name)}: quality {result.quality:.0f}, {verdict}")


@command(
    flags.PRINTS,
    flags.model("the model whose front end finds the minutiae"),
    out("DIR", "the folder for the minutiae files"),
    flag("--format F", "the format to write: xyt, xyt-m1 or iso (default: xyt)", default="xyt"),
    flag("--overlay", "also draw the minutiae on each print, as NAME.overlay.png"),
    flags.IMAGE_OPTIONS,
    flags.WORKERS,
)
def minutiae(prints: list[str], out: str, **given: Any) -> None:
    """Extract minutiae to files, and draw them on the prints."""
    print(f"Minutiae of {len(fpvit.write_minutiae(prints, out, **given)):,} print(s) in {out}")


@command(
    flag("path PATH", "what to describe (default: this machine's devices)", nargs="?"),
    flag("--ids", "list a gallery's ids, one on each line"),
    flags.LISTING,
)
def info(path: str | None, ids: bool, **given: Any) -> None:
    """Show the devices, or what shards, a model, a run, a gallery, an export or prints hold."""
    if not ids:
        from fpvit.cli.stored import describe

        print(describe(path, flags.with_listing(given)["options"]))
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
def check(path: str, as_json: bool, **given: Any) -> None:
    """Verify anything that fpvit stored, and say what can be saved of it."""
    from fpvit.base.checksums import DAMAGED

    report = fpvit.check(path, **given)
    if as_json:
        flags.print_json(report)
    else:
        for finding in report.findings:
            print(f"{finding.state:<10} {finding.kind} {printable(finding.path)}")
            for line in filter(None, finding.detail.split("\n")):
                print(f"{'':<10} {printable(line)}")
        if others := report.ignored:
            print(f"{'ignored':<10} {len(others):,} other file(s), such as {printable(others[0])}")
    if count := sum(finding.state == DAMAGED for finding in report.findings):
        raise InputError(f"{count:,} stored thing(s) at {path} are damaged.")
