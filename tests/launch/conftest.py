"""Puts fakes of every tool that a launch calls first on the PATH."""

import contextlib
import dataclasses
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import pytest

from fpvit.cli.launchers import gcloud, package, shell, slurm, tpu_vm
from fpvit.cli.main import main
from fpvit.data import records
from fpvit.data_prep import costs
from fpvit.training import dry_run
from tests.launch.fakes import gcloud as fake_gcloud

_ESTIMATE = costs.estimate_shards
_REHEARSE, _CAPTURE, _PACK = dry_run.rehearse, shell.capture, package._pack

_PYTHON = shlex.quote(sys.executable)
_SCRIPTS = {
    name: f'exec {_PYTHON} -IS {shlex.quote(str(Path(__file__).parent / "fakes" / name))}.py "$@"'
    for name in ("gcloud", "xpk", "sbatch")
} | {
    "uv": (Path(__file__).parent / "fakes/uv.sh").read_text(),
    "python3": f"""[ "$1 $2" = "-m pip" ] || exec {_PYTHON} -IS "$@"
        [[ "$*" = "-m pip install -q --upgrade --target=.fpvit/uv uv=="[0-9]* ]] || exit 2
        mkdir -p .fpvit/uv/bin && cp "$FAKES/bin/uv" .fpvit/uv/bin""",
    "loginctl": '[ "$*" = enable-linger ]',
    "ssh-add": '[ "$*" = -L ] && cat "$FAKES/agent"',
    "fpvit": 'source "$FAKES/job"',
    "srun": """[ "$1" = --kill-on-bad-exit=0 ] && shift || exit 2
        for WORKER in $(seq 0 $((SLURM_NTASKS - 1))); do (source "$FAKES/job") || exit; done""",
}


@dataclasses.dataclass
class Done:
    status: int
    out: str
    err: str


class Fakes:
    def __init__(self, root, capture):
        self.root, self._capture = root, capture
        self.rehearsed = []
        (root / "bin").mkdir(parents=True)
        for name, script in _SCRIPTS.items():
            (root / "bin" / name).write_text(f"#!/bin/bash\n{script}\n")
            (root / "bin" / name).chmod(0o755)
        (root / "calls").touch()
        (root / "cloud.json").write_text(json.dumps({"tpu": None, "workers": 2, "events": []}))
        document = {"format": records.KIND, "format_version": 1, "canvas": {"size_px": 96}}
        (root / "fpvit.json").write_text(
            json.dumps(document | {"fingers": 77, "most_minutiae": 33})
        )
        self.job("")

    def job(self, script):
        """What `fpvit` does on a worker, after noting its arguments."""
        note = 'printf "%s\\0" "$@" > "$FAKES/words$WORKER"; echo >> "$FAKES/starts$WORKER"'
        (self.root / "job").write_text(f"{note}\n{script}\n")

    def rehearse(self, config, hardware, **sizes):
        """Stands in for the check of the training step, which takes seconds."""
        created = bool(self.calls("create") or self.calls("sbatch"))
        self.rehearsed.append({"config": config, "hardware": hardware, "late": created, **sizes})
        return types.SimpleNamespace(facts=lambda: [("memory", "enough")], parts=["image"])

    def estimate(self, wanted):
        """Stands in for measuring a sample. A print takes 0.1 s and 30 kB."""
        prints = sum(len(part.prints) for part in wanted.shards)
        return costs.Estimate(
            prints, len(wanted.shards), 32, prints / 10, size_bytes=30_000 * prints
        )

    def words(self, worker=""):
        return os.fsdecode((self.root / f"words{worker}").read_bytes()).split("\0")[:-1]

    def starts(self, worker=0):
        file = self.root / f"starts{worker}"
        return len(file.read_text()) if file.exists() else 0

    @property
    def cloud(self):
        return json.loads((self.root / "cloud.json").read_text())

    def arrange(self, **changes):
        (self.root / "cloud.json").write_text(json.dumps(self.cloud | changes))

    def existing(self, **changes):
        facts = {"name": "pod", "request": "pod", "type": "v4-16", "spot": False}
        self.arrange(tpu=facts | {"queue": "ACTIVE", "node": "READY"} | changes)

    def on(self, text, times=1, **effect):
        """When a gcloud command holds `text`: fail="before"|"after", tpu={...} or signal=N."""
        self.arrange(events=[*self.cloud["events"], {"on": text, "times": times, **effect}])

    def calls(self, word=None):
        calls = map(json.loads, (self.root / "calls").read_text().splitlines())
        return [call for call in calls if word is None or word in call]

    def launch(self, *words, status=0):
        try:
            found = main(["launch", *map(str, words)])
        except SystemExit as stop:
            found = stop.code
        done = Done(found, *self._capture.readouterr())
        assert done.status == status, done.err
        return done


