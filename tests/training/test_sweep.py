"""Tests sweeps, and the table of their seeds."""

import csv
import shutil

import numpy as np
import pytest

import fpvit
from fpvit.base.deadline import Terminated
from fpvit.evaluation.evaluate import of_model
from fpvit.evaluation.tables import tables_of
from fpvit.inference.model import load_model, save_model
from fpvit.inference.runs import RUN, SWEEP, read_run, sweep_states
from fpvit.training import loop
from fpvit.training.sweep import runs_of
from tests.support import PLAIN_RUN, flags, run_command

RATE = "optimizer.learning_rate"


def test_the_runs_are_named_by_their_values_however_those_are_written():
    found = runs_of(["seed=0, 1", f"{RATE}=1e-3,.5", "model.gated=True"], {"epochs": 2})
    assert list(found) == [
        f"model.gated=true,{RATE}={rate},seed={seed}" for seed in "01" for rate in ("0.001", "0.5")
    ]
    assert found == runs_of(
        {"model.gated": [True], RATE: [0.001, 0.5], "seed": range(2)}, {"epochs": 2}
    )
    together = runs_of(["model.width,model.heads=64:2,128:4"], {})
    assert together == runs_of({("model.width", "model.heads"): [(64, 2), (128, 4)]}, {})
    assert together["model.heads=4,model.width=128"] == {"model.width": "128", "model.heads": "4"}
    assert runs_of(['a="1,1","../[x]*"'], None) == {
        "a=1_1": {"a": "1,1"},
        "a=..__x__": {"a": "../[x]*"},
    }
    assert runs_of([], {"seed": 1}) == {"": {"seed": 1}}


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        (["seed"], "takes KEY=A,B"),
        (["seed="], "missing"),
        (["seed=0,,1"], "missing"),
        (["seed,epochs=0:1,2"], "seed,epochs=A:A,B:B"),
        (["seed=0,1", "seed=2"], "swept twice"),
        ([f"{RATE}=1e-3,0.001"], "each value once"),
        (["batch_size=8,16"], "both swept and set"),
        ({"seed": "01"}, "a list of values"),
        ({"seed": range(40), "epochs": range(1, 41)}, "1,600 runs"),
        (["sead=0,1"], "Did you mean 'seed'"),
        ([f"{RATE}=0.1,fast"], f"In the run {RATE}=fast: .* must be a number"),
        (["loss.kind=margin,arc"], "In the run loss.kind=arc: Unknown"),
        (["optimizer.extensions=9/9"], "does not fit 6 steps"),
        pytest.param(["mesh.fsdp=1,3"], "fsdp=3 does not divide", marks=pytest.mark.slow),
        pytest.param(["model.pool=mean,best"], "model.pool=best: ", marks=pytest.mark.slow),
    ],
)
def test_a_mistake_in_any_run_is_refused_before_the_first_begins(sweep, message, shards, tmp_path):
    with pytest.raises(fpvit.InputError, match=message):
        fpvit.train("tiny", shards.path, tmp_path / "sweep", overrides=PLAIN_RUN, sweep=sweep)
    assert not (tmp_path / "sweep").exists()


@pytest.mark.slow
def test_a_sweep_resumes_and_outlives_a_run_that_diverges(run, shards, tmp_path, monkeypatch):
    begun, train = [], loop._run

    def stopped_once(job, **keywords):
        begun.append(job.workdir.name)
        if len(begun) == 3:
            raise Terminated
        train(job, **keywords)

    monkeypatch.setattr(loop, "_run", stopped_once)
    line = ["train", "--config=tiny", "--data", shards.path, *flags(PLAIN_RUN), "--workdir"]
    sweep = [tmp_path, f"--sweep={RATE}=1e30,3e-3", "--sweep=validation.seed=0"]
    assert run_command(*line, *sweep)[0] == 0
    assert run_command(*line, *sweep[:2], "--sweep=validation.seed=0,1")[0] == 143
    status, output = run_command(
        *line, tmp_path, "--sweep=validation.seed=1,0", f"--sweep={RATE}=0.003,1e30"
    )
    wild, good = ([f"{RATE}={rate},validation.seed={n}" for n in "01"] for rate in ("1e+30", 0.003))
    assert status == 0 and begun == [wild[0], good[0], wild[1], good[1], wild[1]]
    assert sweep_states(tmp_path) == dict.fromkeys(wild, "diverged") | dict.fromkeys(
        good, "finished"
    )
    assert f"{load_model(tmp_path / good[1]).training['validation_eer']:.2%}" in output
    assert fpvit.check(tmp_path)

    assert run_command(*line, tmp_path, f"--sweep={RATE}=1e30", sweep[2])[0] == 2, "all diverged"
    assert run_command(*line, *sweep, "--config.loss.scale=3")[0] == 2
    assert run_command(*line, tmp_path, "--sweep=seed=0,1")[0] == 2
    assert run_command(*line, tmp_path)[0] == run_command(*line, run, *sweep[1:])[0] == 2
    assert len(begun) == 5


def variant(run, folder, nudge, eer=None, **keys):
    """A copy of a run, as if it had been trained with other values of some keys."""
    shutil.copytree(run, folder, ignore=shutil.ignore_patterns("checkpoints", "model"))
    record = read_run(run)
    for key, value in keys.items():
        section = record["config"]["validation"] if key.startswith("split_") else record["config"]
        section[key.removeprefix("split_")] = value
    RUN.write(folder, record)
    model = load_model(run)
    model.training.update({"validation_eer/real": eer} if eer else {})
    if not record["config"]["validation"]["share"]:
        model.training["validation_eer"] = None
    noise = np.random.default_rng(0).normal(size=model.network.positions.shape)
    model.network.positions.set_value(model.network.positions[...] + np.float32(nudge * noise))
    save_model(model, folder / "model")
    return folder


