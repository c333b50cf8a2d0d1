"""Tests what the workers of a TPU VM install."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from fpvit.cli.launchers import package

ROOT = Path(__file__).parents[2]
CONSTRAINTS = (ROOT / "fpvit/constraints.txt").read_text()
CREATE = ["tpu-vm", "--name=pod", "--zone=us-central2-b", "--create", "--accelerator-type=v4-16"]
EMBED = ["--", "embed", "gs://b/prints", "--out=gs://b/o.npz"]
OTHER_PINS = "jax==1.0 ; python_version < '3.12'  # A comment.\njax==2.0 ; python_version >= '3.12'"


def wheel(fields="", constraints=None, name="fpvit-9-py3-none-any.whl", extra="tpu"):
    with zipfile.ZipFile(name, "w") as made:
        metadata = f"Metadata-Version: 2.1\nName: fpvit\nVersion: 9\nProvides-Extra: {extra}\n"
        made.writestr("fpvit-9.dist-info/METADATA", metadata + fields)
        if constraints:
            made.writestr("fpvit/constraints.txt", constraints)
    return name


@pytest.fixture(autouse=True)
def one_worker(fakes):
    fakes.arrange(workers=1)


def on_worker(fakes, name):
    return (fakes.root / "workers/0" / name).read_text()


def test_workers_get_the_dockerfiles_python_and_the_constraints(fakes):
    fakes.launch(*CREATE, "--requirement=einops>=0.1", *EMBED)
    pythons = set(re.findall(r"FROM python:([\d.]+)", (ROOT / "Dockerfile").read_text()))
    assert {on_worker(fakes, "python")} == pythons
    assert on_worker(fakes, "constrained") == CONSTRAINTS
    assert on_worker(fakes, "installed") == f"./{package.OWN_WHEEL}[tpu] einops>=0.1"


@pytest.mark.parametrize("constraints", [OTHER_PINS, None])
def test_a_given_wheel_is_sent_as_it_is_and_brings_its_own_constraints(fakes, constraints):
    name = wheel("Requires-Dist: jax<2\nRequires-Dist: jax>5; extra == 'cuda'\n", constraints)
    fakes.launch(*CREATE, "--package", name, *EMBED)
    assert (fakes.root / "workers/0" / name).read_bytes() == Path(name).read_bytes()
    assert on_worker(fakes, "constrained") == (constraints or CONSTRAINTS)


@pytest.mark.parametrize("constraints", [OTHER_PINS, None])
def test_a_url_brings_its_own_constraints(fakes, constraints):
    if constraints:
        (fakes.root / "constraints.txt").write_text(constraints)
    fakes.launch(*CREATE, "--package=git+https://git.invalid/fpvit", *EMBED)
    assert on_worker(fakes, "constrained") == (constraints or CONSTRAINTS)


@pytest.mark.parametrize(
    ("made", "message"),
    [
        ({"fields": "Requires-Python: >=3.12\n"}, "needs Python >=3.12"),
        ({"fields": "Requires-Dist: jax>=0.12.1\n"}, "needs jax>=0.12.1"),
        ({"fields": "Requires-Dist: jax>1; extra == 'tpu'\n", "constraints": OTHER_PINS}, "n 1.0"),
        ({"constraints": "jax==2.0 ; python_version >= '3.12'"}, "pin no jax"),
        ({"extra": "cuda"}, "no extra 'tpu'"),
        ({"name": "fpvit-9-cp312-cp312-linux_x86_64.whl"}, "not for the workers"),
        ({"name": "fpvit-9-py3-none-macosx_14_0_arm64.whl"}, "not for the workers"),
        ({"name": "fpvit-9-py3-none-any (1).whl"}, "any (1).whl is not"),
        ({"name": "other-9-py3-none-any.whl"}, "not the name of a wheel of fpvit"),
    ],
)
def test_a_wheel_that_cannot_be_installed_is_refused(fakes, made, message):
    assert message in fakes.launch(*CREATE, "--package", wheel(**made), *EMBED, status=2).err
    assert not fakes.calls()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--package=https://", "not a valid URL"),
        ("--package=https://x.invalid/fpvit-9-cp313-cp313-win_amd64.whl", "not for the workers"),
        ("--requirement=numpy<2", "needs numpy<2"),
        ("--requirement=two words", "is not a requirement"),
    ],
)
def test_another_request_that_cannot_be_installed_is_refused(fakes, flag, message):
    assert message in fakes.launch(*CREATE, flag, *EMBED, status=2).err
    assert not fakes.calls()


def test_pip_installs_the_packed_wheel_with_its_command(own_wheel, tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-compile"]
    subprocess.run([*pip, f"--target={tmp_path}", own_wheel], check=True, capture_output=True)
    assert "fpvit.cli.main" in (tmp_path / "bin/fpvit").read_text()
    assert (tmp_path / "fpvit/constraints.txt").read_text() == CONSTRAINTS
