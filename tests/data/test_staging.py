import shutil

import fake_buckets
import pytest

import fpvit
from fpvit.data import staging
from fpvit.data.shards import Shards


@pytest.fixture
def remote(shards, bucket):
    shutil.copytree(shards.path, fake_buckets.on_disk(f"{bucket}/shards"))
    return Shards(f"{bucket}/shards")


def test_a_copy_is_made_once_and_mended(remote, shards, tmp_path):
    def reads():
        before = fake_buckets.REQUESTS["read"]
        return staging.staged(remote, tmp_path), fake_buckets.REQUESTS["read"] - before

    copy, first = reads()
    assert copy.path.parent == tmp_path
    assert (copy.identity, copy.labels) == (shards.identity, shards.labels)
    assert (copy.read([47])[0]["image"] == shards.read([47])[0]["image"]).all()
    assert reads()[1] == 0 < first

    file = next(copy.path / name for name in shards.document["files"] if "array_record" in name)
    file.write_bytes(file.read_bytes()[:100])
    reads()
    assert file.read_bytes() == (shards.path / file.name).read_bytes()


def test_too_small_a_disk_is_refused_before_copying(remote, tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "free_bytes", lambda _: 10)
    with pytest.raises(fpvit.InputError, match="--stage needs"):
        staging.staged(remote, tmp_path)
    assert [file.name for file in tmp_path.rglob("*") if file.is_file()] in ([], [".lock"])
