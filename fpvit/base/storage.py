"""Handles paths on a disk or in a bucket, atomic writes, folder locks and JSON documents.

A local path is a `pathlib.Path` and a gs:// path is a UPath, so callers use the same methods on
both. UPath is imported only for a bucket, because it is slow to import. The functions here that ask
`is_remote` do what those methods cannot, as tests/base/test_plain_upath.py shows.

Every file is written through `atomic` or begun by `create_private`. They keep it for its owner
alone, since nearly all that fpvit stores is made from prints.
"""

import contextlib
import functools
import json
import os
import posixpath
import re
import secrets
import shutil
import socket
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, cast

from fpvit.base.checksums import damaged, is_intact, sealed, sha256_of, without_checksum
from fpvit.base.errors import InputError

PATTERN = ".*.partial"  # This matches the scratch files of atomic writes.
_WRITER = re.compile(r".*\.([0-9a-f]{8})-(\d{1,9})-[0-9a-f]{8}\.partial", re.DOTALL)
_ABANDONED_AFTER_S = 24 * 3600
_OWNER_ONLY = 0o600

StrPath = str | os.PathLike[str]
MayReplace = Callable[[Path], bool]  # It is given the file that is in the way.
Stamp = tuple[int, int]  # A stamp is a file's size and the time of its last change, in nanoseconds.


def is_remote(path: object) -> bool:
    """Tells whether `path` is a gs:// path, as text or as a path object."""
    return is_path(path) and str(path).startswith("gs://")


def is_path(value: object) -> bool:
    """Tells whether `value` is text, a local path or a bucket path."""
    return isinstance(value, str | os.PathLike) or getattr(value, "protocol", None) == "gs"


def local_path(path: StrPath) -> Path:
    """Returns a path that must be on a disk, with a leading ~ expanded.

    It refuses a URL, which `Path` would quietly turn into a local folder named after its scheme.
    """
    if not is_path(path):
        raise InputError(f"A path is needed here, not an object of type {type(path).__name__}.")
    if "://" in str(path):
        raise InputError(f"{path}: this must be a local path. Copy or mount it first.")
    if str(path).startswith("gs:/"):
        raise InputError(f"{path} has lost a slash, as pathlib does to a URL. Give gs:// as text.")
    return Path(path).expanduser()


def any_path(path: StrPath) -> Path:
    """Returns the path object for a local path or a gs:// one that the user gave.

    Use the result's own methods to read and write, and `str` to pass it to another library.
    """
    if not is_remote(path):
        return local_path(path)
    from fpvit.base.buckets import bucket_path  # UPath is slow to import.

    return cast(Path, bucket_path(str(path)))


def as_paths(paths: StrPath | Iterable[StrPath]) -> list[Path]:
    """Returns a list of path objects, whether it is given one path or many."""
    return [any_path(path) for path in cast(Any, [paths] if is_path(paths) else paths)]


def path_of(text: str) -> Path:
    """Turns the `str` of a path back into the path. A leading ~ stays part of the file's name."""
    return any_path(text) if is_remote(text) else Path(text)


def join_path(folder: Path, relative: str) -> str:
    """Returns `folder / relative` as text.

    A URL is joined as text, because UPath is far slower and keeps ".." in the name of an object.
    """
    if not is_remote(folder):
        return str(folder / relative)
    return "gs://" + posixpath.normpath(f"{str(folder).removeprefix('gs://')}/{relative}")


def absolute(text: str) -> str:
    """Makes a local path absolute, and returns a URL as it is. Both are text."""
    return text if is_remote(text) else os.path.abspath(text)


def is_same_file(one: str, other: str) -> bool:
    """Tells whether two paths, given as text, lead to the same file or folder."""
    if is_remote(one) or is_remote(other):  # `UPath.samefile` cannot take a local path.
        return one == other
    return os.path.exists(one) and os.path.exists(other) and os.path.samefile(one, other)


def objects_below(folder: Path) -> dict[str, Stamp]:
    """Maps the URL of every object below a folder in a bucket to its stamp.

    It takes one request for each page of the listing, where UPath takes one for each object.
    """
    return cast(Any, folder).objects()


