"""Creates, watches, reaches and deletes one TPU through gcloud, and shows its workers' logs.

Flags, states and exit statuses follow the source of Google Cloud CLI 588.0.0, which was not run.
"""

import collections
import contextlib
import dataclasses
import enum
import json
import logging
import re
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fpvit.base.errors import InputError
from fpvit.base.hardware import GENERATIONS, tpu_slice
from fpvit.cli.launchers import shell, worker

log = logging.getLogger(__name__)

WORKER_FILE = "fpvit_worker.py"
POLL_S = 15.0
TRIES = 4  # A step that someone is probably watching is tried this often.
UNATTENDED_TRIES = 120  # Waiting and following must outlast half an hour without a network.


class Preempted(Exception):
    """This is raised when Google says that it has taken the TPU back."""


class CommandFailed(InputError):
    """This is raised when a worker was reached, and the command that it ran failed."""


class Busy(InputError):
    """This is raised when another job is using the TPU."""


class Phase(enum.Enum):
    """Sums up Google's many states of a TPU by what a launch can do with it."""

    ABSENT = enum.auto()
    COMING = enum.auto()
    READY = enum.auto()
    PREEMPTED = enum.auto()
    UNUSABLE = enum.auto()


@dataclasses.dataclass(frozen=True)
class Request:
    """Describes the TPU to create."""

    accelerator_type: str
    runtime_version: str | None = None
    spot: bool = False
    extra: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class State:
    """Holds what one look at a TPU and its queued resource showed."""

    phase: Phase
    summary: str = ""  # This is the state in Google's own words.
    queued_resource: str | None = None
    accelerator_type: str = ""
    spot: bool = False
    workers: int = 0
    changing: bool = False  # A queued resource cannot be deleted while it changes.


