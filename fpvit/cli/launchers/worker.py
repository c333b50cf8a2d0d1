"""Runs on each TPU worker: starts a job that outlives ssh, reports on it and stops it.

This file is copied there before anything is installed, so it uses only Python 3.8's own library.
gcloud repeats a command whose connection broke, so each action must be safe to repeat.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
import zlib
from pathlib import Path
from typing import IO, Any

MARK = "fpvit-worker "
FAILED, BUSY = 90, 91  # Neither gcloud nor ssh exits with these statuses.
LOST = 143  # This is reported for a job that left no status, as after a reboot.
STREAMS = ("stdout", "stderr")
HOME = Path(".fpvit")  # ssh starts in the home folder.
_PIECE, _PIECES = 2000, 100
_SAVING_S = 180


def prepare(line: str) -> int:
    """Runs a shell line, unless a job is using the worker."""
    with _lock("turn"):
        if _busy():
            return BUSY
        return FAILED if subprocess.call(["bash", "-c", line], stdout=sys.stderr) else 0


def start(job: str, *command: str) -> int:
    """Starts the job in a session of its own, unless it was started before or another runs."""
    with _lock("turn"):
        if (HOME / job).exists():
            return 0
        if _busy():
            return BUSY
        (HOME / job).mkdir()
        with _lock("job") as held, _log(job, "stdout") as out, _log(job, "stderr") as err:
            _write(HOME / job / "command", json.dumps(shlex.join(command)))
            _write(HOME / "latest", job)
            subprocess.Popen(
                [sys.executable, __file__, "supervise", job, str(held.fileno()), *command],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                pass_fds=[held.fileno()],
                start_new_session=True,
            )
    return 0


def supervise(job: str, lock: str, *command: str) -> int:
    """Runs the job and records its exit status.

    The job inherits the lock, so the worker stays busy even if this process is killed.
    """
    signal.signal(signal.SIGTERM, lambda *_: None)  # A shutdown signals the job itself.
    status = 127
    try:
        child = subprocess.Popen(
            command,
            env=dict(os.environ, PYTHONUNBUFFERED="1"),
            pass_fds=[int(lock)],
            start_new_session=True,
        )
        _write(HOME / job / "pid", str(child.pid))
        status = child.wait()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)  # This ends any process that it left behind.
    finally:
        _write(HOME / job / "status", str(status if status >= 0 else 128 - status))
    return 0


def stop(job: str, reason: str = "stopped") -> int:
    """Sends the job SIGTERM, and kills it if it has not ended in time.

    Reports call the job stopped, so that no launch restarts it, unless another `reason` is given.
    """
    with _lock("turn"):
        if _read(HOME / "latest") != job:
            return 0
        _write(HOME / job / reason, "yes")
        deadline, asked = time.monotonic() + _SAVING_S, False
        while _busy():
            pid = int(_read(HOME / job / "pid") or 0)
            with contextlib.suppress(ProcessLookupError):
                if pid and not asked:
                    asked = True
                    os.kill(pid, signal.SIGTERM)
                elif pid and time.monotonic() > deadline:
                    os.killpg(pid, signal.SIGKILL)
            time.sleep(0.05)
    return 0


def report(job: str = "", *read_to: str) -> int:
    """Prints the state of the latest job, or the state and the new log text of `job`.

    Each of `read_to` has the form WORKER.STREAM=BYTE, and says how far a log has been read. All
    workers print to one stream at once, so each line is short and can be read alone.
    """
    worker = f"{zlib.crc32(f'{socket.gethostname()}{Path.cwd()}'.encode()):08x}"
    busy, latest = _busy(), _read(HOME / "latest")
    offsets = dict(one.split("=") for one in read_to)
    sizes = {}
    for stream in STREAMS if job and (HOME / job).exists() else ():
        key = f"{worker}.{stream}"
        with (HOME / job / stream).open("rb") as log:
            sizes[key] = log.seek(0, os.SEEK_END)
            for at in range(int(offsets.get(key, 0)), sizes[key], _PIECE)[:_PIECES]:
                log.seek(at)
                text = log.read(min(_PIECE, sizes[key] - at)).decode("latin-1")
                _say(log=key, host=socket.gethostname(), at=at, text=text)
    job = job or latest
    running = busy and job == latest
    _say(
        worker=worker,
        job=job,
        command=json.loads(_read(HOME / job / "command") or '""'),
        status=None if running else int(_read(HOME / job / "status") or LOST),
        stopped=(HOME / job / "stopped").exists(),
        busy=busy,
        sizes=sizes,
    )
    return 0


def _say(**facts: Any) -> None:
    print(MARK + json.dumps(facts), flush=True)


def _lock(name: str) -> IO[str]:
    file = (HOME / f"{name}.lock").open("w")
    fcntl.flock(file, fcntl.LOCK_EX)
    return file


def _busy() -> bool:
    with (HOME / "job.lock").open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _log(job: str, stream: str) -> IO[bytes]:
    return (HOME / job / stream).open("ab")


def _read(path: Path) -> str:
    return path.read_text() if path.exists() else ""


def _write(path: Path, text: str) -> None:
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


if __name__ == "__main__":
    HOME.mkdir(exist_ok=True)
    actions: dict[str, Any] = {f.__name__: f for f in (prepare, start, supervise, stop, report)}
    sys.exit(actions[sys.argv[1]](*sys.argv[2:]))