def sizes_of(folder: Path, names: Iterable[str]) -> dict[str, int]:
    """Returns the size of each named file that `folder` holds. A bucket is listed only once."""
    if not is_remote(folder):
        return {name: (folder / name).stat().st_size for name in names if (folder / name).exists()}
    found = objects_below(folder)
    return {name: found[url][0] for name in names if (url := join_path(folder, name)) in found}


def remove_folder(folder: Path) -> None:
    """Removes a folder with all that it holds. The folder need not exist."""
    if is_remote(folder):
        cast(Any, folder).remove_all()
    else:
        shutil.rmtree(folder, ignore_errors=True)


def move_folder(folder: Path, target: Path) -> None:
    """Renames a folder. In a bucket that moves one object at a time, the uppermost ones first."""
    if not is_remote(folder):
        shutil.move(folder, target)  # gcsfuse renames no full folder, which is then copied.
        return
    for url in sorted(objects_below(folder), key=lambda url: url.count("/")):
        any_path(url).replace(any_path(str(target) + url.removeprefix(str(folder))))


def copy_file(source: Path, target: Path) -> None:
    """Copies a file. Either path may be in a bucket.

    The target appears whole or not at all. `UPath.copy` leaves a part of it when a read fails.
    """
    if is_remote(target) and not is_remote(source):
        cast(Any, target).fs.put_file(str(source), str(target))
        return
    with atomic(target) as scratch:
        if is_remote(source):
            cast(Any, source).fs.get_file(str(source), str(scratch))
        else:
            shutil.copyfile(source, scratch)


