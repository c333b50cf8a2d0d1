import errno
import os
import stat
from pathlib import Path

import pytest
from fake_buckets import on_disk

import fpvit
from fpvit.base import storage


def test_a_url_keeps_its_scheme_and_leaves_nothing_on_the_local_disk(bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = storage.any_path(f"{bucket}//runs/a b [1]/")
    assert str(folder.resolve()) == str(folder.absolute()) == f"{bucket}/runs/a b [1]"
    assert storage.as_paths(folder) == [storage.any_path(folder)] == [folder]
    with storage.exclusive(folder):
        storage.require_empty(folder, "ours")
        storage.write_document(folder / "x.json", "fpvit test", 1, {"a": 1})
    assert storage.read_document(folder / "x.json", "fpvit test", 1)["a"] == 1
    assert [file.name for file in on_disk(folder).iterdir()] == ["x.json"]
    with pytest.raises(fpvit.InputError, match="not ours"):
        storage.require_empty(folder, "ours")
    storage.copy_file(folder / "x.json", folder / "sub/y.json")
    (folder / "sub").mkdir(parents=True, exist_ok=True)
    (folder / "x.json").unlink()
    assert [file.name for file in folder.iterdir()] == ["sub"]
    assert not any(tmp_path.iterdir())


def test_a_failed_write_leaves_the_old_object(bucket):
    file = storage.any_path(f"{bucket}/file")
    storage.write_bytes(file, b"old")
    with pytest.raises(KeyError), storage.atomic(file) as scratch:
        scratch.write_bytes(b"half")
        raise KeyError
    assert file.read_bytes() == b"old"


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("gs://absent/run", "gs://absent cannot be opened"),
        ("gs://", "names no bucket"),
        ("gs://bucket/a::b", "cannot hold '::'"),
        ("s3://bucket/run", "must be a local path"),
        (Path("gs://bucket/run"), "lost a slash"),
    ],
)
def test_a_path_that_cannot_work_is_refused(path, message):
    with pytest.raises(fpvit.InputError, match=message):
        storage.any_path(path)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_new_file_is_private_from_its_first_byte_unless_it_is_public(tmp_path):
    (plain := tmp_path / "plain").touch()
    with storage.atomic(tmp_path / "private") as scratch:
        assert mode_of(scratch) == 0o600
    storage.write_bytes(tmp_path / "public", b"", public=True)
    assert (mode_of(tmp_path / "private"), mode_of(tmp_path / "public")) == (0o600, mode_of(plain))


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(fpvit.InputError, match="is a device or a pipe"):
        storage.write_bytes(pipe, b"new")
    assert pipe.is_fifo()


@pytest.mark.parametrize("public", [False, True])
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444])
def test_a_replaced_file_keeps_its_mode_and_group(mode, public, tmp_path):
    (file := tmp_path / "file").write_bytes(b"old")
    group = 4321 if os.getuid() == 0 else max(os.getgid(), *os.getgroups(), 0)
    os.chown(file, -1, group)
    file.chmod(mode)
    storage.write_bytes(file, b"new", public=public)
    assert (file.read_bytes(), mode_of(file), file.stat().st_gid) == (b"new", mode, group)


@pytest.mark.parametrize("place", ["disk", "disk without links", "bucket"])
def test_a_file_that_appears_meanwhile_is_replaced_only_with_leave(
    place, bucket, tmp_path, monkeypatch
):
    def no_link(*paths):
        raise OSError(errno.EPERM, "no links here")

    if place == "disk without links":
        monkeypatch.setattr(os, "link", no_link)
    file = storage.any_path(bucket if place == "bucket" else tmp_path) / "file"
    refusal = pytest.raises(fpvit.InputError, match="did not make it from the same input")
    with refusal, storage.atomic(file, may_replace=storage.never) as scratch:
        scratch.write_bytes(b"ours")
        storage.write_bytes(file, b"theirs", may_replace=storage.never)
    storage.write_bytes(file, b"theirs", may_replace=storage.never)
    storage.write_bytes(file, b"ours", may_replace=lambda old: old.read_bytes() == b"theirs")
    assert [one.read_bytes() for one in file.parent.iterdir()] == [b"ours"]


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_a_folder_is_reserved_on_a_file_system_without_locks(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", unsupported)
    for _ in range(2):
        with storage.exclusive(tmp_path / "new"), pytest.raises(ValueError, match="Another fpvit"):
            storage.exclusive(tmp_path / "new").__enter__()
