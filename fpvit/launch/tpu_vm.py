"""A launch on TPU VMs, from the checks to the deletion."""

import contextlib
import dataclasses
import logging
import shlex
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fpvit.errors import InputError
from fpvit.launch import shell
from fpvit.launch.accelerators import accelerator
from fpvit.launch.gcloud import WORKER_FILE, Gcloud, Phase, Request, State, require_key_in_agent
from fpvit.launch.job import Job, require_absolute, require_buckets
from fpvit.launch.logs import Logs, Report
from fpvit.launch.steps import Steps, put_worker_file
from fpvit.launch.tpu import PATIENT_TRIES, Busy, Preempted, Refused, Tpu

log = logging.getLogger(__name__)

_INTERRUPTED = (143, 134, 137)  # SIGTERM or a lost peer; a lost coordinator; SIGKILL.
NOTICE_POLLS = 20  # For Google to confirm a preemption that has already ended the job.
STRAGGLER_POLLS = 40  # For the other workers to end after one has failed.


@dataclasses.dataclass(frozen=True)
class Wishes:
    create: Request | None = None
    recreate: int = 0
    package: str | None = None
    follow: bool = False
    stop: bool = False
    delete: bool = False


class Launch:
    """Making one checks all that needs no tool."""

    def __init__(self, gcloud: Gcloud, job: Job | None, wishes: Wishes) -> None:
        self.gcloud, self.wishes, self.tpu = gcloud, wishes, Tpu(gcloud)
        self.steps = Steps(gcloud, job, wishes.package) if job else None
        self.files = [WORKER_FILE, *(self.steps.files if self.steps else [])]
        self._unused = False  # Whether this launch made the TPU, and no job has run on it.
        self.uses_workers = bool(job or wishes.follow or wishes.stop)
        if wishes.create:
            kind = accelerator(wishes.create.accelerator_type)
            gcloud.create(wishes.create)
            if job:
                job.check_size(kind.size > 8, kind.devices)
                require_buckets([*job.outputs, *job.inputs], "a new TPU has an empty disk")
        if job:
            require_absolute([*job.outputs, *job.inputs])
            if wishes.delete:
                require_buckets(job.outputs, "--delete would erase it with the TPU")

    def describe(self) -> str:
        """The commands of `run`, in its order, with its conditions as comments."""
        gcloud, wishes, steps = self.gcloud, self.wishes, self.steps
        lines: list[str] = []

        def add(comment: str, *commands: list[str]) -> None:
            lines.extend([f"# {comment}", *map(shell.join, commands)])

        add("Find the TPU. Repeated while waiting, and after any failure.", *gcloud.listings())
        if wishes.create:
            checks = [check.command for check in steps.bucket_checks()] if steps else []
            add("Unless it exists. Billed once granted.", *checks, gcloud.create(wishes.create))
        if self.uses_workers:
            add("Copy files from a temporary folder.", gcloud.copy(self.files))
            add("Ask what is running.", gcloud.ask("report"))
        if steps:
            setup = [*(check.command for check in steps.disk_checks()), steps.install()]
            add("Unless a job is running: install, and start detached.", *setup, steps.start())
        job = steps.id if steps else "JOB"
        if wishes.stop:
            add("Stop the job that was reported.", gcloud.ask("stop", job))
        if wishes.follow:
            add("Until the job ends, with the logs' offsets added.", gcloud.ask("report", job))
            add("Only if one worker fails and others hang.", gcloud.ask("stop", job))
        if wishes.create and wishes.recreate:
            comment = f"After a preemption, at most {wishes.recreate} time(s), then copy again."
            add(comment, gcloud.delete(gcloud.name), gcloud.create(wishes.create))
        if wishes.delete:
            add("Delete the TPU.", gcloud.delete(gcloud.name))
            if not wishes.create:
                add("Or, if no queued resource made it:", gcloud.delete(None))
        return "\n".join(lines)

    def run(self) -> int:
        """Returns the job's exit status, where it follows one."""
        shell.require_tool("gcloud")
        with tempfile.TemporaryDirectory() as folder, self._telling_the_bill():
            put_worker_file(Path(folder))
            if self.steps:
                self.steps.put_files(Path(folder))
            self._obtain()
            try:
                status = self._outlast_preemptions(Path(folder))
            except InputError as error:
                if self.wishes.delete and self._unused and not isinstance(error, Busy):
                    self.tpu.delete()  # Nobody may be watching, and it was meant for this job.
                raise
            if self.wishes.delete:
                self.tpu.delete()
            return status

    def _obtain(self) -> None:
        state, request = self.tpu.look(), self.wishes.create
        if state.phase is Phase.ABSENT and not request:
            raise InputError(
                f"There is no TPU {self.tpu.name} in this zone and project. Check --name, --zone "
                "and --project, or request one with --create."
            )
        if state.phase is not Phase.ABSENT and request:
            self._require_alike(state, request)
        many = accelerator(request.accelerator_type).size > 8 if request else state.workers > 1
        if self.uses_workers and many:
            require_key_in_agent()
        if state.phase is Phase.ABSENT and request:
            for check in self.steps.bucket_checks() if self.steps else []:
                if (done := shell.capture(check.command, 600)).returncode:
                    raise InputError(f"{check.problem}.\n{shell.complaint(done)}")
            self._create(request)

    def _create(self, request: Request) -> None:
        self.tpu.create(request)
        self._unused = True

    def _require_alike(self, state: State, request: Request) -> None:
        if (state.accelerator_type, state.spot) != (request.accelerator_type, request.spot):
            raise InputError(
                f"{self.tpu.name} exists already, as a {state.accelerator_type} that is "
                f"{'' if state.spot else 'not '}spot. Leave out --create to use it, or choose "
                "another --name."
            )
        log.info("%s exists already.", self.tpu.name)

    def _outlast_preemptions(self, folder: Path) -> int:
        request, most = self.wishes.create, self.wishes.recreate
        if not (self.uses_workers or request):
            return 0
        for count in range(most + 1):
            if count and request:
                log.info("Recreating it: %d of at most %d.", count, most)
                self.tpu.delete()
                self._create(request)
            try:
                state = self.tpu.wait_until_ready()
                return self._use(state, folder, count < most) if self.uses_workers else 0
            except Preempted:
                log.warning("%s was preempted.", self.tpu.name)
        log.info("Once it is deleted, the same command with --create goes on from a checkpoint.")
        return 143

    def _use(self, state: State, folder: Path, may_recreate: bool) -> int:
        if self.steps:
            kind = state.accelerator_type
            devices = accelerator(kind).devices if kind else None
            self.steps.job.check_size(state.workers > 1, devices)
        self.tpu.reach(self.gcloud.copy(self.files), folder=folder)
        reports = self.tpu.reports()
        running = [report for report in reports if report.busy]
        job = max(report.job for report in running or reports)
        if self.steps and running:
            self._require_same(running, self.steps)
        elif self.steps:
            self._install(self.steps)
            job = self._start(self.steps)
        elif self.wishes.stop and running:
            log.info("Stopping the job, which first saves its state.")
            self.tpu.reach(self.gcloud.ask("stop", job))
        elif self.wishes.stop:
            log.info("No job is running.")
        self._unused = False
        if not self.wishes.follow:
            return 0
        if not job:
            raise InputError(f"No job has been launched on {self.tpu.name}. Give one after --.")
        return self._follow(job, may_recreate)

    def _require_same(self, running: list[Report], steps: Steps) -> None:
        if others := [r.command for r in running if r.command != shlex.join(steps.command)]:
            raise Busy(
                f"{self.tpu.name} is busy with: {others[0]}\n"
                "Wait for that with --follow, or end it with --stop."
            )
        log.info("This command is running there already, and nothing new is installed.")

    def _install(self, steps: Steps) -> None:
        for check in steps.disk_checks():
            try:
                self.tpu.reach(check.command)
            except Refused:
                raise InputError(f"{check.problem}. Give a gs:// path.") from None
        log.info("Installing fpvit on every worker.")
        try:
            self.tpu.reach(steps.install(), timeout_s=1800)
        except Refused as error:
            raise InputError(f"fpvit could not be installed on the workers:\n{error}") from None

    def _start(self, steps: Steps) -> str:
        try:
            self.tpu.reach(steps.start())
        except InputError:  # Those that did start would wait for the others.
            shell.capture(self.gcloud.ask("stop", steps.id), 300)
            raise
        log.info("Started job %s. It goes on if this command ends.", steps.id)
        return steps.id

    def _follow(self, job: str, may_recreate: bool) -> int:
        reports = self._wait_for_end(job)
        statuses = [report.status for report in reports if report.status]
        # A worker's own failure says more than its peers' loss of it.
        status = min(statuses, key=lambda status: status in _INTERRUPTED, default=0)
        log.info("The job ended with status %d.", status)
        if may_recreate and status in _INTERRUPTED and not any(r.stopped for r in reports):
            log.info("Waiting to see whether that was a preemption.")
            for _ in range(NOTICE_POLLS):
                self.tpu.wait_until_ready()
                self.tpu.pause()
            reports = self.tpu.reports()
        if self.wishes.delete and any(report.busy for report in reports):
            raise InputError(f"Another job has started on {self.tpu.name}, so it is not deleted.")
        return status

    def _wait_for_end(self, job: str) -> list[Report]:
        logs, since_failure = Logs(), 0
        try:
            while True:
                reports = self.tpu.reports(job, logs, PATIENT_TRIES)
                if not logs.caught_up(reports):
                    continue
                if all(report.status is not None for report in reports):
                    return reports
                since_failure += any(report.status for report in reports)
                if since_failure == STRAGGLER_POLLS:
                    log.warning("A worker has failed and others hang. Stopping them.")
                    self.tpu.reach(self.gcloud.ask("stop", job))
                self.tpu.pause()
        finally:
            logs.flush()

    @contextlib.contextmanager
    def _telling_the_bill(self) -> Iterator[None]:
        endings = (signal.SIGTERM, signal.SIGHUP)
        before = {n: signal.getsignal(n) for n in endings if signal.getsignal(n) != signal.SIG_IGN}
        for number in before:  # Not those that nohup ignores.
            signal.signal(number, lambda number, _: sys.exit(128 + number))
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
            if bill := self.tpu.bill():
                log.warning(bill)
            if self.tpu.seen and self.tpu.seen.phase is Phase.READY:
                ours = ["fpvit", "launch", "tpu-vm", f"--name={self.tpu.name}", *self.gcloud.place]
                log.info("Its job's logs, or --stop to end it:\n  %s --follow", shell.join(ours))
