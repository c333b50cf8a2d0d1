import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fpvit
from fpvit.cli.main import main
from fpvit.inference import model_files
from fpvit.inference.model import load_model, save_model
from tests.support import ON_CPU, changed_copy

STORED = Path(__file__).parents[1] / "stored/v1"
OTHER, PRINT = STORED / "run/model", STORED / "prints/000001_1.png"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FPVIT_MODEL", raising=False)


def name_in(file):
    return json.loads(Path(file).read_text())["name"]


@pytest.mark.parametrize("name", model_files.PACKAGED)
def test_a_name_keeps_its_identity(name):
    """Stored files rely on the digest. If this fails, restore the digest and do not pin another."""
    assert load_model(name).identity.digest == model_files.PACKAGED[name].digest


@pytest.mark.parametrize("name", ["v2", "v3", "vit1"])
def test_a_name_keeps_its_vectors(name):
    """Users store these vectors. The bound allows only for another processor's rounding."""
    golden = np.load(STORED.parent / f"model_{name}.npz")["embeddings"]
    found = fpvit.embed(STORED / "prints", name, workers=1).embeddings
    assert (found * golden).sum(1).min() > 0.999


@pytest.mark.parametrize(("text", "name"), [("v1", "v1"), ("v2", "v2"), ("latest", "v3")])
def test_what_every_name_means_today(text, name):
    assert model_files.packaged_name(text)
    assert load_model(text).identity.name == model_files.recorded_name(text) == name
    assert not model_files.packaged_name(f"./{text}")
    assert model_files.model_path(Path(text)) == Path(text)


def test_a_name_of_the_future_says_what_there_is():
    for name in ("v4", "vit2"):
        assert not model_files.packaged_name(name)
        with pytest.raises(fpvit.InputError, match=f"no model {name}.* It has v1, v2, v3, vit1"):
            fpvit.load(name)


def test_a_folder_wins_over_a_name_but_not_over_no_name():
    for text in ("v1", "v2", "latest"):
        shutil.copytree(OTHER, text)
    widths = {text: fpvit.load(text).width for text in ("v1", "v2", "latest", None)}
    assert widths == {"v1": 8, "v2": 8, "latest": 8, None: 1024}
    assert not model_files.packaged_name("v1")
    assert model_files.recorded_name("v1") == str(Path("v1").resolve())


def test_no_name_means_the_newest_model_and_needs_no_jax():
    script = "from fpvit.inference.model_files import *"
    script += "; print(recorded_name(None), 'jax' in os.sys.modules)"
    environment = ON_CPU | {"FPVIT_MODEL": ""}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert (done.stdout, done.stderr) == (b"v3 False\n", b"")


def test_the_variable_stands_in_only_for_a_missing_name(monkeypatch):
    monkeypatch.setenv("FPVIT_MODEL", str(OTHER))
    assert (fpvit.load().width, fpvit.load("v2").width) == (8, 1024)
    assert list(fpvit.explain(PRINT, "out")["prints"][PRINT.stem]["share_of_print"]) == ["run"]
    monkeypatch.setenv("FPVIT_MODEL", "absent")
    with pytest.raises(fpvit.InputError, match=r"absent \(from FPVIT_MODEL\) holds no model"):
        fpvit.load()


def test_a_gallery_keeps_its_model_whatever_the_variable_says(monkeypatch):
    monkeypatch.setenv("FPVIT_MODEL", str(OTHER))
    fpvit.Gallery("people.db").enroll(PRINT)
    for value in ("v1", "absent", ""):
        monkeypatch.setenv("FPVIT_MODEL", value)
        (result,) = fpvit.Gallery("people.db").search(PRINT, threshold=0.999)
        assert result.id == PRINT.stem
    with pytest.raises(fpvit.InputError, match="another model"):
        fpvit.Gallery("people.db", "latest")


def test_a_gallery_warns_that_the_default_models_vectors_are_not_its_own(monkeypatch, caplog):
    def warns(*model):
        caplog.clear()
        gallery = fpvit.Gallery("people.db", *model)
        gallery.add(["a"], np.eye(1024)[:1])
        gallery.search_embeddings(np.eye(1024)[:1])
        return caplog.text.count("needs vectors of v2")

    assert (warns("v2"), warns()) == (0, 2)
    monkeypatch.setenv("FPVIT_MODEL", "v2")
    assert not warns()


def test_files_record_the_real_name(capsys):
    save_model(load_model("latest"), Path("copy"))
    assert name_in("copy/model.json") == "v3"
    fpvit.Gallery("people.db", "latest").add(["a"], np.eye(1024)[:1])
    for path in ("latest", "copy", "people.db"):
        assert main(["info", path]) == 0
        assert "model           v3\n" in capsys.readouterr().out
    fused = fpvit.fuse(["latest", "copy"], "fused")
    assert [member["model"] for member in load_model(fused).training["members"]] == ["v3"] * 2
    assert name_in("fused/model.json") is None


@pytest.mark.slow
def test_a_report_has_the_real_name():
    prints = STORED.parents[1] / "released/data/prints"
    for model, name in [("latest", "v3"), ((), "v3")]:
        metrics = fpvit.evaluate(prints, out="out", models=model)
        assert list(metrics["systems"]) == [name]


def test_an_identity_follows_the_weights_and_the_canvas_alone():
    identity = load_model(OTHER).identity
    assert load_model(changed_copy(OTHER, Path("a"), training={"step": 0})).identity == identity
    assert load_model(changed_copy(OTHER, Path("b"), nudge=1e-3)).identity != identity
    canvas = fpvit.CanvasSettings(window_px=300, size_px=64)
    assert load_model(changed_copy(OTHER, Path("c"), canvas=canvas)).identity != identity
