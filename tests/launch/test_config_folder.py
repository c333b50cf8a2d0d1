"""Tests that the code in a config's folder reaches the workers, and that nothing else does."""

import io
import os
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from fpvit.base.errors import InputError
from fpvit.cli import launch
from fpvit.cli.launchers import command

POD = ["tpu-vm", "--name=pod", "--zone=us-east5-b"]
GKE = shlex.split("gke --name=r --cluster=c --image=i --zone=us-east5-b --accelerator-type=v6e-8")
TRAIN = ["--", "train", "--config=configs/mine.py", "--data=gs://b/d", "--workdir=gs://b/run"]
PLAIN = "\ndef get_config(): return {'seed': 1}\n"
PROJECT = {
    "configs/mine.py": "import beside\nfrom nets import seed\n"
    "def get_config(): return {'seed': beside.SEED + seed()}",
    "configs/beside.py": "SEED = 100",
    "configs/nets/__init__.py": "from .sub.seeds import seed",
    "configs/nets/sub/seeds.py": "import pathlib\n"
    "def seed(): return int(pathlib.Path(__file__).with_name('seed.txt').read_text())\n"
    "def later(): import lazy; return lazy.SEED",
    "configs/nets/sub/seed.txt": "20",
    "configs/lazy.py": "SEED = 3",
    "configs/unrelated.py": "import absent; print 'not even Python 3'",
}
WITH_DATA = ["--include=nets/**/*.txt", *TRAIN]
# A worker runs the config as `train` would, and then a function that imports another module.
SHOW = (
    "import runpy, sys; config = runpy.run_path(sys.argv[1].removeprefix('--config='))\n"
    "from nets.sub.seeds import later; print(config['get_config']()['seed'] + later())"
)
JOB = f'{shlex.quote(sys.executable)} -S -c {shlex.quote(SHOW)} "$3" > "$FAKES/seed$WORKER"'


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)) or name.startswith("nets."):
            del sys.modules[name]


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def sent(files):
    write(files)
    archive, _ = command.pack(Path("mine.py").resolve())
    return set(zipfile.ZipFile(io.BytesIO(archive.content)).namelist())


@pytest.fixture
def untried(monkeypatch):
    """Spares the process that tries the config, in tests of what is packed."""
    monkeypatch.setattr(command, "_try_as_a_worker", lambda *_: None)


@pytest.mark.slow
def test_a_changed_module_makes_another_job_which_uses_it(fakes, untried):
    write(PROJECT)
    fakes.existing()
    fakes.job("sleep 60")
    fakes.launch(*POD, "--detach", *WITH_DATA)
    assert "already" in fakes.launch(*POD, "--detach", *WITH_DATA).err
    write({"configs/lazy.py": "SEED = 4"})
    assert "is busy with" in fakes.launch(*POD, "--detach", *WITH_DATA, status=2).err
    fakes.launch(*POD, "--stop")
    fakes.job(JOB)
    fakes.launch(*POD, *WITH_DATA)
    assert (fakes.root / "seed1").read_text() == "124\n"


def test_modules_and_included_files_reach_a_container_up_to_the_limit(fakes):
    write(PROJECT)
    fakes.job(JOB)
    Path("configs/nets/table.txt").write_bytes(os.urandom(65_000))
    assert "at most 64 kB" in fakes.launch(*GKE, *WITH_DATA, status=2).err
    Path("configs/nets/table.txt").write_bytes(os.urandom(62_000))
    fakes.launch(*GKE, *WITH_DATA)
    assert (fakes.root / "seed").read_text() == "123\n"


def test_a_dry_run_lists_what_is_sent(fakes, untried):
    write(PROJECT | {"configs/nets/.key.txt": "", "outside.py": ""})
    said = fakes.launch(*POD, "--dry-run", *WITH_DATA).err
    names = "beside.py, lazy.py, mine.py, nets/__init__.py, nets/sub/seed.txt, nets/sub/seeds.py"
    assert "7 file(s)" in said and f": {names}, unrelated.py\n" in said


