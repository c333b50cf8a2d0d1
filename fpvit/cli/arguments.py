"""Defines the arguments that several commands share."""

import re
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fpvit.base.errors import InputError

_SETTING = re.compile(r"--(?P<group>config|canvas)\.(?P<key>[^=]*)(=(?P<value>.*))?", re.DOTALL)
MODELS = "v1, v2, latest, a bundle or a workdir"
NO_MODEL = "(default: $FPVIT_MODEL, or else latest)"


def split_settings(arguments: Sequence[str]) -> tuple[list[str], dict[str, dict[str, str]]]:
    """Separates --config.KEY=VALUE and --canvas.KEY=VALUE, whose keys argparse cannot know.

    A space may stand for the equals sign. Returns the other arguments, and the settings by group.
    """
    plain: list[str] = []
    settings: dict[str, dict[str, str]] = {}
    remaining = iter(arguments)
    for argument in remaining:
        if not (setting := _SETTING.fullmatch(argument)):
            plain.append(argument)
            continue
        value = next(remaining, "") if setting["value"] is None else setting["value"]
        if not value or value.startswith("--"):
            raise InputError(
                f"{argument} needs a value: --{setting['group']}.{setting['key']}=VALUE"
            )
        settings.setdefault(setting["group"], {})[setting["key"]] = value
    return plain, settings


def add_workers(parser: ArgumentParser) -> None:
    """Adds --workers to a command."""
    parser.add_argument(
        "--workers",
        type=int,
        metavar="N",
        help="the number of worker processes (default: one for each core)",
    )


def add_minutes(parser: ArgumentParser) -> None:
    """Adds --minutes to a command that can pause and resume."""
    parser.add_argument(
        "--minutes",
        type=float,
        metavar="M",
        help="pause after about this many minutes, with exit status 75; run again to resume",
    )


def add_stage(parser: ArgumentParser) -> None:
    """Adds --stage and --no-stage to a command that trains."""
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--stage",
        metavar="DIR",
        help="keep a copy of the shards in this local folder (default: shards in a bucket get a "
        "temporary copy if there is room)",
    )
    choice.add_argument(
        "--no-stage",
        dest="stage",
        action="store_const",
        const=False,
        help="read the shards where they are, even in a bucket",
    )


def paused() -> int:
    """Tells the user that the command has paused, and returns the exit status for that."""
    print("Paused. The same command goes on from here.")
    return 75  # This is EX_TEMPFAIL, which means "try again".


def add_paths(parser: ArgumentParser) -> None:
    """Adds the positional arguments that name images or folders of them."""
    parser.add_argument("paths", nargs="+", metavar="PATH", help="an image or a folder of images")


def add_model(parser: ArgumentParser) -> None:
    """Adds --model to a command that takes one model."""
    parser.add_argument("--model", metavar="M", help=f"the model to use: {MODELS} {NO_MODEL}")


def add_models(parser: ArgumentParser) -> None:
    """Adds a repeatable --model to a command that takes several models."""
    parser.add_argument(
        "--model",
        action="append",
        default=[],
        metavar="M",
        help=f"a model to use: {MODELS}; repeatable {NO_MODEL}",
    )


def print_model(bundle: Path) -> None:
    """Prints the description of a model that a command has just written."""
    from fpvit.inference.model import describe_model, load_model

    print(describe_model(load_model(bundle)))


def add_rerank(parser: ArgumentParser) -> None:
    """Adds --rerank and --no-rerank to a command that decides on a match."""
    parser.add_argument(
        "--rerank",
        action=BooleanOptionalAction,
        help="also score with the local minutiae matcher, which is more accurate than the cosine "
        "alone (default: whenever the model has thresholds for it)",
    )


def add_scoring_options(parser: ArgumentParser, decides: bool = False) -> None:
    """Adds the flags that choose a way of scoring. A command that `decides` re-ranks by default."""
    if decides:
        add_rerank(parser)
    else:
        parser.add_argument(
            "--rerank",
            action="store_true",
            help="also score with the local minutiae matcher, which is slower and more accurate",
        )
    parser.add_argument(
        "--minutiae-only",
        action="store_true",
        help="score with the local minutiae matcher alone, without the embedding",
    )
    parser.add_argument(
        "--bits",
        action="store_true",
        help="score the codes of 'fpvit embed --bits' in place of the embeddings",
    )


def scoring_options(options: Namespace) -> dict[str, Any]:
    """Returns the flags of `add_scoring_options` as keywords for the library."""
    return {"rerank": options.rerank, "minutiae_only": options.minutiae_only, "bits": options.bits}


def output_file(name: str, suffix: str) -> Path:
    """Checks --out and makes its folder, so that a bad path fails before the long work begins."""
    from fpvit.base.storage import any_path, require_writable

    path = any_path(name)
    if path.suffix.lower() != suffix or path.is_dir():
        raise InputError(f"--out must name a file that ends in {suffix}, and {name} does not.")
    require_writable(path.parent)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def add_image_options(parser: ArgumentParser, workers: bool = True) -> None:
    """Adds the flags that describe images, such as their resolution and the user's minutiae."""
    parser.add_argument(
        "--ppi",
        type=float,
        help="the images' resolution in pixels per inch, which overrules their headers",
    )
    parser.add_argument(
        "--minutiae",
        metavar="DIR",
        help="a folder of your own minutiae files, named like the prints, to replace the extractor",
    )
    parser.add_argument(
        "--minutiae-format",
        metavar="F",
        help="the format of the --minutiae files: xyt, xyt-m1, iso, ansi, an2, mnt or min; "
        "an2 alone means the minutiae in each print's own transaction",
    )
    parser.add_argument(
        "--position",
        metavar="P",
        help="the finger to take from ANSI/NIST and ISO files, such as right-thumb or its code 1; "
        "FILE#P names it for one file",
    )
    parser.add_argument(
        "--raw-size", metavar="WxH", help="the width and height of raw sensor dumps, in pixels"
    )
    parser.add_argument(
        "--allow-unusable",
        action="store_true",
        help="accept prints that would be refused as too small, too faint, several fingers or not "
        "a fingerprint; they can match other fingers",
    )
    if workers:
        add_workers(parser)


def image_options(options: Namespace) -> dict[str, Any]:
    """Returns the flags of `add_image_options` as keywords for the library."""
    from fpvit.front_ends.resolver import PrintOptions

    return {name: getattr(options, name) for name in PrintOptions.__annotations__}


def add_listing_options(parser: ArgumentParser) -> None:
    """Adds the flags that say how labelled prints are named, and those of `add_image_options`."""
    parser.add_argument(
        "--layout",
        metavar="L",
        help="how the prints are labelled: sd302, printsgan, fvc, folders, records, pattern or "
        "manifest (default: detected)",
    )
    parser.add_argument(
        "--pattern",
        metavar="REGEX",
        help="read labels from file names, with the named groups finger, subject and sensor",
    )
    parser.add_argument(
        "--errata",
        metavar="CSV",
        help="a file of prints to relabel or exclude, with the columns name,finger",
    )
    add_image_options(parser)


def listing_options(options: Namespace) -> dict[str, Any]:
    """Returns the flags of `add_listing_options` as keywords for `ListingOptions`."""
    return image_options(options) | {
        n: getattr(options, n) for n in ("layout", "pattern", "errata")
    }
