"""Names models and score files after their paths."""

import os
from pathlib import Path

from fpvit.errors import InputError
from fpvit.models.bundle import IN_WORKDIR
from fpvit.storage import is_remote


def system_names(models: list[Path], scores: list[Path]) -> dict[Path, str]:
    """The last part of each path, with as many of its folders as it takes to tell them apart."""
    parts = {path: _parts(path) for path in models}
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
    return tuple(str(path).split("/")) if is_remote(path) else Path(os.path.abspath(path)).parts
