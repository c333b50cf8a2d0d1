"""A minimal reproduction on a tree with the file names of SD 302.

DeepPrint takes longer to trace than the other three networks together, so it is only checked.
"""

import csv
import itertools
import json
import shutil

import numpy as np
import pytest
from ml_collections import ConfigDict
from sklearn.metrics import roc_curve

import fpvit
from fpvit.cli.main import main
from fpvit.data.dataset import Dataset
from fpvit.evaluation.verification import roc_of_scores
from fpvit.inference.model import load_model
from fpvit.inference.runs import read_metrics
from fpvit.training.paper.results import Measures
from fpvit.training.paper.study import load_reproduction, run_config
from tests.processes import finish
from tests.support import PLAIN_RUN, flags

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unoptimised")]

CAPTURES = (
    "challengers/A/roll/png/{subject}_A_roll_{finger}.png",
    "baseline/U/500/roll/png/{subject}_U_500_roll_{finger}.png",
    "auxiliary/flat/K/500/plain/png/{subject}_K_500_plain_{finger}.png",
)
NETWORKS = ["vit", "vit_concat", "resnet50", "deepprint"]
TRAINED = NETWORKS[:3]
SIZES = {"width": 16, "depth": 1, "mlp_width": 16, "stages": "1,1,1,1", "channels": 2, "map_px": 8}
SIZES |= {"bottleneck": False}
# Both stages have 8 fingers to train on and 2 steps, so that they compile to one program.
MINIMAL = {
    **{f"train.{key}": 0 for key in PLAIN_RUN if key.startswith("augmentation")},
    **{f"models.{name}.{key}": value for name in NETWORKS for key, value in SIZES.items()},
    **{
        f"{stage}.{part}_share": 0.25
        for stage in ("pretrain", "finetune")
        for part in ("test", "validation")
    },
    "pretrain.total_steps": 2,
    "finetune.total_steps": 2,
    "finetune.folds": 4,
    "train.batch_size": 8,
    "train.optimizer.kind": "adamw",
    "train.loss.kind": "softmax",
    "report.fars": "0.1,0.001",
    "report.saliency_prints": 1,
}


@pytest.fixture(scope="module", autouse=True)
def measuring_less():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fpvit.training.paper.results._SHOWN", 1)
        patch.setattr("fpvit.training.paper.results._TIMED_PRINTS", 64)
        yield


@pytest.fixture(scope="module")
def root(prints, tmp_path_factory):
    """8 subjects of 2 fingers on 3 sensors, a slap, a blank image, and a matcher's scores."""
    root = tmp_path_factory.mktemp("reproduce")
    files = {}
    for number, (index, capture) in itertools.product(range(16), enumerate(CAPTURES, 1)):
        name = capture.format(subject=f"{2302 + number // 2:08d}", finger=("02", "07")[number % 2])
        file = root / "sd302/images" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(prints / f"{number + 1:06d}_{index}.png", file)
        files[f"images/{name}"] = number
    shutil.copy(file, file.with_name("00002302_K_500_slap_13.png"))
    file.write_bytes(b"")
    rng = np.random.default_rng(0)
    with (root / "Verifinger.csv").open("w") as scores:
        rows = [
            (a, b, int(100 * (files[a] == files[b]) + rng.exponential(60)))
            for a, b in itertools.combinations(files, 2)
        ]
        csv.writer(scores).writerows([("probe", "gallery", "score"), *rows])
    return root


@pytest.fixture(scope="module")
def command(root, shards):
    def run(*more, workdir="run", **changes):
        data = ["--pretrain", shards.path, "--finetune", root / "sd302", "--folds", "0,1"]
        data += ["--models", *TRAINED]
        line = ["reproduce", "--config", "small", *data, "--workdir", root / workdir, *more]
        return main([*map(str, line), *flags(MINIMAL | changes)])

    return run


@pytest.fixture(scope="module")
def results(root, command):
    assert command("--minutes", 1e-6) == 75, "it pauses while it prepares"
    assert command("--scores", root / "Verifinger.csv") == 0
    shutil.copytree(root / "run/results", root / "first")
    return json.loads((root / "first/results.json").read_text())


