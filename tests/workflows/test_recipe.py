import shutil

import pytest

import fpvit
from fpvit.cli.main import main
from fpvit.data.dataset import Dataset
from fpvit.inference.model import load_model
from tests.support import flags

NETWORK = {
    "total_steps": 1,
    "batch_size": 8,
    "validation.share": 0,
    "optimizer.kind": "adamw",
    "model.depth": 1,
    "model.width": 24,
    "model.mlp_width": 16,
    "model.token_width": 16,
}
SMALL = {
    **{
        f"{m}.train.{key}": value for m in ("vit", "minutiae_net") for key, value in NETWORK.items()
    },
    "synthetic.fingers": 3,
    "held_out_share": 0.875,
    "vit.train.total_steps": 2,
    "vit.tune_steps": 0,
    "minutiae_net.tune_steps": 1,
}


@pytest.fixture(scope="module")
def made(prints, tmp_path_factory):
    """The GPU recipe cut down, in legs so short that each stops as soon as it can."""
    workdir = tmp_path_factory.mktemp("recipe")
    line = ["recipe", "--config=large", f"--workdir={workdir}", "--minutes=1e-9", "--workers=1"]
    statuses = []
    while 0 not in statuses and len(statuses) < 8:
        real = prints
        if len(statuses) > 1:  # As on a new machine.
            real = shutil.copytree(
                prints, tmp_path_factory.mktemp("copy") / "real", copy_function=shutil.copy
            )
        statuses.append(main([*line, f"--real={real}", *flags(SMALL)]))
    return workdir, statuses


@pytest.mark.slow
def test_legs_end_in_a_fused_model_tuned_on_other_fingers_than_set_its_thresholds(made, capsys):
    workdir, statuses = made
    assert statuses == [75] * 2 + [0]  # These are a shard of real prints and a training step.
    model = load_model(workdir)
    assert model.network.width == 48
    vit, second = model.training["members"]
    assert (vit["step"], second["fingers"], second["before"]["fingers"]) == (2, 2, 3)
    tuning, held_out = (Dataset(workdir / "real" / name).labels for name in ("tuning", "held_out"))
    assert not {label.subject for label in tuning} & {label.subject for label in held_out}
    assert model.calibration.source["prints"] == len(held_out) == 42
    assert main(["info", str(workdir)]) == 0
    assert "minutiae_net_tuned" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"synthetic.wear": 1}, "wear=0.8"),
        ({"vit.train.seed": 1}, "seed=0"),
        ({"held_out_share": 0.5}, "another held_out_share"),
    ],
)
def test_a_workdir_refuses_another_recipe(change, message, made, prints):
    with pytest.raises(fpvit.InputError, match=message):
        fpvit.run_recipe("large", made[0], real=prints, overrides=SMALL | change)


@pytest.mark.slow
def test_a_tuned_model_is_neither_dropped_nor_kept_stale(made, prints, tmp_path):
    workdir = shutil.copytree(made[0], tmp_path / "moved")
    with pytest.raises(fpvit.InputError, match="begun with --real"):
        fpvit.run_recipe("large", workdir, overrides=SMALL)
    shutil.rmtree(workdir / "minutiae_net")
    with pytest.raises(fpvit.InputError, match="tuned from other weights"):
        fpvit.run_recipe(
            "large", workdir, real=prints, overrides=SMALL | {"minutiae_net.train.seed": 1}
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"synthetic.wear": 80}, "from 0 to 1"),
        ({"minutiae_net.train.loss.kind": "pair"}, "In minutiae_net.train: Unknown loss.kind"),
        ({"held_out_share": 0.1}, "The held-out share"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(change, message, prints, tmp_path):
    with pytest.raises(fpvit.InputError, match=message):
        fpvit.run_recipe("large", tmp_path, real=prints, overrides=SMALL | change)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_recipe_of_v2_mixes_real_prints_in_and_sets_rare_thresholds(prints, tmp_path):
    network = NETWORK | {"model.code_width": 128, "most_minutiae": 16}
    small = {f"minutiae_transformer.train.{key}": value for key, value in network.items()}
    small |= {"synthetic.fingers": 4, "held_out_share": 0.5, "minutiae_transformer.real_share": 0.5}
    model = load_model(fpvit.run_recipe("v2", tmp_path, real=prints, overrides=small, workers=1))
    assert (model.canvas.front_end, model.network.width) == (2, 128)
    synthetic = Dataset(tmp_path / "shards")
    assert len(synthetic) + len(synthetic.failed) == 8
    assert [one["prints"] for one in model.training["trained_on"]] == [len(synthetic), 24]
    for thresholds in model.calibration.thresholds.values():
        assert thresholds["0.000001"] > thresholds["0.001"] > thresholds["0.1"]
    assert set(model.calibration.thresholds) == {"embedding", "codes", "minutiae", "rerank"}
    with pytest.raises(fpvit.InputError, match="front_end=2"):
        fpvit.run_recipe("v2", tmp_path, real=prints, overrides=small | {"front_end": 1})
