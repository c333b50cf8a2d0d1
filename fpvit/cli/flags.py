"""Declares commands and their flags, and holds the flags that several commands share."""

import dataclasses
import json
from argparse import BooleanOptionalAction
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import fpvit

Flags = Callable[[Any], object]  # This adds some flags to a parser, or to one of its groups.
Run = Callable[..., int | None]

ANY_MODEL = "v1, v2, v3, vit1, latest, hf:OWNER/NAME, a bundle or a workdir"
DEFAULT_MODEL = "(default: $FPVIT_MODEL, or else latest)"


class Subcommand(NamedTuple):
    """Holds a command. `command` describes the fields."""

    run: Run
    flags: Flags
    settings: str | None = None
    trains: bool = False

    @property
    def name(self) -> str:
        """Returns the word that chooses this command."""
        return self.run.__name__.replace("_", "-")


def command(
    *flags: Flags, settings: str | None = None, trains: bool = False, plugins: bool = True
) -> Callable[[Run], Subcommand]:
    """Makes a command of a function, which returns its exit status or None for success.

    The first paragraph of its docstring heads the command's help, and a second one ends it.

    Args:
        flags: The command's flags. Each reaches the function as a keyword.
        settings: "config" if the command takes --config.KEY=VALUE, as the keyword `overrides`, or
            "canvas" if it takes --canvas.KEY=VALUE, as the keyword `canvas`.
        trains: Whether the command may reserve a GPU's memory at its start.
        plugins: Whether the command takes --plugin.
    """
    if plugins:
        flags += (_PLUGIN,)
    return lambda run: Subcommand(run, group(*flags), settings, trains)


def flag(usage: str, help: str, **options: Any) -> Flags:
    """Declares a flag or a positional argument.

    Args:
        usage: Its name, and then the placeholder of its value, as in "--far F" or "first A". A flag
            without a placeholder is a switch.
        help: What it is for.
        options: Further keywords of argparse's `add_argument`.
    """
    name, _, placeholder = usage.partition(" ")
    basics = {"metavar": placeholder} if placeholder else {"action": "store_true"}
    return lambda parser: parser.add_argument(name, help=help, **basics | options)


def repeatable(usage: str, help: str, **options: Any) -> Flags:
    """Declares a flag that may be given many times, and whose values make a list."""
    return flag(usage, help, action="append", default=[], **options)


def on_or_off(name: str, help: str, default: bool | None = None) -> Flags:
    """Declares the two flags --NAME and --no-NAME."""
    return flag(name, help, action=BooleanOptionalAction, default=default)


def out(placeholder: str, help: str) -> Flags:
    """Declares the required flag --out."""
    return flag(f"--out {placeholder}", help, required=True)


def as_json(help: str) -> Flags:
    """Declares --json, whose keyword is `as_json`."""
    return flag("--json", help, dest="as_json")


def model(role: str) -> Flags:
    """Declares --model, whose help begins with its `role`."""
    return flag("--model M", f"{role}: {ANY_MODEL} {DEFAULT_MODEL}")


def group(*flags: Flags, title: str | None = None, exclusive: bool = False) -> Flags:
    """Joins flags, which may get a `title` in the help or exclude one another."""

    def add_all(parser: Any) -> None:
        if title:
            parser = parser.add_argument_group(title)
        if exclusive:
            parser = parser.add_mutually_exclusive_group()
        for add in flags:
            add(parser)

    return add_all


def subcommands(placeholder: str, *commands: Subcommand, usage: str | None = None) -> Flags:
    """Declares a choice of commands. The parser gives the chosen one as `command`."""

    def add_all(parser: Any) -> None:
        add = parser.add_subparsers(required=True, metavar=placeholder).add_parser
        for one in commands:
            summary, _, epilog = (one.run.__doc__ or "").partition("\n\n")
            texts = {"help": summary, "description": summary, "epilog": epilog, "usage": usage}
            # Abbreviations are off, since one that works today would break when a flag is added.
            own = add(one.name, allow_abbrev=False, **texts)
            own.set_defaults(command=one)
            one.flags(own)

    return add_all


