"""Writes each logged step to metrics.jsonl and to TensorBoard."""

import contextlib
import json
import logging
import time
from collections.abc import Iterator
from pathlib import Path

from tensorboardX import SummaryWriter

from fpvit.files.storage import delivered, upload_folder, write_bytes

METRICS, BOARD = "metrics.jsonl", "tensorboard"
_UPLOAD_EVERY_S = 60

_log = logging.getLogger(__name__)


def read_metrics(workdir: Path) -> list[dict[str, float]]:
    """Returns one dict for each logged step, leaving out a last line that a kill cut short."""
    path = workdir / METRICS
    return (
        [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []
    )


class Logs:
    """Writes the logs of a run.

    Nothing in a bucket can be appended to, so the logs grow in a `local` folder and are uploaded.
    """

    def __init__(self, workdir: Path, local: Path, resumed_at: int | None) -> None:
        """Drops what was logged after the checkpoint, since those steps will be run again."""
        first_new = 0 if resumed_at is None else resumed_at + 1
        self.entries = [entry for entry in read_metrics(workdir) if entry["step"] < first_new]
        self._workdir, self._local, self._published = workdir, local, time.monotonic()
        write_bytes(local / METRICS, "".join(json.dumps(e) + "\n" for e in self.entries).encode())
        # The path is absolute, because tensorboardX takes a leading "s3:" or "gs:" for a bucket.
        self._board = SummaryWriter(str(local.absolute() / BOARD), purge_step=first_new)

    def write(self, step: int, values: dict[str, float]) -> None:
        """Logs the figures of one step."""
        self.entries.append({"step": step, **values})
        with (self._local / METRICS).open("a") as lines:
            print(json.dumps(self.entries[-1]), file=lines)
        for name, value in values.items():
            self._board.add_scalar(name, value, step)
        self._board.flush()
        if time.monotonic() - self._published > _UPLOAD_EVERY_S:
            self.publish()

    def publish(self) -> None:
        """Uploads the logs if the workdir is in a bucket."""
        if self._local != self._workdir:
            try:
                upload_folder(self._local, self._workdir)
            except Exception as error:  # gcsfs raises many kinds, and none should end a run.
                _log.warning("The logs could not be uploaded, and will be later (%s).", error)
        self._published = time.monotonic()

    def close(self) -> None:
        """Closes TensorBoard's writer."""
        self._board.close()


@contextlib.contextmanager
def open_logs(workdir: Path, resumed_at: int | None) -> Iterator[Logs]:
    """Opens the logs of a run for writing, and uploads them a last time after the block."""
    with delivered(workdir) as local, contextlib.closing(Logs(workdir, local, resumed_at)) as logs:
        yield logs
