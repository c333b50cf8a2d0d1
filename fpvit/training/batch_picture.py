"""Draws one training batch as the network sees it, after augmentation."""

import contextlib
import io
import logging
import math
from pathlib import Path

import jax
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import RecordWriter

from fpvit.base import hosts, storage
from fpvit.base.mesh import fetch, replicated
from fpvit.prints.canvas import FIELD_CELL_PX, Canvas
from fpvit.training.step import Trainer

# The picture has a folder of its own, so that whoever uploads the curves uploads no print.
FOLDER = "batch"
_MOST_PRINTS, _COLUMNS = 32, 8

_log = logging.getLogger(__name__)


def log_batch(trainer: Trainer, step: int, batch: Canvas, workdir: Path) -> None:
    """Writes the picture of a step's batch as a PNG and for TensorBoard. All hosts must call it."""
    seen = as_the_network_sees(trainer, step, batch)
    hosts.on_writer(
        lambda: _write(draw_batch(seen, trainer.canvas.size_px), step, workdir / FOLDER)
    )


def as_the_network_sees(trainer: Trainer, step: int, batch: Canvas) -> Canvas:
    """Returns the first prints of a step's batch, with only what the network reads of them."""

    def first_rows(batch: Canvas) -> Canvas:
        seen = trainer.augmented(step, batch)
        present = ["present"] if "minutiae" in trainer.reads else []
        return seen.only([*trainer.reads, *present, "finger"]).rows(slice(_MOST_PRINTS))

    return fetch(jax.jit(first_rows, out_shardings=replicated(trainer.mesh))(batch))


def draw_batch(batch: Canvas, size_px: int) -> Figure:
    """Draws a panel for each print, with all its parts on top of each other."""
    count = len(batch.finger)
    rows, columns = math.ceil(count / _COLUMNS), min(count, _COLUMNS)
    figure = Figure((2.2 * columns, 2.4 * rows), dpi=100, layout="constrained")
    for index in range(count):
        axes = figure.add_subplot(rows, columns, index + 1, xticks=[], yticks=[])
        _draw_print(axes, batch.rows(index), size_px)
        axes.set(xlim=(-0.5, size_px - 0.5), ylim=(size_px - 0.5, -0.5), aspect=1)
        finger = batch.finger[index]  # Augmentation gives a mirrored rival a negative number.
        axes.set_title(f"finger {finger}" if finger >= 0 else f"mirror of {~finger}", fontsize=9)
    return figure


def _draw_print(axes: Axes, canvas: Canvas, size_px: int) -> None:
    extent = (-0.5, size_px - 0.5, size_px - 0.5, -0.5)
    if canvas.image is not None:
        axes.imshow(canvas.image, cmap="gray", vmin=0, vmax=255)
    elif canvas.mask is not None:
        axes.imshow(canvas.mask, cmap="gray_r", vmin=0, vmax=8, extent=extent)
    if canvas.ridge_field is not None:
        stride = max(1, len(canvas.ridge_field) // 20)
        angle, clarity, _ = canvas.ridge_field[::stride, ::stride].transpose(2, 0, 1)
        y, x = (np.indices(angle.shape) * stride + 0.5) * FIELD_CELL_PX - 0.5
        half = 0.4j * stride * FIELD_CELL_PX * np.exp(1j * np.pi * (angle / 256))
        _draw_lines(axes, (x + 1j * y - half)[clarity > 0], 2 * half[clarity > 0], "#3a6ea5")
    if canvas.map is not None:  # Each channel has a hue of its own.
        channels = canvas.map.shape[-1]
        coloured = colormaps["hsv"](canvas.map.argmax(-1) / channels)
        coloured[..., 3] = np.clip(canvas.map.max(-1) / 255, 0, 1)
        axes.imshow(coloured)
    if canvas.minutiae is not None:
        x, y, angle_rad, _ = canvas.minutiae[canvas.present].T
        axes.plot(x, y, "o", color="#d62728", markersize=3, markerfacecolor="none")
        _draw_lines(axes, x + 1j * y, 0.05 * size_px * np.exp(1j * angle_rad), "#d62728")


def _draw_lines(axes: Axes, starts: np.ndarray, lengths: np.ndarray, colour: str) -> None:
    """Draws lines whose starts and lengths are complex numbers."""
    ends = np.stack([starts, starts + lengths], axis=1)
    lines = list(np.stack([ends.real, ends.imag], axis=-1))
    axes.add_collection(LineCollection(lines, colors=colour, linewidths=0.8))


def _write(figure: Figure, step: int, folder: Path) -> None:
    figure.savefig(png := io.BytesIO(), format="png", dpi=figure.dpi)
    storage.write_bytes(folder / "batch.png", png.getvalue())
    # SummaryWriter would make a file that anybody may read, and trackers upload what it is given.
    width, height = figure.canvas.get_width_height()
    image = Summary.Image(width=width, height=height, encoded_image_string=png.getvalue())
    event = Event(step=step + 1, summary=Summary(value=[Summary.Value(tag="batch", image=image)]))
    with (
        storage.atomic(folder / "events.out.tfevents.batch") as scratch,
        contextlib.closing(RecordWriter(str(scratch.absolute()))) as records,
    ):
        records.write(event.SerializeToString())
    _log.info("The batch of step %d is in %s.", step + 1, folder / "batch.png")
