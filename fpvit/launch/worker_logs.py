"""Reads the workers' reports, and prints each line of their logs once."""

import collections
import contextlib
import dataclasses
import json
import re
import sys

from fpvit.launch.worker import MARK


@dataclasses.dataclass(frozen=True)
class Report:
    """Holds what one worker says about a job."""

    worker: str
    job: str
    command: str
    status: int | None  # This is None while the job runs.
    stopped: bool  # The user asked for the job to end.
    busy: bool  # This job or another is running.
    sizes: dict[str, int]


class Logs:
    """Keeps track of how much of each worker's logs has been shown."""

    def __init__(self) -> None:
        self._offsets: dict[str, int] = collections.defaultdict(int)
        self._unfinished: dict[tuple[str, str], bytes] = {}

    def places(self) -> list[str]:
        """Returns how far each log has been read, in the form that the workers take."""
        return [f"{log}={offset}" for log, offset in self._offsets.items() if offset]

    def read(self, output: str) -> list[Report]:
        """Prints the new log lines in the workers' output, and returns their reports.

        A line that another worker's line cut into is dropped, and is asked for again next time.
        """
        reports = {}
        for line in output.splitlines():
            with contextlib.suppress(ValueError, TypeError):
                facts = json.loads(line.partition(MARK)[2])
                if "log" in facts:
                    self._add(**facts)
                else:
                    report = Report(**facts)
                    reports[report.worker] = report
        return list(reports.values())

    def caught_up(self, reports: list[Report]) -> bool:
        """Says whether all the log text that the reports mention has been read."""
        return all(self._offsets[log] >= size for r in reports for log, size in r.sizes.items())

    def flush(self) -> None:
        """Prints any last lines that had no line break."""
        while self._unfinished:
            (log, host), line = self._unfinished.popitem()
            if line:
                _show(log, host, line)

    def _add(self, log: str, host: str, at: int, text: str) -> None:
        if at != self._offsets[log]:
            return
        self._offsets[log] += len(text)
        data = self._unfinished.get((log, host), b"") + text.encode("latin-1")
        *lines, self._unfinished[log, host] = re.split(b"[\r\n]", data)  # A bar ends in \r.
        for line in lines:
            _show(log, host, line)


def _show(log: str, host: str, line: bytes) -> None:
    text = line.decode(errors="replace")
    if log.endswith("stdout"):
        print(text, flush=True)
    elif text:
        print(f"[{host}] {text}", file=sys.stderr, flush=True)
