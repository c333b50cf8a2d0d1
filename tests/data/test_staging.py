import errno
import json
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace

import fake_buckets
import pytest

import fpvit
from fpvit.base import storage
from fpvit.base.checksums import OF_FILES, sealed, sha256_of
from fpvit.data import staging
from fpvit.data.dataset import Dataset, Mixture
from fpvit.training.job import Job


@pytest.fixture
def remote(shards, bucket):
    shutil.copytree(shards.path, fake_buckets.on_disk(f"{bucket}/shards"))
    return Dataset(f"{bucket}/shards")


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """A tmpfs and a disk, in the place of this machine's scratch folders."""
    memory, disk = tmp_path / "memory", tmp_path / "disk"
    memory.mkdir()
    disk.mkdir()
    mounts = {"/": "ext4", str(memory): "tmpfs"}
    partitions = [SimpleNamespace(mountpoint=path, fstype=kind) for path, kind in mounts.items()]
    monkeypatch.setattr(staging.psutil, "disk_partitions", lambda all: partitions)
    monkeypatch.setattr(staging, "_scratch_folders", lambda: [memory, disk])
    return SimpleNamespace(memory=memory, disk=disk)


def kept(shards, folder):
    with staging.staged(shards, folder) as copy:
        return copy


def records_in(folder):
    return list(folder.rglob("*array_record*"))


def changed(remote):
    """Gives the set in the bucket another content, as extending it does."""
    document = sealed(remote.document | {"content_digest": "extended"})
    (fake_buckets.on_disk(remote.path) / "fpvit.json").write_text(json.dumps(document))
    return Dataset(remote.path)


def test_a_bucket_gets_a_private_copy_on_a_disk_until_the_run_ends(remote, shards, scratch):
    with staging.staged(remote) as copy:
        assert copy.path.parents[1] == scratch.disk
        assert stat.S_IMODE(copy.path.parent.stat().st_mode) == 0o700
        assert (copy.read([47])[0]["image"] == shards.read([47])[0]["image"]).all()
    assert not records_in(scratch.disk)


def test_nothing_is_copied_from_a_disk_or_against_the_users_wish(remote, shards, scratch):
    assert kept(shards, None) is shards and kept(remote, False) is remote
    assert not any(scratch.disk.iterdir())


@pytest.mark.parametrize(
    ("disk", "memory", "place"), [(2, 9, "disk"), (1.9, 4, "memory"), (1.9, 3.9, None)]
)
def test_a_copy_takes_half_a_disk_or_a_quarter_of_the_memory(
    remote, scratch, monkeypatch, disk, memory, place
):
    size = sum(remote.document["files"].values())
    free = {scratch.disk: int(disk * size), scratch.memory: 99 * size}
    monkeypatch.setattr(storage, "free_bytes", lambda folder: free[folder.parent])
    limit = SimpleNamespace(memory_bytes=int(memory * size))
    monkeypatch.setattr(staging, "whole_machine", lambda: limit)
    copy = kept(remote, None)
    assert copy.path.parents[1].name == place if place else copy is remote


@pytest.mark.parametrize("stage", [None, False])
def test_a_run_says_when_there_is_no_room(remote, scratch, monkeypatch, caplog, stage):
    monkeypatch.setattr(storage, "free_bytes", lambda _: 10)
    job = SimpleNamespace(data=Mixture([remote]), stage=stage)
    with Job.staged(job) as data:
        assert data.sets[0].path == remote.path
    assert ("no room for a local copy" in caplog.text) == (stage is None)


def test_a_quota_leaves_the_run_with_the_bucket(remote, scratch, tmp_path, monkeypatch):
    def copy_file(source, target):
        target.write_text("a part")
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(storage, "copy_file", copy_file)
    with staging.staged(remote) as copy:
        assert copy is remote and not records_in(tmp_path)


def test_a_folder_that_others_can_open_is_not_used(remote, scratch, tmp_path):
    name = f"fpvit-shards-{os.getuid()}"
    (scratch.disk / name).mkdir()
    (scratch.disk / name).chmod(0o755)
    (tmp_path / "elsewhere").mkdir(mode=0o700)
    (scratch.memory / name).symlink_to(tmp_path / "elsewhere")
    assert kept(remote, None) is remote


def test_the_runs_of_a_machine_copy_once_and_the_last_cleans_up(remote, scratch, monkeypatch):
    copied, copy_file, all_there = [], storage.copy_file, Barrier(3)
    monkeypatch.setattr(storage, "copy_file", lambda a, b: (copied.append(b), copy_file(a, b)))

    def run(_):
        with staging.staged(remote) as copy:
            all_there.wait(30)
            return copy.path

    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(run, range(3)))) == 1
    assert len(copied) == len(set(copied)) and not records_in(scratch.disk)
    with staging.staged(remote) as longer:
        kept(remote, None)
        assert longer.read([0])


