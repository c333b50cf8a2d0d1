"""Runs a launch on TPU VMs: it checks, creates, installs, follows, restarts and deletes."""

import contextlib
import dataclasses
import difflib
import logging
import shlex
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from fpvit.errors import InputError
from fpvit.launch import gcloud as commands
from fpvit.launch import shell
from fpvit.launch.accelerators import accelerator, objection
from fpvit.launch.access import Access
from fpvit.launch.command import Job, require_absolute, require_buckets
from fpvit.launch.gcloud import WORKER_FILE, Gcloud, Phase, Request, State, require_key_in_agent
from fpvit.launch.tpu import PATIENT_TRIES, Busy, Preempted, Refused, Tpu
from fpvit.launch.worker_commands import Steps, put_worker_file
from fpvit.launch.worker_logs import Logs, Report

log = logging.getLogger(__name__)

# A job exits with 143 on SIGTERM or a lost peer, 134 on a lost coordinator, and 137 on SIGKILL.
_INTERRUPTED = (143, 134, 137)
NOTICE_POLLS = 20  # Google gets this long to confirm a preemption that has already ended the job.
STRAGGLER_POLLS = 40  # The other workers get this long to end after one has failed.


class _Interrupted(Exception):
    """This is raised when the job was ended from outside, and its TPU can still be used."""


@dataclasses.dataclass(frozen=True)
class Wishes:
    """Holds the flags that say what a launch is to do."""

    create: Request | None = None
    recreate: int = 0
    package: str | None = None
    follow: bool = False
    stop: bool = False
    delete: bool = False
    requirements: Sequence[str] = ()
    allow_unlisted: bool = False


