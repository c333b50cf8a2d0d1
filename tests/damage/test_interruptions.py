"""Full disks, kills, rivals and forks lose nothing, and every message about them is true."""

import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import fpvit
from fpvit.base import storage
from fpvit.cli.main import main
from fpvit.evaluation import calibrate
from fpvit.inference.gallery import remove
from fpvit.inference.gallery_store import transaction
from tests.damage.make import OLD, SAMPLES, bare_vectors
from tests.support import ON_CPU, touch


def test_a_removal_on_a_full_disk_says_what_it_did(tmp_path, monkeypatch):
    class Full(sqlite3.Connection):
        def execute(self, statement, *values):
            if statement.startswith("VACUUM"):
                error = sqlite3.OperationalError("database or disk is full")
                error.sqlite_errorcode = sqlite3.SQLITE_FULL
                raise error
            return super().execute(statement, *values)

    path, connect = shutil.copy(SAMPLES / "gallery.db", tmp_path / "g.db"), sqlite3.connect
    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", lambda *a, **k: connect(*a, **k, factory=Full))
        for said in (r"^2 print\(s\) were removed", "An earlier command removed 2"):
            with pytest.raises(fpvit.InputError, match=f"{said}.*Traces.*disk is full") as caught:
                remove(path, "bare 0")
            assert "intact" not in str(caught.value)
    with transaction(path) as store:
        assert (store.keys_of("bare 0"), store.unswept()) == ([], 2)
    with pytest.raises(fpvit.InputError, match="last traces have now been erased"):
        remove(path, "bare 0")
    with pytest.raises(fpvit.InputError, match="so nothing was removed"):
        remove(path, "bare 0")
    assert b"bare 0" not in path.read_bytes() and fpvit.check(path)


def test_a_removal_copies_nothing_out_of_the_folder_and_is_synced(tmp_path, monkeypatch):
    class Watched(sqlite3.Connection):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.set_progress_handler(look, 20)

        def execute(self, statement, *values):
            if statement == "COMMIT" and self.total_changes:
                synced.add(super().execute("PRAGMA synchronous").fetchone())
            return super().execute(statement, *values)

    def look():
        # SQLite unlinks a temporary file as soon as it has opened it.
        for file in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(OSError):
                opened[file.readlink()] = file.stat().st_mode & 0o077

    if not Path("/proc/self/fd").exists():
        pytest.skip("needs Linux's list of open files")
    gallery, connect = fpvit.Gallery(tmp_path / "g.db", "v2"), sqlite3.connect
    gallery.add(list(range(1000)), np.eye(1000, 1024))  # This overflows SQLite's cache.
    opened, synced = {}, set()
    look()
    before = set(opened)
    monkeypatch.setattr(sqlite3, "connect", lambda *a, **k: connect(*a, **k, factory=Watched))
    assert gallery.remove([1, 2]) == 2
    new = {file: shared for file, shared in opened.items() if file not in before}
    assert {file.parent for file in new} == {tmp_path} and not any(new.values())
    assert tmp_path / "g.db-rebuild" in new and synced == {(3,)}  # That is EXTRA.
    assert list(tmp_path.iterdir()) == [gallery.path] and fpvit.check(gallery.path)


def test_nobody_writes_between_the_two_steps_of_a_rebuild(tmp_path, monkeypatch):
    class Rivalled(sqlite3.Connection):
        def backup(self, target):
            with contextlib.closing(connect(path, 0)) as rival:
                with pytest.raises(sqlite3.OperationalError, match="locked"):
                    rival.execute("BEGIN IMMEDIATE")
                kept_out.append(rival)
            super().backup(target)

    path, connect = shutil.copy(SAMPLES / "gallery.db", tmp_path / "g.db"), sqlite3.connect
    (tmp_path / "g.db-rebuild").write_bytes(b"what a killed removal left")
    kept_out = []
    monkeypatch.setattr(sqlite3, "connect", lambda *a, **k: connect(*a, **k, factory=Rivalled))
    assert remove(path, "bare 0") == 2 and kept_out and list(tmp_path.iterdir()) == [path]