class Gcloud:
    """Builds the command lines for the TPU of one name, zone and project. It runs none."""

    def __init__(self, name: str, zone: str, project: str | None) -> None:
        shell.require_name("--name", name)
        self.name, self.zone, self.place = name, zone, shell.place_flags(zone, project)

    def list_commands(self) -> list[list[str]]:
        """Returns the commands that list the zone's queued resources and its TPUs.

        Unlike `describe`, `list` tells a TPU that is absent from a call that failed.
        """
        return [self._line(g, "list", "--format=json") for g in ("queued-resources", "tpu-vm")]

    def list_types(self) -> list[str]:
        """Returns the command that lists the TPU types of the zone."""
        return self._line("tpu-vm", "accelerator-types", "list", "--format=json")

    def create_commands(self, request: Request) -> list[list[str]]:
        """Returns the commands that request the TPU. Each is tried only if the one before fails.

        The first asks for Autocheckpoint, with which Google sends SIGTERM before maintenance. That
        is a preview, which only gcloud's alpha component offers, so the second goes without it.
        """
        kind = tpu_slice(request.accelerator_type)
        usual_version = kind.entry.runtime_version if kind.entry else None
        if not (version := request.runtime_version or usual_version):
            if kind.entry:
                raise InputError(f"Only GKE has {kind.generation}. Use 'fpvit launch gke'.")
            raise InputError(
                f"There is no TPU generation {kind.generation} in fpvit's table. Choose from "
                f"{', '.join(GENERATIONS)}. For a newer one, give --runtime-version and "
                "--allow-unlisted."
            )
        if "x" in kind.shape:
            raise InputError(f"gcloud calls {kind} {kind.generation}-{kind.size}. Give that name.")
        flags = [f"--node-id={self.name}", f"--accelerator-type={kind}"]
        flags.append(f"--runtime-version={version}")
        if request.spot:
            flags.append("--spot")
        plain = self._line("queued-resources", "create", self.name, *flags, *request.extra)
        if not usual_version:
            return [plain]
        return [["gcloud", "alpha", *plain[1:], "--autocheckpoint-enabled"], plain]

    def delete(self, queued_resource: str | None) -> list[str]:
        """Returns the command that deletes the TPU, through its queued resource if it has one."""
        if queued_resource:
            return self._line("queued-resources", "delete", queued_resource, "--force")
        return self._line("tpu-vm", "delete", self.name)

    def copy(self, files: Sequence[str]) -> list[str]:
        """Returns the command that copies files to the home folder of every worker."""
        return self._line("tpu-vm", "scp", *files, f"{self.name}:", "--worker=all")

    def ssh(self, *words: str, worker: str = "all") -> list[str]:
        """Returns the command that runs an action of worker.py on the workers."""
        line = shell.join(["python3", WORKER_FILE, *words])
        return self._line("tpu-vm", "ssh", self.name, f"--worker={worker}", f"--command={line}")

    def parse_state(self, requests: list[dict[str, Any]], nodes: list[dict[str, Any]]) -> State:
        """Works out the TPU's state from the answers to `list_commands`."""
        node = next((node for node in nodes if _short(node) == self.name), {})
        # A queued resource that holds other TPUs too is not ours: deleting it would delete them.
        own = (r for r in requests if [s.get("nodeId") for s in _specs(r)] == [self.name])
        request = next(own, {})
        if not node and not request:
            return State(Phase.ABSENT)
        status = request.get("state", {})
        queue, machine = status.get("state"), node.get("state")
        if machine == "READY" and node.get("health") == "UNHEALTHY_MAINTENANCE":
            machine = "UNHEALTHY_MAINTENANCE"
        reason = status.get("failedData", {}).get("error", {}).get("message")
        scheduling = node.get("schedulingConfig", {})
        networks = len(node.get("networkConfigs", [])) or 1
        return State(
            _phase(queue, machine, status.get("stateInitiator") == "USER"),
            summary=", ".join(filter(None, [queue, machine, reason])),
            queued_resource=_short(request) if request else None,
            accelerator_type=(node or _specs(request)[0]["node"]).get("acceleratorType", ""),
            spot="spot" in request or any(map(scheduling.get, ("spot", "preemptible"))),
            workers=len(node.get("networkEndpoints", [])) // networks,
            changing=queue in ("CREATING", "PROVISIONING", "SUSPENDING", "DELETING"),
        )

    def _line(self, *words: str) -> list[str]:
        return ["gcloud", "compute", "tpus", *words, *self.place, "--quiet"]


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

    def offsets(self) -> list[str]:
        """Returns how far each log has been read, in the form that the workers take."""
        return [f"{log}={offset}" for log, offset in self._offsets.items() if offset]

    def read(self, output: str) -> list[Report]:
        """Prints the new log lines in the workers' output, and returns their reports.

        A line that another worker's line cut into is dropped, and is asked for again next time.
        """
        reports = {}
        for line in output.splitlines():
            with contextlib.suppress(ValueError, TypeError):
                facts = json.loads(line.partition(worker.MARK)[2])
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


