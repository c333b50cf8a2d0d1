import numpy as np
import pytest

import fpvit
from fpvit.evaluation.label_check import agreement_of
from fpvit.evaluation.trials import ListedTrials, Owners
from tests.support import run_command

SCALES = {
    "cosine": lambda cosines: cosines,
    "odds": lambda cosines: np.exp(20 * cosines),
    "probability": lambda cosines: 1 / (1 + np.exp(10 - 20 * cosines)),
    "mostly zero": lambda cosines: np.maximum(cosines - 0.03, 0),
}


def population(seed, noise, fingers=40, impressions=4, width=128):
    rng, labels = np.random.default_rng(seed), np.arange(fingers).repeat(impressions)
    rows = rng.normal(size=(fingers, width))[labels] + noise * rng.normal(size=(len(labels), width))
    return rows / np.linalg.norm(rows, axis=1, keepdims=True), labels


def warning(rows, labels, scale="cosine", is_proven=False):
    trials = ListedTrials.of_matrix(Owners.of(labels), SCALES[scale](rows @ rows.T))
    found = agreement_of(trials, None, is_proven).warning()
    if scale == "cosine":
        assert agreement_of(trials, rows, is_proven).warning() == found
    return found


@pytest.mark.parametrize(("seed", "fingers"), [(0, 8), (1, 8), (2, 8), (0, 40), (1, 110)])
def test_each_kind_of_wrong_labels_is_told(seed, fingers):
    rows, labels = population(seed, 0.6, fingers)
    assert not warning(rows, labels)
    assert "several fingers" in warning(rows, labels // 2)
    assert "several fingers" in warning(rows, np.random.default_rng(seed).permutation(labels))
    assert "several labels" in warning(rows, np.arange(len(labels)) // 2)
    assert "several labels" in warning(rows, 2 * labels + (np.arange(len(labels)) % 4 == 0))


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("width", [8, 128])
def test_a_weak_matcher_raises_no_alarm_on_any_scale(scale, width):
    for seed, noise in enumerate([0.3, 0.8, 1.2, 2, 4, 30]):
        assert not warning(*population(seed, noise, width=width), scale), noise


def test_poor_prints_and_a_few_wrong_labels_raise_no_alarm():
    rows, labels = population(0, 0.6)
    labels[[0, 4, 8, 12]] = labels[[4, 0, 12, 8]]
    rows[1::4] = population(1, 30)[0][1::4]
    assert not warning(rows, labels)


def test_labels_with_no_true_mates_are_doubted_only_by_a_proven_model():
    rows, labels = population(0, 30)
    assert "hardly higher" in warning(rows, labels, is_proven=True)
    assert not warning(*population(0, 2), is_proven=True)


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["all", "fvc"])
def test_evaluate_warns_of_a_wrong_layout(protocol, prints, tmp_path, undrawn, capsys):
    for index, file in enumerate(sorted(prints.glob("*.png"))[:24]):
        (folder := tmp_path / f"prints/part{index // 12}").mkdir(parents=True, exist_ok=True)
        (folder / f"{index}.png").symlink_to(file)
    line = "evaluate", tmp_path / "prints", "--protocol", protocol, "--out", tmp_path / "report"
    status, figures = run_command(*line, "--workers", 1)
    assert status == 0 and "EER" in figures
    said = "The labels disagree with the scores"
    assert said in capsys.readouterr().err
    page = (tmp_path / "report/report.html").read_text()
    assert page.index(said) < page.index("<table")
    assert said in fpvit.tabulate(tmp_path / "report")._repr_html_()
