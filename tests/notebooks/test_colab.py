"""Tests fpvit.colab and the notebooks' install cell. test_in_colab.py runs the whole notebooks."""

import importlib
import importlib.metadata
import importlib.util
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from fake_buckets import on_disk

import fpvit
from fpvit import colab
from fpvit.base.checksums import sealed
from fpvit.evaluation.labelled import held_out_prints
from tests.notebooks.running import FAKE_COLAB, NOTEBOOKS, filled_in
from tests.support import SMALL_CANVAS

NAMES = sorted(file.stem for file in NOTEBOOKS.glob("*.ipynb"))
FEW = {"fingers": 2, "impressions": 2}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


@pytest.fixture
def in_colab(tmp_path, monkeypatch):
    """Gives the folder of the files that the browser will upload."""
    monkeypatch.setenv("FAKE_COLAB", str(tmp_path))
    monkeypatch.syspath_prepend(FAKE_COLAB)
    (tmp_path / "content").mkdir()
    monkeypatch.chdir(tmp_path / "content")
    importlib.import_module("google.colab")
    (tmp_path / "to-upload").mkdir()
    yield tmp_path / "to-upload"
    for name in [name for name in sys.modules if name.startswith("google.colab")]:
        del sys.modules[name]


def zipped(path, *names):
    with zipfile.ZipFile(path, "w") as archive:
        for name in names:
            archive.writestr(name, name)
    return path


def files_in(folder):
    found = filter(Path.is_file, Path(folder).rglob("*"))
    return sorted(file.relative_to(folder).as_posix() for file in found)


def test_an_upload_can_mix_zips_and_loose_files_and_can_be_repeated(in_colab):
    zipped(in_colab / "a.ZIP", "1_1.png", "__MACOSX/._1_1.png")
    zipped(in_colab / "b.zip", "1_1.png")
    (in_colab / "2_1.png").touch()
    for _ in range(2):
        assert files_in(colab.fetch_prints("upload")) == ["2_1.png", "a/1_1.png", "b/1_1.png"]
    assert not files_in(Path.cwd())


def test_a_zip_in_a_bucket_is_unpacked_after_a_sign_in(in_colab, bucket):
    zipped(on_disk(f"{bucket}/p.zip"), "mine/left/1.png", "mine/right/1.png")
    assert files_in(colab.fetch_prints(f"{bucket}/p.zip")) == ["left/1.png", "right/1.png"]
    assert (in_colab.parent / "colab-calls.txt").read_text() == "sign in\n"


def test_bad_sources_are_named(in_colab):
    with pytest.raises(fpvit.InputError, match="No file was uploaded"):
        colab.fetch_prints("upload")
    (in_colab / "cut.zip").write_bytes(b"PK")
    with pytest.raises(fpvit.InputError, match=r"cut\.zip cannot be unpacked"):
        colab.fetch_prints("upload")
    with pytest.raises(fpvit.InputError, match=r"no file drive/MyDrive/gone\.zip"):
        colab.fetch_prints("drive/MyDrive/gone.zip")


def test_jupyter_cannot_upload_and_mounts_nothing(tmp_path):
    with pytest.raises(fpvit.InputError, match="Only Colab"):
        colab.fetch_prints("upload")
    colab.flush(colab.connect(str(tmp_path / "drive/MyDrive/run")))
    assert not any(tmp_path.iterdir())


def test_kept_shards_are_repaired_but_never_passed_off_as_others(tmp_path):
    out = tmp_path / "shards"
    identity = colab.keep_shards(FEW, out, canvas=SMALL_CANVAS).identity
    with pytest.raises(fpvit.InputError, match=r"made with source = \{'fingers': 2"):
        colab.keep_shards(FEW | {"fingers": 3}, out, canvas=SMALL_CANVAS)
    with pytest.raises(fpvit.InputError, match="made with canvas"):
        colab.keep_shards(FEW, out, canvas=fpvit.CanvasSettings())
    (out / "features.json").unlink()
    repaired = colab.keep_shards(FEW, out, canvas=SMALL_CANVAS)
    assert (repaired.identity, len(repaired.read(range(4)))) == (identity, 4)


def test_a_folder_of_other_files_is_not_replaced(tmp_path):
    (tmp_path / "shards").mkdir()
    (tmp_path / "shards/thesis.txt").touch()
    with pytest.raises(fpvit.InputError, match="Choose an empty folder"):
        colab.keep_shards(FEW, tmp_path / "shards", canvas=SMALL_CANVAS)
    assert files_in(tmp_path) == ["shards/thesis.txt"]


@pytest.mark.parametrize("lost", [None, "default/manifest.ocdbt", "default/_METADATA"])
def test_recover_sets_aside_only_a_checkpoint_that_lacks_a_file(lost, in_colab, run):
    workdir = Path(colab.connect("drive/MyDrive/run"))
    shutil.copytree(run, workdir)
    if lost:
        (workdir / "checkpoints/6" / lost).unlink()
    colab.recover(workdir)
    older, newer = sorted(step.name for step in (workdir / "checkpoints").iterdir())
    assert older == "3"
    assert newer.endswith(".incomplete") if lost else newer == "6"


def test_a_run_in_a_bucket_finds_its_held_out_prints(run, shards, bucket, tmp_path):
    """Only the labels are read, since ArrayRecord would take a gs:// path to the real service."""
    shutil.copytree(shards.path, on_disk(f"{bucket}/shards"))
    document = json.loads((run / "run.json").read_text())
    document["data"]["path"] = f"{bucket}/shards"
    (tmp_path / "run.json").write_text(json.dumps(sealed(document)))
    assert held_out_prints(tmp_path).names == held_out_prints(run).names != []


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
