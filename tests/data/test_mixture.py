"""Tests training on several data sets, and the ways to draw a batch of pairs."""

import shutil
from collections import Counter

import numpy as np
import pytest

import fpvit
from fpvit.base.mesh import make_mesh
from fpvit.data.batches import Batches, Route
from fpvit.data.dataset import Mixture
from fpvit.data.draws import Draws, apportioned
from fpvit.inference.model_files import read_description
from fpvit.inference.runs import read_metrics
from fpvit.training.config import require_divisible
from fpvit.training.job import make_plan, plan_mixture
from tests.support import SMALL_CANVAS, SMALL_RUN, flags, run_command


@pytest.fixture(scope="module")
def namesakes(prints, tmp_path_factory):
    """These shards reuse the labels of the first eight fingers of `shards` for other prints."""
    folder, files = tmp_path_factory.mktemp("namesakes"), sorted(prints.glob("*.png"))
    (folder / "prints").mkdir()
    for name, file in zip(files[:24], files[24:], strict=True):
        if not name.stem.endswith("3"):
            shutil.copy(file, folder / "prints" / name.name)
    return fpvit.prepare(folder / "prints", folder / "shards", canvas=SMALL_CANVAS, workers=1)


def test_shares_are_exact_in_the_long_run_and_never_go_back():
    for seed in range(5):
        shares = np.random.default_rng(seed).dirichlet(np.ones(seed + 1))
        counts = np.array([apportioned(units, shares) for units in [*range(100), 10**12]])
        assert counts.sum(1).tolist() == [*range(100), 10**12]
        assert np.diff(counts, axis=0).min() >= 0
        assert np.abs(counts - counts.sum(1, keepdims=True) * shares).max() < len(shares)


@pytest.mark.parametrize("by", ["fingers", "subjects"])
@pytest.mark.parametrize("wanted", [2, 10, 14, 16, 24])
def test_no_finger_comes_twice_while_there_are_enough(by, wanted):
    owners = np.repeat(range(7), [1, 2, 2, 3, 1, 2, 5])  # These are the subjects of 16 fingers.
    fingers = np.random.default_rng(0).permutation(np.repeat(range(16), np.arange(16) % 3 + 1))
    draws, times = Draws(fingers, owners[fingers], 0, True, by), Counter()
    units = wanted // (2 if by == "subjects" else 1)
    for step in range(200):
        first, second = draws.rows(step * units, (step + 1) * units, step).reshape(-1, 2).T
        assert (fingers[first] == fingers[second]).all() and len(first) == wanted
        assert ((first == second) == (fingers[first] % 3 == 0)).all()
        assert len(set(fingers[first])) == min(wanted, 16)
        times.update(fingers[first].tolist())
    assert np.abs(np.array([times[n] for n in range(16)]) / (200 * wanted / 16) - 1).max() < 0.15


@pytest.mark.parametrize(("owners", "together"), [([0, 0, 1, 1, 1, 2, 3, 3], 3), ([0, 1, 2], 0)])
def test_an_epoch_by_subjects_joins_all_the_fingers_that_it_can(owners, together):
    fingers, owners, units = (
        np.arange(len(owners)).repeat(2),
        np.repeat(owners, 2),
        len(owners) // 2,
    )
    draws = Draws(fingers, owners, 3, True, "subjects")
    for epoch in range(20):
        rows = draws.rows(epoch * units, (epoch + 1) * units, epoch).reshape(-1, 4)
        assert (np.ptp(owners[rows], axis=1) == 0).sum() == together
        assert (fingers[rows[:, 0]] != fingers[rows[:, 2]]).all()


