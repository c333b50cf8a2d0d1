import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from ml_collections import ConfigDict

from fpvit import InputError, Network, load_config
from fpvit.base.checksums import sealed
from fpvit.inference.runs import read_run
from fpvit.networks.table import NETWORKS
from fpvit.training.config import config_identity
from fpvit.training.job import differences, origin_of
from fpvit.training.optimizer import make_schedule
from tests.support import SMALL_RUN


def test_overrides_take_the_type_of_their_key():
    overrides = {"total_steps": "1e3", "model.use_map": "False", "optimizer.learning_rate": "3e-4"}
    config = load_config("tiny", overrides)
    assert (config.total_steps, config.model.use_map) == (1000, False)
    assert config.optimizer.learning_rate == 3e-4
    assert load_config("tiny").model.use_map
    assert load_config("tiny", {"epochs": 2}).total_steps == 0


@pytest.mark.parametrize(
    ("source", "overrides", "message"),
    [
        ("tiny", {"total_step": 5}, "Did you mean 'total_steps'"),
        ("tiny", {"model.dept": 5}, "Did you mean 'model.depth'"),
        ("tiny", {"learning_rate": 1}, "Did you mean 'optimizer.learning_rate'"),
        ("tiny", {"batch_size": "2.5"}, "whole number"),
        ("tiny", {"batch_size": 0}, "above 0"),
        ("tiny", {"model.use_map": "maybe"}, "true or false"),
        ("tiny", {"optimizer.learning_rate": "nan"}, "above 0"),
        ("tiny", {"validation.share": 10}, "at most"),
        ("tiny", {"input.cache": "memry"}, "Did you mean 'memory'"),
        ("tiny", {"input.workers": -2}, "or -1 for an automatic choice"),
        ("tiny", {"checkpoint_minutes": -1}, "at least 0"),
        ("tiny", {"most_fingers": 1}, "at least 2"),
        ("tiny", {"optimizer.extensions": "5"}, "STEP/LENGTH"),
        ("vit-concat", {}, "Did you mean 'vit_concat'"),
        ("vit_full", {}, "no longer a preset vit_full, so use vit_pod"),
        ("absent.py", {}, "no such config file"),
    ],
)
def test_mistakes(source, overrides, message):
    with pytest.raises(InputError, match=message):
        load_config(source, overrides)


def test_a_config_file(tmp_path):
    file = tmp_path / "mine.py"
    start = "from fpvit.configs import tiny\ndef get_config():\n    config = tiny.get_config()\n"
    file.write_text(start + "    config.model.depth = 5\n    return config\n")
    assert load_config(file).model.depth == 5
    for text in (
        start + "    config.model.dept = 5\n",
        "get_config = lambda: {'model': {'dept': 5}}",
    ):
        file.write_text(text)
        with pytest.raises(InputError, match="dept"):
            load_config(file)


def test_the_schedule_warms_up_and_decays_cubically():
    rates = make_schedule(load_config("vit").optimizer, 1001)(np.arange(1001))
    assert 0 < rates[0] < 1e-5
    assert rates.argmax() == 20
    np.testing.assert_allclose(
        rates[np.array([20, 510, 1000])], [1e-4, 1e-5 + 9e-5 / 8, 1e-5], rtol=1e-4
    )


def rates_of(steps, **optimizer):
    overrides = {f"optimizer.{key}": value for key, value in optimizer.items()}
    config = load_config("tiny", overrides | {"optimizer.learning_rate": 1})
    return np.asarray(make_schedule(config.optimizer, steps)(np.arange(steps)))


def test_the_rate_stays_at_its_peak_until_the_final_decay():
    expected = [0.25, 0.5, 0.75, *[1] * 12, 1, 0.75, 0.5, 0.25, 0]
    found = rates_of(20, warmup_steps=3, decay_share=0.25, final_share=0)
    np.testing.assert_allclose(found, expected, atol=1e-6)
    assert (rates_of(20, warmup_share=0, decay_share=0) == 1).all()


@pytest.mark.parametrize("decay_share", [0, 0.2, 1])
@pytest.mark.parametrize("step", [2, 50, 90, 100])
def test_a_longer_run_keeps_its_past_and_passes_smoothly_to_its_new_schedule(decay_share, step):
    keys = {"warmup_steps": 5, "decay_share": decay_share}
    short, long = rates_of(100, **keys), rates_of(300, **keys)
    found = rates_of(300, warmup_share=0.05, decay_share=decay_share, extensions=f"{step}/100")
    np.testing.assert_array_equal(found[:step], short[:step])
    np.testing.assert_allclose(found[step + 5 :], long[step + 5 :], atol=1e-6)
    assert np.diff(found).max() < 0.2, "it rises no faster than in the warm-up"
    if step <= 100 - 100 * decay_share - 5:
        np.testing.assert_array_equal(found, long)
    again = rates_of(400, **keys, extensions=f"{step}/100,300/300")
    np.testing.assert_array_equal(again[:300], found)


def test_one_error_names_all_that_another_loss_needs():
    changes = {"loss.kind": "arcface"}
    with pytest.raises(InputError) as error:
        load_config("minutiae_transformer", changes)
    changes |= re.findall(r"--config\.(\S+)=(\S+)", str(error.value))
    assert len(changes) == 6 and "loss.margin" in changes
    assert load_config("minutiae_transformer", changes).draw_by == "auto"


def test_a_config_file_imports_from_its_folder_and_the_working_directory(tmp_path, monkeypatch):
    (folder := tmp_path / "lab").mkdir()
    (folder / "beside_it.py").write_text("DEPTH = 5")
    (tmp_path / "in_the_cwd.py").write_text("SEED = 7")
    (folder / "mine.py").write_text(
        "from beside_it import DEPTH\n"
        "def get_config():\n"
        "    from in_the_cwd import SEED\n"
        "    return {'seed': SEED, 'model': {'depth': DEPTH}}\n"
    )
    monkeypatch.chdir(tmp_path)
    # The path of a console script does not hold the working directory.
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    before, config = list(sys.path), load_config("lab/mine.py")
    assert (config.seed, config.model.depth) == (7, 5)
    assert sys.path == before


def test_a_run_remembers_the_packaged_model_by_name_wherever_it_was_installed(
    run, shards, tmp_path
):
    document = json.loads((run / "run.json").read_text())
    document["init_from"] = "/old/venv/lib/python3.11/site-packages/fpvit/models/default"
    (tmp_path / "run.json").write_text(json.dumps(sealed(document)))
    config = load_config("tiny", SMALL_RUN)
    assert differences(read_run(tmp_path), config, shards.identity, origin_of("v1"), None) == []
    assert differences(read_run(tmp_path), config, shards.identity, origin_of(run), None) == [
        "--init-from v1"
    ]


def test_new_keys_and_networks_change_no_identity_until_they_are_used(monkeypatch):
    stored = Path(__file__).parents[1] / "released/data/pairs_run"
    released = ConfigDict(json.loads((stored / "run.json").read_text())["config"])
    identity = config_identity(load_config(released))

    class Later(Network):
        @dataclass(frozen=True)
        class Config:
            width: int = 7
            registers: int = 4

    monkeypatch.setitem(NETWORKS.built_in, "later", Later)
    monkeypatch.setitem(NETWORKS._entries, "later", Later)
    assert load_config(released).model.registers == 4
    assert load_config(ConfigDict()).model.width == 384
    assert config_identity(load_config(released)) == identity
    assert config_identity(load_config(released, {"model.registers": 2})) != identity
