"""The layout of a shard folder and of one record in it."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fpvit.canvas.arrays import parts_of
from fpvit.canvas.drawing import Canvas
from fpvit.canvas.settings import FIELD_CELL_PX, CanvasSettings

KIND, VERSION = "fpvit shards", 1
DOCUMENT = "fpvit.json"  # Written last: a folder that has it is whole.
LABELS = "labels.jsonl"  # The labels of all records in order, so that nobody reads images for them.
TFDS_METADATA = ("dataset_info.json", "features.json")
DATASET, SPLIT = "fpvit", "train"


@dataclass(frozen=True, slots=True)
class Label:
    name: str
    finger: str
    subject: str  # The finger, where its owner is not known.
    sensor: str  # Empty where it is not known.


def _tensors(settings: CanvasSettings) -> dict[str, tuple[type, tuple[int, ...]]]:
    size, cells = settings.size_px, settings.size_px // FIELD_CELL_PX
    return {
        "image": (np.uint8, (size, size)),
        "map": (np.uint8, (size, size, settings.map_channels)),
        "mask": (np.uint8, (cells, cells)),
        "ridge_field": (np.uint8, (cells, cells, 3)),
        "pose": (np.float32, (3,)),
        "minutiae": (np.float32, (-1, 5)),
    }


def features(settings: CanvasSettings) -> Any:
    import tensorflow_datasets as tfds  # Slow to import, and needed only for records.

    # Raw bytes decode five times as fast as PNG, and ArrayRecord compresses them as well.
    tensors = {
        name: tfds.features.Tensor(
            shape=tuple(None if side < 0 else side for side in shape), dtype=dtype, encoding="bytes"
        )
        for name, (dtype, shape) in _tensors(settings).items()
    }
    texts = {field.name: tfds.features.Text() for field in dataclasses.fields(Label)}
    return tfds.features.FeaturesDict(tensors | texts)


def decode(
    record: bytes, settings: CanvasSettings, parts: Iterable[str] | None = None
) -> dict[str, Any]:
    """As TFDS would. Its general decoder takes longer than reading, and holds the GIL."""
    from tensorflow_datasets.proto import tf_example_pb2

    stored = tf_example_pb2.Example.FromString(record).features.feature
    names = stored if parts is None else parts
    values = {name: stored[name].bytes_list.value[0] for name in names}
    for name, (dtype, shape) in _tensors(settings).items():
        if name in values:
            values[name] = np.frombuffer(values[name], dtype).reshape(shape)
    return values


def to_record(canvas: Canvas, label: Label) -> dict[str, Any]:
    return {
        **parts_of(canvas),
        "pose": np.array(dataclasses.astuple(canvas.pose), np.float32),
        **dataclasses.asdict(label),
    }
