"""Paths on Cloud Storage, through gcsfs."""

import contextlib
import errno
import functools
import io
from collections.abc import Iterator
from stat import S_IFDIR, S_IFMT, S_IFREG
from typing import Any

import fsspec
from upath.extensions import ProxyUPath

from fpvit.errors import InputError

# Other hosts and Orbax write behind gcsfs's back, so it must not answer from an old listing.
fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)


class BucketPath(ProxyUPath):
    """It has `Path`'s methods. `open()` and `os` refuse it, rather than look on the local disk."""

    __slots__ = ()

    def mkdir(self, *args: Any, **kwargs: Any) -> None:
        """A bucket has no folders to make, and gcsfs would create a missing bucket."""

    def unlink(self, missing_ok: bool = False) -> None:
        try:
            self.fs.rm_file(self.path)
        except FileNotFoundError:
            if not missing_ok:
                raise

    def replace(self, target: Any) -> Any:
        """Within Cloud Storage. A kill can leave the object under both names."""
        with _request(self):
            self.fs.cp_file(self.path, target.path)
            self.unlink()
        return target

    def stat(self, *, follow_symlinks: bool = True) -> Any:
        with _request(self):
            return super().stat()

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        return bool(self._kind())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._kind() == S_IFREG

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._kind() == S_IFDIR

    def _kind(self) -> int:
        """fsspec would answer no to a request that failed."""
        try:
            return S_IFMT(self.stat().st_mode)
        except FileNotFoundError:
            return 0

    def iterdir(self) -> Iterator[Any]:
        """Lists a folder, and reports a failed request as an `OSError` with an errno."""
        with _request(self):
            return iter(list(super().iterdir()))

    def read_bytes(self) -> bytes:
        with _request(self):
            return self.fs.cat_file(self.path)

    def open(self, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        """Text is fetched whole, so that no request fails in the middle of a parser."""
        if mode == "r":
            return io.TextIOWrapper(io.BytesIO(self.read_bytes()), *args[1:], **kwargs)
        return super().open(mode, *args, **kwargs)

    def objects(self) -> dict[str, tuple[int, int]]:
        """The URL, size and time in nanoseconds of everything below, from one bulk listing."""
        with _request(self):
            found = self.fs.find(self.path, detail=True)
        below = self.path.rstrip("/") + "/"
        return {
            f"gs://{name}": (facts["size"], round(facts["mtime"].timestamp() * 1e6) * 1000)
            for name, facts in found.items()
            # The console and gcsfuse mark a folder with an object whose name ends in a slash.
            if name.startswith(below) and not name.endswith("/")
        }


@contextlib.contextmanager
def _request(subject: object) -> Iterator[None]:
    """Gives a failure an errno, by which callers tell the system's faults from a file's."""
    try:
        yield
    except FileNotFoundError:
        raise
    except Exception as error:  # gcsfs and google-auth have many of their own.
        raise OSError(errno.EIO, f"{subject}: {type(error).__name__}: {error}") from error


def bucket_path(url: str) -> BucketPath:
    bucket, *names = url.removeprefix("gs://").split("/")
    if not bucket:
        raise InputError(f"{url} names no bucket. Write gs://BUCKET/FOLDER.")
    if "::" in url:  # fsspec would read only what comes before it.
        raise InputError(f"{url}: a name in a bucket cannot hold '::'. Rename it.")
    _require_bucket(bucket)
    return BucketPath("/".join([f"gs://{bucket}", *filter(None, names)]))


@functools.cache
def _require_bucket(name: str) -> None:
    """Without this, a lack of credentials would look like an empty folder."""
    try:
        with _request(name):
            fsspec.filesystem("gs").info(name)
    except OSError as error:
        cause = error.__cause__ or error
        raise InputError(
            f"The bucket gs://{name} cannot be opened ({type(cause).__name__}: {cause}). Check its "
            "name, and that this account may use it: 'gcloud auth application-default login' "
            "signs in."
        ) from error
