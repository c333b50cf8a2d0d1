"""The recipe of a whole model, and the quickstart."""

import inspect
import json
import shutil
from pathlib import Path

import pytest

import fpvit
from fpvit.cli.main import main
from fpvit.configs import recipes
from fpvit.data.dataset import Dataset
from fpvit.inference.model import load_model
from fpvit.inference.runs import RECIPE
from fpvit.training import recipe
from tests.support import PLAIN_RUN, flags

NAME = "minutiae_transformer"
NETWORK = PLAIN_RUN | {"total_steps": 2, "validation.share": 0, "augmentation.reshape_px": 0}
NETWORK |= {"model.code_width": 128, "most_minutiae": 16}
SMALL = {f"{NAME}.train.{key}": value for key, value in NETWORK.items()}
SMALL |= {"synthetic.fingers": 4, f"{NAME}.real_share": 0.5, f"{NAME}.tune_steps": 1}


@pytest.fixture(scope="module")
def made(prints, tmp_path_factory):
    """The recipe of v2 cut down, in legs so short that each stops as soon as it can."""
    workdir = tmp_path_factory.mktemp("recipe")
    line = ["recipe", "--config=v2", f"--workdir={workdir}", "--minutes=1e-9", "--workers=1"]
    statuses = []
    while 0 not in statuses and len(statuses) < 8:
        real = prints
        if statuses:  # As on a new machine.
            real = shutil.copytree(
                prints, tmp_path_factory.mktemp("copy") / "real", copy_function=shutil.copy
            )
        statuses.append(main([*line, f"--real={real}", *flags(SMALL)]))
    return workdir, statuses


@pytest.mark.slow
def test_legs_end_in_a_model_tuned_on_other_fingers_than_set_its_thresholds(made, capsys):
    workdir, statuses = made
    assert statuses == [75, 0]  # The pause comes after the first training step.
    model = load_model(workdir)
    assert (model.canvas.front_end, model.network.width) == (2, 128)
    tuning, held_out = (Dataset(workdir / "real" / name).labels for name in ("tuning", "held_out"))
    assert not {label.subject for label in tuning} & {label.subject for label in held_out}
    assert model.calibration.source["prints"] == len(held_out) == 24
    tuned, mixed = model.training, model.training["before"]
    assert (tuned["step"], tuned["fingers"], mixed["step"], mixed["fingers"]) == (1, 8, 2, 12)
    synthetic = Dataset(workdir / "shards")
    assert len(synthetic) + len(synthetic.failed) == 8
    assert [one["prints"] for one in mixed["trained_on"]] == [len(synthetic), 24]
    for thresholds in model.calibration.thresholds.values():
        assert thresholds["0.000001"] > thresholds["0.001"] > thresholds["0.1"]
    assert set(model.calibration.thresholds) == {"embedding", "codes", "minutiae", "rerank"}
    assert main(["info", str(workdir)]) == 0
    assert f"{NAME}_tuned" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"synthetic.wear": 1}, "wear=0.8"),
        ({"front_end": 1}, "front_end=2"),
        ({f"{NAME}.train.seed": 1}, "seed=0"),
        ({"held_out_share": 0.75}, "another held_out_share"),
    ],
)
def test_a_workdir_refuses_another_recipe(change, message, made, prints):
    with pytest.raises(fpvit.InputError, match=message):
        fpvit.run_recipe("v2", made[0], real=prints, overrides=SMALL | change)