def scored_pairs(root, fold, part, systems):
    """By brute force from the bundles: the labels of each pair, and each system's scores."""
    shards = Dataset(root / "run/shards/finetune")
    subjects = json.loads((root / "run/folds.json").read_text())["folds"][fold][part]
    labels = [label for label in [*shards.labels, *shards.failed] if label.subject in subjects]
    pairs, scores = list(itertools.combinations(labels, 2)), {}
    for system in systems:
        files = [root / "sd302" / f"{label.name}.png" for label in labels]
        embedded = fpvit.embed(files, root / "run/runs" / system / f"fold{fold}", workers=1)
        vectors = dict(zip(embedded.names, embedded.embeddings, strict=True))
        rows = [[vectors.get(label.name.rpartition("/")[2]) for label in pair] for pair in pairs]
        scores[system] = np.array([-9 if a is None or b is None else a @ b for a, b in rows])
    return pairs, scores


def tar_at(far, genuine, scores):
    fars, tars, thresholds = roc_curve(genuine, scores, drop_intermediate=False)
    best = np.flatnonzero(fars <= far)[-1]
    return tars[best], thresholds[best]


def test_every_system_and_file_is_there(results, root):
    fused = [f"{a} + {b}" for a, b in itertools.combinations(TRAINED, 2)][1:]
    fused += [f"{name} + Verifinger" for name in TRAINED]
    assert list(results["systems"]) == [*TRAINED, "Verifinger", *fused]
    data = results["data"]["finetune"]
    assert [data[k] for k in ("layout", "prints", "subjects", "sensors", "failed")] == [
        "sd302",
        48,
        8,
        3,
        1,
    ]
    assert data["folds"]["1"]["test"]["genuine_pairs"] == 12
    assert results["systems"]["vit"]["tar_at_far"]["0.001"]["mean"] is None
    for name, model in results["models"].items():
        assert min(model["embedding_ms"], model["comparisons_per_second"]) > 0
        assert 0 < model["share_of_print"]["mean"] <= 0.81, name
    names = {f"{n}.{form}" for n in ("cmc", "det", "open_set") for form in ("png", "svg", "pdf")}
    names |= {"report.html", "results.json", "saliency.png", "tables.md", "tables.tex"}
    names |= {"rates.csv", "differences.csv", "curves.csv"}
    assert {file.name for file in (root / "first").iterdir()} == names
    (row,) = (
        line
        for line in (root / "first/tables.md").read_text().splitlines()
        if "90.96 ± 2.23" in line
    )
    eer = results["systems"]["vit_concat"]["eer"]
    assert row.startswith(
        f"| ViT Concat | {100 * eer['mean']:.2f} ± {100 * eer['deviation']:.2f} |"
    )
    rates = csv.DictReader((root / "first/rates.csv").read_text().splitlines())
    (row,) = (row for row in rates if (row["system"], row["figure"]) == ("vit_concat", "eer"))
    assert [float(row[key]) for key in ("mean", "fold 0", "fold 1")] == [eer["mean"], *eer["folds"]]
    page = (root / "first/report.html").read_text()
    assert "These prints are synthetic" in page
    assert load_model(root / "run/runs/vit/fold1").identity.digest in page
    assert Dataset(root / "run/shards/finetune").identity in page
    for flag in ("--config small", "--folds 0,1", "Verifinger.csv", "--config.finetune.folds=4"):
        assert flag in results["provenance"]["command"]


def test_figures_agree_with_brute_force(results, root):
    systems, by_sensor, rescued = results["systems"], [], set()
    for fold in (0, 1):
        pairs, scores = scored_pairs(root, fold, "test", ["vit", "vit_concat", "resnet50"])
        genuine = np.array([a.finger == b.finger for a, b in pairs])
        weights = systems["vit + resnet50"]["fusion"][fold]["raw_weights"]
        scores["vit + resnet50"] = np.dot(weights, [scores["vit"], scores["resnet50"]])
        accepted = {}
        for name, values in scores.items():
            tar, threshold = tar_at(0.1, genuine, values)
            assert systems[name]["tar_at_far"]["0.1"]["folds"][fold] == pytest.approx(tar), name
            accepted[name] = values >= threshold
        for index in np.flatnonzero(genuine):
            if {label.sensor for label in pairs[index]} == {"A", "U"}:
                by_sensor.append(accepted["vit"][index])
            if accepted["vit_concat"][index] and not accepted["vit"][index]:
                rescued.add(frozenset(label.name for label in pairs[index]))
    (cell,) = (cell for cell in results["sensors"]["pairs"] if cell["sensors"] == ["A", "U"])
    assert (cell["genuine_pairs"], cell["tar"]["vit"]) == (8, np.mean(by_sensor))
    assert {frozenset(p["prints"]) for p in results["vit_misses"]["only_vit_concat"]} == rescued
    gain = results["differences"][0]
    assert gain["eer"]["mean"] == pytest.approx(
        systems["vit_concat"]["eer"]["mean"] - systems["vit"]["eer"]["mean"]
    )


