"""Tests `fpvit adapt`: its split, its verdict, and the whole command."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import fpvit
from fpvit.data.records import Label
from fpvit.evaluation.verification import roc_of_scores
from fpvit.inference.checkpoints import Checkpoints
from fpvit.inference.model import fused, load_model, save_model
from fpvit.inference.runs import read_run
from fpvit.inference.trained_on import mark_of, overlap
from fpvit.training import adapt
from fpvit.training.adapt import Amount, compared, split_subjects, tuning_configs
from tests.support import PLAIN_RUN, flags, run_command

BRIEF = {"total_steps": 4, "checkpoint_every": 2, "batch_size": 8, "optimizer.kind": "adamw"}
BRIEF |= {key: value for key, value in PLAIN_RUN.items() if key.startswith("augmentation")}


def labels_of(fingers_of_each, impressions=3):
    return [
        Label(f"{subject}_{finger}_{n}", f"{subject}_{finger}", str(subject), "")
        for subject, fingers in enumerate(fingers_of_each)
        for finger in range(fingers)
        for n in range(impressions)
    ]


def test_subjects_stay_whole_and_those_that_the_model_has_seen_are_not_held_out():
    for seed in range(10):
        labels = labels_of(np.random.default_rng(seed).integers(1, 11, size=16))
        tuning, held_out = split_subjects(labels, "mine", seen={"0", "5"})
        assert sorted([*tuning, *held_out]) == list(range(len(labels)))
        held = {labels[position].subject for position in held_out}
        assert not held & {"0", "5", *(labels[position].subject for position in tuning)}
        assert abs(len(tuning) - len(held_out)) <= 30
    assert len(split_subjects(labels_of([2] * 2000), "mine").held_out) == 1002


@pytest.mark.parametrize(
    ("labels", "seen", "message"),
    [
        (labels_of([1] * 10, 8), (), "80 prints of 10 fingers.* 100 prints of 20 fingers of 4"),
        (labels_of([10] * 30, 1), (), "0 prints of 0 fingers"),
        (labels_of([10] * 3, 8), (), "of 3 subjects"),
        (labels_of([40, 1, 1, 1]), (), "9 prints .* to tune on.* differ in size"),
        (labels_of([10] * 4), {"0", "1", "2"}, "to hold out.* trained on 3 of them"),
    ],
)
def test_too_little_data_is_refused_with_the_amount_that_is_needed(labels, seen, message):
    with pytest.raises(fpvit.InputError, match=message):
        split_subjects(labels, "mine", seen)


def test_the_command_refuses_too_few_images_before_it_writes_anything(prints, tmp_path, capsys):
    assert run_command("adapt", prints, "--out", tmp_path / "out")[0] == 2
    assert "48 prints of 16 fingers" in capsys.readouterr().err and not any(tmp_path.iterdir())


def two_systems(seed, noises):
    """Returns two score matrices of 12 subjects, whose fingers are equally hard for both."""
    rng, fingers = np.random.default_rng(seed), np.arange(36).repeat(4)
    hardness = rng.lognormal(0, 0.2, 12)[fingers // 3, None]
    vectors = [
        rng.normal(size=(36, 32))[fingers] + noise * hardness * rng.normal(size=(144, 32))
        for noise in noises
    ]
    units = [one / np.linalg.norm(one, axis=1, keepdims=True) for one in vectors]
    return *(one @ one.T for one in units), fingers, fingers // 3


def test_tuned_weights_are_kept_for_a_real_gain_and_seldom_by_chance():
    def kept(noises, tries):
        return sum(compared(*two_systems(n, noises), {})["kept"] == "tuned" for n in range(tries))

    assert kept((1, 1), 30) <= 1 and kept((0.7, 1), 3) == 0 and kept((1, 0.7), 5) == 5
    assert kept((0.1, 0.1), 1) == 0


def test_the_figures_agree_with_a_direct_count():
    before, after, fingers, subjects = two_systems(0, (1, 0.7))
    report = compared(before, after, fingers, subjects, {"0.01": 0.3})
    upper, same = ~np.tri(144, dtype=bool), fingers[:, None] == fingers
    genuine, impostor = before[upper & same], np.sort(before[upper & ~same])[::-1]
    frrs = [(genuine <= impostor[int(f * len(impostor))]).mean() for f in np.logspace(-1, -3, 9)]
    assert report["before"]["mean_frr"]["value"] == pytest.approx(np.mean(frrs), abs=0.002)
    assert report["before"]["tar_at_far/0.01"]["value"] == pytest.approx(1 - frrs[4])
    old = report["far_at_old_thresholds"]["0.01"]["value"]
    assert old == pytest.approx((impostor >= 0.3).mean())


def test_each_network_of_v1_is_tuned_on_pairs_as_it_was_trained():
    vit, second = tuning_configs(load_model("v1"), {"epochs": 3})
    stored = Path(__file__).parents[1] / "released/data"
    for config, run in ((vit, "recipe/vit"), (second, "pairs_run")):
        trained = read_run(stored / run)["config"]
        assert trained["loss"].items() <= config.loss.to_dict().items()
        assert config.optimizer.learning_rate < trained["optimizer"]["learning_rate"]
        assert (config.total_steps, config.epochs) == (0, 3)
    assert trained["augmentation"].items() <= second.augmentation.to_dict().items()


@pytest.fixture
def little_will_do(monkeypatch):
    """Lets the 48 shared prints be enough to adapt on."""
    monkeypatch.setattr(adapt, "LEAST", Amount(48, 16, 16))
    monkeypatch.setattr(adapt, "LEAST_IN_A_PART", Amount(24, 8, 8))


@pytest.fixture
def fusion(little_will_do, run, tmp_path):
    """This is a fused model that knows nothing of its training."""
    members = {name: replace(load_model(run), training={}) for name in "ab"}
    save_model(fused(members, [1, 3]), tmp_path / "fusion")
    return tmp_path / "fusion"


def test_mistakes_leave_the_folder_free(fusion, run, shards, tmp_path):
    out = tmp_path / "out"
    with pytest.raises(fpvit.InputError, match="keeps the model's architecture"):
        tuning_configs(load_model(fusion), {"model.depth": 5})
    with pytest.raises(fpvit.InputError, match="do not fit the model v1"):
        fpvit.adapt(shards.path, out, "v1")
    with pytest.raises(fpvit.InputError, match="holds a model already"):
        fpvit.adapt(shards.path, fusion, run)
    with pytest.raises(fpvit.InputError, match="was trained on 12 of them"):
        fpvit.adapt(shards.path, out, run)
    assert [item.name for item in out.iterdir()] in ([], [".lock"])


@pytest.mark.slow
def test_adapting_resumes_and_keeps_the_weights_of_its_verdict(
    fusion, prints, shards, tmp_path, monkeypatch, caplog
):
    def deciding(kept):
        monkeypatch.setattr(adapt, "compared", lambda *given: compared(*given) | {"kept": kept})

    def killed_at_the_end(self, step, *rest):
        if step == 4:
            raise KeyboardInterrupt
        save(self, step, *rest)

    original, save = load_model(fusion), Checkpoints.save
    deciding("tuned")
    unbroken = fpvit.adapt(shards.path, tmp_path / "unbroken", fusion, overrides=BRIEF)
    model = load_model(unbroken.path)
    assert "was trained on" not in caplog.text
    assert unbroken.helped and "Fine-tuning helped" in str(unbroken)
    assert model.identity != original.identity and model.network.config == original.network.config
    subjects = [label.subject for label in shards.labels]
    seen = overlap(
        model.training, subjects, list(map(mark_of, shards.canvases(np.arange(48))))
    ).subjects
    assert sorted([*seen, *unbroken.report["held_out"]["names"]]) == sorted(set(subjects))
    assert model.calibration.source["prints"] == 24 and fpvit.check(unbroken.path)
    held = [label for label in shards.labels if label.subject not in seen]
    files, fingers = [prints / f"{x.name}.png" for x in held], np.array([x.finger for x in held])
    rows, columns = np.triu_indices(len(held), 1)
    for side, folder in [("before", fusion), ("after", unbroken.path)]:
        vectors = fpvit.embed(files, folder, workers=1).embeddings
        roc = roc_of_scores((vectors @ vectors.T)[rows, columns], fingers[rows] == fingers[columns])
        assert unbroken.report[side]["eer"]["value"] == pytest.approx(roc.eer)

    line = ["adapt", prints, "--model", fusion, *flags(BRIEF), "--json", "--workers=1", "--out"]
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save", killed_at_the_end)
        assert run_command(*line, tmp_path / "killed")[0] == 130
    shutil.copytree(tmp_path / "killed", tmp_path / "moved")
    assert run_command(*line, tmp_path / "moved", "--config.seed=1")[0] == 2
    status, text = run_command(*line, tmp_path / "moved")
    assert status == 0 and json.loads(text)["after"] == unbroken.report["after"]
    assert load_model(tmp_path / "moved").identity == model.identity
    assert not (tmp_path / "moved/work").exists()

    deciding("original")
    assert run_command(*line, tmp_path / "moved") == (0, text)
    line.remove("--json")
    assert "keeps the original weights" in run_command(*line, tmp_path / "killed")[1]
    kept = load_model(tmp_path / "killed")
    assert kept.identity == original.identity
    assert not original.calibration.thresholds
    # A large gallery needs the strict rates, which so few prints cannot measure.
    thresholds = kept.calibration.thresholds["embedding"]
    assert thresholds["0.01"] < thresholds["0.0001"] < thresholds["0.000001"]


@pytest.mark.slow
def test_mislabelled_prints_are_named_and_few_people_lower_no_threshold(
    little_will_do, prints, tmp_path, monkeypatch, caplog
):
    def untuned(model, configs, shards, positions, folder):
        tuned_on.extend(shards.labels[position].name for position in positions)
        return model

    tuned_on, data = [], tmp_path / "data"
    monkeypatch.setattr(adapt, "_tuned", untuned)
    shutil.copytree(prints, data, ignore=shutil.ignore_patterns("*.json"))
    (data / "000001_3.png").rename(data / "000002_9.png")
    (data / "000002_3.png").rename(data / "000001_9.png")
    result = fpvit.adapt(data, tmp_path / "out", "v2", workers=1)
    assert list(result.report["left_out"]) == ["000001_9", "000002_9"]
    assert "000002_9 is filed under 000002, but matches 000001" in caplog.text
    assert (
        "2 mislabelled or copied" in str(result) and not result.report["left_out"].keys() & tuned_on
    )
    assert len(tuned_on) + result.report["held_out"]["prints"] == 46
    before, after = (load_model(one).calibration for one in ("v2", result.path))
    assert after.source["prints"] == 46
    for way, thresholds in before.thresholds.items():
        for far in ("0.01", "0.001", "0.0001"):
            assert thresholds[far] <= after.thresholds[way][far] < 1.5 * thresholds[far]
