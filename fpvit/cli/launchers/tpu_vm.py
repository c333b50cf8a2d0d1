"""Runs a launch on TPU VMs: it checks, creates, installs, follows, restarts and deletes."""

import contextlib
import dataclasses
import difflib
import logging
import secrets
import shlex
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from fpvit.base.errors import InputError
from fpvit.base.hardware import TpuSlice, tpu_slice, why_unlisted
from fpvit.base.storage import is_remote
from fpvit.cli.launchers import package, shell, worker
from fpvit.cli.launchers.command import Job, on_disk, require_absolute, require_buckets
from fpvit.cli.launchers.gcloud import (
    UNATTENDED_TRIES,
    WORKER_FILE,
    Busy,
    CommandFailed,
    Gcloud,
    Logs,
    Phase,
    Preempted,
    Report,
    Request,
    State,
    Tpu,
    is_pattern,
    list_objects,
    print_object,
    read_object,
    require_key_in_agent,
)
from fpvit.cli.launchers.shell import Access

log = logging.getLogger(__name__)

# A job exits with 143 on SIGTERM or a lost peer, 134 on a lost coordinator, and 137 on SIGKILL.
_INTERRUPTED = (143, 134, 137)
NOTICE_POLLS = 20  # Google gets this long to confirm a preemption that has already ended the job.
STRAGGLER_POLLS = 40  # The other workers get this long to end after one has failed.
_UV, _VENV = f"{worker.HOME}/uv", f"{worker.HOME}/venv"


class _Interrupted(Exception):
    """This is raised when the job was ended from outside, and its TPU can still be used."""


@dataclasses.dataclass(frozen=True)
class Options:
    """Holds the flags that say what a launch is to do."""

    create: Request | None = None
    recreate: int = 0
    package: str | None = None
    follow: bool = False
    stop: bool = False
    delete: bool = False
    requirements: Sequence[str] = ()
    include: Sequence[str] = ()
    allow_unlisted: bool = False


@dataclasses.dataclass(frozen=True)
class _Check:
    """Pairs a command with the problem that its failure shows."""

    command: list[str]
    problem: str


class _WorkerCommands:
    """Builds the commands that check, install and start one job. A dry run prints the same ones."""

    def __init__(self, gcloud: Gcloud, job: Job, options: Options) -> None:
        self.gcloud, self.package = gcloud, package.Package(options.package, options.requirements)
        self.job, self.id = job.with_code(options.requirements, options.include), _new_id()
        self.files = [*self.package.files, *(archive.name for archive in self.job.archives)]
        lines = [command.line(f"{_VENV}/bin/fpvit") for command in self.job.commands]
        self.command = lines[0]
        if len(lines) > 1:
            self.command = ["bash", "-c", shell.in_turn(list(map(shell.join, lines)))]
        if self.job.archives:
            folders = ":".join(archive.folder for archive in self.job.archives)
            self.command = ["env", f"PYTHONPATH={folders}", *self.command]

    def put_files(self, folder: Path) -> None:
        """Writes the files that `files` names into `folder`."""
        self.package.put_files(folder)
        for archive in self.job.archives:
            (folder / archive.name).write_bytes(archive.content)

    def bucket_checks(self) -> list[_Check]:
        """Returns checks that the inputs in buckets, and the buckets of the outputs, exist."""
        urls = [url for url in self.job.inputs if is_remote(url)]
        urls += ["/".join(url.split("/")[:3]) for url in self.job.outputs if is_remote(url)]
        return [
            _Check(list_objects(url), f"{url} cannot be listed. Check the path and your access")
            for url in dict.fromkeys(urls)
            if not is_pattern(url)
        ]

    def disk_checks(self) -> list[_Check]:
        """Returns checks that all workers have the inputs on disk, and share the outputs."""
        checks = [
            _Check(self._prepare(["test", "-e", path]), f"Not every worker has {path}")
            for path in on_disk(self.job.inputs)
        ]
        for folder in self._output_folders():
            mark = str(folder / f".fpvit-{self.id}")
            write = self._prepare(["mkdir", "-p", str(folder)], ["touch", mark], worker="0")
            checks += [
                _Check(write, f"The workers cannot write to {folder}"),
                _Check(self._prepare(["test", "-e", mark]), f"The workers do not share {folder}"),
                _Check(self._prepare(["rm", "-f", mark], worker="0"), f"{mark} cannot be removed"),
            ]
        return checks

    def install(self) -> list[str]:
        """Returns the command that gives every worker a new environment, with the job's files."""
        uv, installer = [f"{_UV}/bin/uv", "--quiet"], package.installer()
        python = ["--managed-python", f"--python={package.PYTHON}"]
        # The name of a wheel or a URL stays the same when its content changes.
        install = [*uv, "pip", "install", f"--python={_VENV}", "--reinstall-package=fpvit"]
        lines = [
            ["python3", "-m", "pip", "install", "-q", "--upgrade", f"--target={_UV}", installer],
            [*uv, "venv", "--no-project", "--clear", *python, _VENV],
        ]
        if self.package.is_url:  # Its own constraints, if it has any, replace those that were sent.
            own = f"{_VENV}/lib/python{package.PYTHON}/site-packages/{package.PACKAGED_CONSTRAINTS}"
            lines.append([*install, "--no-deps", self.package.requirements[0]])
            lines.append(["sh", "-c", f"test ! -e {own} || cp {own} {package.CONSTRAINTS}"])
        lines.append([*install, f"--constraint={package.CONSTRAINTS}", *self.package.requirements])
        for archive in self.job.archives:
            lines += [["rm", "-rf", archive.folder], archive.unzip]
        # Without this, systemd removes the job's shared memory whenever an ssh session ends.
        linger = "loginctl enable-linger; "
        return self.gcloud.ssh("prepare", linger + " && ".join(map(shell.join, lines)))

    def start(self) -> list[str]:
        """Returns the command that starts the job on every worker, detached from ssh."""
        return self.gcloud.ssh("start", self.id, *self.command)

    def _output_folders(self) -> Iterator[PurePosixPath]:
        for command in self.job.commands:
            for path in map(PurePosixPath, on_disk(command.outputs)):
                is_file = path.suffix in (".npz", ".csv", ".db", ".onnx")
                yield path.parent if is_file or command.words[0] == "export" else path

    def _prepare(self, *lines: list[str], worker: str = "all") -> list[str]:
        return self.gcloud.ssh("prepare", " && ".join(map(shell.join, lines)), worker=worker)