def test_data_secrets_environments_and_runs_stay_behind(untried, tmp_path_factory):
    code = {"mine.py", "nets/__init__.py", "nets/deep/tokens.py", "namespace/reader.py"}
    others = [
        *("prints/1/a.png", "namespace/a.png", "labels.csv", "run/model/weights.safetensors"),
        *(".env", "key.json", "nets/account.json", "my_secrets.py", "nets/API_KEYS.py"),
        *("credentials/load.py", ".git/hooks/hook.py", ".venv/a.py", "run/code/old.py"),
        *("venv/pyvenv.cfg", "venv/a.py", "conda/conda-meta/history", "conda/a.py"),
        *("random.py", "numpy/__init__.py", "fpvit/__init__.py", "nets/fast.so"),
    ]
    write(dict.fromkeys([*code, *others], ""))
    (elsewhere := tmp_path_factory.mktemp("elsewhere")).joinpath("private.py").touch()
    Path("linked").symlink_to(elsewhere)
    Path("nets/up").symlink_to("..")
    Path("disguised.py").symlink_to("key.json")
    assert sent({}) == code


def test_what_git_ignores_stays_behind_unless_it_ignores_the_config(untried):
    subprocess.run(["git", "init", "--quiet"], check=True)
    files = {"mine.py": "", "beside.py": "", "settings.py": "", ".gitignore": "settings.py"}
    assert sent(files) == {"mine.py", "beside.py"}
    assert sent({".gitignore": "*"}) == {"mine.py", "beside.py", "settings.py"}


def test_too_much_is_refused_before_any_of_it_is_read(fakes, monkeypatch):
    write({"configs/mine.py": PLAIN, "configs/big.py": ""})
    os.truncate("configs/big.py", 10**10)
    said = fakes.launch(*POD, *TRAIN, status=2).err
    assert "1,000 files and 20 MB" in said and "big.py" in said
    write({"configs/big.py": "", "configs/a.png": "", "configs/b.png": ""})
    monkeypatch.setattr(command, "MOST_FILES", 3)
    assert "at most 3 files" in fakes.launch(*POD, "--include=*.png", *TRAIN, status=2).err
    assert not fakes.calls()


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("absent*", "matches no file"), ("../*", "inside the config's"), ("/etc", "inside the")],
)
def test_a_mistaken_pattern_is_refused(fakes, untried, pattern, message):
    write({"configs/mine.py": PLAIN})
    assert message in fakes.launch(*POD, f"--include={pattern}", *TRAIN, status=2).err


@pytest.mark.parametrize("route", [POD, GKE], ids=["tpu-vm", "gke"])
def test_a_library_that_the_workers_lack_must_be_named(fakes, route):
    write({"configs/mine.py": f"import helper{PLAIN}", "configs/helper.py": "import iniconfig"})
    refusal = fakes.launch(*route, "--dry-run", *TRAIN, status=2 if route is POD else 0).err
    assert "needs iniconfig, which the workers will lack" in refusal
    named = fakes.launch(*route, "--dry-run", "--requirement=pytest", *TRAIN)  # It needs iniconfig.
    assert "will lack" not in named.err


@pytest.mark.slow
def test_fpvit_its_dependencies_and_optional_imports_are_neither_sent_nor_refused():
    config = """
import numpy, orbax.checkpoint
from flax import nnx
from google.cloud import storage
from fpvit.configs import tiny
try:
    import iniconfig
except ImportError:
    pass
get_config = tiny.get_config
"""
    assert sent({"mine.py": config}) == {"mine.py"}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (f"import my_secrets{PLAIN}", "No module named 'my_secrets'"),
        (f"__import__('ini' + 'config'){PLAIN}", "needs iniconfig"),
        (f"open('seed.json'){PLAIN}", "would raise FileNotFoundError.*--include"),
        ("import time\ndef get_config(): return {'seed': time.time()}", "other values"),
        (
            "try: import iniconfig; A = 1\nexcept ImportError: A = 2\n"
            "def get_config(): return {'seed': A}",
            "other values",
        ),
        (f"type Size = int{PLAIN}", "SyntaxError.*Python 3.11"),
        (f"import os; os._exit(3){PLAIN}", "an error that ended Python"),
    ],
)
def test_a_config_that_would_differ_on_the_workers_is_refused(config, message):
    with pytest.raises(InputError, match=message):
        sent({"mine.py": config, "seed.json": "1", "my_secrets.py": ""})


