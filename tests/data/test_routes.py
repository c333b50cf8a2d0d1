"""Every route from the shards to a batch gives the batches of the first release."""

import collections
import hashlib
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grain
import numpy as np
import psutil
import pytest

from fpvit import InputError
from fpvit.base.machine import Share
from fpvit.base.mesh import make_mesh
from fpvit.data.batches import Batches, Cache, Demand, Route, choose_route
from fpvit.data.dataset import Dataset
from fpvit.data.draws import shuffled
from fpvit.data.records import Label
from fpvit.prints.canvas import Canvas
from tests.support import ON_CPU

STORED = Path(__file__).parents[1] / "stored/v1/shards"
PARTS = ["image", "map", "minutiae"]


def digest(batches):
    hashed = hashlib.sha256()
    for batch in batches:
        for name in sorted(batch):
            array = np.asarray(batch[name])
            hashed.update(f"{name}{array.dtype}{array.shape}".encode() + array.tobytes())
    return hashed.hexdigest()[:16]


def workers(parent=None):
    """The processes that read shards. Other tests leave a fork server, which is none of them."""
    children = psutil.Process(parent).children()
    return [child for child in children if "fpvit.data.readers" in str(child.cmdline())]


# The expected values of the next two tests were made by the first release.
@pytest.mark.parametrize(
    ("route", "in_pairs", "expected"),
    [
        (Route(), False, "083f612180544efd"),
        (Route(in_memory=True), True, "91faaf9a98b7546f"),
        (Route(2), False, "083f612180544efd"),
        (Route(1, in_memory=True), True, "91faaf9a98b7546f"),
    ],
)
def test_the_bytes_are_those_of_the_first_release(route, in_pairs, expected):
    batches = Batches(Dataset(STORED), np.arange(301) % 2, 40, 3, PARTS, in_pairs)
    with batches.stream(5, 20, make_mesh(), route) as stream:
        streamed = list(stream)
        assert len(workers()) == route.workers
    assert digest(streamed) == expected
    assert not workers()


@pytest.mark.parametrize(
    ("prints", "in_pairs", "expected"),
    [
        (300, False, "6a86dea594f932bf"),
        (300, True, "bee79dd3fcf3d13f"),
        (70_001, False, "f3cbfedc0590323a"),
        (70_001, True, "b7bbe81b2c1ecc48"),
    ],
)
def test_the_draws_are_those_of_the_first_release(prints, in_pairs, expected):
    shards = Dataset(STORED)
    shards.labels = [Label(str(i), str(int(i**0.8)), "", "") for i in range(prints)]
    shards.files.read = lambda positions, *_: [{"pose": position} for position in positions]
    batches = Batches(shards, np.arange(prints), 512, 11, ["pose"], in_pairs)
    assert digest(batches.at(step) for step in (0, 136, 273, 10**6)) == expected


@pytest.mark.parametrize(
    "prints", [1, 7, 396, 5000, 65_536, 65_537, 65_538, 300_000, 2**20 + 1, 10**7]
)
def test_the_order_is_grains(prints):
    theirs, start = grain.MapDataset.range(prints).shuffle(2**31 - 1).repeat(), 20 * prints - 15
    ours = shuffled(prints, 2**31 - 1, start, start + 30)
    assert ours.tolist() == [theirs[i] for i in range(start, start + 30)]


def test_workers_put_each_piece_of_a_large_batch_in_its_place(shards):
    batches = Batches(shards, np.arange(48), 328, 0, PARTS)
    with batches.stream(0, 3, make_mesh(), Route(2)) as stream:
        assert digest(stream) == digest(batches.at(step) for step in range(3))


def test_memory_reads_each_print_once_and_recovers_from_a_failure():
    reads, failures = collections.Counter(), [OSError("503")]

    def read(positions):
        if failures:
            raise failures.pop()
        time.sleep(0.01)
        reads.update(positions.tolist())
        return Canvas(pose=2 * positions)

    cache = Cache(read, Canvas(pose=np.zeros(1, int)), np.arange(100, 0, -2))
    asked = 2 * np.random.default_rng(0).integers(1, 51, (40, 16))
    with pytest.raises(OSError, match="503"):
        cache(asked[0])
    with ThreadPoolExecutor(8) as threads:
        np.testing.assert_array_equal([one.pose for one in threads.map(cache, asked)], 2 * asked)
    assert reads == dict.fromkeys(range(2, 101, 2), 1)


