"""Runs every notebook in plain Jupyter, at a small size. test_in_colab.py runs them as in Colab."""

import importlib.metadata
import importlib.util
import json
import subprocess
import zipfile

import pytest

import fpvit
from tests.notebooks.running import NOTEBOOKS, execute, filled_in
from tests.support import ON_CPU, PLAIN_RUN

NAMES = sorted(file.stem for file in NOTEBOOKS.glob("*.ipynb"))


@pytest.mark.slow
def test_match(tmp_path):
    shown = execute(filled_in("1_match"), tmp_path, ON_CPU)
    assert shown.pictures == 3
    assert shown.text.index("match=True") < shown.text.index("match=False")
    assert "000001_2 is first finger" in shown.text
    assert "000003_1 is nobody here" in shown.text


@pytest.mark.slow
def test_train(tmp_path):
    small = {key: value for key, value in PLAIN_RUN.items() if key != "total_steps"}
    small |= {"model.map_cell_px": 4, "model.code_width": 64}
    notebook = filled_in("2_train", FOLDER="out", FINGERS=16, STEPS=4, OVERRIDES=small)
    assert execute(notebook, tmp_path, ON_CPU).pictures == 2
    tuned = json.loads((tmp_path / "out/tuned/model/model.json").read_text())["training"]
    assert (tuned["data"], tuned["before"]["total_steps"]) == ("synthetic", 4)
    assert tuned["data_identity"] != tuned["before"]["data_identity"]


@pytest.mark.slow
def test_explore(run, tmp_path):
    images = fpvit.synthesize(tmp_path / "few", fingers=3, impressions=2)
    shown = execute(filled_in("3_explore", WORKDIR=run, IMAGES=images, FINGERS=4), tmp_path, ON_CPU)
    assert shown.pictures == 11
    assert "on 12 prints" in shown.text
    for title in ("95% interval", "ZeroFMR", "Paired differences", "Config keys that differ"):
        assert title in shown.text
    for title in ("clean against varied", "Impostors from the same person", r"\toprule"):
        assert title in shown.text


@pytest.mark.slow
def test_export(run, tmp_path):
    shown = execute(filled_in("4_export", MODEL=run / "checkpoints/3"), tmp_path, ON_CPU)
    assert "('cpu', 'cuda', 'tpu')" in shown.text
    (archive,) = tmp_path.glob("export-*.zip")
    assert sum(name.endswith(".golden.npz") for name in zipfile.ZipFile(archive).namelist()) == 2


def install_cell(name, source=""):
    cells = filled_in(name, SOURCE=source).cells
    first = next(cell for cell in cells if cell.cell_type == "code")
    return first.source.removesuffix("%matplotlib inline")


@pytest.mark.parametrize("name", NAMES)
def test_all_notebooks_install_alike_and_are_stored_without_outputs(name):
    assert not any(cell.get("outputs") for cell in filled_in(name).cells)
    assert install_cell(name).replace("[onnx]", "") == install_cell(NAMES[0])


@pytest.mark.parametrize(
    ("source", "url"),
    [("git+file:///a b", "git+file:///a b"), ("/my wheels/f.whl", "file:///my%20wheels/f.whl")],
)
def test_the_install_cell_keeps_what_a_runtime_cannot_swap(source, url, monkeypatch):
    lines, done = [], subprocess.CompletedProcess([], 0)
    monkeypatch.setattr(subprocess, "run", lambda line, **_: lines.append(line) or done)
    exec(install_cell("1_match", source), {})
    kept = ("jax", "jaxlib", "numpy", "protobuf")
    pins = [f"{name}=={importlib.metadata.version(name)}" for name in kept]
    assert [line[-5:] for line in lines] == [[f"fpvit @ {url}", *pins]]


def test_the_install_cell_shows_why_pip_failed(monkeypatch):
    failed = subprocess.CompletedProcess([], 1, stderr="ERROR: a conflict")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: failed)
    with pytest.raises(RuntimeError, match=r"(?s)ERROR: a conflict.*Check SOURCE"):
        exec(install_cell("1_match", "f.whl"), {})


def test_the_install_cell_asks_for_a_restart_if_pip_replaced_an_imported_package(
    tmp_path, monkeypatch
):
    def pip(*_, **__):
        (info := tmp_path / "filelock-99.dist-info").mkdir()
        (info / "METADATA").write_text("Name: filelock\nVersion: 99\n")
        monkeypatch.syspath_prepend(tmp_path)
        return subprocess.CompletedProcess([], 0)

    importlib.import_module("filelock")
    monkeypatch.setattr(subprocess, "run", pip)
    with pytest.raises(RuntimeError, match=r"replaced filelock, .* Restart session"):
        exec(install_cell("1_match", "f.whl"), {})
