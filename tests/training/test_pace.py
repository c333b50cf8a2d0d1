"""The figures of a run's pace."""

import gzip
import itertools
import time

import fpvit
from fpvit.data.batches import Batches
from fpvit.training.logs import read_metrics
from fpvit.training.pace import Pace
from tests.support import SMALL_RUN, logged


def test_the_pace_by_a_known_clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def slow_to_read():
        while True:
            now[0] += 1
            yield {}

    pace = Pace(batch_size=100, step_flops=6e12, peak_flops=3e12)
    for _ in itertools.islice(pace.timed(slow_to_read()), 5):
        now[0] += 3
    assert pace.figures(5, pace.waited_s) == {
        "images_per_second": 25,
        "peak_flops_share": 0.5,
        "input_wait_share": 0.25,
    }


def test_slow_input_shows_in_the_logs_and_a_profile_is_recorded(run, shards, tmp_path, monkeypatch):
    def slow(self, step, rows, at=Batches.at):
        """The fifth batch comes two seconds after the fourth step is logged."""
        while step == 4 and len(read_metrics(tmp_path)) < 5:
            time.sleep(0.01)
        time.sleep(2 * (step == 4))
        return at(self, step, rows)

    monkeypatch.setattr(Batches, "at", slow)
    fpvit.train("tiny", shards.path, tmp_path, overrides=SMALL_RUN, profile=True)
    assert logged(tmp_path) == logged(run)
    entries = read_metrics(tmp_path)[1:]
    assert entries[4]["input_wait_share"] > 0.5 > entries[1]["input_wait_share"]
    assert all(0 < entry["peak_flops_share"] < 1 for entry in entries)
    (trace,) = tmp_path.glob("tensorboard/plugins/profile/*/*.trace.json.gz")
    assert b"step_num" in gzip.decompress(trace.read_bytes())
