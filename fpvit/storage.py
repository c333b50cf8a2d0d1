"""Atomic writes, folder locks and versioned JSON documents."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock

from fpvit.errors import InputError

StrPath = str | os.PathLike[str]


def local_path(path: StrPath) -> Path:
    """Refuses a URL, which `Path` would quietly turn into a local folder named after its scheme."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"A path is needed here, not an object of type {type(path).__name__}.")
    if "://" in os.fspath(path):
        raise InputError(f"{path}: only local paths are supported. Copy or mount the data first.")
    return Path(path).expanduser()


def as_paths(paths: StrPath | Iterable[StrPath]) -> list[Path]:
    """One path or many."""
    return [
        local_path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)
    ]


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a scratch path that takes the place of `path` when the block ends without error."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file to write.")
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def remove_unfinished(folder: Path) -> None:
    """The scratch files of `atomic` that a killed command left."""
    for scratch in folder.rglob(".*.partial"):
        scratch.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(content)


def encode_json(content: Any) -> bytes:
    return (json.dumps(content, indent=1, allow_nan=False) + "\n").encode()


def write_json(path: Path, content: Any) -> None:
    write_bytes(path, encode_json(content))


def make_document(kind: str, version: int, content: dict[str, Any]) -> dict[str, Any]:
    return {"format": kind, "format_version": version, **content}


def write_document(path: Path, kind: str, version: int, content: dict[str, Any]) -> dict[str, Any]:
    document = make_document(kind, version, content)
    write_json(path, document)
    return document


def read_document(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Reads what `write_document` wrote, at `version` or before."""
    return decode_document(path.read_bytes(), path, kind, version)


def decode_document(encoded: bytes, path: Path, kind: str, version: int) -> dict[str, Any]:
    try:
        content = json.loads(encoded)
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Restore it from a copy.") from error
    return check_document(content, path, kind, version)


def check_document(content: Any, path: Path, kind: str, version: int) -> dict[str, Any]:
    if not isinstance(content, dict) or content.get("format") != kind:
        raise InputError(f"{path} is not an {kind} file.")
    found = content.get("format_version")
    if not isinstance(found, int) or found > version:
        raise InputError(
            f"{path} has format version {found}, and this fpvit reads up to {version}. "
            "Upgrade fpvit."
        )
    return content


def require_empty(folder: Path, wanted: str) -> None:
    """Keeps a command from mixing its files with someone else's."""
    if folder.is_dir() and any(not item.name.startswith(".") for item in folder.iterdir()):
        raise InputError(f"{folder} holds files that are not {wanted}. Choose an empty folder.")


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Makes `folder` and keeps other fpvit processes out. The lock dies with its process."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(
            f"Another fpvit process is writing to {folder}. Wait for it or choose another folder."
        ) from None
    try:
        yield
    finally:
        lock.release()
