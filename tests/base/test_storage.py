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
