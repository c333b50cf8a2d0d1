"""Embedding and evaluation as real processes give what one process gives."""

import json
import shutil

import numpy as np
import pytest

import fpvit
from tests.processes import finish

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def uneven(prints, tmp_path_factory):
    """Eleven prints, and a twelfth, in the second host's share, that fails."""
    folder = tmp_path_factory.mktemp("uneven")
    for file in sorted(prints.rglob("*.png"))[:12]:
        target = folder / file.relative_to(prints)
        target.parent.mkdir(exist_ok=True)
        shutil.copy(file, target)
    target.write_bytes(b"no image")
    return folder


def assert_same_figures(ours, theirs):
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        # The checksum differs as soon as rounding does, and the command names the folder.
        for key in theirs.keys() - {"checksum", "command"}:
            assert_same_figures(ours[key], theirs[key])
    elif isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            assert_same_figures(*pair)
    else:
        assert ours == (pytest.approx(theirs, abs=1e-4) if isinstance(theirs, float) else theirs)


def test_embed(uneven, run, tmp_path):
    (out, err), other = finish("embed", uneven, "--model", run, "--out", tmp_path / "all.npz")
    expected, found = fpvit.embed(uneven, run), np.load(tmp_path / "all.npz")
    assert "11 embedding(s)" in out
    assert f"skipped {next(iter(expected.failed))}" in err
    assert other == ("", "")
    assert (list(found["names"]), list(found["paths"])) == (expected.names, expected.paths)
    np.testing.assert_allclose(found["embeddings"], expected.embeddings, atol=1e-5)


def test_fewer_prints_than_hosts(prints, run, tmp_path):
    one = next(prints.rglob("*.png"))
    finish("embed", one, "--model", run, "--out", tmp_path / "one.npz", devices=1)
    found = np.load(tmp_path / "one.npz")["embeddings"]
    np.testing.assert_allclose(found, fpvit.embed(one, run).embeddings, atol=1e-5)


@pytest.mark.parametrize(("data", "rerank"), [("shards", False), ("uneven", True)])
def test_evaluate(data, rerank, shards, uneven, run, tmp_path):
    data, one, two = shards.path if data == "shards" else uneven, tmp_path / "1", tmp_path / "2"
    line = ["evaluate", data, "--model", run, "--save-matrix", *["--rerank"] * rerank]
    (out, _), other = finish(*line, "--out", two)
    expected = fpvit.evaluate(data, models=run, out=one, save_matrix=True, rerank=rerank)
    assert "EER" in out
    assert other == ("", "")
    assert_same_figures(json.loads((two / "metrics.json").read_text()), expected)
    np.testing.assert_allclose(*(np.load(f / "matrices/run.npy") for f in (one, two)), atol=1e-4)
    assert (two / "report.html").exists()
