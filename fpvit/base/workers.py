"""Maps a function over items in worker processes or threads, in order and in bounded memory."""

import collections
import contextlib
import functools
import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from fpvit.base.errors import InputError

Item = TypeVar("Item")
Result = TypeVar("Result")

_QUEUED_PER_WORKER, _CHUNK_ITEMS = 4, 4
_WATCH_EVERY_S = 0.25
_IDLE_S = 60  # A worker waits this long for the next call, which then need not start one.
_PAUSE_S = 1.0  # After a longer pause between items, a worker may have idled out.
# A worker takes about as long to start as this many prints take to process.
_ITEMS_PER_WORKER = 12
WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # glibc otherwise returns every freed image to the kernel and faults it in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    # loky restarts a worker that has grown by this much, and warns of a leak. Its own limit of
    # 300 MB is less than the libraries and the freed memory that a sound worker holds.
    "LOKY_MAX_MEMORY_LEAK_SIZE": str(2 << 30),
}
_SETTING_BLAS = threading.Lock()
_BLAS_LIMITS: list[Any] = []  # This holds the limit once for each caller that needs it.


def ordered_map(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    workers: int,
    on_crash: Callable[[Item], Result] | None = None,
    long_items: bool = False,
) -> Generator[Result, None, None]:
    """Yields `function(item)` in order, never far ahead of the consumer.

    Image decoders are C code, so an item can kill its worker. The result for such an item is
    `on_crash(item)`. If `workers` is 1, this process does the work itself. With `long_items`,
    a crash gives every unfinished item to `on_crash`, and an error or a consumer that stops early
    kills the workers, which would otherwise run on.
    """
    if workers == 1:
        yield from map(function, items)
        return
    import loky

    def pool() -> loky.ProcessPoolExecutor:
        return loky.get_reusable_executor(
            workers,
            timeout=_IDLE_S,
            env=WORKER_ENVIRONMENT,
            initializer=end_with,
            initargs=(os.getpid(),),
        )

    submitted_at = -math.inf

    def submit(item: Item) -> Future[Result]:
        nonlocal submitted_at
        # loky replaces workers that idled out when it gets a call, but watches the new ones only
        # from the next call on. Without an empty call first, a crash could go unseen for `_IDLE_S`.
        if time.monotonic() - submitted_at > _PAUSE_S:
            pool().submit(int)
        submitted_at = time.monotonic()
        return pool().submit(function, item)

    waiting, most = iter(items), workers * (2 if long_items else _QUEUED_PER_WORKER)
    started: collections.deque[Item] = collections.deque()
    futures: collections.deque[Future[Result]] = collections.deque()
    while True:
        try:
            for item in itertools.islice(waiting, most - len(started)):
                started.append(item)
                futures.append(submit(item))
            if not started:
                return
            yield futures[0].result()
            started.popleft()
            futures.popleft()
        except loky.BrokenProcessPool:
            if on_crash is None:
                raise
            # A crash fails everything in flight. Running each item alone finds the culprit.
            for item, future in itertools.zip_longest(started, futures):
                try:
                    yield (future if long_items and future else submit(item)).result()
                except loky.BrokenProcessPool:
                    yield on_crash(item)
            started.clear()
            futures.clear()
        except BaseException:
            if long_items and not all(future.done() for future in futures):
                pool().shutdown(kill_workers=True)
            raise


def map_in_chunks(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    workers: int,
    on_crash: Callable[[Item], Result],
) -> Iterator[Result]:
    """Does what `ordered_map` does, for items that take only milliseconds.

    Each result wakes this process, which then pushes a worker's data out of a core's cache. So the
    items travel in chunks, and go alone only to find the one that killed a worker.
    """
    if workers == 1:
        return map(function, items)
    waiting = iter(items)
    # The first items go alone too, so that a short job keeps every worker busy.
    sizes = itertools.chain([1] * workers * _QUEUED_PER_WORKER, itertools.repeat(_CHUNK_ITEMS))
    chunks = itertools.takewhile(len, (list(itertools.islice(waiting, size)) for size in sizes))

    def alone(chunk: list[Item]) -> list[Result]:
        return list(ordered_map(function, chunk, workers, on_crash))

    each = functools.partial(_map_chunk, function)
    return itertools.chain.from_iterable(ordered_map(each, chunks, workers, alone))


def _map_chunk(function: Callable[[Item], Result], chunk: list[Item]) -> list[Result]:
    return list(map(function, chunk))


def on_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yields `function(item)` in order, with a thread for each core. It suits the C kernels."""
    waiting = iter(items)
    if len(first := list(itertools.islice(waiting, 2))) < 2:
        yield from map(function, first)
        return
    futures: collections.deque[Future[Result]] = collections.deque()
    with ThreadPoolExecutor(core_count()) as pool:
        for item in itertools.chain(first, waiting):
            futures.append(pool.submit(function, item))
            if len(futures) > 2 * core_count():
                yield futures.popleft().result()
        yield from (future.result() for future in futures)


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Keeps NumPy's products on this thread. On busy cores, its own threads stall small ones."""
    # The limit is the whole process's, so the first caller sets it and the last one lifts it.
    with _SETTING_BLAS:
        held = _BLAS_LIMITS[0] if _BLAS_LIMITS else _thread_pools().limit(limits=1, user_api="blas")
        _BLAS_LIMITS.append(held)
    try:
        yield
    finally:
        with _SETTING_BLAS:
            _BLAS_LIMITS.pop()
            if not _BLAS_LIMITS:
                held.restore_original_limits()


@functools.cache
def _thread_pools() -> Any:
    import threadpoolctl

    return threadpoolctl.ThreadpoolController()


@functools.cache
def core_count() -> int:
    """Returns the number of cores that this process may use, within any limit of its container."""
    import loky

    return loky.cpu_count()


def worker_count(requested: int | None, items: int) -> int:
    """Returns the number that the user asked for, or else as many as the job can keep busy."""
    if requested is None:
        return max(1, min(core_count(), items // _ITEMS_PER_WORKER))
    if requested < 1:
        raise InputError(f"--workers must be at least 1, not {requested}.")
    return max(1, min(requested, items))


def with_workers(items: Iterable[Item], requested: int | None) -> tuple[Iterator[Item], int]:
    """Returns the same items and their `worker_count`, for which it reads only the first few."""
    waiting = iter(items)
    enough = core_count() * _ITEMS_PER_WORKER if requested is None else max(requested, 0)
    first = list(itertools.islice(waiting, enough))
    return itertools.chain(first, waiting), worker_count(requested, len(first))


def end_with(parent: int) -> None:
    """Makes this worker end when its parent does, even if the parent is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_WATCH_EVERY_S)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


def on_daemon_thread(work: Callable[[], Result]) -> Result:
    """Waits for `work` on another thread, so that signal handlers can run meanwhile.

    Neither that thread nor any that it starts can keep the process from ending, as an executor's
    threads would.
    """
    done: Future[Result] = Future()

    def run() -> None:
        try:
            done.set_result(work())
        except BaseException as error:
            done.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return done.result()


def require_no_fork() -> None:
    """Notes that this process uses JAX, and refuses if the process that it was forked from did.

    A fork copies JAX's queues of work, but not the threads that serve them, so JAX would hang.
    """
    if _first_user() != os.getpid():
        raise InputError(
            "This process was forked after fpvit had loaded a model, and JAX cannot run in such a "
            "copy. Load the model after the fork, in each worker: leave out gunicorn's --preload, "
            "or start processes with multiprocessing's 'spawn' method."
        )


@functools.cache
def _first_user() -> int:
    return os.getpid()
