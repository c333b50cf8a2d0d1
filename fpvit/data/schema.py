"""The layout of a shard folder and of one record in it."""

import dataclasses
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


def features(settings: CanvasSettings) -> Any:
    import tensorflow_datasets as tfds  # Slow to import, and needed only for records.

    def tensor(dtype: type, *shape: int | None) -> Any:
        # Raw bytes decode five times as fast as PNG, and ArrayRecord compresses them as well.
        return tfds.features.Tensor(shape=shape, dtype=dtype, encoding="bytes")

    size, cells = settings.size_px, settings.size_px // FIELD_CELL_PX
    return tfds.features.FeaturesDict(
        {
            "image": tensor(np.uint8, size, size),
            "map": tensor(np.uint8, size, size, settings.map_channels),
            "mask": tensor(np.uint8, cells, cells),
            "ridge_field": tensor(np.uint8, cells, cells, 3),
            "pose": tensor(np.float32, 3),
            "minutiae": tensor(np.float32, None, 5),
            **{field.name: tfds.features.Text() for field in dataclasses.fields(Label)},
        }
    )


def to_record(canvas: Canvas, label: Label) -> dict[str, Any]:
    return {
        **parts_of(canvas),
        "pose": np.array(dataclasses.astuple(canvas.pose), np.float32),
        **dataclasses.asdict(label),
    }
