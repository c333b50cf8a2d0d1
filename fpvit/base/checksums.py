"""Adds checksums to what fpvit stores, verifies them, and says what it found.

The checksums show accidents, and not forgery.
"""

import contextlib
import hashlib
import io
import json
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fpvit.base.errors import InputError

KEY = "checksum"
OF_FILES = "sha256_of_files"  # Under this key, a document lists the digests of other files.
_PREFIX = "sha256-64:"
_VALUE = re.compile(rf"{_PREFIX}[0-9a-f]{{16}}")
# Code that takes stored content for granted raises these when the content is something else.
_OF_BAD_CONTENT = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)

INTACT, UNCHECKED, DAMAGED = "intact", "unchecked", "damaged"
NO_CHECKSUMS = "It can be read, but it was written without checksums."


def sealed(content: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a JSON object with its checksum as the last key."""
    plain = without_checksum(content)
    return plain | {KEY: _checksum(json.loads(json.dumps(plain)))}


def without_checksum(content: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a JSON object as it was before `sealed`."""
    return {key: value for key, value in content.items() if key != KEY}


def is_sealed(content: Mapping[str, Any]) -> bool:
    """Tells whether a JSON object was written with a checksum, which older files were not.

    Either the key or the form of its value is enough to tell. Damage to one of them therefore
    cannot make a file pass for an older one.
    """
    return KEY in content or any(
        isinstance(value, str) and _VALUE.fullmatch(value) for value in content.values()
    )


def is_intact(content: Any) -> bool:
    """Tells whether parsed JSON is an object that agrees with its checksum, if it has one."""
    if not isinstance(content, dict):
        return False
    return not is_sealed(content) or content.get(KEY) == _checksum(without_checksum(content))


def sha256_of(path: Path) -> str:
    """Returns the SHA-256 of a file in hexadecimal, without holding the file in memory."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def damaged(place: object, cause: object, remedy: str = "Restore it from a copy.") -> InputError:
    """Returns the error for something stored that is not as it was written."""
    return InputError(f"{place} is damaged ({cause}). {remedy}")


@contextlib.contextmanager
def naming_damage(place: object, remedy: str = "Restore it from a copy.") -> Iterator[None]:
    """Turns a failure to make sense of stored content into a message that names its `place`."""
    try:
        yield
    except InputError:
        raise
    except _OF_BAD_CONTENT as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise damaged(place, cause, remedy) from error


def read_npz(path: Path) -> dict[str, Any]:
    """Returns the arrays of a file that `np.savez` wrote, and refuses a damaged one."""
    import numpy as np  # The launchers import this module, and no numerical library.

    with np.load(io.BytesIO(intact_archive(path))) as arrays:
        return dict(arrays)


def intact_archive(path: Path) -> bytes:
    """Returns the content of an .npz file, once each array in it agrees with its CRC-32.

    `np.load` alone misses damage to an array's header or to the archive's list of arrays.
    """
    content = path.read_bytes()
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            listed = int.from_bytes(content[-12:-10], "little")  # zipfile ignores this count.
            if archive.testzip() is None and len(archive.infolist()) == listed:
                return content
    except MemoryError:
        raise
    except Exception as error:  # zipfile and its decompressors each have their own kinds.
        raise damaged(path, str(error)[:200]) from error
    raise damaged(path, "an array is missing, or does not agree with its checksum")


@dataclass(frozen=True)
class Finding:
    """A finding says what state one stored thing is in.

    Attributes:
        path: The file or folder.
        kind: What it is, such as "gallery" or "checkpoint".
        state: "intact", "damaged", or "unchecked" if it has no checksums to prove that it is whole.
        detail: What is wrong and what can be saved, in sentences for a person.
    """

    path: str
    kind: str
    state: str
    detail: str = ""


def examined(path: Path, kind: str, verify: Callable[[], bool]) -> Finding:
    """Calls `verify`, which raises an error for damage and tells whether it met checksums."""
    try:
        if verify():
            return Finding(str(path), kind, INTACT)
        return Finding(str(path), kind, UNCHECKED, NO_CHECKSUMS)
    except FileNotFoundError as error:
        detail = f"{error.filename or error} is missing. Restore it from a copy."
        return Finding(str(path), kind, DAMAGED, detail)
    except (InputError, OSError) as error:
        return Finding(str(path), kind, DAMAGED, str(error))


def _checksum(content: Mapping[str, Any]) -> str:
    """Hashes the values and not their text, so that line ends and indentation do not count."""
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return _PREFIX + hashlib.sha256(text.encode()).hexdigest()[:16]