@pytest.mark.slow
def test_a_tuned_model_is_neither_dropped_nor_kept_stale(made, prints, tmp_path):
    workdir = shutil.copytree(made[0], tmp_path / "moved")
    with pytest.raises(fpvit.InputError, match="holds a recipe with --real"):
        fpvit.run_recipe("v2", workdir, overrides=SMALL)
    shutil.rmtree(workdir / NAME)
    # The step does not depend on this key, so it is not compiled again.
    other = SMALL | {f"{NAME}.train.validation.keep_best": True}
    with pytest.raises(fpvit.InputError, match="tuned from other weights"):
        fpvit.run_recipe("v2", workdir, real=prints, overrides=other)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"synthetic.wear": 80}, "from 0 to 1"),
        ({f"{NAME}.train.loss.kind": "pair"}, f"In {NAME}.train: Unknown loss.kind"),
        ({f"{NAME}.tune_real_share": 0}, "tune_real_share must be above 0"),
        ({"held_out_share": 0.1}, "The held-out share"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(change, message, prints, tmp_path):
    with pytest.raises(fpvit.InputError, match=message):
        fpvit.run_recipe("v2", tmp_path, real=prints, overrides=SMALL | change)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_recipe_that_holds_all_real_prints_out_learns_from_none(prints, tmp_path):
    small = {key: value for key, value in SMALL.items() if ".train." in key or "synthetic" in key}
    small |= {"held_out_share": 1, f"{NAME}.tune_steps": 0}
    model = load_model(fpvit.run_recipe("v3", tmp_path, real=prints, overrides=small, workers=1))
    assert model.calibration.source["prints"] == 48
    assert [one["data"] for one in model.training["trained_on"]] == ["synthetic seed 5000"]


@pytest.mark.slow
def test_the_recipe_of_v3_ends_on_a_mix_and_sets_thresholds_on_other_subjects(prints, tmp_path):
    small = {key: value for key, value in SMALL.items() if key != f"{NAME}.real_share"}
    small[f"{NAME}.tune_real_share"] = 0.5
    with pytest.raises(fpvit.InputError, match=r"Add --config.held_out_share=0.5"):
        fpvit.run_recipe("v3", tmp_path, real=prints, overrides=small | {"held_out_share": 1})
    model = load_model(fpvit.run_recipe("v3", tmp_path, real=prints, overrides=small, workers=1))
    assert model.calibration.source["prints"] == 24
    tuned, before = model.training, model.training["before"]
    assert [one["data"] for one in before["trained_on"]] == ["synthetic seed 5000"]
    assert (before["fingers"], tuned["fingers"], tuned["step"]) == (4, 12, 1)
    assert Dataset(tmp_path / "shards").form.places
    plain = small | {"upper_limit": False}
    plain = load_model(fpvit.run_recipe("v3", tmp_path, real=prints, overrides=plain, workers=1))
    for way, limits in model.calibration.thresholds.items():
        assert plain.calibration.thresholds[way]["0.000001"] < limits["0.000001"]
    with pytest.raises(fpvit.InputError, match=r"network=minutiae_transformer \(now vit\)"):
        fpvit.run_recipe("vit1", tmp_path, real=prints, overrides={"synthetic.fingers": 4})


def test_the_recipe_of_v2_does_what_synthesize_and_train_do_by_default():
    v2, usual = recipes.v2(), inspect.signature(fpvit.synthesize_shards).parameters
    for key in ("impressions", "wear", "varied", "look_alikes"):
        assert v2.synthetic[key] == usual[key].default
    assert v2.front_end == fpvit.CanvasSettings().front_end
    assert v2[NAME].train.to_dict() == fpvit.load_config(NAME).to_dict()


def test_a_record_of_the_first_release_stands_for_the_settings_that_it_had_no_choice_of():
    stored = Path(__file__).parents[1] / "released/data/recipe"
    RECIPE.require_same(stored, {"synthetic": {"fingers": 2, "varied": False}, "front_end": 1})
    with pytest.raises(fpvit.InputError, match=r"varied=False \(now True\), front_end=1 \(now 2"):
        RECIPE.require_same(stored, {"synthetic": {"fingers": 2, "varied": True}, "front_end": 2})


@pytest.mark.slow
def test_the_quickstart_at_least_halves_the_eer_on_unseen_fingers(tmp_path, monkeypatch, capsys):
    """A third of its steps are enough for that."""
    monkeypatch.setitem(recipe._QUICKSTART_RUN, "total_steps", 50)
    assert main(["quickstart", "--out", str(tmp_path), "--workers=1"]) == 0
    assert "untrained" in capsys.readouterr().out
    systems = json.loads((tmp_path / "report/metrics.json").read_text())["systems"]
    assert systems["run"]["genuine_pairs"] == 180
    assert systems["run"]["eer"] < systems["untrained"]["eer"] / 2