def test_what_a_killed_run_left_is_used_again_or_removed(remote, scratch):
    folder = staging._private_folder(scratch.disk)
    left = kept(remote, folder)
    before = fake_buckets.REQUESTS["read"]
    assert kept(remote, None).path == left.path and fake_buckets.REQUESTS["read"] == before
    kept(remote, folder)
    with staging.staged(changed(remote)) as copy:
        assert copy.identity == "extended" and not left.path.exists()


def test_a_changed_set_replaces_its_own_copy_unless_a_run_reads_that(remote, shards, tmp_path):
    other = kept(shards, tmp_path)
    with staging.staged(remote, tmp_path) as old:
        extended = changed(remote)
        assert kept(extended, tmp_path).identity == "extended"
        assert old.read([0])
    kept(extended, tmp_path)
    assert not old.path.exists() and other.read([0])
    with pytest.raises(fpvit.InputError, match="changed while it was copied"):
        kept(remote, tmp_path)


def test_a_copy_is_made_once_and_mended(remote, shards, tmp_path):
    def reads():
        before = fake_buckets.REQUESTS["read"]
        return kept(remote, tmp_path), fake_buckets.REQUESTS["read"] - before

    copy, first = reads()
    assert copy.path.parent == tmp_path
    assert (copy.identity, copy.labels) == (shards.identity, shards.labels)
    assert (copy.read([47])[0]["image"] == shards.read([47])[0]["image"]).all()
    assert reads()[1] == 0 < first

    file = next(copy.path / name for name in shards.document["files"] if "array_record" in name)
    file.write_bytes(file.read_bytes()[:100])
    reads()
    assert file.read_bytes() == (shards.path / file.name).read_bytes()


def test_the_labels_of_a_copy_are_verified_in_blocks_and_mended(remote, tmp_path, monkeypatch):
    file, small_file = kept(remote, tmp_path).path / "labels.jsonl", Dataset.small_file
    intact, whole = file.read_bytes(), []
    monkeypatch.setattr(Dataset, "small_file", lambda s, n: whole.append(n) or small_file(s, n))
    file.write_bytes(intact[::-1])
    kept(remote, tmp_path)
    assert file.read_bytes() == intact and file.name not in whole


def test_the_owners_of_a_copy_are_mended(remote, shards, tmp_path):
    file = kept(remote, tmp_path).path / "owners.safetensors"
    file.write_bytes(file.read_bytes()[::-1])
    assert kept(remote, tmp_path).labels == shards.labels


def test_a_set_that_grows_during_the_copy_is_not_called_damaged(remote, tmp_path):
    files = remote.document["files"] | {"a-new-shard": 1}
    document = sealed(remote.document | {"content_digest": "extended", "files": files})
    (fake_buckets.on_disk(remote.path) / "fpvit.json").write_text(json.dumps(document))
    with pytest.raises(fpvit.InputError, match="changed while it was copied"):
        kept(remote, tmp_path)


def test_too_small_a_disk_is_refused_before_copying(remote, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "free_bytes", lambda _: 10)
    with pytest.raises(fpvit.InputError, match="--stage needs"):
        kept(remote, tmp_path)
    assert [file.name for file in tmp_path.rglob("*") if file.is_file()] in ([], [".lock"])


def test_opening_takes_one_listing_and_no_request_for_each_file(remote, tmp_path):
    def requests(work):
        before = fake_buckets.REQUESTS.copy()
        work()
        return fake_buckets.REQUESTS - before

    folder = fake_buckets.on_disk(remote.path)
    few = requests(lambda: Dataset(remote.path).files)
    document = json.loads((folder / "fpvit.json").read_text())
    info = json.loads((folder / "dataset_info.json").read_text())
    for index in range(50):
        (folder / f"more-{index}").write_text("x")
        document["files"][f"more-{index}"] = 1
        info["splits"][0]["shardLengths"].append("1")
    (folder / "dataset_info.json").write_text(json.dumps(info))
    document["prints"] += 50
    document[OF_FILES]["dataset_info.json"] = sha256_of(folder / "dataset_info.json")
    (folder / "fpvit.json").write_text(json.dumps(sealed(document)))
    assert requests(lambda: Dataset(remote.path).files) == few
    assert (few["list"], few["read"]) == (1, 2)
    assert few.total() <= 6

    many = Dataset(remote.path)
    kept(many, tmp_path)
    assert not requests(lambda: kept(many, tmp_path))
    (folder / "more-7").write_text("")
    with pytest.raises(fpvit.InputError, match="more-7 is missing or cut short"):
        Dataset(remote.path)