def test_a_workers_error_and_its_death_are_named(shards, tmp_path):
    damaged = Dataset(shutil.copytree(shards.path, tmp_path / "copy"))
    last = max(damaged.path.glob("*array_record*"))
    last.write_bytes(bytes(last.stat().st_size))
    batches = Batches(damaged, np.arange(48), 48, 0, ["image"])
    reading = batches.stream(0, 1000, make_mesh(), Route(1))
    with reading as stream, pytest.raises(InputError, match="is damaged"):
        next(stream)
    with Batches(shards, np.arange(48), 8, 0, ["image"]).stream(
        0, 99, make_mesh(), Route(1)
    ) as stream:
        workers()[0].kill()
        with pytest.raises(InputError, match="reads the shards ended with status -9"):
            list(stream)


# It has no __main__ guard. Importing JAX, TensorFlow or Grain in a worker would fail.
SCRIPT = """
import signal, sys
import numpy as np
from fpvit.data.readers import Decoder, in_workers
from fpvit.data.dataset import Dataset

sys.path.insert(0, sys.argv[2])
decoder = Decoder(Dataset(sys.argv[1]).files, ["image", "minutiae"], 8)
with in_workers(decoder, decoder([0]), 2) as read:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    print("started", flush=True)
    for line in sys.stdin:
        print(len(read(np.arange(64) % 2)["image"]), flush=True)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_are_light_survive_sigterm_and_end_with_their_parent(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (forbidden := tmp_path / "forbidden").mkdir()
    for name in ("jax", "tensorflow", "grain"):
        (forbidden / f"{name}.py").write_text("raise SystemExit(1)")
    line = [sys.executable, tmp_path / "script.py", STORED, forbidden]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(line, env=ON_CPU, start_new_session=True, **pipes) as parent:
        assert parent.stdout.readline() == "started\n"
        for number in (signal.SIGTERM, signal.SIGINT):  # The first comes while the workers start.
            os.killpg(parent.pid, number)
            print(file=parent.stdin, flush=True)
            assert parent.stdout.readline() == "64\n"
        children = workers(parent.pid)
        assert len(children) == 2
        assert not any("/dev/shm" in Path(f"/proc/{c.pid}/maps").read_text() for c in children)
        parent.kill()

    def is_over(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    limit = time.monotonic() + 30
    while not all(map(is_over, children)):
        assert time.monotonic() < limit
        time.sleep(0.02)


PRINTSGAN, FINE_TUNING = (525_000, 27 * 10**9), (400, 21 * 10**6)


@pytest.mark.parametrize(
    ("data", "accelerators", "cores", "memory_gb", "settings", "expected"),
    [
        (PRINTSGAN, 8, 208, 1872, {}, Route(32, in_memory=True)),
        ((10**7, 200 * 10**9), 8, 208, 1872, {}, Route(32)),
        (PRINTSGAN, 1, 12, 85, {}, Route(4)),
        (PRINTSGAN, 1, 2, 13, {}, Route(1)),
        (PRINTSGAN, 1, 1, 13, {}, Route(0)),
        (PRINTSGAN, 0, 64, 64, {}, Route(0)),
        (FINE_TUNING, 8, 208, 1872, {}, Route(0, in_memory=True)),
        (FINE_TUNING, 8, 208, 1872, {"cache": "none"}, Route(32)),
        (PRINTSGAN, 0, 2, 32, {"workers": 3, "cache": "memory"}, Route(3, in_memory=True)),
        (PRINTSGAN, 8, 208, 64, {"workers": 0}, Route(0)),
    ],
)
def test_the_choice(data, accelerators, cores, memory_gb, settings, expected):
    demand, share = Demand(*data, 10**7, accelerators), Share(cores, memory_gb * 10**9)
    assert choose_route(demand, share, **settings) == expected


def test_a_cache_beyond_the_machines_memory_is_refused():
    with pytest.raises(InputError, match=r"needs 27\.0 GB, and each host has 13\.0 GB"):
        choose_route(Demand(*PRINTSGAN, 10**7, 1), Share(2, 13 * 10**9), cache="memory")
