"""Shows where plain UPath falls short on a bucket, which is why `fpvit.base` has code of its own.

Each test does one thing with UPath and with fpvit. If a new UPath fails a test by doing the right
thing, remove the matching override or helper.
"""

import contextlib
import errno
import io
import os

import pytest
from fake_buckets import REQUESTS, FakeBuckets, on_disk
from upath import UPath

import fpvit
from fpvit.base import storage
from fpvit.base.storage import any_path


def put(bucket, *names):
    for name in names:
        on_disk(f"{bucket}/{name}").parent.mkdir(parents=True, exist_ok=True)
        on_disk(f"{bucket}/{name}").write_text(name)


def contents(bucket):
    files = filter(os.path.isfile, on_disk(bucket).rglob("*"))
    return {str(file.relative_to(on_disk(bucket))): file.read_text() for file in files}


def failing(error):
    def request(*_, **__):
        raise error

    return request


def test_upath_asks_the_client_to_make_folders_which_can_create_a_bucket(bucket):
    with pytest.raises(AssertionError, match="can create a bucket"):
        UPath(f"{bucket}/run").mkdir(parents=True, exist_ok=True)
    any_path(f"{bucket}/run").mkdir(parents=True, exist_ok=True)


@pytest.mark.parametrize(
    ("inside", "plain", "ours"),
    [
        ("", lambda path: path.unlink(), lambda path: path.unlink()),
        ("/x", lambda path: path.rmdir(recursive=True), storage.remove_folder),
    ],
    ids=["file", "folder"],
)
def test_upath_removes_the_wrong_object_if_a_name_has_brackets(inside, plain, ours, bucket):
    meant, other = f"run [1]{inside}", f"run 1{inside}"
    put(bucket, meant, other)
    with contextlib.suppress(FileNotFoundError):  # A folder vanishes with its last object.
        plain(UPath(f"{bucket}/run [1]"))
    assert set(contents(bucket)) == {meant}

    put(bucket, other)
    ours(any_path(f"{bucket}/run [1]"))
    assert set(contents(bucket)) == {other}


def test_upath_cannot_replace_and_renames_the_wrong_object(bucket):
    put(bucket, "a[1]", "a1")
    with pytest.raises(NotImplementedError):
        UPath(f"{bucket}/a[1]").replace(UPath(f"{bucket}/plain"))
    UPath(f"{bucket}/a[1]").rename(UPath(f"{bucket}/plain"))
    assert "a[1]" in contents(bucket) and "a1" not in contents(bucket)

    put(bucket, "a1", "ours")
    any_path(f"{bucket}/a[1]").replace(any_path(f"{bucket}/ours"))
    assert "a[1]" not in contents(bucket)
    assert (contents(bucket)["ours"], contents(bucket)["a1"]) == ("a[1]", "a1")


@pytest.mark.parametrize("question", ["exists", "is_file", "is_dir"])
def test_upath_answers_no_when_a_request_fails(question, bucket, monkeypatch):
    put(bucket, "run/x")
    url = f"{bucket}/run" if question == "is_dir" else f"{bucket}/run/x"
    plain, ours = getattr(UPath(url), question), getattr(any_path(url), question)
    assert plain() and ours()

    monkeypatch.setattr(FakeBuckets, "info", failing(OSError("Forbidden")))
    assert not plain()
    with pytest.raises(OSError, match="Forbidden"):
        ours()


@pytest.mark.parametrize(
    ("request_name", "use"),
    [
        ("info", lambda folder: (folder / "x").stat()),
        ("ls", lambda folder: list(folder.iterdir())),
        ("_open", lambda folder: (folder / "x").read_bytes()),
        ("_open", lambda folder: (folder / "x").open()),
    ],
    ids=["stat", "iterdir", "read_bytes", "open"],
)
def test_upath_passes_on_a_client_error_that_is_no_oserror(request_name, use, bucket, monkeypatch):
    put(bucket, "run/x")
    folder = any_path(f"{bucket}/run")
    monkeypatch.setattr(FakeBuckets, request_name, failing(RuntimeError("503")))

    with pytest.raises(RuntimeError):
        use(UPath(str(folder)))
    with pytest.raises(OSError, match="RuntimeError: 503") as caught:
        use(folder)
    assert caught.value.errno == errno.EIO


def test_upath_makes_a_request_for_the_size_of_each_object(bucket):
    names = [str(number) for number in range(20)]
    put(bucket, *(f"run/{name}" for name in names))
    folder = any_path(f"{bucket}/run")

    REQUESTS.clear()
    sizes = {file.name: file.stat().st_size for file in UPath(str(folder)).rglob("*")}
    assert REQUESTS.total() > len(names)

    REQUESTS.clear()
    assert storage.sizes_of(folder, [*names, "absent"]) == sizes
    assert REQUESTS.total() == 1
    assert storage.sizes_of(on_disk(folder), [*names, "absent"]) == sizes


def test_upath_leaves_half_a_copy(bucket, tmp_path, monkeypatch):
    class CutOff(io.BytesIO):
        def read(self, size=-1):
            if self.tell():
                raise ConnectionError
            return super().read(2)

    put(bucket, "whole")
    source = any_path(f"{bucket}/whole")
    monkeypatch.setattr(FakeBuckets, "_open", lambda *_, **__: CutOff(b"whole"))

    with pytest.raises(ConnectionError):
        UPath(str(source)).copy(tmp_path / "plain")
    with pytest.raises(ConnectionError):
        storage.copy_file(source, tmp_path / "ours")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"plain": "wh"}


def test_upath_stores_half_a_write(bucket):
    put(bucket, "plain", "ours")
    with pytest.raises(KeyError), UPath(f"{bucket}/plain").open("wb") as file:
        file.write(b"half")
        raise KeyError
    with pytest.raises(KeyError), storage.atomic(any_path(f"{bucket}/ours")) as scratch:
        scratch.write_bytes(b"half")
        raise KeyError
    assert contents(bucket) == {"plain": "half", "ours": "ours"}


def test_upath_cannot_compare_an_object_with_a_local_file(bucket):
    put(bucket, "x")
    url, local = f"{bucket}/x", str(on_disk(f"{bucket}/x"))
    with pytest.raises((FileNotFoundError, ValueError)):
        UPath(url).samefile(local)
    assert storage.is_same_file(url, url) and not storage.is_same_file(url, local)


def test_upath_keeps_two_dots_in_the_name_of_an_object(bucket):
    assert str(UPath(f"{bucket}/set") / "../a.png") == f"{bucket}/set/../a.png"
    assert storage.join_path(any_path(f"{bucket}/set"), "../a.png") == f"{bucket}/a.png"


def test_upath_takes_a_missing_bucket_for_a_missing_file():
    assert not UPath("gs://absent/run").exists()
    with pytest.raises(fpvit.InputError, match="cannot be opened"):
        any_path("gs://absent/run")


def test_upath_reads_another_object_if_a_name_has_two_colons(bucket):
    put(bucket, "a", "a::b")
    assert UPath(f"{bucket}/a::b").read_text() == "a"
    with pytest.raises(fpvit.InputError, match="cannot hold '::'"):
        any_path(f"{bucket}/a::b")