def test_checkpoints_and_weights_are_chosen_on_validation_subjects(results, root):
    run = root / "run/runs/vit/fold1"
    training = load_model(run).training
    assert training["validation_eer"] == min(one["validation_eer"] for one in read_metrics(run))
    assert (training["fingers"], training["before"]["total_steps"]) == (8, 2)
    assert json.loads((run / "folds.json").read_text()) == json.loads(
        (root / "run/folds.json").read_text()
    )
    pairs, scores = scored_pairs(root, 1, "validation", ["vit"])
    assert set(fpvit.explore(model=run).names) <= {label.name for pair in pairs for label in pair}
    usable, genuine = scores["vit"] > -9, np.array([a.finger == b.finger for a, b in pairs])
    roc = roc_of_scores(scores["vit"][usable], genuine[usable])
    assert training["validation_eer"] == pytest.approx(roc.eer)
    fusion = results["systems"]["vit + resnet50"]["fusion"][1]
    assert fusion["means"][0] == pytest.approx(scores["vit"][scores["vit"] > -9].mean(), abs=1e-5)


def test_evaluate_gives_a_folds_figures(results, root, tmp_path, caplog, undrawn):
    run, shards = root / "run/runs/resnet50/fold1", root / "run/shards/finetune"
    file = root / "Verifinger.csv"
    found = fpvit.evaluate(shards, models=run, scores=file, test_of=run, fuse=True, out=tmp_path)
    found = found["systems"]
    for ours, theirs in (("fold1", "resnet50"), ("Verifinger", "Verifinger")):
        assert found[ours]["eer"] == pytest.approx(results["systems"][theirs]["eer"]["folds"][1])
    assert found["fold1 + Verifinger"]["eer"] == pytest.approx(
        results["systems"]["resnet50 + Verifinger"]["eer"]["folds"][1]
    )
    assert "may have seen these subjects" not in caplog.text
    # The pretraining prints of this test are the same images, but fine-tuning saw none of these.
    assert found["fold1"]["training_overlap"]["training_data"] == ["prints"]
    fpvit.evaluate(shards, models=run.with_name("fold0"), test_of=run, out=tmp_path)
    assert "may have seen these subjects" in caplog.text
    both = fpvit.fuse([root / "run/runs/vit/fold1", run], tmp_path / "both", fit=shards)
    weights = results["systems"]["vit + resnet50"]["fusion"][1]["raw_weights"]
    assert load_model(both).network.config.weights == pytest.approx(weights, abs=1e-4)
    with pytest.raises(fpvit.InputError, match="holds a run with --fold 1"):
        config = json.loads((run / "run.json").read_text())["config"]
        fpvit.train(ConfigDict(config), shards, run, fold=0)


def test_a_rerun_trains_nothing_and_can_add_distractors_and_prints(
    results, root, command, prints, monkeypatch, undrawn
):
    """A distractor that is a copy of a probe outranks its mate."""
    monkeypatch.setattr("fpvit.training.loop.Loop", None)
    moved = shutil.copytree(
        root / "run", root / "moved", ignore=shutil.ignore_patterns("checkpoints")
    )
    next((root / "sd302").rglob("*.png")).touch()
    more = ["--models", "vit", "vit_concat", "--show-prints", "--distractors", prints]
    assert command(*more, "--scores", root / "Verifinger.csv", workdir="moved") == 0
    again = json.loads((moved / "results/results.json").read_text())
    assert again["models"]["vit"] == results["models"]["vit"]
    assert again["systems"]["vit"]["eer"] == results["systems"]["vit"]["eer"]
    search = again["systems"]["vit"]["search"]
    assert (search["gallery"], search["cmc"]["1"]["mean"]) == ([52, 52], 0)
    assert again["systems"]["Verifinger"]["search"] is None
    assert "personal data" in (moved / "results/report.html").read_text()
    has_misses = bool(again["vit_misses"]["only_vit_concat"])
    assert (moved / "results/vit_misses.png").exists() == has_misses

    monkeypatch.setattr(Measures, "_model", None)
    assert command("--models", "vit", workdir="moved") == 0
    assert not (moved / "results/vit_misses.png").exists()


def test_a_dry_run_writes_nothing_and_counts_what_is_left(results, root, command, capsys):
    assert command("--dry-run", "--models", "vit", "--folds", "0", "1", "2") == 0
    assert "4 runs, 1 left 8 2" in " ".join(capsys.readouterr().out.split())
    assert not (root / "run/runs/vit/fold2").exists()
    assert main(["info", str(root / "run")]) == 0
    assert "resnet50/fold1: finished" in capsys.readouterr().out


