"""Defines the layout of a shard folder and of its records, and reads those by position."""

import bisect
import contextlib
import dataclasses
import functools
import itertools
import os
import resource
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fpvit.base.checksums import naming_damage
from fpvit.base.errors import InputError
from fpvit.base.storage import is_remote, join_path
from fpvit.prints.canvas import FIELD_CELL_PX, Canvas, CanvasSettings

KIND, VERSION = "fpvit shards", 2
DOCUMENT = "fpvit.json"  # This file is written last, so a folder that has it is whole.
LABELS = "labels.jsonl"  # This file repeats the records' labels, which spares reading the images.
OWNERS = "owners.safetensors"  # This file holds the fingers and the subjects as numbers.
TFDS_INFO = "dataset_info.json"  # This file says how many records each shard holds.
TFDS_METADATA = (TFDS_INFO, "features.json")
DATASET, SPLIT = "fpvit", "train"
RECORD_FILES = f"{DATASET}-{SPLIT}.array_record"  # The name of each shard begins with this.
PICTURES = ("image", "map")
PLACES = "places"  # This part says where each minutia of a synthetic print lies on its finger.
SYNTHETIC = "synthetic"  # This is the layout of a set that came straight from the generator.

_RECORDS_A_THREAD, _MOST_THREADS = 16, 512
_PAUSES_S = (1, 10, 60)  # A failed read from a bucket is tried again after each of these.
_THREADS = ThreadPoolExecutor(_MOST_THREADS)  # Many threads hide a bucket's delays.
_PROCESS = os.getpid()
# A file in a bucket takes three descriptors, and a process has other sets and other files open.
_DESCRIPTORS_A_FILE = 8


@dataclass(frozen=True, slots=True)
class Label:
    """Says which print a record holds, and whose it is."""

    name: str
    finger: str
    subject: str  # This repeats `finger` if the owner is not known.
    sensor: str  # This is empty if the sensor is not known.


LABEL_PARTS = tuple(field.name for field in dataclasses.fields(Label))


@dataclass(frozen=True)
class RecordForm:
    """Says what each record of a set holds: canvases with these settings, and which parts."""

    canvas: CanvasSettings
    pictures: bool = True
    places: bool = False

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "RecordForm":
        """Reads the keys that `dataclasses.asdict` gives. Format version 1 has only the canvas."""
        flags = {key: values[key] for key in ("pictures", "places") if key in values}
        return cls(CanvasSettings.from_dict(values["canvas"]), **flags)

    @property
    def parts(self) -> list[str]:
        """The names of the arrays in a record."""
        stored = dict.fromkeys(PICTURES, self.pictures) | {PLACES: self.places}
        return [name for name in _tensors(self.canvas) if stored.get(name, True)]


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
        example_class()

        def read_share(share: list[int]) -> list[dict[str, Any]]:
            # Each record is decoded at once, so its memory serves the next without page faults.
            with naming_damage(self._folder, "Prepare it anew."):
                return [decode(self._record(at), self._settings, parts) for at in share]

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


@dataclass(frozen=True)
class MixtureFiles:
    """Reads records by their position in a mixture. It can be pickled for a worker process."""

    files: Sequence[RecordFiles]
    starts: np.ndarray

    def read(
        self, positions: Iterable[int], parts: Sequence[str] | None, one_core: bool = False
    ) -> list[dict[str, Any]]:
        """Does what `RecordFiles.read` does."""
        wanted = np.fromiter(positions, np.intp)
        owners = np.searchsorted(self.starts, wanted, side="right") - 1
        read = {
            i: iter(self.files[i].read(wanted[owners == i] - self.starts[i], parts, one_core))
            for i in np.unique(owners)
        }
        return [next(read[owner]) for owner in owners]


