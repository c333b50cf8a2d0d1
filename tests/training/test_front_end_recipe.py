"""The recipe that trains front end 2: its examples, its losses, and a short run of all of it."""

import numpy as np
import pytest
import safetensors.numpy

import fpvit
from fpvit.front_ends.v2 import findings, grids, pose
from fpvit.front_ends.v2.operations import NumpyOperations, packaged_weights
from fpvit.front_ends.v2.survey import even_contrast
from fpvit.training import front_end
from fpvit.training.front_end_examples import Examples, pose_batch, synthetic_flow, synthetic_master

SHORT = {
    "fingers": 2,
    "ridges.steps": 40,
    "ridges.batch_size": 2,
    "ridges.side_px": 64,
    "pose.steps": 2,
    "pose.batch_size": 2,
    "pose.flows": 2,
    "grades.prints": 3,
}


@pytest.fixture(scope="module")
def masters():
    return [synthetic_master(1, 1)]


def agreement(ops, batch):
    """The correlation of the restored ridges with the true ones, where the finger touches."""
    found = findings.complete(
        ops, findings.assess(ops, batch.image / np.float32(255), batch.inside * np.float32(1))
    )
    known = batch.cover * batch.trust > 0.9
    return np.corrcoef(found.ridges[known], batch.ridges[known])[0, 1]


def test_a_batch_depends_only_on_the_seed_and_the_step(masters):
    walked = Examples(masters, 64, seed=3)
    first, second = walked.batch(1, 4), walked.batch(201, 4)
    for ours, theirs in zip(second, Examples(masters, 64, seed=3).batch(201, 4), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    np.testing.assert_array_equal(second.image[2:], first.image[:2].swapaxes(1, 2))
    assert not np.array_equal(first.image, Examples(masters, 64, seed=4).batch(1, 4).image)


def test_the_true_ridges_are_the_dark_ones_and_the_network_finds_them_better(masters):
    batch, ops = Examples(masters, 96, seed=5).batch(1, 24), NumpyOperations()
    shown = even_contrast(ops, batch.image / np.float32(255), batch.inside * np.float32(1)).half
    known = batch.cover * batch.trust > 0.9
    before = np.corrcoef(grids.unfold(shown)[known], batch.ridges[known])[0, 1]
    assert 0.5 < before < agreement(ops, batch) - 0.1


def test_the_packaged_pose_finds_the_core_and_the_tilt_of_new_flows():
    batch = pose_batch([synthetic_flow(1, number) for number in range(24)], [], 0, 1, 96)
    inside = {16: grids.fold(batch.inside)[..., :1], 32: grids.fold(batch.inside, 4)[..., :1]}
    x, y, angle_rad, _ = pose.tally(pose.vote(NumpyOperations(), batch.flow, batch.cover, inside)).T
    core, turn = (part[:, 0, 0] @ [1, 1j] for part in (batch.core, batch.turn))
    assert np.median(np.abs(x + 1j * y - core)) < 8
    assert np.median(np.abs(np.angle(np.exp(1j * angle_rad) / turn))) < np.radians(10)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"ridges.side_px": 100}, "multiple of 32"), ({"pose.steps": 0}, "pose.steps must be")],
)
def test_a_wrong_setting_is_refused_before_any_work(change, message, tmp_path):
    with pytest.raises(fpvit.InputError, match=message):
        fpvit.run_recipe("front_end", tmp_path / "run", overrides=change)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_recipe_pauses_resumes_and_learns(prints, masters, tmp_path, monkeypatch):
    real, workdir = tmp_path / "real", tmp_path / "run"
    real.mkdir()
    for file in sorted(prints.glob("*_[12].png"))[:4]:
        (real / file.name).write_bytes(file.read_bytes())
    settings = {"real": real, "overrides": SHORT | {"held_out_share": 0}, "workers": 1}
    monkeypatch.setattr(front_end, "_SAVE_EVERY", 10)
    assert fpvit.run_recipe("front_end", workdir, minutes=1e-6, **settings) is None
    assert np.load(workdir / "ridges.npz")["step"] == 10

    weights = safetensors.numpy.load_file(fpvit.run_recipe("front_end", workdir, **settings))
    assert {n: w.shape for n, w in weights.items()} == {
        n: w.shape for n, w in packaged_weights().items()
    }
    trained = NumpyOperations({name: w.astype(np.float32) for name, w in weights.items()})
    assert agreement(trained, Examples(masters, 96, seed=5).batch(1, 24)) > 0.7
    assert fpvit.check(workdir)
    with pytest.raises(fpvit.InputError, match=r"held_out_share=0.0 \(now 0.5\), other --real"):
        fpvit.run_recipe("front_end", workdir, overrides=SHORT)