_PLUGIN = repeatable(
    "--plugin FILE|MODULE",
    "run this Python code first, for a network or loss of your own; repeatable",
)
PRINTS = flag("prints PATH", "an image or a folder of images", nargs="+")
MODEL = model("the model to use")
WORKERS = flag(
    "--workers N", "the number of worker processes (default: one for each core)", type=int
)
# These are the keywords of `PrintOptions`.
IMAGE_OPTIONS = group(
    flag(
        "--ppi PPI",
        "the images' resolution in pixels per inch, which overrules their headers",
        type=float,
    ),
    flag(
        "--minutiae DIR",
        "a folder of your own minutiae files, named like the prints, to replace the extractor",
    ),
    flag(
        "--minutiae-format F",
        "the format of the --minutiae files: xyt, xyt-m1, iso, ansi, an2, mnt or min; "
        "an2 alone means the minutiae in each print's own transaction",
    ),
    flag(
        "--position P",
        "the finger to take from ANSI/NIST and ISO files, such as right-thumb or its code 1; "
        "FILE#P names it for one file",
    ),
    flag("--raw-size WxH", "the width and height of raw sensor dumps, in pixels"),
    flag(
        "--allow-unusable",
        "accept prints that would be refused as too small, too faint, several fingers or not a "
        "fingerprint; they can match other fingers",
    ),
)
# These are --workers and the fields of `ListingOptions`, which `with_listing` gathers.
LISTING = group(
    flag(
        "--layout L",
        "how the prints are labelled: folders, fvc, sd302, sd300, sd4, socofing, printsgan, "
        "records, pattern or manifest (default: detected)",
    ),
    flag(
        "--pattern REGEX",
        "read labels from file names, with the named groups finger, subject and sensor",
    ),
    flag("--errata CSV", "a file of prints to relabel or exclude, with the columns name,finger"),
    IMAGE_OPTIONS,
    WORKERS,
)
RERANK = on_or_off(
    "--rerank",
    "also score with the local minutiae matcher, which is more accurate than the cosine alone "
    "(default: whenever the model has thresholds for it)",
)
_OTHER_SCORES = group(
    flag("--minutiae-only", "score with the local minutiae matcher alone, without the embedding"),
    flag("--bits", "score the codes of 'fpvit embed --bits' in place of the embeddings"),
)
SCORING = group(
    flag(
        "--rerank", "also score with the local minutiae matcher, which is slower and more accurate"
    ),
    _OTHER_SCORES,
)
DECIDING = group(
    RERANK,
    _OTHER_SCORES,
    flag(
        "--far F",
        "the false-accept rate that sets the threshold for a match (default: 0.001)",
        type=float,
    ),
    as_json("print JSON with the keys score, threshold, match, far and quality"),
    IMAGE_OPTIONS,
)
# `main` acts on these. A command's function gets `distributed` only if it names that parameter.
HOSTS = group(
    flag(
        "--distributed",
        "join the other hosts of a TPU pod or a GKE, Slurm or MPI job, which is detected",
    ),
    flag("--coordinator HOST:PORT", "the address of process 0, to join a job without detecting it"),
    flag("--num-processes N", "with --coordinator: the number of processes in the job", type=int),
    flag(
        "--process-id I",
        "with --coordinator: the number of this process, counting from 0",
        type=int,
    ),
    flag(
        "--local-device-ids I,J",
        "the GPUs of this process (default: a machine's processes divide them evenly)",
    ),
    flag(
        "--peer-timeout SECONDS",
        "how long to wait for a missing or silent host (default: 300)",
        type=int,
        default=300,
    ),
    title="many hosts, each of which runs this command",
)


def with_listing(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the flags with those that describe labelled prints gathered as `options`."""
    others = dict(flags)
    fields = dataclasses.fields(fpvit.ListingOptions)
    options = fpvit.ListingOptions(**{field.name: others.pop(field.name) for field in fields})
    return others | {"options": options}


def print_json(result: object) -> None:
    """Prints a dataclass, or a list of them, as JSON."""
    print(json.dumps(result, default=dataclasses.asdict))


def model_summary(bundle: Path) -> str:
    """Loads a model and describes it."""
    from fpvit.inference.model import load_model
    from fpvit.inference.model_files import describe_model

    return describe_model(load_model(bundle))
