import json
from pathlib import Path

import nbclient
import nbformat
import pytest

from tests.support import command


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quickstart") / "demo"
    assert "untrained" in command("quickstart", "--out", folder).stdout
    return folder


def test_training_at_least_halves_the_eer_on_unseen_fingers(demo):
    systems = json.loads((demo / "report/metrics.json").read_text())["systems"]
    assert systems["run"]["genuine_pairs"] == 300
    assert systems["run"]["eer"] < systems["untrained"]["eer"] / 2


def test_the_notebook_runs_and_finds_the_work_done(demo, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    before = (demo / "run/metrics.jsonl").read_text()
    notebook = nbformat.read(Path(__file__).parents[2] / "notebooks/quickstart.ipynb", 4)
    nbclient.execute(notebook, cwd=demo.parent)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert {"image/png", "text/html"} <= {kind for out in outputs for kind in out.get("data", {})}
    assert (demo / "run/metrics.jsonl").read_text() == before