def test_the_papers_cost_is_that_of_its_matrix_products(root, tmp_path, capsys):
    """A ViT-S/16 takes 4.6 GMAC forward, and three times that in a training step."""
    more = {"synthetic.fingers": 1000, "pretrain.epochs": 10}
    fpvit.reproduce(
        "paper",
        root / "sd302",
        tmp_path / "new",
        models="vit",
        folds=[0],
        overrides=more,
        dry_run=True,
    )
    (row,) = (line for line in capsys.readouterr().out.splitlines() if "vit/pretrain" in line)
    prints, steps, _, tflop = (float(cell.replace(",", "")) for cell in row.split()[1:])
    assert (prints, steps) == (14_550, 569)
    assert tflop == pytest.approx(145_500 * 3 * 2 * 4.6e-3, rel=0.1)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("more", "changes", "message"),
    [
        (["--models", "resnet"], {}, "Did you mean 'resnet50'"),
        (["--folds", "4"], {}, "count from 0 to 3"),
        (["--init-from", "x"], {}, "NAME=M"),
        ([], {"train.batch_size": 9}, "Try --config.train.batch_size=16"),
        ([], {"finetune.test_share": 0.5}, "finetune.test_share above 0"),
        (
            ["--models", "deepprint", "vit"],
            {"finetune.total_steps": 3},
            "holds a run with total_steps=2 (now 3)",
        ),
        ([], {"canvas.size_px": 128}, "they have size_px=64"),
        ([], {"report.fars": "0.05"}, "powers of ten"),
        (["--ppi", "1000"], {}, "prepared from other files"),
    ],
)
def test_mistakes_are_found_before_any_work(more, changes, message, results, command, capsys):
    assert command(*more, **changes) == 2
    assert message in capsys.readouterr().err


def test_a_score_file_must_cover_the_folds(root, command, tmp_path, capsys):
    lines = (root / "Verifinger.csv").read_text().splitlines()
    (tmp_path / "part.csv").write_text("\n".join(lines[::2]))
    assert command("--scores", tmp_path / "part.csv", "--models", "vit", workdir="unborn") == 2
    assert "in the validation part of fold 0" in capsys.readouterr().err
    (tmp_path / "far.csv").write_text(
        "\n".join([lines[0], *(",-".join(x.rsplit(",", 1)) for x in lines[1:])])
    )
    assert command("--scores", tmp_path / "far.csv", "--models", "vit", workdir="unborn") == 2
    assert "negate any distances" in capsys.readouterr().err
    assert not (root / "unborn").exists()


def test_a_start_that_knows_the_tested_prints_is_refused(results, root, shards):
    with pytest.raises(fpvit.InputError, match="was trained on the --finetune prints"):
        fpvit.reproduce(
            "small",
            root / "run/shards/finetune",
            root / "leaking",
            models="vit",
            pretrain=shards.path,
            init_from={"vit": root / "run/runs/vit/fold1"},
            overrides=MINIMAL,
        )


def test_one_network_can_have_its_own_batch():
    config = load_reproduction("paper", {"own.deepprint.batch_size": 64})
    assert [run_config(config, n, "finetune").batch_size for n in NETWORKS] == [256, 256, 256, 64]


def test_the_paper_preset_has_the_full_networks_and_one_recipe():
    config = load_reproduction("paper", {})
    for name in NETWORKS:
        stages = [run_config(config, name, stage) for stage in ("pretrain", "finetune")]
        for key in ("model", "optimizer", "loss", "augmentation", "epochs", "batch_size"):
            assert stages[0][key] == stages[1][key] == fpvit.load_config(name)[key]


def test_two_hosts_reproduce_what_one_does(results, root, shards):
    """A ResNet is the harder case, since the hosts must share its batch statistics."""
    data = ["--pretrain", shards.path, "--finetune", root / "sd302", "--folds", "1"]
    line = ["reproduce", "--config", "small", *data, "--workdir", root / "hosts"]
    finish(*line, "--models", "resnet50", "--stage", root / "stage", *flags(MINIMAL))
    assert (root / "hosts/results/report.html").exists()
    for name in ("resnet50/pretrain", "resnet50/fold1"):
        logs = [read_metrics(root / workdir / "runs" / name) for workdir in ("hosts", "run")]
        assert logs[0][-1]["loss"] == pytest.approx(logs[1][-1]["loss"], rel=0.02)
