"""Runs every cell of every notebook, with the parameters cut down."""

import importlib.metadata
import json
import subprocess
from pathlib import Path

import nbclient
import nbformat
import pytest

import fpvit
from tests.support import ON_CPU, PLAIN_RUN

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


def execute(name, folder, **parameters):
    """Returns the number of pictures, and all the text."""
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4)
    for cell in notebook.cells:
        if "parameters" in cell.metadata.get("tags", []):
            cell.source += f"\nglobals().update({json.loads(json.dumps(parameters, default=str))})"
    client = nbclient.NotebookClient(notebook, resources={"metadata": {"path": folder}})
    outputs = [out for cell in client.execute(env=ON_CPU).cells for out in cell.get("outputs", [])]
    text = "".join(out.get("text") or out.get("data", {}).get("text/plain", "") for out in outputs)
    return sum("image/png" in out.get("data", {}) for out in outputs), text


def test_match(tmp_path):
    pictures, text = execute("1_match", tmp_path)
    assert pictures == 3
    assert text.index("match=True") < text.index("match=False")
    assert "000001_2 is first finger" in text
    assert "000003_1 is nobody here" in text


def test_train(tmp_path):
    small = {key: value for key, value in PLAIN_RUN.items() if key != "total_steps"}
    assert execute("2_train", tmp_path, FINGERS=8, STEPS=4, OVERRIDES=small)[0] == 2
    tuned = json.loads((tmp_path / "demo/train/tuned/model/model.json").read_text())["training"]
    assert (tuned["data"], tuned["before"]["total_steps"]) == ("worn", 4)


def test_explore(run, tmp_path):
    images = fpvit.synthesize(tmp_path / "few", fingers=3, impressions=2)
    pictures, text = execute("3_explore", tmp_path, WORKDIR=run, IMAGES=images)
    assert pictures == 9
    assert "on 12 prints" in text


def test_export(run, tmp_path):
    assert "('cpu', 'cuda', 'tpu')" in execute("4_export", tmp_path, MODEL=run / "checkpoints/3")[1]
    assert len(list(tmp_path.glob("export-*/model.*.golden.npz"))) == 2


@pytest.mark.parametrize("file", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda file: file.stem)
def test_the_first_cell_installs_from_its_url_and_keeps_jax(file, monkeypatch):
    cells, lines = nbformat.read(file, 4).cells, []
    assert not any(cell.get("outputs") for cell in cells)
    done = subprocess.CompletedProcess([], 0)
    monkeypatch.setattr(subprocess, "run", lambda line, **_: lines.append(line) or done)
    code = cells[0].source.replace('SOURCE = ""', 'SOURCE = "git+file:///a b"')
    exec(code.removesuffix("%matplotlib inline"), {})
    ((*_, wanted, jax, jaxlib),) = lines
    assert wanted in ("fpvit @ git+file:///a b", "fpvit[onnx] @ git+file:///a b")
    assert [jax, jaxlib] == [f"{n}=={importlib.metadata.version(n)}" for n in ("jax", "jaxlib")]