def test_a_module_outside_the_configs_folder_is_refused(fakes):
    write({"configs/mine.py": f"import outside{PLAIN}", "outside.py": ""})
    assert "Keep its modules in its folder" in fakes.launch(*POD, *TRAIN, status=2).err


def test_a_requirement_must_be_installed_here():
    with pytest.raises(InputError, match="not installed here"):
        command.pack(Path("mine.py"), ["no-such-distribution"])


def test_a_plugin_file_is_sent_and_a_module_that_the_workers_lack_is_refused(fakes):
    write({"own.py": "import beside", "beside.py": "print('loaded')"})
    fakes.existing()
    fakes.job(f'{shlex.quote(sys.executable)} -S "${{5#--plugin=}}" > "$FAKES/said$WORKER"')
    embed = ["--", "embed", "gs://b/prints", "--out=gs://b/vectors.npz"]
    fakes.launch(*POD, *embed, "--plugin=own.py")
    assert (fakes.root / "said1").read_text() == "loaded\n"
    assert "lack the module own" in fakes.launch(*POD, *embed, "--plugin=own", status=2).err


def test_the_workers_get_the_model_that_this_machine_would_use(fakes, monkeypatch):
    fakes.existing()
    monkeypatch.setenv("FPVIT_MODEL", "latest")
    fakes.launch(*POD, "--", "embed", "gs://b/prints", "--out=gs://b/vectors.npz")
    assert "--model=latest" in fakes.words(0)


@pytest.mark.parametrize("route", ["tpu-vm", "gke"])
def test_an_enrolment_gets_the_default_model_in_case_its_gallery_is_new(route, fakes, monkeypatch):
    line = POD if route == "tpu-vm" else [*GKE, "--accelerator-type=v6e-4", "--extra=--storage=d"]
    line = [*line, "--", "enroll", "/disk/new.db", "gs://b/prints"]
    monkeypatch.setenv("FPVIT_MODEL", "my/model")
    assert "cannot see this machine's my/model" in fakes.launch(*line, status=2).err
    monkeypatch.setenv("FPVIT_MODEL", "v1")
    assert "env FPVIT_MODEL=v1 " in fakes.launch(line[0], "--dry-run", *line[1:]).out


@pytest.mark.parametrize(
    ("line", "takes_it"),
    [
        ("reenroll old.db prints --out new.db", True),
        ("evaluate prints --scores s.csv --rerank --out report", True),
        ("evaluate prints --scores s.csv --out report", False),
        ("search old.db prints", False),
        ("check old.db", False),
    ],
)
def test_only_a_command_that_would_use_the_default_model_is_given_it(line, takes_it, monkeypatch):
    monkeypatch.setenv("FPVIT_MODEL", "v1")
    words, _ = launch._as_on_the_workers(line.split(), "--")
    assert ("--model=v1" in words) == takes_it


@pytest.mark.slow
def test_the_example_of_a_users_own_network_is_checked_and_sent(fakes, real_check):
    example = Path(__file__).parents[2] / "docs/examples/my_parts.py"
    done = fakes.launch(*GKE, "--dry-run", *TRAIN[:2], f"--config={example}", *TRAIN[3:])
    assert "and 65,000 in the classifier" in done.err
    assert "--config=fpvit-config-" in done.out
