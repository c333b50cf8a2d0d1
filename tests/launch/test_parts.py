import ast
import io
import json
import os
import platform
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from fpvit.base.hardware import tpu_slice
from fpvit.cli.launchers import package, shell, worker
from fpvit.cli.launchers.gcloud import Gcloud, Logs, Phase

ROOT = Path(__file__).parents[2]


def docker_sources():
    lines = (line.split() for line in (ROOT / "Dockerfile").read_text().splitlines())
    return [n for w in lines if w[:1] == ["COPY"] and not w[1].startswith("--") for n in w[1:-1]]


def test_the_packed_wheel_has_the_whole_package_and_its_extras(own_wheel):
    with zipfile.ZipFile(own_wheel) as wheel:
        names = wheel.namelist()
        metadata = wheel.read(next(name for name in names if name.endswith("METADATA"))).decode()
    assert {"fpvit/configs/tiny.py", "fpvit/data_prep/__init__.py", "fpvit/py.typed"} < {*names}
    assert any(name.endswith(".safetensors") for name in names)
    assert not any("__pycache__" in name or "tests/" in name for name in names)
    assert "Provides-Extra: tpu" in metadata and "Requires-Dist: jax[tpu]" in metadata


def test_docker_is_sent_just_what_the_dockerfile_copies():
    rules = (ROOT / ".dockerignore").read_text().splitlines()
    assert "*" in rules
    assert {rule[1:] for rule in rules if rule.startswith("!")} == {*docker_sources()}


@pytest.mark.slow
def test_what_the_dockerfile_copies_builds_the_same_package(tmp_path, own_wheel):
    (source := tmp_path / "source").mkdir()
    for name in docker_sources():
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    build = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir=dist", "."]
    # Optimising the kernels would take most of the time, and the last such flag wins.
    (compiler := tmp_path / "cc").write_text('#!/bin/sh\nexec cc "$@" -O0\n')
    compiler.chmod(0o755)
    env = os.environ | {"CC": str(compiler)}
    subprocess.run(build, cwd=source, env=env, check=True, capture_output=True)
    (file,) = (source / "dist").iterdir()
    with zipfile.ZipFile(file) as built, zipfile.ZipFile(own_wheel) as ours:
        first, second = ({n for n in w.namelist() if n.startswith("fpvit/")} for w in (built, ours))
    # A checkout has compiled kernels only if it was installed in place.
    builds = {f"fpvit/base/native/{name}.abi3.so" for name in ("portable", "avx2", "avx512")}
    assert first - builds == second - builds and first >= second
    assert "fpvit/base/native/portable.abi3.so" in first or not shutil.which("cc")
    if (sys.platform, platform.machine()) == ("linux", "x86_64"):
        assert package.Package(str(file)).wheel == file.name


def test_the_launchers_import_no_numerical_library():
    modules = ", ".join(f"fpvit.cli.launchers.{name}" for name in ("tpu_vm", "gke", "slurm"))
    code = f"import sys, {modules}; print({{'jax', 'numpy'}} & {{*sys.modules}})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_the_worker_file_needs_only_an_old_python():
    tree = ast.parse(Path(worker.__file__).read_text(), feature_version=(3, 8))
    modules = {n.module for n in ast.walk(tree) if isinstance(n, ast.ImportFrom)}
    modules |= {n.names[0].name for n in ast.walk(tree) if isinstance(n, ast.Import)}
    assert modules < sys.stdlib_module_names


@pytest.mark.parametrize(
    ("name", "devices"),
    [("v3-32", 32), ("v4-32", 16), ("v5litepod-16", 16), ("v5p-8", 4), ("v6e-4x4", 16)],
)
def test_a_types_name_gives_its_devices(name, devices):
    assert tpu_slice(name).hardware.devices == devices


def test_a_queued_resource_with_other_tpus_is_not_ours_to_delete():
    specs = [{"nodeId": "pod"}, {"nodeId": "other"}]
    request = {"name": "q/pod", "state": {"state": "ACTIVE"}, "tpu": {"nodeSpec": specs}}
    node = {"name": "n/pod", "state": "READY"}
    state = Gcloud("pod", "us-east5-b", None).parse_state([request], [node])
    assert (state.phase, state.queued_resource) == (Phase.READY, None)


def test_a_garbled_piece_of_a_log_is_asked_for_again(capsys):
    first, second, third = (
        worker.MARK + json.dumps({"log": "w.stdout", "host": "h", "at": at, "text": text})
        for at, text in [(0, "a\n\xc3"), (3, "\xb6\n"), (5, "c\n")]
    )
    logs = Logs()
    logs.read("\n".join([first, second[:30] + third, third]))
    assert logs.offsets() == ["w.stdout=3"]
    logs.read("\n".join([first, second, third]))
    assert capsys.readouterr().out == "a\nö\nc\n"


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1", "ascii"])
def test_printed_words_are_the_same_bytes_to_bash(awkward, encoding, monkeypatch):
    printed = io.TextIOWrapper(io.BytesIO(), encoding, errors="backslashreplace")
    monkeypatch.setattr(sys, "stdout", printed)
    words = [*awkward, "größe", "a\rb\x1b[2J"]
    print(shell.join(["printf", "%s\\0", *words]), flush=True)
    echoed = subprocess.check_output(["bash"], input=printed.buffer.getvalue())
    assert echoed.split(b"\0")[:-1] == list(map(os.fsencode, words))


def test_a_tool_that_hangs_counts_as_failed():
    done = shell.capture(["sleep", "30"], 0.05)
    assert done.returncode and "No answer" in shell.stderr_tail(done)
