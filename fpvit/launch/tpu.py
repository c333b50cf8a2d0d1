"""Looks at one TPU, creates it, reaches its workers and deletes it, all through gcloud."""

import contextlib
import json
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from fpvit.errors import InputError
from fpvit.launch import shell, worker
from fpvit.launch.gcloud import WORKER_FILE, Gcloud, Phase, Request, State
from fpvit.launch.worker_logs import Logs, Report

log = logging.getLogger(__name__)

POLL_S = 15.0
TRIES = 4  # A step that someone is probably watching is tried this often.
PATIENT_TRIES = 120  # Waiting and following must outlast half an hour without a network.


class Preempted(Exception):
    """This is raised when Google says that it has taken the TPU back."""


class Refused(InputError):
    """This is raised when a worker was reached, and the command that it ran failed."""


class Busy(InputError):
    """This is raised when another job is using the TPU."""


class Tpu:
    """Runs gcloud's commands for one TPU, and tries again when the network fails."""

    def __init__(self, gcloud: Gcloud) -> None:
        self.gcloud, self.name = gcloud, gcloud.name
        self.seen: State | None = None
        self._script_folder: Path | None = None  # The worker's script was copied from here.

    def pause(self) -> None:
        """Waits before the next look or try."""
        time.sleep(POLL_S)

    def look(self, tries: int = TRIES) -> State:
        """Asks Google for the TPU's state, and keeps it in `seen`."""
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
        """Requests the TPU, which is billed from when Google grants it."""
        log.info("Requesting %s, a %s.", self.name, request.accelerator_type)
        self.seen = State(Phase.COMING, "requested", queued_resource=self.name)
        refusal = None
        for command in self.gcloud.creations(request):
            done = shell.capture(command, 1800)
            # The request may have arrived although its answer did not.
            if not done.returncode or self.look().phase is not Phase.ABSENT:
                break
            refusal = shell.complaint(done)
            self.seen = State(Phase.COMING, "requested", queued_resource=self.name)
        else:
            self.seen = State(Phase.ABSENT)
            raise InputError(f"gcloud could not create {self.name}:\n{refusal}")
        if refusal:
            log.warning(
                "%s has no Autocheckpoint, so maintenance will end the job without a last save. "
                "The request for it, which needs 'gcloud components install alpha', gave: %s",
                *(self.name, refusal),
            )

    def offered_types(self) -> list[str] | None:
        """Asks Google which TPU types the zone has. Returns None if there is no answer."""
        done = shell.capture(self.gcloud.offers(), 120)
        with contextlib.suppress(ValueError):
            if not done.returncode:
                return [offer.get("type", "") for offer in json.loads(done.stdout)]
        log.warning("gcloud could not list the zone's TPU types: %s", shell.complaint(done))
        return None

    def copy(self, files: Sequence[str], folder: Path) -> None:
        """Copies files from `folder` to every worker. The worker's script must be among them."""
        self.reach(self.gcloud.copy(files), folder=folder)
        self._script_folder = folder

    def wait_until_ready(self, tries: int = PATIENT_TRIES) -> State:
        """Waits until the TPU can be used. Raises an error if it never will be."""
        said = None
        while (state := self._usable(tries)).phase is not Phase.READY:
            if state.words != said:
                log.info("Waiting for %s: %s.", self.name, said := state.words)
            self.pause()
        return state

    def delete(self) -> None:
        """Deletes the TPU and its queued resource, waiting until Google allows that."""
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
        """Runs an ssh or scp command until it works and `complete` accepts its output.

        A failure counts as a preemption only if Google's state of the TPU says so.
        """
        for attempt in range(tries):
            if attempt:
                self.pause()
            done = shell.capture(command, timeout_s, folder)
            if complete(done.stdout) and not done.returncode:
                return
            if done.returncode == worker.BUSY:
                raise Busy(f"Another job has just started on {self.name}. See it: --follow")
            self.wait_until_ready(tries)  # Maintenance may take longer than all the tries.
            if self._script_folder and f"{WORKER_FILE}': [Errno 2]" in done.stderr:
                # A repaired worker has come back with a new disk.
                shell.capture(self.gcloud.copy([WORKER_FILE]), 600, self._script_folder)
            if done.returncode == worker.FAILED:
                raise Refused(shell.complaint(done))
            log.warning("Not every worker of %s answered.", self.name)
        raise InputError(
            f"The workers of {self.name} cannot be reached. The same command tries again.\n"
            + shell.complaint(done)
        )

    def reports(self, job: str = "", logs: Logs | None = None, tries: int = TRIES) -> list[Report]:
        """Returns a report from each worker, on `job` or else on the latest job.

        With `job`, this also prints the new lines of its logs.
        """
        reader, workers = logs or Logs(), self.seen.workers if self.seen else 0
        reports: list[Report] = []

        def complete(output: str) -> bool:
            reports[:] = reader.read(output)
            return len(reports) >= max(workers, 1)

        command = self.gcloud.ask("report", *([job, *reader.places()] if job else []))
        self.reach(command, timeout_s=180, tries=tries, complete=complete)
        return reports

    def bill(self) -> str | None:
        """Says what is left of the TPU and how to delete it, or returns None if nothing is.

        This uses the last look, because there may be no time or network for another.
        """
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
