"""Arguments that several commands share."""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fpvit.errors import InputError

_SETTING = re.compile(r"--(?P<group>config|canvas)\.(?P<key>[^=]*)(=(?P<value>.*))?", re.DOTALL)
MODELS = "v1, latest, a bundle or a workdir"
NO_MODEL = "(default: $FPVIT_MODEL, or else v1)"


def split_settings(arguments: Sequence[str]) -> tuple[list[str], dict[str, dict[str, str]]]:
    """Takes out --GROUP.KEY=VALUE and --GROUP.KEY VALUE, whose keys argparse cannot know."""
    plain: list[str] = []
    settings: dict[str, dict[str, str]] = {}
    remaining = iter(arguments)
    for argument in remaining:
        if not (setting := _SETTING.fullmatch(argument)):
            plain.append(argument)
            continue
        value = setting["value"] or next(remaining, "--")
        if value.startswith("--"):
            raise InputError(
                f"{argument} needs a value: --{setting['group']}.{setting['key']}=VALUE"
            )
        settings.setdefault(setting["group"], {})[setting["key"]] = value
    return plain, settings


def add_workers(parser: ArgumentParser) -> None:
    parser.add_argument("--workers", type=int, metavar="N", help="processes (default: one a core)")


def add_minutes(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--minutes", type=float, metavar="M", help="pause after about this long, with status 75"
    )


def add_stage(parser: ArgumentParser) -> None:
    parser.add_argument("--stage", metavar="DIR", help="first copy the shards to this local folder")


def paused() -> int:
    print("Paused. The same command goes on from here.")
    return 75  # EX_TEMPFAIL: try again.


def add_paths(parser: ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="an image or a folder of images")


def add_model(parser: ArgumentParser) -> None:
    parser.add_argument("--model", metavar="M", help=f"{MODELS} {NO_MODEL}")


def add_models(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        action="append",
        default=[],
        metavar="M",
        help=f"{MODELS}; repeatable {NO_MODEL}",
    )


def print_model(bundle: Path) -> None:
    from fpvit.models.bundle import load_model
    from fpvit.models.describe_model import describe_model

    print(describe_model(load_model(bundle)))


def add_scoring_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--rerank", action="store_true", help="add the local minutiae matcher: slower, better"
    )
    parser.add_argument("--minutiae-only", action="store_true", help="use that matcher alone")


def scoring_options(options: Namespace) -> dict[str, Any]:
    return {"rerank": options.rerank, "minutiae_only": options.minutiae_only}


def output_file(name: str, suffix: str) -> Path:
    """Fails before the long part of a command, if it is going to."""
    from fpvit.files.storage import any_path

    path = any_path(name)
    if path.suffix.lower() != suffix or path.is_dir():
        raise InputError(f"--out must name a file that ends in {suffix}, and {name} does not.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def add_image_options(parser: ArgumentParser, workers: bool = True) -> None:
    parser.add_argument("--ppi", type=float, help="resolution of the images; overrules all else")
    parser.add_argument(
        "--minutiae", metavar="DIR", help="your own minutiae files, named as the prints are"
    )
    parser.add_argument(
        "--minutiae-format", metavar="F", help="their format: xyt, xyt-m1, iso, ansi, mnt or min"
    )
    if workers:
        add_workers(parser)


def image_options(options: Namespace) -> dict[str, Any]:
    from fpvit.inputs.keywords import PrintOptions

    return {name: getattr(options, name) for name in PrintOptions.__annotations__}


def add_listing_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--layout",
        metavar="L",
        help="sd302, printsgan, fvc, folders, pattern or manifest (default: detected)",
    )
    parser.add_argument(
        "--pattern", metavar="REGEX", help="labels from names, by groups finger, subject and sensor"
    )
    parser.add_argument("--errata", metavar="CSV", help="prints to relabel or exclude: name,finger")
    add_image_options(parser)


def listing_options(options: Namespace) -> dict[str, Any]:
    return image_options(options) | {
        n: getattr(options, n) for n in ("layout", "pattern", "errata")
    }
