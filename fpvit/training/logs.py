"""Writes each logged step to metrics.jsonl and to TensorBoard."""

import json
from pathlib import Path

from tensorboardX import SummaryWriter

from fpvit.storage import write_bytes

METRICS = "metrics.jsonl"


def read_metrics(workdir: Path) -> list[dict[str, float]]:
    """One dict for each logged step, without a last line that a kill cut short."""
    path = workdir / METRICS
    return (
        [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []
    )


class Logs:
    def __init__(self, workdir: Path, resumed_at: int | None) -> None:
        """Drops what was logged after the checkpoint, since those steps will be run again."""
        first_new = 0 if resumed_at is None else resumed_at + 1
        kept = [entry for entry in read_metrics(workdir) if entry["step"] < first_new]
        write_bytes(workdir / METRICS, "".join(json.dumps(e) + "\n" for e in kept).encode())
        self._lines = (workdir / METRICS).open("a")
        # An absolute path, because tensorboardX takes "s3:" or "gs:" at the start for a bucket.
        self._board = SummaryWriter(str(workdir.absolute() / "tensorboard"), purge_step=first_new)

    def write(self, step: int, values: dict[str, float]) -> None:
        print(json.dumps({"step": step, **values}), file=self._lines, flush=True)
        for name, value in values.items():
            self._board.add_scalar(name, value, step)
        self._board.flush()

    def close(self) -> None:
        self._lines.close()
        self._board.close()
