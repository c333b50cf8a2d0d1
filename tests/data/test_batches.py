import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

from fpvit import InputError
from fpvit.base.mesh import make_mesh
from fpvit.data import records
from fpvit.data.batches import Batches
from fpvit.data.labels import hold_out
from fpvit.data.records import Label


def test_an_epoch_has_each_print_once_with_its_own_label(shards):
    used = np.arange(6, 46)
    batches = Batches(shards, used, 8, seed=0, parts=["image"])
    finger_of = {
        record["image"].tobytes(): record["finger"].decode() for record in shards.read(used)
    }
    epochs = []
    for first in (0, 5):
        epoch = [batches.at(step) for step in range(first, first + 5)]
        images = [image.tobytes() for batch in epoch for image in batch["image"]]
        assert sorted(images) == sorted(finger_of)
        names = np.unique(list(finger_of.values()))
        fingers = names[np.concatenate([batch["finger"] for batch in epoch])]
        assert fingers.tolist() == [finger_of[image] for image in images]
        epochs.append(images)
    assert epochs[0] != epochs[1]


def test_a_batch_depends_on_seed_and_step_alone(shards):
    def batches(seed):
        return Batches(shards, np.arange(48), 16, seed, parts=["image", "minutiae"])

    with batches(1).stream(7, 10, make_mesh()) as stream:
        streamed = list(stream)
    assert len(streamed) == 3
    assert streamed[2]["image"].addressable_shards[0].data.shape == (2, 64, 64)
    np.testing.assert_equal(
        {k: np.asarray(v) for k, v in streamed[2].items()}, dict(batches(1).at(9))
    )
    assert (batches(2).at(9)["finger"] != batches(1).at(9)["finger"]).any()


def test_a_pair_is_two_prints_of_a_finger_or_its_only_print_twice(shards):
    batches = Batches(shards, np.arange(2, 48), 92, 0, ["image"], in_pairs=True)
    batch = batches.at(0)
    np.testing.assert_array_equal(batch["finger"][::2], batch["finger"][1::2])
    same = (batch["image"][::2] == batch["image"][1::2]).all((1, 2))
    assert batch["finger"][::2][same].tolist() == [0]
    assert len(np.unique(batch["image"][::2], axis=0)) == 46
    np.testing.assert_equal(dict(batches.at(0)), dict(batch))


@pytest.mark.parametrize("seed", range(10))
def test_no_subject_is_on_both_sides(seed):
    owners = np.random.default_rng(seed).integers(0, [25, 4], (300, 2))
    labels = [Label(str(i), f"{s}/{f}", str(s), "") for i, (s, f) in enumerate(owners)]
    used, held = hold_out(labels, 0.2, 1000, seed)
    assert sorted([*used, *held]) == list(range(300))
    assert not {labels[i].subject for i in used} & {labels[i].subject for i in held}
    assert (
        0.19 <= len({labels[i].finger for i in held}) / len({one.finger for one in labels}) < 0.25
    )


def test_too_little_to_validate_on():
    labels = [Label(str(i), str(i), str(i), "") for i in range(20)]
    with pytest.raises(InputError, match=r"validation\.share=0"):
        hold_out(labels, 0.1, 100, 0)
    assert len(hold_out(labels, 0, 100, 0)[0]) == 20


@pytest.mark.parametrize("in_pairs", [False, True])
def test_a_host_reads_its_own_rows_and_no_others(in_pairs, shards, monkeypatch):
    batches, read = Batches(shards, np.arange(48), 16, 0, ["image"], in_pairs), []
    whole, rows = batches.at(2), np.arange(4, 8)
    monkeypatch.setattr(
        shards.files, "read", lambda at, *more, f=shards.files.read: read.extend(at) or f(at, *more)
    )
    np.testing.assert_equal(dict(batches.at(2, rows)), dict(whole.rows(rows)))
    assert len(read) == 4


def test_parts_of_many_records_come_in_the_order_asked_for(shards):
    positions = np.random.default_rng(0).integers(len(shards), size=50)
    found = shards.read(positions, ["name", "pose"])
    assert [one["name"].decode() for one in found] == [shards.labels[i].name for i in positions]
    whole = shards.read(positions[-1:])[0]
    np.testing.assert_equal(found[-1], {"name": whole["name"], "pose": whole["pose"]})
    assert shards.read([]) == []


def test_positions_may_be_any_numbers_in_any_container(shards):
    for positions in ({3}, iter([3]), np.array([3.0])):
        assert shards.read(positions, ["name"]) == [{"name": shards.labels[3].name.encode()}]
    assert shards.read([3], []) == [{}]


def test_a_forked_process_reads_after_its_parent_did(shards):
    program = """
import multiprocessing, sys
from fpvit.data.dataset import Dataset

def names(_):
    return [record["name"] for record in shards.read([0, 1] * 40)]

shards = Dataset(sys.argv[1])
expected = names(0)
with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
    assert pool.map_async(names, range(8), 1).get(60) == [expected] * 8
"""
    subprocess.run([sys.executable, "-c", program, shards.path], check=True, timeout=300)


def test_a_set_may_have_more_files_than_a_process_can_open(shards, tmp_path, monkeypatch):
    name, length = next(iter(shards.files.lengths.items()))
    for index in range(50):
        (tmp_path / str(index)).symlink_to(shards.path / name)
    monkeypatch.setattr(records, "_descriptor_limit", lambda: 32)
    files = records.RecordFiles(tmp_path, {str(n): length for n in range(50)}, shards.settings)
    before = psutil.Process().num_fds()
    found = files.read(range(1, 50 * length, length), ["name"])
    assert found == 50 * shards.read([1], ["name"])
    assert psutil.Process().num_fds() < before + 10


def test_tfds_is_imported_before_any_reading_thread_starts(shards, monkeypatch):
    threads, real = [], records.example_class
    monkeypatch.setattr(
        records, "example_class", lambda: threads.append(threading.current_thread()) or real()
    )
    shards.read([0, 1] * 40)
    assert threads[0] is threading.current_thread() and len(set(threads)) > 1
