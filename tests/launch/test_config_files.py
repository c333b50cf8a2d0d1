"""Tests that the modules which a config imports reach the workers."""

import io
import json
import os
import shlex
import sys
import zipfile
from pathlib import Path

import pytest

from fpvit.errors import InputError
from fpvit.launch import config_files
from fpvit.launch.config_files import pack_config

POD = ["tpu-vm", "--name=pod", "--zone=us-east5-b"]
GKE = shlex.split("gke --name=r --cluster=c --image=i --zone=us-east5-b --accelerator-type=v6e-8")
TRAIN = ["--", "train", "--config=configs/mine.py", "--data=gs://b/d", "--workdir=gs://b/run"]
PLAIN = "\ndef get_config(): return {'seed': 1}\n"
PROJECT = {
    "configs/mine.py": "import beside\nfrom nets import seed\n"
    "def get_config(): return {'seed': beside.SEED + seed()}",
    "configs/beside.py": "import deeper\nSEED = deeper.SEED",
    "deeper.py": "SEED = 100",
    "nets/__init__.py": "from .sub.seeds import seed",
    "nets/sub/seeds.py": "import pathlib\n"
    "def seed(): return int(pathlib.Path(__file__).with_name('seed.txt').read_text())\n"
    "def later(): import lazy; return lazy.SEED",
    "nets/sub/seed.txt": "20",
    "nets/.env": "not for the workers",
    "lazy.py": "SEED = 3",
    "unrelated.py": "import absent",
}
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


def sent(files, *requirements):
    write(files)
    return set(pack_config(Path("mine.py"), requirements).names)


@pytest.mark.slow
def test_a_second_launch_on_a_tpu_uses_the_changed_modules(fakes):
    write(PROJECT)
    fakes.existing()
    fakes.job(JOB)
    assert "sent with beside.py, deeper.py, lazy.py, nets." in fakes.launch(*POD, *TRAIN).err
    assert (fakes.root / "seed1").read_text() == "123\n"
    write({"lazy.py": "SEED = 4"})
    fakes.launch(*POD, *TRAIN)
    assert (fakes.root / "seed1").read_text() == "124\n"
    assert not list((fakes.root / "workers").rglob(".env"))


@pytest.mark.slow
def test_a_changed_module_makes_it_another_job_than_the_one_that_runs(fakes):
    write(PROJECT)
    fakes.existing()
    fakes.job("sleep 60")
    fakes.launch(*POD, "--detach", *TRAIN)
    assert "already" in fakes.launch(*POD, "--detach", *TRAIN).err
    write({"lazy.py": "SEED = 4"})
    assert "is busy with" in fakes.launch(*POD, "--detach", *TRAIN, status=2).err


def test_modules_reach_a_container_up_to_the_limit(fakes):
    write(PROJECT)
    fakes.job(JOB)
    Path("nets/table.bin").write_bytes(os.urandom(65_000))
    assert "at most 64 kB" in fakes.launch(*GKE, *TRAIN, status=2).err
    Path("nets/table.bin").write_bytes(os.urandom(62_000))
    fakes.launch(*GKE, *TRAIN)
    assert (fakes.root / "seed").read_text() == "123\n"


@pytest.mark.parametrize("route", [POD, GKE], ids=["tpu-vm", "gke"])
def test_a_library_that_the_workers_lack_must_be_named(fakes, route):
    write({"configs/mine.py": f"import helper{PLAIN}", "helper.py": "def f(): import iniconfig"})
    refusal = fakes.launch(*route, "--dry-run", *TRAIN, status=2 if route is POD else 0).err
    assert "helper.py imports iniconfig, which the workers will lack" in refusal
    named = fakes.launch(*route, "--dry-run", "--requirement=pytest", *TRAIN)  # It needs iniconfig.
    assert "will lack" not in named.err


@pytest.mark.slow
def test_fpvit_its_dependencies_and_optional_imports_are_neither_sent_nor_refused():
    config = """
import contextlib, os.path, typing
import numpy
from fpvit.configs import tiny
try:
    import iniconfig, mine_too
except ImportError:
    pass
try:
    import tomllib
except ImportError:
    import an_older_tomllib
with contextlib.suppress(ImportError):
    import absent
if typing.TYPE_CHECKING:
    import pytest
def network():
    from flax import nnx
    from google.cloud import storage
    import orbax.checkpoint
get_config = tiny.get_config
"""
    assert sent({"mine.py": config, "mine_too.py": ""}) == {"mine_too.py"}


def test_computed_imports_changed_paths_and_namespace_packages_are_followed():
    config = "import importlib, sys\nsys.path.insert(0, 'lib')\nimportlib.import_module('a' + 'b')"
    files = {"lib/ab.py": "from data import reader", "data/reader.py": "", "data/print.png": ""}
    assert sent({"mine.py": config + PLAIN, **files}) == {"ab.py", "data/reader.py"}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (f"def f(): import absent{PLAIN}", "imports absent, which cannot be found"),
        (f"__import__('ini' + 'config'){PLAIN}", "No module named 'iniconfig'"),
        (f"open('seed.json'){PLAIN}", "would raise FileNotFoundError"),
        ("import time\ndef get_config(): return {'seed': time.time()}", "other values"),
        (
            "try: import iniconfig; A = 1\nexcept ImportError: A = 2\n"
            "def get_config(): return {'seed': A}",
            "other values",
        ),
        (f"def f(): import newer{PLAIN}", "not valid Python 3.11"),
        (f"import big{PLAIN}", "starting with .*big/weights.npy"),
        (f"import built{PLAIN}", "fast.so, which was compiled"),
    ],
)
def test_a_config_that_would_differ_on_the_workers_is_refused(config, message, monkeypatch):
    monkeypatch.setattr(config_files, "MOST_BYTES", 1000)
    write({"seed.json": json.dumps(1), "newer.py": "type Size = int"})
    write({"big/__init__.py": "", "big/weights.npy": "x" * 1001})
    with pytest.raises(InputError, match=message):
        sent({"mine.py": config, "built/__init__.py": "", "built/fast.so": ""})


def test_a_requirement_must_be_installed_here():
    with pytest.raises(InputError, match="not installed here"):
        sent({"mine.py": PLAIN}, "no-such-distribution")


def test_a_link_to_a_parent_folder_is_not_followed():
    write({"mine.py": f"import nets{PLAIN}", "nets/__init__.py": ""})
    Path("nets/up").symlink_to("..")
    archive = zipfile.ZipFile(io.BytesIO(pack_config(Path("mine.py")).archive))
    assert len(archive.namelist()) == 2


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


@pytest.mark.slow
def test_the_example_of_a_users_own_network_is_checked_and_sent(fakes, real_check):
    example = Path(__file__).parents[2] / "docs/examples/my_parts.py"
    done = fakes.launch(*GKE, "--dry-run", *TRAIN[:2], f"--config={example}", *TRAIN[3:])
    assert "and 65,000 in the classifier" in done.err
    assert "--config=fpvit-config-" in done.out
