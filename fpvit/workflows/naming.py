"""Chooses the names that models and score files have in a report."""

from pathlib import Path

from fpvit.errors import InputError
from fpvit.files.storage import absolute
from fpvit.models.bundle_files import IN_WORKDIR
from fpvit.models.names import ModelChoice


def system_names(models: list[ModelChoice], scores: list[Path]) -> dict[Path, str]:
    """Names each system by the end of its path, with as many folders as tell it from the others.

    A packaged model goes by its name.
    """
    parts = {path: (*_parts(path)[:-1], label) if label else _parts(path) for path, label in models}
    parts = {path: p[:-1] if p[-1] == IN_WORKDIR else p for path, p in parts.items()}
    parts |= {path: (*_parts(path)[:-1], path.stem) for path in scores}
    if len(set(parts.values())) < len(models) + len(scores):
        raise InputError("Two of the models and score files are the same, or have the same name.")

    def shortest(own: tuple[str, ...]) -> str:
        others = [other for other in parts.values() if other != own]
        depth = 1
        while any(other[-depth:] == own[-depth:] for other in others):
            depth += 1
        return "/".join(own[-depth:])

    return {path: shortest(own) for path, own in parts.items()}


def _parts(path: Path) -> tuple[str, ...]:
    root, *names = absolute(str(path)).split("/")
    return (root or "/", *names)
