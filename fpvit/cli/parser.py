"""Lists the commands, and parses a command line."""

import argparse
import re
from collections.abc import Sequence
from typing import Any

from fpvit import __version__
from fpvit.base.errors import InputError
from fpvit.cli import data, evaluation, galleries, inspection, matching, training
from fpvit.cli.flags import Subcommand, subcommands

# A launch starts one of these, so `main` adds `launch` itself.
WORK_COMMANDS = tuple(
    value
    for subject in (matching, galleries, inspection, evaluation, data, training)
    for value in vars(subject).values()
    if isinstance(value, Subcommand)
)
_SETTING = re.compile(r"--(?P<group>config|canvas)\.(?P<key>[^=]*)(=(?P<value>.*))?", re.DOTALL)
_KEYWORD_OF_SETTINGS = {"config": "overrides", "canvas": "canvas"}


def parse(
    words: Sequence[str], commands: Sequence[Subcommand] = WORK_COMMANDS
) -> tuple[Subcommand, dict[str, Any]]:
    """Returns the command that the words after "fpvit" choose, and the values of its flags."""
    plain, settings = split_settings(words)
    named = [one for one in commands if plain[:1] == [one.name]]  # This saves building the others.
    parser = argparse.ArgumentParser(
        prog="fpvit", description="Minutiae-guided fingerprint embeddings.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"fpvit {__version__}")
    subcommands("COMMAND", *(named or commands))(parser)
    flags = vars(parser.parse_args(plain))
    command: Subcommand = flags.pop("command")
    if command.settings:
        flags[_KEYWORD_OF_SETTINGS[command.settings]] = settings.pop(command.settings, {})
    if settings:
        raise InputError(f"'{plain[0]}' takes no --{min(settings)}.KEY settings.")
    return command, flags


def split_settings(words: Sequence[str]) -> tuple[list[str], dict[str, dict[str, str]]]:
    """Separates --config.KEY=VALUE and --canvas.KEY=VALUE, whose keys argparse cannot know.

    A space may stand for the equals sign. Returns the other words, and the settings by group.
    """
    plain: list[str] = []
    settings: dict[str, dict[str, str]] = {}
    remaining = iter(words)
    for word in remaining:
        if not (setting := _SETTING.fullmatch(word)):
            plain.append(word)
            continue
        value = next(remaining, "") if setting["value"] is None else setting["value"]
        if not value or value.startswith("--"):
            raise InputError(f"{word} needs a value: --{setting['group']}.{setting['key']}=VALUE")
        settings.setdefault(setting["group"], {})[setting["key"]] = value
    return plain, settings
