"""Copies shards to this machine, since every record that is read from a bucket is a request.

A copy is named after its source and its content, so a set that has changed never meets an old copy.
One lock on the staging folder lets a single process at a time copy or remove. A run holds a shared
lock on each copy that it reads, which keeps the copy from being removed, and dies with the run.
"""

import contextlib
import errno
import fcntl
import hashlib
import logging
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import filelock
import psutil

from fpvit.base import storage
from fpvit.base.errors import InputError
from fpvit.base.machine import whole_machine
from fpvit.base.storage import StrPath
from fpvit.base.terminal import progress
from fpvit.data import records
from fpvit.data.dataset import Dataset, incomplete

# This is a folder that keeps the copy, None for a temporary copy of a bucket, or False for no copy.
Stage = StrPath | Literal[False] | None

_COPIES_AT_ONCE = 8
_ANY_COPY = "[0-9a-f]" * 8 + "-" + "[0-9a-f]" * 16
_REMOVAL_WAIT_S = 10  # A run that is ending does not wait for another run's long copy.

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def staged(shards: Dataset, stage: Path | Literal[False] | None = None) -> Iterator[Dataset]:
    """Yields a local copy of `shards`, or else `shards`, if none is wanted or there is no room.

    A copy in the folder `stage` stays, and a later run copies only what is missing. With None,
    shards in a bucket get a temporary copy, which the last process that reads it removes.
    """
    with contextlib.ExitStack() as stack:
        if stage:
            with storage.lock_of(stage):
                source = _name_of(shards).partition("-")[0]
                _remove_unused(stage, f"{source}-*", keep=_name_of(shards))
                require_room([shards], stage)
                shards = stack.enter_context(_copied(shards, stage))
        elif stage is None and storage.is_remote(shards.path):
            shards = stack.enter_context(_temporary_copy(shards))
        yield shards


def require_room(sets: Sequence[Dataset], folder: Path) -> None:
    """Checks that the files of these shards that are still to be copied fit in `folder`."""
    needed = sum(sum(_missing(shards, folder).values()) for shards in sets)
    free = _free_bytes(folder)
    if needed > free:
        raise InputError(
            f"--stage needs {needed / 1e9:,.1f} GB more in {folder}, and {free / 1e9:,.1f} GB is "
            "free. Choose a larger disk, or give --no-stage to read the shards where they are."
        )


@contextlib.contextmanager
def _temporary_copy(shards: Dataset) -> Iterator[Dataset]:
    """Yields a copy in the first private folder that has room, or else `shards` themselves."""
    folders = sorted(filter(None, map(_private_folder, _scratch_folders())), key=_is_in_memory)
    with contextlib.ExitStack() as stack:
        for folder in folders:
            stack.callback(_clean_up, folder)
        for folder in folders:
            with filelock.FileLock(folder / ".lock"):
                _remove_unused(folder, _ANY_COPY, keep=_name_of(shards))  # Killed runs left these.
                # The other half is for checkpoints, the input's cache and other programs.
                if sum(_missing(shards, folder).values()) > _free_bytes(folder) // 2:
                    continue
                try:
                    shards = stack.enter_context(_copied(shards, folder))
                except OSError as error:  # A quota does not show in the free space.
                    if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                        raise
                    _remove_unused(folder, _ANY_COPY)
                    continue
            _log.info("The shards are read from a copy in %s until the run ends.", folder)
            break
        yield shards


def _scratch_folders() -> list[Path]:
    """Lists the machine's own scratch space. A home folder is often on a network file system."""
    return list(map(Path, dict.fromkeys([tempfile.gettempdir(), "/var/tmp", "/dev/shm"])))


def _private_folder(scratch: Path) -> Path | None:
    """Makes a folder that only this user can open. Returns None if that cannot be had."""
    folder = scratch / f"fpvit-shards-{os.getuid()}"
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
    except OSError:
        return None
    is_private = found.st_uid == os.getuid() and not found.st_mode & 0o077
    return folder if is_private and stat.S_ISDIR(found.st_mode) else None


def _free_bytes(folder: Path) -> int:
    """Returns the room in a folder. Files in a tmpfs count towards the job's limit of memory."""
    free = storage.free_bytes(folder)
    if _is_in_memory(folder):
        return min(free, psutil.virtual_memory().available, whole_machine().memory_bytes // 2)
    return free


def _is_in_memory(folder: Path) -> bool:
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    folder = folder.resolve()
    mounts = [path for path in (folder, *folder.parents) if path in kinds]
    return bool(mounts) and kinds[mounts[0]] in ("tmpfs", "ramfs")


@contextlib.contextmanager
def _copied(shards: Dataset, folder: Path) -> Iterator[Dataset]:
    """Makes or mends the copy in `folder`, and marks it as in use until the block ends."""
    copy = folder / _name_of(shards)
    copy.mkdir(mode=0o700, exist_ok=True)
    with _locked(copy, fcntl.LOCK_SH):
        storage.remove_unfinished(copy)
        missing = _missing(shards, folder)
        if missing or not _opens(copy):
            names = list(dict.fromkeys([*missing, records.LABELS, *_small_files(shards)]))
            with ThreadPoolExecutor(_COPIES_AT_ONCE) as pool:
                copies = pool.map(lambda n: storage.copy_file(shards.path / n, copy / n), names)
                list(progress("stage", len(names), "file", copies))
            storage.copy_file(shards.path / records.DOCUMENT, copy / records.DOCUMENT)
        opened = Dataset(copy, whole=False)
        if opened.identity != shards.identity:
            raise InputError(f"{shards.path} changed while it was copied. Run this command again.")
        opened.require_whole()
        yield opened


def _clean_up(folder: Path) -> None:
    lock = filelock.FileLock(folder / ".lock", timeout=_REMOVAL_WAIT_S)
    with contextlib.suppress(filelock.Timeout), lock:
        _remove_unused(folder, _ANY_COPY)


def _remove_unused(folder: Path, pattern: str, keep: str = "") -> None:
    """Removes the copies that match `pattern` and that no run reads, except for `keep`."""
    for copy in folder.glob(pattern):
        if copy.match(_ANY_COPY) and copy.name != keep:
            with contextlib.suppress(OSError), _locked(copy, fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(copy)


@contextlib.contextmanager
def _locked(copy: Path, mode: int) -> Iterator[None]:
    descriptor = os.open(copy / ".in-use", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, mode)  # The filelock library has no shared lock on a file.
        yield
    finally:
        os.close(descriptor)


def _missing(shards: Dataset, folder: Path) -> dict[str, int]:
    """Returns the size of each file that is still to be copied, by name."""
    sizes = shards.document["files"]
    return {name: sizes[name] for name in incomplete(folder / _name_of(shards), sizes)}


def _opens(copy: Path) -> bool:
    """Tells whether the small files of a copy are there and intact."""
    try:
        shards = Dataset(copy)
        has_labels = sum(map(len, shards.label_text())) > 0  # They can take a gigabyte.
        return has_labels and all(map(shards.small_file, _small_files(shards)))
    except InputError:
        return False


def _small_files(shards: Dataset) -> list[str]:
    """Names the files that have a checksum and are read whole. Format version 1 has no owners."""
    return [*records.TFDS_METADATA, *shards.document["files"].keys() & {records.OWNERS}]


def _name_of(shards: Dataset) -> str:
    source = hashlib.sha256(os.fsencode(str(shards.path.absolute()))).hexdigest()
    content = hashlib.sha256(storage.encode_json(shards.document)).hexdigest()
    return f"{source[:8]}-{content[:16]}"
