"""Kills, rivals and memory, with real processes."""

import contextlib
import json
import sqlite3
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fpvit
from fpvit.base.native.library import has_kernels
from fpvit.inference.gallery_store import holds_gallery, transaction
from tests.support import FPVIT, ON_CPU, kill_when

# Dies in the middle of a write so large that SQLite has begun to change the file itself.
DIE_WHILE_WRITING = """
import os, pathlib, sys, numpy
from fpvit.inference.gallery_store import Entry, Label, transaction
with transaction(pathlib.Path(sys.argv[1]), write=True) as store:
    store.remove("000001_1")
    store.add(Entry(Label(str(n), "", ""), b"", numpy.ones(1024), None) for n in range(3000))
    os.kill(os.getpid(), 9)
"""


def stored(path):
    with (
        contextlib.suppress(sqlite3.Error),
        contextlib.closing(sqlite3.connect(f"file:{path}?mode=rw", uri=True)) as link,
    ):
        rows = link.execute("SELECT id, embedding FROM prints JOIN templates USING (key)")
        return [(id, np.frombuffer(blob, np.float32)) for id, blob in rows]
    return []


@pytest.mark.slow
def test_kills_and_rivals_lose_nothing(prints, tmp_path):
    path, files = tmp_path / "g.db", sorted(prints.glob("*.png"))
    line = ["enroll", path, "--model", "v2", "--workers", "1"]
    kill_when(lambda: stored(path), *line, *files)
    first = [id for id, _ in stored(path)]
    assert first == [file.stem for file in files[:32]]

    size = path.stat().st_size
    assert subprocess.run([sys.executable, "-c", DIE_WHILE_WRITING, path]).returncode == -9
    assert path.stat().st_size > size
    assert list(fpvit.Gallery(path).ids()) == first

    # The two want some of the same prints.
    rivals = [
        subprocess.Popen([*FPVIT, *line, *part], env=ON_CPU, stdout=subprocess.PIPE, text=True)
        for part in (files[:44], files[36:])
    ]
    assert sum(int(rival.communicate()[0].split()[0]) for rival in rivals) == 16
    found = dict(stored(path))
    assert (sorted(found), len(fpvit.Gallery(path))) == ([file.stem for file in files], 48)
    some = files[3::11]
    np.testing.assert_allclose([found[f.stem] for f in some], fpvit.load("v2")(some), atol=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_a_search_holds_no_more_of_the_gallery_than_it_may():
    line = [sys.executable, "-m", "tests.benchmarks.gallery", "100000", "16"]
    result = json.loads(subprocess.check_output(line, cwd=Path(__file__).parents[2], env=ON_CPU))
    assert result["found"] == 1
    assert result["first_peak_mib"] - result["before_mib"] < 120  # The vectors take 146.
    assert result["peak_mib"] - result["before_mib"] < 120


def test_looking_at_a_gallery_keeps_this_processs_lock(run, tmp_path):
    fpvit.Gallery(tmp_path / "g.db", run).add(["a"], np.eye(24)[:1])
    write = "import sqlite3, sys; sqlite3.connect(sys.argv[1], 0).execute('BEGIN IMMEDIATE')"
    with transaction(tmp_path / "g.db", write=True):
        assert holds_gallery(tmp_path / "g.db")
        rival = subprocess.run(
            [sys.executable, "-c", write, tmp_path / "g.db"], stderr=subprocess.PIPE
        )
    assert b"locked" in rival.stderr


@pytest.mark.skipif(not has_kernels(), reason="needs the C kernels")
def test_check_and_info_need_no_jax_for_the_packaged_model(tmp_path):
    fpvit.Gallery(tmp_path / "g.db", "v2").add(["a"], np.eye(1024)[:1])
    script = "import sys; from fpvit.cli.main import main; sys.modules['jax'] = None\n"
    script += "sys.exit(main(['check', 'g.db']) or main(['info', 'g.db']))"
    shown = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=ON_CPU)
    assert b"intact" in shown and b"minutiae_transformer" in shown
