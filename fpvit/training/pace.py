"""How fast training goes, and where its time is spent."""

import contextlib
import time
from collections.abc import Generator, Iterator
from pathlib import Path

import jax

from fpvit.canvas.arrays import Arrays
from fpvit.storage import delivered

_UNPROFILED, _PROFILED = 2, 5  # Steps. The first compiles.


class Pace:
    def __init__(self, batch_size: int, step_flops: float, peak_flops: float) -> None:
        self._batch_size, self._least_step_s = batch_size, step_flops / peak_flops
        self.restart()

    def restart(self) -> None:
        self._since, self.waited_s = time.perf_counter(), 0.0

    def timed(self, batches: Iterator[Arrays]) -> Iterator[Arrays]:
        asked = time.perf_counter()
        for batch in batches:
            self.waited_s += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def figures(self, steps: int, waited_s: float) -> dict[str, float]:
        """Since the restart. `waited_s` is that of the slowest host."""
        spent_s = time.perf_counter() - self._since
        return {
            "images_per_second": steps * self._batch_size / spent_s,
            "peak_flops_share": steps * self._least_step_s / spent_s,
            "input_wait_share": min(1.0, waited_s / spent_s),
        }


def profiled(batches: Iterator[Arrays], folder: Path) -> Generator[Arrays]:
    """Records a few early steps in `folder`, for TensorBoard's profiler and for Perfetto."""
    with contextlib.ExitStack() as recording:
        for done, batch in enumerate(batches):
            if done == _UNPROFILED:
                local = recording.enter_context(delivered(folder))
                recording.enter_context(jax.profiler.trace(local))
            elif done == _UNPROFILED + _PROFILED:
                recording.close()
            with jax.profiler.StepTraceAnnotation("train", step_num=done):
                yield batch
