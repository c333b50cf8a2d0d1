"""Cloud Storage in a local folder, with only what an object store can do.

With this folder on its path, a Python process gets it from fsspec for gs://, in place of gcsfs.
"""

import collections
import contextlib
import datetime
import io
import os
import tempfile
from pathlib import Path

from fsspec import AbstractFileSystem

# What this process has asked for: "info", "list", "read" and "write".
REQUESTS = collections.Counter()


def on_disk(url):
    return Path(os.environ["FAKE_BUCKETS"], FakeBuckets._strip_protocol(str(url)))


class _Upload(io.BytesIO):
    """An object appears when it is closed, and whole."""

    def __init__(self, target):
        super().__init__()
        self._target = target

    def close(self):
        if not self.closed:
            handle, scratch = tempfile.mkstemp(dir=os.environ["FAKE_BUCKETS"])
            with open(handle, "wb") as file:
                file.write(self.getvalue())
            self._target.parent.mkdir(parents=True, exist_ok=True)
            os.replace(scratch, self._target)
        super().close()


class FakeBuckets(AbstractFileSystem):
    protocol = ("gs", "gcs")

    def info(self, path, **_):
        REQUESTS["info"] += 1
        return self._facts(path)

    def _facts(self, path):
        name, place = self._strip_protocol(path), on_disk(path)
        if place.is_file():
            status = place.stat()
            changed = datetime.datetime.fromtimestamp(status.st_mtime, datetime.UTC)
            return {"name": name, "type": "file", "size": status.st_size, "mtime": changed}
        # A folder exists only while an object has its prefix.
        if place.is_dir() and ("/" not in name or any(f.is_file() for f in place.rglob("*"))):
            return {"name": name, "type": "directory", "size": 0}
        raise FileNotFoundError(name)

    def ls(self, path, detail=False, **_):
        REQUESTS["list"] += 1
        entries = [self._facts(path)]
        if entries[0]["type"] == "directory":
            entries = self._existing(on_disk(path).iterdir())
        return entries if detail else [entry["name"] for entry in entries]

    def find(self, path, maxdepth=None, withdirs=False, detail=False, **_):
        """As gcsfs does it: one listing by prefix, whatever the folders."""
        if maxdepth or withdirs:
            return super().find(path, maxdepth, withdirs, detail)
        REQUESTS["list"] += 1
        files = filter(Path.is_file, [on_disk(path), *on_disk(path).rglob("*")])
        found = {entry["name"]: entry for entry in self._existing(files)}
        return found if detail else list(found)

    def _existing(self, places):
        entries = []
        for name in sorted(str(place.relative_to(on_disk(""))) for place in places):
            with contextlib.suppress(FileNotFoundError):
                entries.append(self._facts(name))
        return entries

    def _open(self, path, mode="rb", **_):
        assert mode in ("rb", "wb"), "an object cannot be appended to or changed"
        REQUESTS["read" if mode == "rb" else "write"] += 1
        self._facts(self._strip_protocol(path).partition("/")[0])
        if mode == "wb":
            return _Upload(on_disk(path))
        if self._facts(path)["type"] != "file":
            raise FileNotFoundError(path)
        return on_disk(path).open("rb")

    def cp_file(self, path1, path2, **_):
        self.pipe_file(path2, self.cat_file(path1))

    def _rm(self, path):
        if self.info(path)["type"] == "file":
            on_disk(path).unlink()

    def rm(self, path, recursive=False, **_):
        """As gcsfs does it: the path is a pattern, and folders vanish with their objects."""
        for place in map(on_disk, self.expand_path(path, recursive)):
            if place.is_file():
                place.unlink()

    def mkdir(self, path, **_):
        raise AssertionError("gcsfs's mkdir can create a bucket")
