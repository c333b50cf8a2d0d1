"""Checkpoints are whole wherever they lie, and old ones go without holding up the run."""

import errno
import os
import threading
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from fake_buckets import FakeBuckets, on_disk

import fpvit
from fpvit.base.storage import any_path
from fpvit.inference import checkpoints
from fpvit.inference.checkpoints import Checkpoints, intact_step, whole_steps


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    monkeypatch.setattr(checkpoints, "description_of", lambda model: {})


def saved(folder, steps, keep=2):
    kept = Checkpoints(folder, keep)
    for step in steps:
        kept.save(step, {"weights": jnp.arange(4.0) + step}, None)
        kept.tidy()
    return kept


def assert_resumes(folder, step):
    assert intact_step(folder) == step
    state = Checkpoints(folder, 1).restore({"weights": jnp.zeros(4)}, step)
    np.testing.assert_array_equal(jax.device_get(state["weights"]), np.arange(4.0) + step)


@pytest.mark.parametrize("name", ["run[1]/a", "*/r?n", "a**b", "50% of é|#{0}"])
def test_a_run_resumes_whatever_its_folders_are_called(name, tmp_path):
    saved(tmp_path / "run1/a", [7]).close()  # The patterns match this other run.
    saved(tmp_path / name, [6, 7, 8]).close()
    assert sorted(os.listdir(tmp_path / name)) == ["7", "8"]
    assert (tmp_path / name / "8").stat().st_mode & 0o077 == 0
    assert_resumes(tmp_path / name, 8)
    assert_resumes(tmp_path / "run1/a", 7)


def test_a_name_that_is_not_utf_8_is_refused_at_once(tmp_path):
    with pytest.raises(fpvit.InputError, match="not UTF-8"):
        intact_step(tmp_path / os.fsdecode(b"caf\xe9") / "checkpoints")


def test_a_folder_below_gs_is_no_bucket():
    assert os.fspath(checkpoints.for_orbax(Path("/gs/lab")) / "run") == "/gs/lab/run"


@pytest.mark.parametrize("name", ["run[1]", "r*n", "r?n", "a#b", "a%20b", "a|b"])
def test_a_name_that_a_bucket_s_clients_would_misread_is_refused_at_once(name, bucket, shards):
    with pytest.raises(fpvit.InputError, match="choose a --workdir with none of"):
        fpvit.train("tiny", shards.path, f"{bucket}/{name}/run", overrides={"batch_size": 8})
    assert not any(on_disk(bucket).iterdir())


def test_a_mounted_bucket_need_not_rename_folders(tmp_path, monkeypatch):
    def rename_as_gcsfuse(old, new, rename=os.rename):
        if os.path.isdir(old) and os.listdir(old):
            raise OSError(errno.EMFILE, "too many objects to be renamed")
        rename(old, new)

    mounts = {"/": "ext4", str(tmp_path.resolve()): "fuse.gcsfuse"}
    listed = [SimpleNamespace(mountpoint=place, fstype=kind) for place, kind in mounts.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: listed)
    monkeypatch.setattr(os, "rename", rename_as_gcsfuse)
    saved(tmp_path, [1, 2, 3]).close()
    assert sorted(os.listdir(tmp_path)) == ["2", "3"]
    (tmp_path / "4/default").mkdir(parents=True)  # A kill cut this save short.
    assert_resumes(tmp_path, 3)
    checkpoints.set_aside_after(tmp_path, 2)
    assert whole_steps(tmp_path) == [2] and (tmp_path / "3.damaged/default").is_dir()


@pytest.mark.parametrize("is_remote", [False, True])
def test_old_steps_are_removed_while_the_run_goes_on(is_remote, bucket, tmp_path, monkeypatch):
    folder = any_path(f"{bucket}/steps") if is_remote else tmp_path
    for_orbax, remove, may_remove = (
        checkpoints.for_orbax,
        checkpoints.remove_folder,
        threading.Event(),
    )
    if is_remote:  # Orbax must never be given a URL.
        monkeypatch.setattr(checkpoints, "for_orbax", lambda path: for_orbax(on_disk(path)))
    monkeypatch.setattr(checkpoints, "remove_folder", lambda f: may_remove.wait(20) and remove(f))
    kept = saved(folder, [1, 10], keep=1)
    assert whole_steps(folder) == [10] and len(list(folder.iterdir())) == 2
    may_remove.set()
    kept.close()
    assert [step.name for step in folder.iterdir()] == ["10"]


def test_a_folder_in_a_bucket_is_removed_in_bulk_but_never_the_bucket(bucket, monkeypatch):
    asked, remove = [], FakeBuckets.rm
    monkeypatch.setattr(
        FakeBuckets, "rm", lambda fs, p, **how: asked.append(p) or remove(fs, p, **how)
    )
    for name in ("1/a", "1/b/c", "10/a"):
        any_path(f"{bucket}/{name}").write_bytes(b"")
    for _ in range(2):
        any_path(f"{bucket}/1").remove_all()
    assert list(any_path(bucket).objects()) == [f"{bucket}/10/a"]
    any_path(bucket).remove_all()
    assert asked == [f"{bucket.removeprefix('gs://')}/1"] and not any_path(bucket).objects()