@contextlib.contextmanager
def atomic(
    path: Path, *, public: bool = False, may_replace: MayReplace | None = None
) -> Iterator[Path]:
    """Yields an empty local scratch file, which becomes `path` if the block raises no error.

    A file from `UPath.open` would store what was written before the error. Some writers, such as
    ArrayRecord's, also need the name of a local file.

    Args:
        path: The file to write. If it replaces one, it takes over that file's mode and group.
        public: Whether the umask decides who may read a new file, which is only for one that
            holds nothing of the user's prints. Otherwise only its owner may, from the first byte.
        may_replace: Tells whether a file with other content that is at `path` when the block ends
            may be replaced. None, for a folder that the command has to itself, allows any.
    """
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file to write.")
    if is_remote(path):
        with delivered(path.parent) as folder:
            create_private(scratch := folder / path.name)
            yield scratch
            _require_same_or_replaceable(scratch, path, may_replace)
        return
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a device or a pipe. Give the name of a file to write.")
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(path.parent.absolute())
    # The name says which process writes. It ends at random, since threads share a process number.
    writer = f"{_machine()}-{os.getpid()}-{secrets.token_hex(4)}"
    scratch = path.with_name(f".{path.name[:48]}.{writer}.partial")
    try:
        scratch.touch(0o666 if public else _OWNER_ONLY, exist_ok=False)
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        if may_replace is None or not rename_if_free(scratch, path):
            _require_same_or_replaceable(scratch, path, may_replace)
            _copy_access(path, scratch)
            scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def create_private(path: Path) -> None:
    """Makes an empty local file that only its owner may read, unless there is a file already."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        path.touch(_OWNER_ONLY, exist_ok=False)


def rename_if_free(file: Path, target: Path) -> bool:
    """Renames a local file, unless `target` exists. Tells whether it did."""
    try:
        os.link(file, target)  # Unlike a rename, this fails if another process got there first.
    except OSError:  # The name is taken, or the file system has no links, as on a memory stick.
        if os.path.lexists(target):
            return False
        file.rename(target)
    else:
        file.unlink()
    return True


def never(path: Path) -> bool:
    """Is the `may_replace` that lets only the very same bytes be written again."""
    return False


def require_replaceable(path: Path, may_replace: MayReplace, what: str = "it") -> None:
    """Refuses a file at `path` that `may_replace` denies, or on which it raises an InputError.

    An empty file, such as one from `mktemp`, has nothing to lose. Only `never` protects it.
    `what` names all that the user would have to delete.
    """
    if not path.exists() or (may_replace is not never and not path.stat().st_size):
        return
    with contextlib.suppress(InputError):
        if may_replace(path):
            return
    raise InputError(
        f"{path} exists, and this command did not make it from the same input. Choose another "
        f"--out, or delete {what}."
    )


def _require_same_or_replaceable(new: Path, path: Path, may_replace: MayReplace | None) -> None:
    if may_replace is not None and path.exists() and not _has_same_bytes(path, new):
        require_replaceable(path, may_replace)


def _has_same_bytes(one: Path, other: Path) -> bool:
    return one.stat().st_size == other.stat().st_size and sha256_of(one) == sha256_of(other)


def _copy_access(old: Path, new: Path) -> None:
    """Gives a file the group and then the mode of another, so that no other group gets access."""
    with contextlib.suppress(OSError):  # There is no old file, or the user is not in its group.
        if (group := old.stat().st_gid) != new.stat().st_gid:
            os.chown(new, -1, group)
        shutil.copymode(old, new)


@contextlib.contextmanager
def delivered(folder: Path) -> Iterator[Path]:
    """Yields a local folder in which to write the files of `folder`.

    On a disk that is `folder` itself. For a bucket it is a temporary folder, whose files are
    uploaded when the block ends.
    """
    if not is_remote(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(scratch)
        upload_folder(Path(scratch), folder)


def upload_folder(local: Path, folder: Path) -> None:
    """Copies every file below `local` to the same place below `folder`.

    The oldest file goes first, so that a file that marks others as complete still comes after them.
    """
    for file in sorted(local.rglob("*"), key=lambda file: file.stat().st_mtime_ns):
        if file.is_file():
            copy_file(file, folder / file.relative_to(local).as_posix())


def remove_unfinished(folder: Path) -> None:
    """Removes the scratch files of `atomic` that a killed command left below `folder`."""
    for scratch in folder.rglob(PATTERN):
        scratch.unlink()


def write_bytes(
    path: Path, content: bytes, *, public: bool = False, may_replace: MayReplace | None = None
) -> None:
    """Writes a file, which appears whole or not at all. The keywords are those of `atomic`."""
    with atomic(path, public=public, may_replace=may_replace) as scratch:
        scratch.write_bytes(content)


def encode_json(content: Any) -> bytes:
    """Returns `content` as indented JSON, and refuses NaN and infinity."""
    return (json.dumps(content, indent=1, allow_nan=False) + "\n").encode()


def write_json(path: Path, content: Any, may_replace: MayReplace | None = None) -> None:
    """Writes a JSON file, which appears whole or not at all."""
    write_bytes(path, encode_json(content), may_replace=may_replace)


def make_document(kind: str, version: int, content: dict[str, Any]) -> dict[str, Any]:
    """Returns `content` together with the name and the version of its format, and a checksum."""
    return sealed({"format": kind, "format_version": version, **content})


def write_document(
    path: Path,
    kind: str,
    version: int,
    content: dict[str, Any],
    may_replace: MayReplace | None = None,
) -> dict[str, Any]:
    """Writes `content` as JSON with the name and version of its format, and returns it all."""
    document = make_document(kind, version, content)
    write_json(path, document, may_replace)
    return document


def read_document(path: Path, kind: str, version: int, needs: Iterable[str] = ()) -> dict[str, Any]:
    """Reads what `write_document` wrote, at `version` or before. It must have the keys `needs`."""
    return decode_document(path.read_bytes(), path, kind, version, needs)


def decode_document(
    encoded: bytes, path: Path, kind: str, version: int, needs: Iterable[str] = ()
) -> dict[str, Any]:
    """Parses and checks the bytes of a document. `path` is only named in messages."""
    try:
        content = json.loads(encoded)
    except ValueError as error:
        raise damaged(path, error) from error
    return check_document(content, path, kind, version, needs)


def check_document(
    content: Any, path: Path, kind: str, version: int, needs: Iterable[str] = ()
) -> dict[str, Any]:
    """Returns a whole document of this kind, at `version` or before, without its checksum."""
    intact = is_intact(content)
    if not isinstance(content, dict) or (intact and content.get("format") != kind):
        raise InputError(f"{path} is not an {kind} file.")
    found = content.get("format_version")
    if isinstance(found, int) and found > version:
        raise InputError(
            f"{path} has format version {found}, and this fpvit reads up to {version}. "
            + ("Upgrade fpvit." if intact else "Upgrade fpvit, or restore it if it is damaged.")
        )
    if not intact:
        remedy = "Restore it from a copy. If you edited it on purpose, delete its checksum."
        raise damaged(path, "it does not agree with its checksum", remedy)
    if not isinstance(found, int):
        raise damaged(path, "it states no format version")
    if missing := [key for key in needs if key not in content]:
        raise damaged(path, f"it lacks {', '.join(missing)}")
    return without_checksum(content)


def require_empty(folder: Path, wanted: str) -> None:
    """Refuses a folder with visible files, so that a command's files do not mix with others."""
    if folder.is_dir() and any(not item.name.startswith(".") for item in folder.iterdir()):
        raise InputError(f"{folder} holds files that are not {wanted}. Choose an empty folder.")