class Tpu:
    """Runs gcloud's commands for one TPU, and tries again when the network fails."""

    def __init__(self, gcloud: Gcloud) -> None:
        self.gcloud, self.name = gcloud, gcloud.name
        self.state: State | None = None
        self._script_folder: Path | None = None  # The worker's script was copied from here.

    def pause(self) -> None:
        """Waits before the next look or try."""
        time.sleep(POLL_S)

    def poll(self, tries: int = TRIES) -> State:
        """Asks Google for the TPU's state, and keeps it in `state`."""
        for attempt in range(tries):
            if attempt:
                self.pause()
            answers = [shell.capture(line, 120) for line in self.gcloud.list_commands()]
            if failed := [done for done in answers if done.returncode]:
                problem = shell.stderr_tail(failed[0])
                log.warning("gcloud could not list the TPUs: %s", problem)
                continue
            try:
                self.state = self.gcloud.parse_state(*(json.loads(done.stdout) for done in answers))
                return self.state
            except ValueError:
                problem = "Its answer was not JSON."
        raise InputError(
            f"gcloud could not list the TPUs. Check --zone, --project and your login.\n{problem}"
        )

    def create(self, request: Request) -> None:
        """Requests the TPU, which is billed from when Google grants it."""
        log.info("Requesting %s, a %s.", self.name, request.accelerator_type)
        self.state = State(Phase.COMING, "requested", queued_resource=self.name)
        refusal = None
        for command in self.gcloud.create_commands(request):
            done = shell.capture(command, 1800)
            # The request may have arrived although its answer did not.
            if not done.returncode or self.poll().phase is not Phase.ABSENT:
                break
            refusal = shell.stderr_tail(done)
            self.state = State(Phase.COMING, "requested", queued_resource=self.name)
        else:
            self.state = State(Phase.ABSENT)
            raise InputError(f"gcloud could not create {self.name}:\n{refusal}")
        if refusal:
            log.warning(
                "%s has no Autocheckpoint, so maintenance will end the job without a last save. "
                "The request for it, which needs 'gcloud components install alpha', gave: %s",
                *(self.name, refusal),
            )

    def offered_types(self) -> list[str] | None:
        """Asks Google which TPU types the zone has. Returns None if there is no answer."""
        done = shell.capture(self.gcloud.list_types(), 120)
        with contextlib.suppress(ValueError):
            if not done.returncode:
                return [offer.get("type", "") for offer in json.loads(done.stdout)]
        log.warning("gcloud could not list the zone's TPU types: %s", shell.stderr_tail(done))
        return None

    def copy(self, files: Sequence[str], folder: Path) -> None:
        """Copies files from `folder` to every worker. The worker's script must be among them."""
        self.run_on_workers(self.gcloud.copy(files), folder=folder)
        self._script_folder = folder

    def wait_until_ready(self, tries: int = UNATTENDED_TRIES) -> State:
        """Waits until the TPU can be used. Raises an error if it never will be."""
        said = None
        while (state := self._usable(tries)).phase is not Phase.READY:
            if state.summary != said:
                log.info("Waiting for %s: %s.", self.name, said := state.summary)
            self.pause()
        return state

    def delete(self) -> None:
        """Deletes the TPU and its queued resource, waiting until Google allows that."""
        failures = 0
        while (state := self.poll(UNATTENDED_TRIES)).phase is not Phase.ABSENT:
            if state.changing:
                log.info("%s cannot be deleted yet: %s.", self.name, state.summary)
            else:
                log.info("Deleting %s.", self.name)
                done = shell.capture(self.gcloud.delete(state.queued_resource), 1800)
                if not done.returncode:
                    self.state = State(Phase.ABSENT)
                    break
                if (failures := failures + 1) == TRIES:
                    raise InputError(f"{self.name} was not deleted:\n{shell.stderr_tail(done)}")
            self.pause()
        log.info("%s is gone, and no longer billed.", self.name)

    def run_on_workers(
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
                raise CommandFailed(shell.stderr_tail(done))
            log.warning("Not every worker of %s answered.", self.name)
        raise InputError(
            f"The workers of {self.name} cannot be reached. The same command tries again.\n"
            + shell.stderr_tail(done)
        )

    def reports(self, job: str = "", logs: Logs | None = None, tries: int = TRIES) -> list[Report]:
        """Returns a report from each worker, on `job` or else on the latest job.

        With `job`, this also prints the new lines of its logs.
        """
        reader, workers = logs or Logs(), self.state.workers if self.state else 0
        reports: list[Report] = []

        def complete(output: str) -> bool:
            reports[:] = reader.read(output)
            return len(reports) >= max(workers, 1)

        command = self.gcloud.ssh("report", *([job, *reader.offsets()] if job else []))
        self.run_on_workers(command, timeout_s=180, tries=tries, complete=complete)
        return reports

    def billing_notice(self) -> str | None:
        """Says what is left of the TPU and how to delete it, or returns None if nothing is.

        This uses the last look, because there may be no time or network for another.
        """
        state = self.state
        if state is None or state.phase is Phase.ABSENT:
            return None
        fact = {
            Phase.READY: "is still running, and is billed until it is deleted",
            Phase.COMING: f"still exists ({state.summary}), and is billed from when it is granted",
        }.get(state.phase, f"cannot be used ({state.summary}), but keeps its name and quota")
        line = shell.join(self.gcloud.delete(state.queued_resource))
        return f"The TPU {self.name} {fact}. To delete it:\n  {line}"

    def _usable(self, tries: int) -> State:
        state = self.poll(tries)
        if state.phase is Phase.PREEMPTED:
            raise Preempted
        if state.phase is Phase.ABSENT:
            raise InputError(
                f"There is no TPU {self.name} in this zone and project. --create requests one."
            )
        if state.phase is Phase.UNUSABLE:
            raise InputError(
                f"{self.name} cannot be used ({state.summary}). Delete it, then create it again."
            )
        return state


def list_objects(url: str) -> list[str]:
    """Returns the command that lists a bucket's folder."""
    return ["gcloud", "storage", "ls", url]


def print_object(url: str) -> list[str]:
    """Returns the command that prints an object of a bucket."""
    return ["gcloud", "storage", "cat", url]


def is_pattern(url: str) -> bool:
    """Says whether gcloud would take a bucket's URL for a pattern, and not for one name."""
    return bool(set(url) & set("*?[#"))


def read_object(url: str) -> bytes | None:
    """Reads a small text object of a bucket. Raises FileNotFoundError if there is none.

    Any other failure gives None, because the workers may have access that the user lacks.
    """
    if is_pattern(url) or not shutil.which("gcloud"):
        return None
    done = shell.capture(print_object(url), 120)
    if not done.returncode:
        return done.stdout.encode()
    if re.search(r"matched no objects|not found: 404", done.stderr):
        raise FileNotFoundError(url)
    log.warning("gcloud could not read %s: %s", url, shell.stderr_tail(done))
    return None


def require_key_in_agent() -> None:
    """Refuses an ssh-agent that has keys but not gcloud's, as gcloud would on many workers."""
    if not shutil.which("ssh-add") or (keys := shell.capture(["ssh-add", "-L"], 30)).returncode:
        return
    key = "~/.ssh/google_compute_engine"
    public = Path(f"{key}.pub").expanduser()
    if not public.exists():
        remedy = f"ssh-keygen -t rsa -f {key} && ssh-add {key}"
    elif " ".join(public.read_text().split()[:2]) not in keys.stdout:
        remedy = f"ssh-add {key}"
    else:
        return
    raise InputError(f"gcloud needs its key in ssh-agent to reach all workers. Run: {remedy}")


def _phase(queue: str | None, machine: str | None, by_user: bool) -> Phase:
    suspended = queue in ("SUSPENDING", "SUSPENDED")
    if queue in ("FAILED", "DELETING") or (suspended and by_user):
        return Phase.UNUSABLE
    if suspended or machine in ("PREEMPTED", "TERMINATED"):
        return Phase.PREEMPTED
    if machine in ("STOPPED", "STOPPING", "HIDDEN"):
        return Phase.UNUSABLE
    # A preempted TPU can be DELETING before its queued resource says who did that.
    return Phase.READY if machine == "READY" and queue in ("ACTIVE", None) else Phase.COMING


def _specs(request: dict[str, Any]) -> list[dict[str, Any]]:
    return request.get("tpu", {}).get("nodeSpec", [])


def _short(resource: dict[str, Any]) -> str:
    return resource["name"].rpartition("/")[2]


def _show(log: str, host: str, line: bytes) -> None:
    text = line.decode(errors="replace")
    if log.endswith("stdout"):
        print(text, flush=True)
    elif text:
        print(f"[{host}] {text}", file=sys.stderr, flush=True)