class Launch:
    """Carries out one `fpvit launch tpu-vm`. Making one runs the checks that need no gcloud."""

    def __init__(self, gcloud: Gcloud, job: Job | None, wishes: Wishes) -> None:
        self.gcloud, self.wishes, self.tpu = gcloud, wishes, Tpu(gcloud)
        self._idle = False  # This launch made the TPU or saw its job end, and no job runs on it.
        self.uses_workers = bool(job or wishes.follow or wishes.stop)
        self._kind = accelerator(wishes.create.accelerator_type) if wishes.create else None
        self._objection = None if wishes.allow_unlisted else objection(gcloud.zone, self._kind)
        if wishes.create and self._kind:
            gcloud.creations(wishes.create)
            if job:
                # A batch is not blamed for a mistake in the TPU's name.
                devices = None if self._objection else self._kind.hardware.devices
                job.check_size(self._kind.size > 8, devices)
                require_buckets([*job.outputs, *job.inputs], "a new TPU has an empty disk")
        if job:
            require_absolute([*job.outputs, *job.inputs])
            if wishes.delete:
                require_buckets(job.outputs, "--delete would erase it with the TPU")
        self.steps = Steps(gcloud, job, wishes.package, wishes.requirements) if job else None
        self.files = [WORKER_FILE, *(self.steps.files if self.steps else [])]

    def check_offline(self) -> None:
        """Makes the remaining checks for a dry run, which asks nothing of Google."""
        if self._objection:
            raise InputError(self._objection)
        if self.steps:
            self.steps.job.rehearse(self._kind.hardware if self._kind else None, Access())

    def describe(self) -> str:
        """Returns the commands that `run` would run, in order, with its conditions as comments."""
        gcloud, wishes, steps = self.gcloud, self.wishes, self.steps
        lines: list[str] = []

        def add(comment: str, *commands: list[str]) -> None:
            lines.extend([f"# {comment}", *map(shell.join, commands)])

        if wishes.create:
            add("Check that the zone has this type of TPU.", gcloud.offers())
        add(
            "Find the TPU. This is repeated while waiting, and after a failure.", *gcloud.listings()
        )
        if wishes.create and steps and (checks := steps.bucket_checks()):
            add("Unless the TPU exists, check the buckets.", *(check.command for check in checks))
        if steps and steps.job.preflight and (urls := steps.job.preflight.bucket_documents):
            add(
                "Read the shards' sizes and any earlier run, for the check.",
                *map(commands.print_object, urls),
            )
        if wishes.create:
            first, *others = gcloud.creations(wishes.create)
            add("Unless the TPU exists, request it. It is billed once it is granted.", first)
            lines.extend(f"# If that is refused: {shell.join(other)}" for other in others)
        if self.uses_workers:
            add("Copy files from a temporary folder.", gcloud.copy(self.files))
            add("Ask what is running.", gcloud.ask("report"))
        if steps:
            setup = [*(check.command for check in steps.disk_checks()), steps.install()]
            add("Unless a job is running, install fpvit and start the job.", *setup, steps.start())
        job = steps.id if steps else "JOB"
        if wishes.stop:
            add("Stop the job that was reported.", gcloud.ask("stop", job))
        if wishes.follow:
            add(
                "Repeat this until the job ends, with the logs' offsets.", gcloud.ask("report", job)
            )
            add(
                "Do this only if one worker fails and others hang.", gcloud.ask("stop", job, "hung")
            )
        if wishes.create and wishes.recreate:
            add(
                f"At most {wishes.recreate} time(s), go back to the copy after an interruption. "
                "Replace a preempted TPU first.",
                gcloud.delete(gcloud.name),
                gcloud.creations(wishes.create)[0],
            )
        if wishes.delete:
            add("Delete the TPU.", gcloud.delete(gcloud.name))
            if not wishes.create:
                add("If no queued resource made it, do this instead.", gcloud.delete(None))
        return "\n".join(lines)

    def run(self) -> int:
        """Runs the launch. Returns the job's exit status if it follows the job, and otherwise 0."""
        shell.require_tool("gcloud")
        with tempfile.TemporaryDirectory() as folder, self._telling_the_bill():
            put_worker_file(Path(folder))
            if self.steps:
                self.steps.put_files(Path(folder))
            self._obtain()
            try:
                status = self._outlast_interruptions(Path(folder))
            except InputError as error:
                if self.wishes.delete and self._idle and not isinstance(error, Busy):
                    self.tpu.delete()  # Nobody may be watching, and it was meant for this job.
                raise
            if self.wishes.delete:
                self.tpu.delete()
            return status

    def _obtain(self) -> None:
        """Makes the checks that need gcloud, and only then requests the TPU if that was asked."""
        request = self.wishes.create
        if request:
            self._require_offered(request.accelerator_type)
        state = self.tpu.look()
        if state.phase is Phase.ABSENT and not request:
            raise InputError(
                f"There is no TPU {self.tpu.name} in this zone and project. Check --name, --zone "
                "and --project, or request one with --create."
            )
        if state.phase is not Phase.ABSENT and request:
            self._require_alike(state, request)
        kind = self._kind
        if self.steps and state.accelerator_type:
            kind = accelerator(state.accelerator_type)
        many = state.workers > 1 if state.workers else bool(kind and kind.size > 8)
        if self.uses_workers and many:
            require_key_in_agent()
        if self.steps:
            hardware = kind.hardware if kind else None
            self.steps.job.check_size(many, hardware.devices if hardware else None)
            for check in self.steps.bucket_checks() if state.phase is Phase.ABSENT else []:
                if (done := shell.capture(check.command, 600)).returncode:
                    raise InputError(f"{check.problem}.\n{shell.complaint(done)}")
            self.steps.job.rehearse(hardware, Access(commands.read_object))
        if state.phase is Phase.ABSENT and request:
            self._create(request)

    def _require_offered(self, kind: str) -> None:
        """Lets Google's own list decide. fpvit's table decides only if gcloud gives no list."""
        offered = self.tpu.offered_types()
        if offered is None and self._objection:
            raise InputError(self._objection)
        if offered is not None and kind not in offered:
            nearest = ", ".join(difflib.get_close_matches(kind, offered, cutoff=0))
            hint = f"The nearest types there are {nearest}." if offered else "It has no TPUs."
            raise InputError(f"gcloud lists no {kind} in {self.gcloud.zone}. {hint}")
        if self._objection:
            log.warning(
                "gcloud lists %s in %s, but Google's public list did not when this fpvit was "
                "made. The request may need a reservation.",
                *(kind, self.gcloud.zone),
            )

    def _create(self, request: Request) -> None:
        self.tpu.create(request)
        self._idle = True

    def _require_alike(self, state: State, request: Request) -> None:
        if (state.accelerator_type, state.spot) != (request.accelerator_type, request.spot):
            raise InputError(
                f"{self.tpu.name} exists already, as a {state.accelerator_type} that is "
                f"{'' if state.spot else 'not '}spot. Leave out --create to use it, or choose "
                "another --name."
            )
        log.info("%s exists already.", self.tpu.name)

    def _outlast_interruptions(self, folder: Path) -> int:
        """Runs the job, and starts it again after each preemption or reboot, within the bound."""
        request, most = self.wishes.create, self.wishes.recreate
        if not (self.uses_workers or request):
            return 0
        preempted = False
        for count in range(most + 1):
            if preempted and request:
                log.info("Recreating it: %d of at most %d.", count, most)
                self.tpu.delete()
                self._create(request)
            elif count and self.steps:
                log.info("Restarting the job on the same TPU: %d of at most %d.", count, most)
                self.steps.renew()
                self._idle = True
            try:
                self.tpu.wait_until_ready()
                return self._use(folder, count < most) if self.uses_workers else 0
            except Preempted:
                log.warning("%s was preempted.", self.tpu.name)
                preempted = True
            except _Interrupted:
                log.warning("The job was interrupted, as it is by maintenance or a reboot.")
                preempted = False
        log.info("Once it is deleted, the same command with --create goes on from a checkpoint.")
        return 143

    def _use(self, folder: Path, may_restart: bool) -> int:
        self.tpu.copy(self.files, folder)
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
            if job:  # Another launch may be waiting to restart it, and must not do so now.
                self.tpu.reach(self.gcloud.ask("stop", job))
        self._idle = False
        if not self.wishes.follow:
            return 0
        if not job:
            raise InputError(f"No job has been launched on {self.tpu.name}. Give one after --.")
        return self._follow(job, may_restart)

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
        except InputError:  # The workers that did start would wait for the others.
            shell.capture(self.gcloud.ask("stop", steps.id), 300)
            raise
        log.info("Started job %s. It goes on if this command ends.", steps.id)
        return steps.id

    def _follow(self, job: str, may_restart: bool) -> int:
        reports = self._wait_for_end(job)
        statuses = [report.status for report in reports if report.status]
        # One worker's own failure is the cause, and its peers' statuses only follow from it.
        status = min(statuses, key=lambda status: status in _INTERRUPTED, default=0)
        log.info("The job ended with status %d.", status)
        if may_restart and status in _INTERRUPTED and not any(r.stopped for r in reports):
            log.info("Waiting to see whether that was a preemption.")
            for _ in range(NOTICE_POLLS):
                self.tpu.wait_until_ready()
                self.tpu.pause()
            reports = self.tpu.reports(tries=PATIENT_TRIES)
            # Meanwhile the user may have stopped this job for good, or started another.
            if not any(r.stopped or r.busy or r.job not in (job, "") for r in reports):
                raise _Interrupted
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
                    self.tpu.reach(self.gcloud.ask("stop", job, "hung"))
                self.tpu.pause()
        finally:
            logs.flush()

    @contextlib.contextmanager
    def _telling_the_bill(self) -> Iterator[None]:
        """Says what is still billed however the launch ends, even on SIGTERM or SIGHUP."""
        endings = (signal.SIGTERM, signal.SIGHUP)
        before = {n: signal.getsignal(n) for n in endings if signal.getsignal(n) != signal.SIG_IGN}
        for number in before:  # A signal that nohup ignores stays ignored.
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
                log.info(
                    "To see its job's logs, or with --stop to end the job:\n  %s --follow",
                    shell.join(ours),
                )
