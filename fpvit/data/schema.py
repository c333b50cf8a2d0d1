"""Defines the layout of a shard folder and of one record in it."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fpvit.canvas.settings import FIELD_CELL_PX, CanvasSettings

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
        absent = dict.fromkeys(PICTURES, not self.pictures) | {PLACES: not self.places}
        return [name for name in _tensors(self.canvas) if not absent.get(name)]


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


def label_in(record: dict[str, Any]) -> Label:
    """Returns the label that a decoded record holds."""
    return Label(*(record[name].decode() for name in LABEL_PARTS))


def encode(arrays: Mapping[str, np.ndarray], label: Label, form: RecordForm) -> bytes:
    """Returns the record of one print, which is a `tf.train.Example` of one bytes value a feature.

    TFDS's encoder would cost each worker its import, and does not fix the order of the features.
    """
    tensors = _tensors(form.canvas)
    values = {name: np.asarray(arrays[name], tensors[name][0]).tobytes() for name in form.parts}
    values |= {name: getattr(label, name).encode() for name in LABEL_PARTS}
    entries = (
        _field(1, _field(1, name.encode()) + _field(2, _field(1, _field(1, value))))
        for name, value in values.items()
    )
    return _field(1, b"".join(entries))


def _field(number: int, content: bytes) -> bytes:
    """Encodes a length-delimited field of a protocol buffer."""
    head, length = [number << 3 | 2], len(content)
    while length > 127:
        head.append(length & 127 | 128)
        length >>= 7
    return bytes([*head, length]) + content
