"""Defines the commands that fill, search and change a gallery."""

from typing import Any

import fpvit
from fpvit.base.errors import InputError
from fpvit.base.terminal import printable
from fpvit.cli import flags
from fpvit.cli.flags import as_json, command, flag, group, out
from fpvit.cli.matching import print_decision

_GALLERY = group(
    flag("gallery GALLERY", "the gallery file, from 'fpvit enroll'"),
    flag("--model M", "a calibrated copy of the gallery's model, whose thresholds are then used"),
)


@command(
    flag("gallery GALLERY", "the gallery file, which is created if it does not exist"),
    flags.PRINTS,
    flags.model("the model of a new gallery"),
    flag("--id ID", "enrol all these prints under this one id (default: each print's name)"),
    flag("--check-duplicates", "warn of each new print that matches a print of another id"),
    flags.IMAGE_OPTIONS,
    flags.WORKERS,
)
def enroll(gallery: str, model: str | None, workers: int | None, **given: Any) -> None:
    """Add prints to a gallery. If it is interrupted, the same command resumes."""
    opened = fpvit.Gallery(gallery, model, workers=workers)
    result = opened.enroll(**given)
    print(
        f"{result.added:,} print(s) enrolled, {result.present:,} there already, "
        f"{len(result.failed):,} failed; {gallery} holds {len(opened):,}"
    )
    if result.quality:
        name = min(result.quality, key=result.quality.__getitem__)
        print(f"The lowest quality is {result.quality[name]:.0f}, of {printable(name)}.")


@command(
    _GALLERY,
    flags.PRINTS,
    flag("--top K", "the number of ids to list for each print (default: 5)", type=int, default=5),
    flags.RERANK,
    flag(
        "--shortlist N",
        "the number of ids that are re-ranked, and never fewer than --top (default: 100)",
        type=int,
        default=100,
    ),
    flag(
        "--fpir F",
        "the false-positive identification rate: the share of people who are not enrolled and may "
        "still match (default: aim for 0.01)",
        type=float,
    ),
    flag(
        "--threshold T",
        "the lowest score that is a match, in place of --fpir; it is a cosine unless you give "
        "--rerank",
        type=float,
    ),
    flag(
        "--exact",
        "score every entry of a large gallery, and not only those that its sketches shortlist",
    ),
    as_json("print a JSON list with one object for each print"),
    flags.IMAGE_OPTIONS,
    flags.WORKERS,
)
def search(
    gallery: str, model: str | None, workers: int | None, as_json: bool, **given: Any
) -> None:
    """Find the enrolled ids that are most like each print, and decide whether the best matches."""
    results = _existing(gallery, model, workers).search(**given)
    if as_json:
        flags.print_json(results)
        return
    for result in results:
        print(f"{printable(result.probe)}: {_verdict(result)}")
        for rank, candidate in enumerate(result.candidates, 1):
            print(f"{rank:>4}  {candidate.score:7.4f}  {printable(candidate.id)}")


@command(
    _GALLERY,
    flag("id ID", "the id that the person claims"),
    flag(
        "prints PATH",
        "an image, a template or a minutiae file; several of one person count together",
        nargs="+",
    ),
    flags.DECIDING,
)
def verify(gallery: str, model: str | None, as_json: bool, **given: Any) -> None:
    """Decide whether prints come from the person who is enrolled under an id."""
    print_decision(_existing(gallery, model).verify(**given), as_json)


@command(
    _GALLERY,
    flag(
        "--far F",
        "the share of pairs of different fingers that may be listed (default: by the size of the "
        "gallery)",
        type=float,
    ),
    as_json("print a JSON list with one object for each pair"),
)
def duplicates(gallery: str, model: str | None, far: float | None, as_json: bool) -> None:
    """List the fingers that a gallery holds under more than one id."""
    found = _existing(gallery, model).duplicates(far=far)
    if as_json:
        flags.print_json(found)
    else:
        print(*found, f"{len(found):,} pair(s) of prints match under different ids", sep="\n")


@command(
    flag("gallery GALLERY", "the old gallery, which is not changed"),
    flags.PRINTS,
    flags.model("the new model"),
    out("FILE", "the new gallery, written once it is whole"),
    flag("--allow-missing", "finish the new gallery even if some prints cannot be moved"),
    as_json("print JSON with the keys moved, missing and finished"),
    flags.IMAGE_OPTIONS,
    flags.WORKERS,
)
def reenroll(out: str, as_json: bool, **given: Any) -> None:
    """Move a gallery to another model, by enrolling its images again under the same ids."""
    result = fpvit.reenroll(out=out, **given)
    if as_json:
        flags.print_json(result)
    else:
        for one in result.missing:
            id, name = printable(one["id"]), printable(one["name"])
            print(f"missing: {name} of the id {id}: {one['reason']}")
        print(f"{result.moved:,} print(s) moved, {len(result.missing):,} missing")
    if not result.finished:
        raise InputError(
            f"{out} is not finished, because {len(result.missing):,} print(s) are missing. "
            "Run the command again with their images, or with --allow-missing to go without them."
        )


@command(
    flag("gallery GALLERY", "the gallery file"),
    flag("ids ID", "an enrolled id to erase", nargs="+"),
)
def remove(gallery: str, ids: list[str]) -> None:
    """Erase ids, with all their prints, from a gallery."""
    from fpvit.inference.gallery import remove

    print(f"{remove(gallery, ids):,} print(s) erased from {gallery}")


def _existing(gallery: str, model: str | None, workers: int | None = None) -> "fpvit.Gallery":
    """Opens a gallery. A mistyped path must not look like a new one in which nobody is found."""
    from fpvit.base.checksums import damaged
    from fpvit.base.storage import local_path
    from fpvit.inference.gallery_store import no_gallery

    if not (path := local_path(gallery)).exists():
        raise no_gallery(path)
    if path.is_file() and not path.stat().st_size:
        raise damaged(path, "the file is empty")
    return fpvit.Gallery(path, model, workers=workers)


def _verdict(result: "fpvit.SearchResult") -> str:
    if result.failure:
        return f"failed: {result.failure}"
    if result.match is None:
        return "no decision"
    rate = "" if result.fpir is None else f", FPIR about {100 * result.fpir:.2g}%"
    verdict = f"match {printable(result.id)}" if result.id else "no match"
    return f"{verdict} (threshold {result.threshold:.4f}{rate})"
