import pytest

import fpvit
from fpvit.data.shards import Shards
from fpvit.models.bundle import load_model

SMALL = {
    "synthetic.fingers": 5,
    "held_out_share": 0.875,
    **{
        f"{member}.{stage}.{key}": value
        for member in ("vit", "minutiae_net")
        for stage in ("train", "tune")
        for key, value in {
            "total_steps": 1,
            "batch_size": 8,
            "validation.share": 0,
            "optimizer.kind": "adamw",
            "model.depth": 1,
            "model.width": 24,
            "model.mlp_width": 16,
            "model.token_width": 16,
        }.items()
    },
    "vit.train.total_steps": 2,
    "vit.tune.total_steps": 0,
}


@pytest.fixture(scope="module")
def made(prints, tmp_path_factory):
    """The GPU recipe cut down, in legs so short that each stops as soon as it can."""
    workdir = tmp_path_factory.mktemp("recipe")
    options = {"real": prints, "overrides": SMALL, "minutes": 1e-9, "workers": 1}
    legs = next(n for n in range(1, 20) if fpvit.run_recipe("large", workdir, **options))
    return workdir, legs


def test_legs_end_in_a_fused_model_tuned_on_other_fingers_than_set_its_thresholds(made):
    workdir, legs = made
    assert legs == 8  # One more than a shard of real prints, five fingers and a training step.
    model = load_model(workdir)
    assert model.network.width == 48
    vit, second = model.training["members"]
    assert (vit["step"], second["fingers"], second["before"]["fingers"]) == (2, 2, 5)
    tuning, held_out = (Shards(workdir / "real" / name).labels for name in ("tuning", "held_out"))
    assert not {label.subject for label in tuning} & {label.subject for label in held_out}
    assert model.calibration.source["prints"] == len(held_out) == 42


def test_a_workdir_refuses_another_recipe(made, prints):
    for change, message in (("synthetic.wear", "wear=0.8"), ("vit.train.seed", "seed=0")):
        with pytest.raises(fpvit.InputError, match=message):
            fpvit.run_recipe("large", made[0], real=prints, overrides=SMALL | {change: 1})
