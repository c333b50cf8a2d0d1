"""Measures how fast training goes, and warns when it waits for its input."""

import contextlib
import logging
import time
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from fpvit.canvas.arrays import Arrays
from fpvit.data.route import Route
from fpvit.files.storage import delivered
from fpvit.parallel.machine import Share

_UNPROFILED, _PROFILED = 2, 5  # These count steps. The first step compiles, so it is left out.
_AVERAGED_OVER_S, _TOO_MUCH_WAITING, _FIRST_SILENCE_S = 20, 0.1, 600

_log = logging.getLogger(__name__)


class Pace:
    """Times the steps between two log entries, and how long they waited for their input."""

    def __init__(self, batch_size: int, step_flops: float, peak_flops: float) -> None:
        self._batch_size, self._least_step_s = batch_size, step_flops / peak_flops
        self._clock = ThreadPoolExecutor(1)
        self._finished: Future[float] | None = None
        self.restart()

    def restart(self) -> None:
        """Begins a new stretch of steps."""
        self._since, self.waited_s = time.perf_counter(), 0.0

    @property
    def spent_s(self) -> float:
        """Returns the time since the restart."""
        return time.perf_counter() - self._since

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves the time that the block takes out of the figures."""
        began = time.perf_counter()
        yield
        self._since += time.perf_counter() - began

    def note_step(self, result: Any) -> None:
        """Takes the result of the step that the devices have just been given."""

        def time_of_finishing() -> float:
            jax.block_until_ready(result)
            return time.perf_counter()

        self._finished = self._clock.submit(time_of_finishing)

    def timed(self, batches: Iterator[Arrays]) -> Iterator[Arrays]:
        """Yields the batches, and adds to `waited_s` the time that the devices waited for each."""
        asked = time.perf_counter()
        for batch in batches:
            # The host runs a step ahead, so its wait costs nothing while the devices are busy.
            if self._finished is None or self._finished.done():
                idle_since = max(asked, self._finished.result()) if self._finished else asked
                self.waited_s += time.perf_counter() - idle_since
            yield batch
            asked = time.perf_counter()

    def figures(self, steps: int, waited_s: float) -> dict[str, float]:
        """Returns the figures since the restart. `waited_s` is the wait of the slowest host."""
        spent_s = self.spent_s
        return {
            "images_per_second": steps * self._batch_size / spent_s,
            "peak_flops_share": steps * self._least_step_s / spent_s,
            "input_wait_share": min(1.0, waited_s / spent_s),
        }


class InputWarning:
    """Warns when a run waits for its input. After each warning it stays silent twice as long."""

    def __init__(self, remedy: str) -> None:
        self._remedy, self._started = remedy, False
        self._spent_s = self._waited_s = 0.0
        self._silent_for_s, self._next_silence_s = 0.0, _FIRST_SILENCE_S

    def note(self, spent_s: float, waited_s: float) -> None:
        """Takes the times of one stretch of steps."""
        if not self._started:  # The first stretch includes the start of the workers.
            self._started = True
            return
        self._spent_s, self._waited_s = self._spent_s + spent_s, self._waited_s + waited_s
        self._silent_for_s -= spent_s
        if self._spent_s < _AVERAGED_OVER_S:
            return
        share = min(1.0, self._waited_s / self._spent_s)
        if share > _TOO_MUCH_WAITING and self._silent_for_s <= 0:
            _log.warning(
                "Training waits for its input %.0f%% of the time. %s", 100 * share, self._remedy
            )
            self._silent_for_s, self._next_silence_s = (
                self._next_silence_s,
                2 * self._next_silence_s,
            )
        self._spent_s = self._waited_s = 0.0


def remedy_for_waiting(route: Route, share: Share, remote: bool, size_bytes: int) -> str:
    """Says what would make the input faster. `size_bytes` is the size of all decoded prints."""
    if remote:
        remedies = ["Copy the shards to a local disk with --stage FOLDER."]
    elif route.workers < share.cores - 1:
        more = min(share.cores - 1, max(4, 2 * route.workers))
        remedies = [f"Read in more processes with --config.input.workers={more}."]
    else:
        remedies = [f"Give each host more than its {share.cores} core(s), or a faster disk."]
    if route.in_memory:
        remedies.append("Reading ends once every print has been drawn, as they are kept in memory.")
    elif size_bytes < share.memory_bytes:
        remedies.append(
            f"Or keep the prints in memory with --config.input.cache=memory, which takes "
            f"{size_bytes / 1e9:,.1f} GB for each host."
        )
    return " ".join(remedies)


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
