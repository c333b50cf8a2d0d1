"""Paths on Cloud Storage, through gcsfs."""

import functools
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
            self.fs.rm_file(self.path)  # Plain `rm` takes a name for a pattern.
        except FileNotFoundError:
            if not missing_ok:
                raise


def bucket_path(url: str) -> BucketPath:
    bucket, *names = url.removeprefix("gs://").split("/")
    if not bucket:
        raise InputError(f"{url} names no bucket. Write gs://BUCKET/FOLDER.")
    _require_bucket(bucket)
    return BucketPath("/".join([f"gs://{bucket}", *filter(None, names)]))


@functools.cache
def _require_bucket(name: str) -> None:
    """Without this, a lack of credentials would look like an empty folder."""
    try:
        fsspec.filesystem("gs").info(name)
    except Exception as error:  # gcsfs and google-auth have many of their own.
        raise InputError(
            f"The bucket gs://{name} cannot be opened ({type(error).__name__}: {error}). Check its "
            "name, and that this account may use it: 'gcloud auth application-default login' "
            "signs in."
        ) from error