def test_a_batch_mixes_the_sets_and_keeps_their_fingers_apart(shards, namesakes):
    assert {one.finger for one in namesakes.labels} < {one.finger for one in shards.labels}
    known = {
        record["pose"].tobytes() + record["mask"].tobytes(): (number, record["finger"])
        for number, one in [(1, namesakes), (0, shards)]
        for record in one.read(range(24 if one is shards else len(one)))
    }
    used, mixture = np.r_[0:24, 48:64], Mixture([shards, namesakes], [1, 3])
    batches, classes = Batches(mixture, used, 16, 0, ["pose", "mask"], True, 0, "fingers"), set()
    with batches.stream(0, 6, make_mesh(), Route(workers=1, in_memory=True)) as stream:
        for step, streamed in enumerate(stream):
            batch = batches.at(step)
            np.testing.assert_array_equal(streamed["pose"], batch["pose"])
            parts = zip(batch["pose"], batch["mask"], strict=True)
            origins = [known[pose.tobytes() + mask.tobytes()] for pose, mask in parts]
            assert Counter(number for number, _ in origins) == {0: 4, 1: 12}
            classes |= set(zip(origins, batch["finger"], strict=True))
    assert len(classes) == len(dict(classes)) == len(set(dict(classes).values())) == 16


def test_each_set_is_divided_as_it_would_be_alone(shards, namesakes):
    config = fpvit.load_config("tiny", SMALL_RUN | {"folds.test_share": 0.2})
    mixture = Mixture([shards, namesakes])
    for one, own in mixture.divided(plan_mixture(config, mixture, None).held_out):
        np.testing.assert_array_equal(own, make_plan(config, one.labels, [], None).held_out)
    first, second = mixture.divided(plan_mixture(config, mixture, 1).used)
    np.testing.assert_array_equal(first[1], make_plan(config, shards.labels, [], 1).used)
    assert len(second[1]) == len(namesakes)


def test_mistakes(shards, namesakes, tmp_path):
    both = [shards.path, namesakes.path]
    for data, mix, message in [
        (both, [1], "1 weight.* for 2 data set"),
        (both, [1, 0], "above 0"),
        (both, [1, float("nan")], "above 0"),
        ([], None, "at least one"),
        ([shards.path, shards.path], None, "the same prints"),
        ([shards.path, "tests/released/data/recipe/shards"], None, "--canvas.size_px=64"),
    ]:
        with pytest.raises(fpvit.InputError, match=message):
            fpvit.train("tiny", data, tmp_path / "run", mix=mix)
    assert not any(tmp_path.iterdir())
    with pytest.raises(fpvit.InputError, match="draw_by=auto"):
        require_divisible(fpvit.load_config("tiny", {"draw_by": "subjects"}), 1)
    with pytest.raises(fpvit.InputError, match="batch_size=12"):
        require_divisible(
            fpvit.load_config("vit_cpu", {"draw_by": "subjects", "batch_size": 10}), 1
        )


@pytest.mark.slow
def test_a_mixed_run_validates_each_set_and_resumes_only_as_it_was(shards, namesakes, tmp_path):
    both, workdir = [shards.path, namesakes.path], tmp_path / "run"
    line = ["train", "--config=tiny", *flags(SMALL_RUN), "--workdir", workdir, "--data", *both]
    assert run_command(*line, "--mix", 3, 1)[0] == 0
    *_, last = logged = read_metrics(workdir)
    mean = 0.75 * last["validation_eer_1"] + 0.25 * last["validation_eer_2"]
    assert last["validation_eer"] == pytest.approx(mean)
    records = read_description(workdir / "model")["training"]["trained_on"]
    assert [one["prints"] for one in records] == [36, 12]

    shutil.rmtree(workdir / "checkpoints/6")
    fpvit.train("tiny", both, workdir, overrides=SMALL_RUN, mix=[0.3, 0.1], stage=tmp_path / "near")
    assert [one.get("loss") for one in read_metrics(workdir)] == [one.get("loss") for one in logged]
    for data, mix in [(both, None), (both[::-1], [1, 3]), (both[0], None)]:
        with pytest.raises(fpvit.InputError, match=r"other data .* --mix 0\.75 0\.25"):
            fpvit.train("tiny", data, workdir, overrides=SMALL_RUN, mix=mix)