@pytest.mark.slow
def test_tabulate_gives_the_mean_and_deviation_of_a_sweeps_seeds(run, tmp_path, undrawn, caplog):
    names = [f"epochs={epochs},seed={seed}" for epochs in (1, 2, 3) for seed in (0, 1, 2)]
    for index, name in enumerate(names[:4]):
        variant(run, tmp_path / name, index, (index + 1) / 10, epochs=index // 3, seed=index % 3)
    runs = {name: {"diverged": {"message": ""} if name in names[5:] else None} for name in names}
    SWEEP.write(tmp_path, {"keys": "epochs seed", "runs": runs})
    table = fpvit.tabulate(tmp_path, tmp_path / "table")
    eers = [fpvit.explore(model=tmp_path / name).metrics()["eer"] for name in names[:3]]
    mean, deviation = np.mean(eers), np.std(eers, ddof=1)
    assert deviation > 0
    first, second, third = (line.split() for line in str(table).splitlines()[2:5])
    assert first[:6] == ["epochs=1", "3", "0", f"{100 * mean:.2f}", "±", f"{100 * deviation:.2f}"]
    assert first[-3:] == ["20.00", "±", "10.00"]
    assert (second[:3], second[-1]) == (["epochs=2", "1", "1"], "40.00")
    assert third[:4] == ["epochs=3", "0", "3", "n/a"]
    assert "epochs=2,seed=1 is left out: unfinished" in caplog.text
    row = next(csv.DictReader((tmp_path / "table/tables/seeds.csv").read_text().splitlines()))
    assert float(row["EER deviation"]) == pytest.approx(deviation)
    assert "20.00 ± 10.00" in table._repr_html_()


@pytest.mark.slow
def test_tabulate_groups_only_runs_with_one_test_set(run, tmp_path, caplog, undrawn):
    same = variant(run, tmp_path / "same", 1, seed=1)
    assert fpvit.tabulate([run, same]).metrics["seeds"][0]["runs"] == ["run", "same"]
    assert not caplog.text
    other = variant(run, tmp_path / "other", 1, seed=1, split_seed=1)
    assert fpvit.tabulate([run, other]).metrics["seeds"] == []
    assert "run and other held out different fingers" in caplog.text
    bare = [variant(run, tmp_path / n, 0, 0.1, seed=i, split_share=0) for i, n in enumerate("ab")]
    table = fpvit.tabulate(bare, tmp_path / "table")
    assert str(table).splitlines()[2].split() == ["a,", "b", "2", "10.00", "±", "0.00"]
    assert "Means over seeds" in table._repr_html_()


@pytest.mark.slow
def test_a_sweeps_table_hides_no_difference_and_no_other_run(run, tmp_path, caplog, undrawn):
    study, names = tmp_path / "study", [f"epochs={n},seed={seed}" for n in "12" for seed in "01"]
    for index, name in enumerate(names):
        keys = {"epochs": 1 + index // 2, "seed": index % 2, "batch_size": 8 << index // 2}
        record = read_run(variant(run, study / name, 0, remat=bool(index), **keys))
        record["data"]["sets"] = [record["data"].copy()] * 2
        RUN.write(study / name, record)
    SWEEP.write(study, {"keys": "epochs seed", "runs": {n: {"diverged": {"": 0}} for n in names}})
    eer = load_model(run).training["validation_eer"]
    assert [line.split() for line in str(fpvit.tabulate(study)).splitlines()[2:4]] == [
        [f"epochs={n},", f"batch_size={8 * n}", "2", f"{100 * eer:.2f}", "±", "0.00"]
        for n in (1, 2)
    ]
    assert not caplog.text
    assert "Genuine pairs" in str(fpvit.tabulate([study, run]))

    begun = variant(run, tmp_path / "begun", 0, seed=1)
    (begun / "metrics.jsonl").write_text("")
    assert fpvit.tabulate([run, begun]).metrics["seeds"] == []
    assert "begun has not finished" in caplog.text


def test_a_run_has_no_keys_of_other_networks(run):
    model = load_model(run)
    of_run, of_bundle = (of_model(model, path)["config"] for path in (run, run.parent))
    assert of_run["seed"] == 0 and "model.patch_px" in of_run and "model.stages" not in of_run
    assert of_bundle.items() <= of_run.items()


def test_keys_that_only_one_model_has_are_listed():
    configs = {
        "vit": {"model.name": "vit", "model.patch_px": 16, "seed": 0, "init_from": "v2"},
        "own": {"model.name": "own", "seed": 0, "loss.smoothing": 0.1, "batch_size": 8},
        "bundle": {"model.name": "vit", "model.patch_px": 16},
    }
    configs["vit"]["batch_size"] = 8
    origins = {name: {"config": config} for name, config in configs.items()}
    assert tables_of({"systems": {}, "provenance": {"systems": origins}})["configs"].rows == [
        ["init_from", "v2", "", ""],
        ["loss.smoothing", "", "0.1", ""],
        ["model.name", "vit", "own", "vit"],
        ["model.patch_px", "16", "", "16"],
    ]