def encode(canvas: Canvas, label: Label, form: RecordForm) -> bytes:
    """Returns the record of one print, which is a `tf.train.Example` of one bytes value a feature.

    TFDS's encoder would cost each worker its import, and does not fix the order of the features.
    """
    tensors = _tensors(form.canvas)
    values = {name: np.asarray(canvas[name], tensors[name][0]).tobytes() for name in form.parts}
    values |= {name: getattr(label, name).encode() for name in LABEL_PARTS}
    entries = (
        _field(1, _field(1, name.encode()) + _field(2, _field(1, _field(1, value))))
        for name, value in values.items()
    )
    return _field(1, b"".join(entries))


def decode(
    record: bytes, settings: CanvasSettings, parts: Iterable[str] | None = None
) -> dict[str, Any]:
    """Decodes a stored record, or only the given `parts`, to the values that TFDS would give.

    TFDS's general decoder takes longer than reading the record does, and it holds the GIL. A record
    that has no places gives none, since real prints are mixed with synthetic ones.
    """
    stored = example_class().FromString(record).features.feature
    names = stored if parts is None else [n for n in parts if n != PLACES or n in stored]
    values = {name: stored[name].bytes_list.value[0] for name in names}
    for name, (dtype, shape) in _tensors(settings).items():
        if name in values:
            values[name] = np.frombuffer(values[name], dtype).reshape(shape)
    return values


def canvas_in(record: dict[str, Any]) -> Canvas:
    """Returns the canvas that a decoded record holds."""
    return Canvas(**{name: part for name, part in record.items() if name not in LABEL_PARTS})


def label_in(record: dict[str, Any]) -> Label:
    """Returns the label that a decoded record holds."""
    return Label(*(record[name].decode() for name in LABEL_PARTS))


def features(form: RecordForm) -> Any:
    """Returns the TFDS features of a record."""
    import tensorflow_datasets as tfds  # It is slow to import, and only records need it.

    # Raw bytes decode five times as fast as PNG, and ArrayRecord compresses them as well.
    tensors = {
        name: tfds.features.Tensor(
            shape=tuple(None if side < 0 else side for side in shape), dtype=dtype, encoding="bytes"
        )
        for name, (dtype, shape) in _tensors(form.canvas).items()
        if name in form.parts
    }
    texts = {name: tfds.features.Text() for name in LABEL_PARTS}
    return tfds.features.FeaturesDict(tensors | texts)


@functools.cache
def example_class() -> Any:
    """Imports the protocol buffer of a record.

    Call this before several threads decode. TFDS imports lazily under one lock for all its modules,
    so on Python 3.11 two threads that import it at once can wait for each other for ever.
    """
    from tensorflow_datasets.proto import tf_example_pb2

    return tf_example_pb2.Example


def for_array_record(folder: Path, name: str) -> str:
    """Returns a file's path as text for ArrayRecord, which reaches buckets with its own client."""
    return join_path(folder.absolute(), name)


def _tensors(settings: CanvasSettings) -> dict[str, tuple[type, tuple[int, ...]]]:
    size, cells = settings.size_px, settings.size_px // FIELD_CELL_PX
    return {
        "image": (np.uint8, (size, size)),
        "map": (np.uint8, (size, size, settings.map_channels)),
        "mask": (np.uint8, (cells, cells)),
        "ridge_field": (np.uint8, (cells, cells, 3)),
        "pose": (np.float32, (3,)),
        "minutiae": (np.float32, (-1, 5)),
        PLACES: (np.float32, (-1, 2)),
    }


def _field(number: int, content: bytes) -> bytes:
    """Encodes a length-delimited field of a protocol buffer."""
    head, length = [number << 3 | 2], len(content)
    while length > 127:
        head.append(length & 127 | 128)
        length >>= 7
    return bytes([*head, length]) + content


def _open(file: str) -> Any:
    from array_record.python.array_record_module import ArrayRecordReader

    reader = ArrayRecordReader(
        os.fsencode(file), "readahead_buffer_size:0", file_reader_buffer_size=1 << 15
    )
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