def _capture_in_process(command, timeout_s, folder=None):
    """Does what `shell.capture` does, but calls the fake gcloud as a function."""
    if command[0] != "gcloud":
        return _CAPTURE(command, timeout_s, folder)
    with contextlib.ExitStack() as stack:
        out, err = (
            stack.enter_context(tempfile.TemporaryFile("a+", errors="replace")) for _ in "12"
        )
        stack.enter_context(contextlib.redirect_stdout(out))
        stack.enter_context(contextlib.redirect_stderr(err))
        stack.enter_context(contextlib.chdir(folder or "."))
        try:
            status = fake_gcloud.main(command[1:], os.getpid())
        except SystemExit as stop:
            status = stop.code
        if isinstance(status, str):
            status = print(status, file=err) or 1
        out.seek(0)
        err.seek(0)
        return subprocess.CompletedProcess(command, status or 0, out.read(), err.read())


@pytest.fixture
def gcloud_program(fakes, monkeypatch):
    """Has the fake gcloud run as a program, as the real one does."""
    monkeypatch.setattr(shell, "capture", _CAPTURE)


@pytest.fixture(scope="session")
def own_wheel(tmp_path_factory):
    """The wheel of this fpvit, which is packed only once."""
    _PACK(folder := tmp_path_factory.mktemp("wheel"))
    return folder / package.OWN_WHEEL


@pytest.fixture
def real_check(fakes, monkeypatch):
    monkeypatch.setattr(dry_run, "rehearse", _REHEARSE)
    monkeypatch.setattr(costs, "estimate_shards", _ESTIMATE)


@pytest.fixture
def fakes(tmp_path, monkeypatch, capfd):
    made = Fakes(tmp_path / "fakes", capfd)
    monkeypatch.setenv("FAKES", str(made.root))
    monkeypatch.setenv("PATH", f"{made.root}/bin:/usr/bin:/bin")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gcloud, "POLL_S", 0.01)
    monkeypatch.setattr(dry_run, "rehearse", made.rehearse)
    monkeypatch.setattr(costs, "estimate_shards", made.estimate)
    monkeypatch.setattr(package, "_pack", lambda folder: (folder / package.OWN_WHEEL).touch())
    monkeypatch.setattr(shell, "capture", _capture_in_process)
    monkeypatch.setattr(slurm, "has_cuda_plugin", lambda: True)
    monkeypatch.setattr(tpu_vm, "NOTICE_POLLS", 3)
    yield made
    for pid in made.root.glob("workers/*/.fpvit/*/pid"):
        if not pid.with_name("status").exists():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(int(pid.read_text()), signal.SIGKILL)


@pytest.fixture
def awkward():
    """Arguments that some shell, YAML or Kubernetes would change or run."""
    texts = [
        "two  spaces",
        "it's",
        'say "so"',
        """both ' and " and \\ and !""",
        "$(touch ran) `touch ran` ; touch ran & * ~ #",
        "$HOME $(HOME) $$ {0} %j",
        "a\nEND\n#SBATCH --nodes=9\n\tb",
        "größe 指紋 \udcff",
    ]
    return ["embed", *(f"gs://b/{text}" for text in texts), "--out=gs://b/o.npz", "--minutiae", ""]
