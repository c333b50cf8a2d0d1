"""Decodes prints in worker processes, which hand the arrays over in shared memory.

The workers are plain child processes, for three reasons. Grain's workers import JAX, need a
`__main__` guard in the user's script and fill /dev/shm, which has 64 MB in a container. loky's
send every array through a pipe. And a fork is not safe once JAX has started its threads.

A worker imports this module, so the module must not import JAX or TensorFlow.
"""

import contextlib
import math
import mmap
import os
import queue
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe

import numpy as np

from fpvit.base.errors import InputError
from fpvit.base.workers import WORKER_ENVIRONMENT, end_with
from fpvit.data.records import MixtureFiles, RecordFiles, canvas_in
from fpvit.prints.canvas import Canvas, stack

# A function of this type takes positions in the shards, and returns one row for each.
Read = Callable[[np.ndarray], Canvas]

_FEWEST_ROWS, _MOST_ROWS = 16, 128  # A worker is asked for this many rows at a time.
_ALIGNMENT = 64
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[4:]; from fpvit.data.readers import serve; "
    "serve(*map(int, sys.argv[1:4]))"
)


@dataclass(frozen=True)
class Decoder:
    """Reads records and stacks the given `parts`, with `slots` places for minutiae."""

    files: RecordFiles | MixtureFiles
    parts: Sequence[str]
    slots: int

    def __call__(self, positions: np.ndarray, one_core: bool = False) -> Canvas:
        # `stack` finds the middle of the canvas from the mask.
        records = self.files.read(positions, [*self.parts, "mask"], one_core)
        return stack(list(map(canvas_in, records)), self.parts, self.slots)


def empty_rows(like: Canvas, rows: int) -> Canvas:
    """Returns unfilled arrays like those of `like`, but with the given number of `rows`."""
    return like.apply(lambda part: _aligned((rows, *part.shape[1:]), part.dtype))


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Returns an unfilled, aligned array, which JAX can hand to a CPU device without a copy."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


@contextlib.contextmanager
def in_workers(decoder: Decoder, like: Canvas, count: int) -> Iterator[Read]:
    """Starts `count` workers, and yields a function that does what `decoder` does with their help.

    `like` is any result of `decoder`. Several threads may call the function at once.
    """
    row = np.dtype([(name, one.dtype, one.shape[1:]) for name, one in like.items()])
    idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()

    def fill(arrays: Canvas, positions: np.ndarray, rows: slice) -> None:
        worker = idle.get()
        try:
            decoded = worker.read(positions[rows])
            for name, array in arrays.items():
                array[rows] = decoded[name]
        finally:
            idle.put(worker)

    def read(positions: np.ndarray) -> Canvas:
        arrays = empty_rows(like, len(positions))
        # Several batches are read at once, so one batch need not keep every worker busy.
        size = min(max(4 * len(positions) // count, _FEWEST_ROWS), _MOST_ROWS)
        pieces = [slice(start, start + size) for start in range(0, len(positions), size)]
        list(threads.map(lambda rows: fill(arrays, positions, rows), pieces))
        return arrays

    # The workers end first, which frees any thread that waits for one.
    with ThreadPoolExecutor(count) as threads, contextlib.ExitStack() as workers:
        for _ in range(count):
            idle.put(workers.enter_context(contextlib.closing(_Worker(decoder, row))))
        yield read


class _Worker:
    """This is the parent's handle on one worker process."""

    def __init__(self, decoder: Decoder, row: np.dtype) -> None:
        self._pipe, theirs = Pipe()
        self._greeting: tuple[Decoder, np.dtype] | None = decoder, row
        with theirs, open(_anonymous_file(), "r+b") as memory:
            memory.truncate(_MOST_ROWS * row.itemsize)
            self._rows = np.frombuffer(mmap.mmap(memory.fileno(), 0), row)
            handed = theirs.fileno(), memory.fileno()
            line = [sys.executable, "-c", _PROGRAM, *map(str, [*handed, os.getpid(), *sys.path])]
            # A scheduler's SIGTERM and Ctrl-C reach the whole process group, and the run needs its
            # workers until it has saved. A child inherits the blocked signals from its start.
            before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT})
            try:
                self._process = subprocess.Popen(
                    line,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=handed,
                    env=os.environ | WORKER_ENVIRONMENT,
                )
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def read(self, positions: np.ndarray) -> np.ndarray:
        """Returns the decoded rows, which stay valid until the next call."""
        try:
            if self._greeting:  # It is sent only now, so that all workers start at the same time.
                self._pipe.send(self._greeting)
                self._greeting = None
            self._pipe.send(positions.tolist())
            failure = self._pipe.recv()
        except (EOFError, OSError) as error:
            raise InputError(
                f"A process that reads the shards ended with status {self._process.wait()}. If the "
                "machine ran out of memory, lower --config.input.workers or give "
                "--config.input.cache=none. The same command goes on from the last checkpoint."
            ) from error
        if failure:
            raise failure
        return self._rows[: len(positions)]

    def close(self) -> None:
        """Kills the worker process, and waits for it to end."""
        self._process.kill()
        self._process.wait()


def _anonymous_file() -> int:
    """Opens a file without a name, which vanishes with its last user and is not in /dev/shm."""
    if sys.platform == "linux" and hasattr(os, "memfd_create"):  # Some builds of Python lack it.
        return os.memfd_create("fpvit")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def serve(pipe_fd: int, memory_fd: int, parent: int) -> None:
    """Runs in a worker process, and decodes what the parent asks for until the parent ends."""
    end_with(parent)  # A worker that waits for a bucket does not see the pipe close.
    with Connection(pipe_fd) as pipe, contextlib.suppress(EOFError, ConnectionError):
        decoder, row = pipe.recv()
        rows = np.frombuffer(mmap.mmap(memory_fd, 0), row)
        while True:
            positions = pipe.recv()
            try:
                for name, array in decoder(positions, one_core=True).items():
                    rows[name][: len(positions)] = array
            except Exception as error:  # The parent raises it.
                pipe.send(error)
            else:
                pipe.send(None)
