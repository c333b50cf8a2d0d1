"""Finds the size and date of each listed file, by which a rerun sees what has changed."""

import os
import posixpath
from collections.abc import Iterable

from fpvit.data_prep.listing import Listing
from fpvit.files.storage import Stamp, any_path, is_remote, objects_below


class Stamps:
    """Gives the stamps of a listing's files. A bucket is listed, never asked about one object."""

    def __init__(self, listing: Listing) -> None:
        self._listed = listing.stamps
        self._list(entry.source.path for entry in listing.entries)
        self._list(entry.source.minutiae_path or "" for entry in listing.entries)

    def of(self, path: str | None) -> Stamp | None:
        """Returns the size and date of a file, or None if it is not there."""
        if path is None:
            return None
        if is_remote(path):
            return self._listed.get(path)
        if not os.path.isfile(path):
            return None
        status = os.stat(path)
        return status.st_size, status.st_mtime_ns

    def _list(self, paths: Iterable[str]) -> None:
        """Lists, in each bucket, the folder that holds all the `paths` that are not known yet."""
        folders: dict[str, set[str]] = {}
        for path in paths:
            if path not in self._listed and is_remote(path):
                bucket, _, name = path.removeprefix("gs://").partition("/")
                folders.setdefault(bucket, set()).add(posixpath.dirname(name))
        for bucket, names in folders.items():
            top = any_path(f"gs://{bucket}/{posixpath.commonpath(list(names))}")
            self._listed.update(objects_below(top))
