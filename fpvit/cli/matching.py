"""Defines the commands that compare, score and embed prints."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import fpvit
from fpvit.base.errors import InputError
from fpvit.cli import flags
from fpvit.cli.flags import command, flag, out


@command(
    flag("first A", "an image, a template or a minutiae file"),
    flag("second B", "the print to compare it with"),
    flags.MODEL,
    flags.DECIDING,
)
def compare(as_json: bool, **given: Any) -> None:
    """Decide whether two prints show the same finger."""
    print_decision(fpvit.compare(**given), as_json)


@command(
    flags.PRINTS,
    flags.MODEL,
    out("FILE.csv", "the CSV file to write the scores to"),
    flags.SCORING,
    flags.IMAGE_OPTIONS,
    flags.WORKERS,
)
def score(out: str, **given: Any) -> None:
    """Score every pair of images."""
    from fpvit.inference.scoring import as_cell, saved_scores

    def is_of_these_prints(old: Path) -> bool:
        names = set(map(as_cell, _names_of(given)))
        return all(one in names and other in names for one, other, _ in saved_scores(old))

    file = _output_file(out, ".csv", is_of_these_prints)
    result = fpvit.score(**given)
    result.save(file, overwrite=False)
    pairs = math.comb(len(result.names), 2)
    print(f"{pairs:,} score(s) in {out}; {len(result.failed):,} print(s) failed")


@command(
    flags.PRINTS,
    flags.MODEL,
    out("FILE.npz", "the NumPy file to write the embeddings to"),
    flag("--bits", "also write codes of at most 128 bytes, which are compared by Hamming distance"),
    flags.IMAGE_OPTIONS,
    flags.WORKERS,
    flags.HOSTS,
)
def embed(
    model: str | None, out: str, bits: bool, workers: int | None, distributed: bool, **given: Any
) -> None:
    """Turn images into embeddings, which are unit vectors that can be compared."""
    from fpvit.inference.embedder import read_saved
    from fpvit.inference.extraction import open_model
    from fpvit.matching.matcher import require_codes

    def is_of_these_prints(old: Path) -> bool:
        (made_by, vectors), identity = read_saved(old), open_model(model).identity
        is_same_model = made_by == identity.name or identity.digest.startswith(made_by)
        return is_same_model and vectors.keys() <= _names_of(given)

    file = _output_file(out, ".npz", is_of_these_prints)
    embedder = fpvit.load(model, workers=workers)
    if bits:
        require_codes(embedder.width)
    result = embedder.embed(**given, distributed=distributed)
    if distributed:
        from fpvit.base import hosts

        hosts.on_writer(lambda: result.save(file, bits=bits, overwrite=False))
    else:
        result.save(file, bits=bits, overwrite=False)
    count, width = result.embeddings.shape
    print(f"{count:,} embedding(s) of {width} values in {out}; {len(result.failed):,} failed")


@command(
    flags.PRINTS,
    flags.MODEL,
    out("DIR", "the folder to write each NAME.fpt to"),
    flags.IMAGE_OPTIONS,
    flags.WORKERS,
)
def template(**given: Any) -> None:
    """Turn images into templates, which are small files that can be matched in their place."""
    print(f"{len(fpvit.write_templates(**given)):,} template(s) in {given['out']}")


def print_decision(result: "fpvit.Comparison", as_json: bool) -> None:
    """Prints whether two prints match, as one line or as JSON."""
    if as_json:
        flags.print_json(result)
        return
    line = f"score {result.score:.4f}"
    if result.far is not None:
        verdict = "match" if result.match else "no match"
        line = f"{verdict}: {line}, threshold {result.threshold:.4f} for FAR {100 * result.far:g}%"
    if result.quality != (None, None):
        first, second = ("unknown" if one is None else f"{one:.0f}" for one in result.quality)
        line += f"; quality {first} and {second}"
    print(line)


def _names_of(given: dict[str, Any]) -> set[str]:
    from fpvit.front_ends.resolver import PrintOptions, each_source

    options = cast(PrintOptions, given)
    return {source.name for source in each_source(given["prints"], options, any_kind=True)}


def _output_file(name: str, suffix: str, may_replace: Callable[[Path], bool]) -> Path:
    """Checks --out and makes its folder, so that a bad path fails before the long work begins."""
    from fpvit.base.storage import any_path, require_replaceable, require_writable

    path = any_path(name)
    if path.suffix.lower() != suffix or path.is_dir():
        raise InputError(f"--out must name a file that ends in {suffix}, and {name} does not.")
    require_writable(path.parent)
    require_replaceable(path, may_replace)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