def lock_of(folder: Path) -> Any:
    """Makes a local folder, and returns its lock without taking it."""
    import filelock

    folder.mkdir(parents=True, exist_ok=True)
    # The library must make the file. Where a file system has no locks, the file itself is the lock.
    file = folder / ".lock"
    mode = file.stat().st_mode & 0o777 if file.exists() else _OWNER_ONLY
    return filelock.FileLock(file, mode=mode)


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Makes `folder` and keeps other fpvit processes out. The lock dies with its process.

    It removes the scratch files of an earlier holder that was killed. A bucket has no such lock,
    and keeps nobody out.
    """
    if is_remote(folder):
        yield
        return
    import filelock

    lock = lock_of(folder)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(
            f"Another fpvit process is writing to {folder}. Wait for it or choose another folder."
        ) from None
    try:
        for scratch in folder.glob(PATTERN):
            scratch.unlink(missing_ok=True)
        yield
    finally:
        lock.release()


def local_folder_for(folder: Path) -> Path:
    """Returns the local folder that takes what is written to `folder`.

    That is `folder` itself on a disk. A file for a bucket passes through the temporary folder.
    """
    return Path(tempfile.gettempdir()) if is_remote(folder) else folder


def require_writable(folder: Path) -> None:
    """Refuses a local folder that cannot be made or written to."""
    free_bytes(local_folder_for(folder))


def free_bytes(folder: Path) -> int:
    """Returns the free space for `folder`, and refuses one that cannot be made or written to."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise InputError(f"{folder} cannot be written to: {existing} is no writable folder.")
    return shutil.disk_usage(existing).free


@functools.lru_cache(maxsize=1024)
def remove_abandoned(folder: Path) -> None:
    """Removes the scratch files in a local folder that no process will finish.

    Each process does this once for a folder, since a folder may have a million files to list. A
    process on another machine cannot be asked, so its file stays until it is a day old.
    """
    for scratch in folder.glob(PATTERN):
        writer = _WRITER.fullmatch(scratch.name)
        with contextlib.suppress(OSError):  # It has just been renamed, or is another user's.
            if writer and writer[1] == _machine():
                if not _is_running(int(writer[2])):
                    scratch.unlink()
            elif time.time() - scratch.stat().st_mtime > _ABANDONED_AFTER_S:
                scratch.unlink()


def _is_running(process: int) -> bool:
    import psutil  # It is rarely needed.

    try:
        return psutil.Process(process).status() != psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)


@functools.cache
def _machine() -> str:
    """Identifies the processes that share their numbers. A container has numbers of its own."""
    container = ""
    with contextlib.suppress(OSError):
        container = os.readlink("/proc/self/ns/pid")
    return f"{zlib.crc32(os.fsencode(socket.gethostname() + container)):08x}"
