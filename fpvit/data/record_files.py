"""Reads records by position from the ArrayRecord files of a shard folder."""

import bisect
import contextlib
import functools
import itertools
import os
import resource
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from fpvit.canvas.settings import CanvasSettings
from fpvit.data import schema
from fpvit.errors import InputError
from fpvit.files.checksums import naming_damage
from fpvit.files.storage import is_remote, joined

_RECORDS_A_THREAD, _MOST_THREADS = 16, 512
_PAUSES_S = (1, 10, 60)  # A failed read from a bucket is tried again after each of these.
_THREADS = ThreadPoolExecutor(_MOST_THREADS)  # Many threads hide a bucket's delays.
_PROCESS = os.getpid()
# A file in a bucket takes three descriptors, and a process has other sets and other files open.
_DESCRIPTORS_A_FILE = 8


def for_array_record(folder: Path, name: str) -> str:
    """Returns a file's path as text for ArrayRecord, which reaches buckets with its own client."""
    return joined(folder.absolute(), name)


def _open(file: str) -> Any:
    from array_record.python.array_record_module import ArrayRecordReader

    reader = ArrayRecordReader(file, "readahead_buffer_size:0", file_reader_buffer_size=1 << 15)
    if not reader.ok():
        reader.close()  # Only this raises the error.
    return reader


def _descriptor_limit() -> int:
    """Raises the limit on open files as far as the system allows, and returns it."""
    with contextlib.suppress(ValueError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


class RecordFiles:
    """Holds the record files of one folder. A file is opened when a record in it is first read.

    ArrayRecord's own data source never closes a file, and a large set has more of them than some
    systems let a process open. An instance can be pickled for a worker process, which opens the
    files for itself.
    """

    def __init__(self, folder: Path, lengths: dict[str, int], settings: CanvasSettings) -> None:
        """Takes the number of records in each file as `lengths`, in the order of the records."""
        self._files = [for_array_record(folder, name) for name in lengths]
        self._starts = [0, *itertools.accumulate(lengths.values())]
        self.lengths, self._folder, self._settings = lengths, str(folder), settings

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_reader"}

    @functools.cached_property
    def _reader(self) -> Callable[[str], Any]:
        """Opens a file, and keeps open as many of the last ones as the system allows."""
        return functools.lru_cache(_descriptor_limit() // _DESCRIPTORS_A_FILE)(_open)

    def _record(self, position: int) -> bytes:
        if not 0 <= position < self._starts[-1]:
            raise IndexError(f"there is no record {position}")
        file = bisect.bisect_right(self._starts, position) - 1
        return self._reader(self._files[file]).read([position - self._starts[file]])[0]

    def read(
        self, positions: Iterable[int], parts: Sequence[str] | None, one_core: bool = False
    ) -> list[dict[str, Any]]:
        """Returns the records at `positions`, whole or with only the given `parts`.

        With `one_core`, local files are read on the calling thread.
        """
        wanted = [int(position) for position in positions]
        remote = is_remote(self._folder)
        step = 1 if remote else _RECORDS_A_THREAD
        shares = [wanted[start : start + step] for start in range(0, len(wanted), step)]
        # After a fork, ArrayRecord crashes on a new thread.
        threaded = os.getpid() == _PROCESS and (remote or not one_core)
        schema.example_class()

        def read_share(share: list[int]) -> list[dict[str, Any]]:
            # Each record is decoded at once, so its memory serves the next without page faults.
            with naming_damage(self._folder, "Prepare it anew."):
                return [schema.decode(self._record(at), self._settings, parts) for at in share]

        def read_all() -> list[dict[str, Any]]:
            done = (_THREADS.map if threaded else map)(read_share, shares)
            return [record for share in done for record in share]

        # The pauses are on the caller's thread, where Ctrl-C ends them.
        for pause_s in _PAUSES_S if remote else ():
            with contextlib.suppress(RuntimeError):
                return read_all()
            time.sleep(pause_s)
        try:
            return read_all()
        except RuntimeError as error:
            raise InputError(
                f"{self._folder} is damaged or out of reach ({error}). If that lasts, copy it "
                "again or prepare it anew."
            ) from error