def _new_id() -> str:
    return time.strftime("%Y%m%d-%H%M%S-", time.gmtime()) + secrets.token_hex(2)


class Launch:
    """Carries out one `fpvit launch tpu-vm`. Making one runs the checks that need no gcloud."""

    def __init__(self, gcloud: Gcloud, job: Job | None, options: Options) -> None:
        self.gcloud, self.options, self.tpu = gcloud, options, Tpu(gcloud)
        self._idle = False  # This launch made the TPU or saw its job end, and no job runs on it.
        self.uses_workers = bool(job or options.follow or options.stop)
        self._kind = tpu_slice(options.create.accelerator_type) if options.create else None
        self._unlisted = None if options.allow_unlisted else why_unlisted(gcloud.zone, self._kind)
        if options.create and self._kind:
            gcloud.create_commands(options.create)
            if job:
                # A batch is not blamed for a mistake in the TPU's name.
                devices = None if self._unlisted else self._kind.hardware.devices
                job.check_size(self._kind.size > 8, devices)
                require_buckets([*job.outputs, *job.inputs], "a new TPU has an empty disk")
        if job:
            require_absolute([*job.outputs, *job.inputs])
            if options.delete:
                require_buckets(job.outputs, "--delete would erase it with the TPU")
        self.steps = _WorkerCommands(gcloud, job, options) if job else None
        self.files = [WORKER_FILE, *(self.steps.files if self.steps else [])]

    def dry_run(self) -> str:
        """Checks the job without asking Google, and returns the commands that would be run."""
        if self._unlisted:
            raise InputError(self._unlisted)
        gcloud, options, steps = self.gcloud, self.options, self.steps
        if steps:
            _check(steps.job, self._kind, Access())
        lines: list[str] = []

        def add(comment: str, *commands: list[str]) -> None:
            lines.extend([f"# {comment}", *map(shell.join, commands)])

        if options.create:
            add("Check that the zone has this type of TPU.", gcloud.list_types())
        add(
            "Find the TPU. This is repeated while waiting, and after a failure.",
            *gcloud.list_commands(),
        )
        if options.create and steps and (checks := steps.bucket_checks()):
            add("Unless the TPU exists, check the buckets.", *(check.command for check in checks))
        if steps and (urls := steps.job.bucket_documents):
            add(
                "Read the shards' sizes and any earlier run, for the check.",
                *map(print_object, urls),
            )
        if options.create:
            first, *others = gcloud.create_commands(options.create)
            add("Unless the TPU exists, request it. It is billed once it is granted.", first)
            lines.extend(f"# If that is refused: {shell.join(other)}" for other in others)
        if self.uses_workers:
            add("Copy files from a temporary folder.", gcloud.copy(self.files))
            add("Ask what is running.", gcloud.ssh("report"))
        if steps:
            setup = [*(check.command for check in steps.disk_checks()), steps.install()]
            add("Unless a job is running, install fpvit and start the job.", *setup, steps.start())
        job = steps.id if steps else "JOB"
        if options.stop:
            add("Stop the job that was reported.", gcloud.ssh("stop", job))
        if options.follow:
            add(
                "Repeat this until the job ends, with the logs' offsets.", gcloud.ssh("report", job)
            )
            add(
                "Do this only if one worker fails and others hang.", gcloud.ssh("stop", job, "hung")
            )
        if options.create and options.recreate:
            add(
                f"At most {options.recreate} time(s), go back to the copy after an interruption. "
                "Replace a preempted TPU first.",
                gcloud.delete(gcloud.name),
                gcloud.create_commands(options.create)[0],
            )
        if options.delete:
            add("Delete the TPU.", gcloud.delete(gcloud.name))
            if not options.create:
                add("If no queued resource made it, do this instead.", gcloud.delete(None))
        return "\n".join(lines)

    def run(self) -> int:
        """Runs the launch. Returns the job's exit status if it follows the job, and otherwise 0."""
        shell.require_tool("gcloud")
        with tempfile.TemporaryDirectory() as folder, self._reporting_what_is_billed():
            shutil.copyfile(worker.__file__, Path(folder, WORKER_FILE))
            if self.steps:
                self.steps.put_files(Path(folder))
            self._check_and_create()
            try:
                status = self._run_with_restarts(Path(folder))
            except InputError as error:
                if self.options.delete and self._idle and not isinstance(error, Busy):
                    self.tpu.delete()  # Nobody may be watching, and it was meant for this job.
                raise
            if self.options.delete:
                self.tpu.delete()
            return status

    def _check_and_create(self) -> None:
        """Makes the checks that need gcloud, and only then requests the TPU if that was asked."""
        request = self.options.create
        if request:
            self._require_offered(request.accelerator_type)
        state = self.tpu.poll()
        if state.phase is Phase.ABSENT and not request:
            raise InputError(
                f"There is no TPU {self.tpu.name} in this zone and project. Check --name, --zone "
                "and --project, or request one with --create."
            )
        if state.phase is not Phase.ABSENT and request:
            self._require_alike(state, request)
        kind = self._kind
        if self.steps and state.accelerator_type:
            kind = tpu_slice(state.accelerator_type)
        many = state.workers > 1 if state.workers else bool(kind and kind.size > 8)
        if self.uses_workers and many:
            require_key_in_agent()
        if self.steps:
            self.steps.job.check_size(many, kind.hardware.devices if kind else None)
            for check in self.steps.bucket_checks() if state.phase is Phase.ABSENT else []:
                if (done := shell.capture(check.command, 600)).returncode:
                    raise InputError(f"{check.problem}.\n{shell.stderr_tail(done)}")
            _check(self.steps.job, kind, Access(read_object))
        if state.phase is Phase.ABSENT and request:
            self._create(request)

    def _require_offered(self, kind: str) -> None:
        """Lets Google's own list decide. fpvit's table decides only if gcloud gives no list."""
        offered = self.tpu.offered_types()
        if offered is None and self._unlisted:
            raise InputError(self._unlisted)
        if offered is not None and kind not in offered:
            nearest = ", ".join(difflib.get_close_matches(kind, offered, cutoff=0))
            hint = f"The nearest types there are {nearest}." if offered else "It has no TPUs."
            raise InputError(f"gcloud lists no {kind} in {self.gcloud.zone}. {hint}")
        if self._unlisted:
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

    def _run_with_restarts(self, folder: Path) -> int:
        """Runs the job, and starts it again after each preemption or reboot, within the bound."""
        request, most = self.options.create, self.options.recreate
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
                self.steps.id = _new_id()  # A worker starts a job of one ID only once.
                self._idle = True
            try:
                self.tpu.wait_until_ready()
                return self._start_or_follow(folder, count < most) if self.uses_workers else 0
            except Preempted:
                log.warning("%s was preempted.", self.tpu.name)
                preempted = True
            except _Interrupted:
                log.warning("The job was interrupted, as it is by maintenance or a reboot.")
                preempted = False
        log.info("Once it is deleted, the same command with --create goes on from a checkpoint.")
        return 143

    def _start_or_follow(self, folder: Path, may_restart: bool) -> int:
        self.tpu.copy(self.files, folder)
        reports = self.tpu.reports()
        running = [report for report in reports if report.busy]
        job = max(report.job for report in running or reports)
        if self.steps and running:
            self._require_same(running, self.steps)
        elif self.steps:
            self._install(self.steps)
            job = self._start(self.steps)
        elif self.options.stop and running:
            log.info("Stopping the job, which first saves its state.")
            self.tpu.run_on_workers(self.gcloud.ssh("stop", job))
        elif self.options.stop:
            log.info("No job is running.")
            if job:  # Another launch may be waiting to restart it, and must not do so now.
                self.tpu.run_on_workers(self.gcloud.ssh("stop", job))
        self._idle = False
        if not self.options.follow:
            return 0
        if not job:
            raise InputError(f"No job has been launched on {self.tpu.name}. Give one after --.")
        return self._follow(job, may_restart)

    def _require_same(self, running: list[Report], steps: _WorkerCommands) -> None:
        if others := [r.command for r in running if r.command != shlex.join(steps.command)]:
            raise Busy(
                f"{self.tpu.name} is busy with: {others[0]}\n"
                "Wait for that with --follow, or end it with --stop."
            )
        log.info("This command is running there already, and nothing new is installed.")

    def _install(self, steps: _WorkerCommands) -> None:
        for check in steps.disk_checks():
            try:
                self.tpu.run_on_workers(check.command)
            except CommandFailed:
                raise InputError(f"{check.problem}. Give a gs:// path.") from None
        log.info("Installing fpvit on every worker.")
        try:
            self.tpu.run_on_workers(steps.install(), timeout_s=1800)
        except CommandFailed as error:
            raise InputError(f"fpvit could not be installed on the workers:\n{error}") from None

    def _start(self, steps: _WorkerCommands) -> str:
        try:
            self.tpu.run_on_workers(steps.start())
        except InputError:  # The workers that did start would wait for the others.
            shell.capture(self.gcloud.ssh("stop", steps.id), 300)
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
            reports = self.tpu.reports(tries=UNATTENDED_TRIES)
            # Meanwhile the user may have stopped this job for good, or started another.
            if not any(r.stopped or r.busy or r.job not in (job, "") for r in reports):
                raise _Interrupted
        if self.options.delete and any(report.busy for report in reports):
            raise InputError(f"Another job has started on {self.tpu.name}, so it is not deleted.")
        return status

    def _wait_for_end(self, job: str) -> list[Report]:
        logs, since_failure = Logs(), 0
        try:
            while True:
                reports = self.tpu.reports(job, logs, UNATTENDED_TRIES)
                if not logs.caught_up(reports):
                    continue
                if all(report.status is not None for report in reports):
                    return reports
                if any(report.status for report in reports):
                    since_failure += 1
                if since_failure == STRAGGLER_POLLS:
                    log.warning("A worker has failed and others hang. Stopping them.")
                    self.tpu.run_on_workers(self.gcloud.ssh("stop", job, "hung"))
                self.tpu.pause()
        finally:
            logs.flush()

    @contextlib.contextmanager
    def _reporting_what_is_billed(self) -> Iterator[None]:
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
            if bill := self.tpu.billing_notice():
                log.warning(bill)
            if self.tpu.state and self.tpu.state.phase is Phase.READY:
                ours = ["fpvit", "launch", "tpu-vm", f"--name={self.tpu.name}", *self.gcloud.place]
                log.info(
                    "To see its job's logs, or with --stop to end the job:\n  %s --follow",
                    shell.join(ours),
                )


def _check(job: Job, kind: TpuSlice | None, access: Access) -> None:
    job.check(kind.hardware if kind else None, kind.cores if kind else None, access)
