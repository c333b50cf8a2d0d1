"""The FLOPs of a step, and the figures of a run's pace."""

import gzip
import itertools
import time

import jax
import jax.numpy as jnp
import pytest

import fpvit
from fpvit.base.machine import Share
from fpvit.base.mesh import make_mesh
from fpvit.data.batches import Batches, Route
from fpvit.inference.runs import read_metrics
from fpvit.training.pace import InputWarning, Pace, count_flops, remedy_for_waiting, step_flops
from fpvit.training.step import Trainer
from tests.support import SMALL_RUN, logged


def flops_of(preset, **overrides):
    """For each print."""
    config = fpvit.load_config(preset, {"batch_size": 16} | overrides)
    return step_flops(Trainer(config, fpvit.CanvasSettings(), 2, 10, make_mesh()), 8) / 16


@pytest.mark.slow
def test_flops_are_three_times_the_published_forward_pass():
    # Multiply-adds at 224 px: 4.6e9 for ViT-S/16 (Touvron et al., 2021), 4.1e9 for ResNet-50.
    whole = flops_of("vit_concat", **{"model.pool": "mean"})
    assert whole == pytest.approx(3 * 2 * 4.6e9, rel=0.02)
    # The last block's attention, its mixing and its MLP are for the class token alone.
    spared = 3 * 2 * 196 * 384 * (2 * 197 + 384 + 2 * 1536)
    assert flops_of("vit_concat") == pytest.approx(whole - spared, rel=1e-4)
    assert flops_of("resnet50") == pytest.approx(3 * 2 * 4.1e9, rel=0.04)
    assert flops_of("tiny", remat=True, accumulation_steps=2, **{"optimizer.kind": "adamw"}) == (
        flops_of("tiny", **{"optimizer.kind": "adamw"})
    )


def test_flops_of_loops_and_strided_gradients():
    def repeated(matrix):
        return jax.lax.scan(lambda value, _: (value @ matrix, None), matrix[:2], length=5)[0]

    def convolved(image, kernel):
        return jax.lax.conv(image, kernel, (2, 2), "SAME").sum()

    assert count_flops(jax.make_jaxpr(repeated)(jnp.ones((3, 3))).jaxpr) == 5 * 2 * 2 * 3 * 3
    both = jax.make_jaxpr(jax.grad(convolved, (0, 1)))(
        jnp.ones((1, 3, 8, 8)), jnp.ones((5, 3, 2, 2))
    )
    assert count_flops(both.jaxpr) == 3 * 2 * (5 * 4 * 4) * (3 * 2 * 2)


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


def test_a_wait_counts_only_once_the_devices_are_idle():
    class Step:
        def block_until_ready(self):
            time.sleep(0.3)

    def arriving_after(*waits_s):
        for wait_s in waits_s:
            time.sleep(wait_s)
            yield {}

    pace, waited_s = Pace(1, 1, 1), []
    for _ in pace.timed(arriving_after(0, 0.5, 0.1)):
        waited_s.append(pace.waited_s)
        pace.note_step(Step())
    assert 0.05 < waited_s[1] < 0.45
    assert waited_s[2] == waited_s[1]


@pytest.mark.slow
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


def test_a_run_that_waits_is_warned_more_and_more_rarely(caplog):
    def warned_at(share):
        warning, minutes = InputWarning("Do this."), []
        warning.note(100, 100)  # The workers start.
        for second in range(5, 3 * 3600, 5):
            caplog.clear()
            warning.note(5, 5 * share)
            minutes += [second // 60] * len(caplog.messages)
            assert set(caplog.messages) <= {
                "Training waits for its input 40% of the time. Do this."
            }
        return minutes

    assert warned_at(0.05) == []
    assert warned_at(0.4) == [0, 10, 30, 70, 150]


@pytest.mark.parametrize(
    ("route", "remote", "size_gb", "named"),
    [
        (Route(4), True, 99, ["--stage"]),
        (Route(4), False, 99, ["input.workers=8"]),
        (Route(11), False, 27, ["its 12 core(s)", "input.cache=memory"]),
        (Route(0, in_memory=True), False, 1, ["input.workers=4", "Reading ends"]),
    ],
)
def test_the_remedy_fits_the_route(route, remote, size_gb, named):
    remedy = remedy_for_waiting(route, Share(12, 85 * 10**9), remote, size_gb * 10**9)
    assert all(words in remedy for words in named)
    assert remedy.count(". ") == len(named) - 1