KILLED_WHILE_WRITING = """
import os, pathlib, sys
from fpvit.base.storage import atomic
from fpvit.base.workers import ordered_map
with atomic(pathlib.Path(sys.argv[1])) as scratch:
    scratch.touch()
    results = ordered_map(abs, range(99), 2)
    print(next(results), flush=True)
    input()
"""


@pytest.mark.parametrize("end", ["kill", pytest.param("terminate", marks=pytest.mark.slow)])
def test_workers_end_with_their_parent_and_a_rerun_clears_up(end, tmp_path):
    def lives(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    def write():
        storage.remove_abandoned.cache_clear()  # A new process has not looked here yet.
        storage.write_bytes(tmp_path / "out", b"")
        return sorted(file.name for file in tmp_path.iterdir())

    line = [sys.executable, "-W", "ignore", "-c", KILLED_WHILE_WRITING, tmp_path / "out"]
    with psutil.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=ON_CPU) as parent:
        assert parent.stdout.readline() == b"0\n"
        workers = parent.children(recursive=True)
        assert len(workers) >= 2 and len(write()) == 2, "a living writer keeps its file"
        getattr(parent, end)()
        parent.wait()
    limit = time.monotonic() + 30
    while any(map(lives, workers)) and time.monotonic() < limit:
        time.sleep(0.05)
    left = list(filter(lives, workers))
    for worker in left:
        worker.kill()
    assert not left and write() == ["out"]


def test_another_machines_scratch_file_goes_when_it_is_old_or_the_folder_is_locked(tmp_path):
    touch(tmp_path, ".old.1234abcd.partial", recent := ".new.00000000-1-1234abcd.partial")
    os.utime(tmp_path / ".old.1234abcd.partial", (0, 0))
    storage.write_bytes(tmp_path / "out", b"")
    assert [file.name for file in tmp_path.glob("*.partial")] == [recent]
    with storage.exclusive(tmp_path):
        assert not any(tmp_path.glob("*.partial"))


def test_the_second_of_two_calibrations_is_refused(tmp_path, monkeypatch):
    def with_rival(model, *_):
        with pytest.raises(fpvit.InputError, match="Another fpvit process is writing"):
            fpvit.calibrate("data", tmp_path / "out", OLD / "run")
        return model

    with pytest.raises(fpvit.InputError):
        fpvit.calibrate(tmp_path / "absent", tmp_path / "out", OLD / "run")
    assert not any(tmp_path.iterdir())
    monkeypatch.setattr(calibrate, "calibrated", with_rival)
    fpvit.calibrate("data", tmp_path / "out", OLD / "run")
    assert len(list((tmp_path / "out").iterdir())) == 2 and fpvit.check(tmp_path / "out")


@pytest.mark.parametrize(("command", "out"), [("score", "a.csv"), ("calibrate", "model")])
def test_a_read_only_folder_is_found_before_the_work(command, out, tmp_path, monkeypatch, capsys):
    access = os.access  # The tests may run as root, whom permissions do not stop.
    monkeypatch.setattr(
        os, "access", lambda path, *a, **k: path != tmp_path and access(path, *a, **k)
    )
    line = [command, "absent", "--model", str(OLD / "run"), "--out", str(tmp_path / out)]
    assert main(line) == 2
    assert "cannot be written to" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_model_that_was_loaded_before_a_fork_says_to_load_after_it(grey):
    embedder, gallery = fpvit.load(OLD / "run"), fpvit.Gallery(SAMPLES / "gallery.db")
    without_jax = fpvit.load("v2")
    vector, found = without_jax(grey), gallery.search_embeddings(bare_vectors(), threshold=0.9)
    calls = (lambda: embedder(grey), lambda: gallery.search(grey), lambda: fpvit.load(OLD / "run"))
    if not (child := os.fork()):
        refused = 0
        try:
            assert gallery.search_embeddings(bare_vectors(), threshold=0.9) == found
            assert (without_jax(grey) == vector).all()
            for call in calls:
                try:
                    call()
                except fpvit.InputError as error:
                    refused += "Load the model after the fork" in str(error)
        finally:
            os._exit(refused)
    process = psutil.Process(child)
    try:
        assert process.wait(60) == len(calls)
    except psutil.TimeoutExpired:
        process.kill()
        raise
