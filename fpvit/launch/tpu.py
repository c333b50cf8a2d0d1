"""One TPU: looks at it, creates it, reaches its workers and deletes it."""

import json
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from fpvit.errors import InputError
from fpvit.launch import shell, worker
from fpvit.launch.gcloud import Gcloud, Phase, Request, State
from fpvit.launch.logs import Logs, Report

log = logging.getLogger(__name__)

POLL_S = 15.0
TRIES = 4  # Of a step that someone is likely to be watching.
PATIENT_TRIES = 120  # While waiting or following, which must outlast a network's bad half hour.


class Preempted(Exception):
    """Google says that it has taken the TPU back."""


class Refused(InputError):
    """A worker was reached, and what it ran failed."""


class Busy(InputError):
    """Another job has the TPU."""


class Tpu:
    def __init__(self, gcloud: Gcloud) -> None:
        self.gcloud, self.name = gcloud, gcloud.name
        self.seen: State | None = None

    def pause(self) -> None:
        time.sleep(POLL_S)

    def look(self, tries: int = TRIES) -> State:
        for attempt in range(tries):
            if attempt:
                self.pause()
            answers = [shell.capture(line, 120) for line in self.gcloud.listings()]
            if failed := [done for done in answers if done.returncode]:
                problem = shell.complaint(failed[0])
                log.warning("gcloud could not list the TPUs: %s", problem)
                continue
            try:
                self.seen = self.gcloud.state(*(json.loads(done.stdout) for done in answers))
                return self.seen
            except ValueError:
                problem = "Its answer was not JSON."
        raise InputError(
            f"gcloud could not list the TPUs. Check --zone, --project and your login.\n{problem}"
        )

    def create(self, request: Request) -> None:
        log.info("Requesting %s, a %s.", self.name, request.accelerator_type)
        self.seen = State(Phase.COMING, "requested", queued_resource=self.name)
        done = shell.capture(self.gcloud.create(request), 1800)
        # The request may have arrived although its answer did not.
        if done.returncode and self.look().phase is Phase.ABSENT:
            raise InputError(f"gcloud could not create {self.name}:\n{shell.complaint(done)}")

    def wait_until_ready(self) -> State:
        said = None
        while (state := self._usable(PATIENT_TRIES)).phase is not Phase.READY:
            if state.words != said:
                log.info("Waiting for %s: %s.", self.name, said := state.words)
            self.pause()
        return state

    def delete(self) -> None:
        failures = 0
        while (state := self.look(PATIENT_TRIES)).phase is not Phase.ABSENT:
            if state.changing:
                log.info("%s cannot be deleted yet: %s.", self.name, state.words)
            else:
                log.info("Deleting %s.", self.name)
                done = shell.capture(self.gcloud.delete(state.queued_resource), 1800)
                if not done.returncode:
                    self.seen = State(Phase.ABSENT)
                    break
                if (failures := failures + 1) == TRIES:
                    raise InputError(f"{self.name} was not deleted:\n{shell.complaint(done)}")
            self.pause()
        log.info("%s is gone, and no longer billed.", self.name)

    def reach(
        self,
        command: Sequence[str],
        *,
        timeout_s: float = 600,
        tries: int = TRIES,
        folder: Path | None = None,
        complete: Callable[[str], bool] = lambda _: True,
    ) -> None:
        """Runs an ssh or scp until it works. Only Google's word counts as a preemption."""
        for attempt in range(tries):
            if attempt:
                self.pause()
            done = shell.capture(command, timeout_s, folder)
            if complete(done.stdout) and not done.returncode:
                return
            if done.returncode == worker.BUSY:
                raise Busy(f"Another job has just started on {self.name}. See it: --follow")
            self._usable(tries)
            if done.returncode == worker.FAILED:
                raise Refused(shell.complaint(done))
            log.warning("Not every worker of %s answered.", self.name)
        raise InputError(
            f"The workers of {self.name} cannot be reached. The same command tries again.\n"
            + shell.complaint(done)
        )

    def reports(self, job: str = "", logs: Logs | None = None, tries: int = TRIES) -> list[Report]:
        """One from each worker: on the latest job, or on `job`, whose new log lines are shown."""
        reader, workers = logs or Logs(), self.seen.workers if self.seen else 0
        reports: list[Report] = []

        def complete(output: str) -> bool:
            reports[:] = reader.read(output)
            return len(reports) >= max(workers, 1)

        command = self.gcloud.ask("report", *([job, *reader.places()] if job else []))
        self.reach(command, timeout_s=180, tries=tries, complete=complete)
        return reports

    def bill(self) -> str | None:
        """What is left, by the last look: there may be no time or network for another."""
        state = self.seen
        if state is None or state.phase is Phase.ABSENT:
            return None
        fact = {
            Phase.READY: "is still running, and is billed until it is deleted",
            Phase.COMING: f"still exists ({state.words}), and is billed from when it is granted",
        }.get(state.phase, f"cannot be used ({state.words}), but keeps its name and quota")
        line = shell.join(self.gcloud.delete(state.queued_resource))
        return f"The TPU {self.name} {fact}. To delete it:\n  {line}"

    def _usable(self, tries: int) -> State:
        state = self.look(tries)
        if state.phase is Phase.PREEMPTED:
            raise Preempted
        if state.phase is Phase.ABSENT:
            raise InputError(
                f"There is no TPU {self.name} in this zone and project. --create requests one."
            )
        if state.phase is Phase.UNUSABLE:
            raise InputError(
                f"{self.name} cannot be used ({state.words}). Delete it, then create it again."
            )
        return state
