"""Provides paths on Cloud Storage, which are UPaths that use gcsfs.

`BucketPath` overrides a method only where plain UPath falls short, and the method's docstring says
how. tests/base/test_plain_upath.py shows each of these cases.
"""

import contextlib
import errno
import functools
import glob
import io
from collections.abc import Iterator
from stat import S_IFDIR, S_IFMT, S_IFREG
from typing import Any

import fsspec
from upath.extensions import ProxyUPath

from fpvit.base.errors import InputError

# Other hosts and Orbax write behind gcsfs's back, so it must not answer from an old listing.
fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)


class BucketPath(ProxyUPath):
    """A bucket path has the methods of `pathlib.Path`, for an object or a folder in a bucket.

    The built-in `open` and the `os` module refuse it, so they never look on the local disk instead.
    """

    __slots__ = ()

    def mkdir(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing, since a bucket has no folders. UPath's could create a missing bucket."""

    def unlink(self, missing_ok: bool = False) -> None:
        """Removes this object. UPath's would take a name such as "run [1]" for a pattern."""
        try:
            self.fs.rm_file(self.path)
        except FileNotFoundError:
            if not missing_ok:
                raise

    def remove_all(self) -> None:
        """Removes this folder with all that it holds. It need not exist.

        gcsfs deletes a hundred objects in one request, and the folders of a hierarchical bucket.
        But it takes "run [1]" for a pattern, and would delete a whole bucket that it is given.
        """
        if glob.has_magic(self.path) or "/" not in self.path.strip("/"):
            for url in self.objects():
                BucketPath(url).unlink(missing_ok=True)
        elif self.is_dir():
            with contextlib.suppress(FileNotFoundError), _request(self):
                self.fs.rm(self.path, recursive=True)

    def replace(self, target: Any) -> Any:
        """Moves this object within Cloud Storage. A kill can leave it under both names.

        UPath has no `replace`, and its `rename` takes a name for a pattern.
        """
        with _request(self):
            self.fs.cp_file(self.path, target.path)
            self.unlink()
        return target

    def stat(self, *, follow_symlinks: bool = True) -> Any:
        """Returns the object's status. UPath's would let the client's own errors through."""
        with _request(self):
            return super().stat()

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        """Tells whether anything is here. UPath's would answer no when a request fails."""
        return bool(self._kind())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        """Tells whether this is an object. UPath's would answer no when a request fails."""
        return self._kind() == S_IFREG

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        """Tells whether this is a folder. UPath's would answer no when a request fails."""
        return self._kind() == S_IFDIR

    def _kind(self) -> int:
        """Returns the type bits of the path's mode, or 0 if nothing is there."""
        try:
            return S_IFMT(self.stat().st_mode)
        except FileNotFoundError:
            return 0

    def iterdir(self) -> Iterator[Any]:
        """Lists a folder. UPath's would let the client's own errors through."""
        with _request(self):
            return iter(list(super().iterdir()))

    def read_bytes(self) -> bytes:
        """Fetches the whole object. UPath's would let the client's own errors through."""
        with _request(self):
            return self.fs.cat_file(self.path)

    def open(self, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        """Opens the object. Text is fetched whole, so that no request fails inside a parser.

        UPath's reads on demand, and would let the client's own errors through.
        """
        if mode == "r":
            return io.TextIOWrapper(io.BytesIO(self.read_bytes()), *args[1:], **kwargs)
        return super().open(mode, *args, **kwargs)

    def objects(self) -> dict[str, tuple[int, int]]:
        """Maps the URL of every object below this folder to its size and time in nanoseconds.

        One bulk listing gives all of that. UPath's `rglob` and `stat` take a request for each
        object.
        """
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
    """Turns any failure of a request, except a missing file, into an `OSError` with an errno.

    Callers use the errno to tell a fault of the system, which may pass, from a damaged file.
    """
    try:
        yield
    except FileNotFoundError:
        raise
    except Exception as error:  # gcsfs and google-auth have many of their own.
        raise OSError(errno.EIO, f"{subject}: {type(error).__name__}: {error}") from error


def bucket_path(url: str) -> BucketPath:
    """Returns the path for a gs:// URL, after checking that its bucket can be opened."""
    bucket, *names = url.removeprefix("gs://").split("/")
    if not bucket:
        raise InputError(f"{url} names no bucket. Write gs://BUCKET/FOLDER.")
    if "::" in url:  # UPath would read the object that is named by what comes before it.
        raise InputError(f"{url}: a name in a bucket cannot hold '::'. Rename it.")
    _require_bucket(bucket)
    return BucketPath("/".join([f"gs://{bucket}", *filter(None, names)]))


@functools.cache
def _require_bucket(name: str) -> None:
    """Refuses a bucket that cannot be opened.

    With UPath alone, a wrong name or a lack of credentials would look like an empty folder.
    """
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
