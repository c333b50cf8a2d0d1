"""Tests the numbered labels, and the splits, folds and draws that are made from them."""

import dataclasses
import hashlib
import itertools
import json
import tracemalloc

import numpy as np
import pytest

import fpvit
from fpvit.data.dataset import Dataset
from fpvit.data.draws import Draws
from fpvit.data.labels import (
    PARTS,
    Folds,
    FoldSettings,
    Labels,
    Owners,
    draw_folds,
    hold_out,
    read_folds,
    write_folds,
)
from fpvit.data.records import Label
from fpvit.training.job import make_plan
from tests.benchmarks import many_records


def digest(arrays):
    return hashlib.sha256(np.concatenate(arrays).astype(np.int64).tobytes()).hexdigest()[:16]


def scattered(seed):
    """Returns labels in no order, and the subject and the position of each."""
    owners = np.random.default_rng(seed).integers(0, [120, 4], (900, 2))
    names = [(f"{'é' * (subject % 2)}{subject}", at) for subject, at in owners.tolist()]
    return [Label(str(i), f"{s}/{at}", s, "") for i, (s, at) in enumerate(names)], owners


@pytest.mark.parametrize("block", [1, 77, 10**6])
def test_numbers_are_the_ranks_of_the_names_however_the_text_is_cut(block):
    labels = scattered(block)[0][:200]
    text = "".join(json.dumps(dataclasses.asdict(label)) + "\n" for label in labels).encode()
    parsed = Owners.of_lines(text[start : start + block] for start in range(0, len(text), block))
    for count in (200, 30):
        owners, first = Owners.from_bytes(parsed.to_bytes()).first(count), labels[:count]
        fingers = sorted({label.finger for label in first})
        assert owners.fingers.tolist() == [fingers.index(label.finger) for label in first]
        assert owners.subjects_at(np.arange(count)) == [label.subject for label in first]
        assert len(owners.subject_names) == len({label.subject for label in first})


# The expected values of the next two tests were made by commit 76dd2c8. Stored runs rely on them.
@pytest.mark.parametrize(
    ("fold", "expected"), [(None, "31fe92e2d1557cb0"), (1, "4e1275e4395eab31")]
)
def test_the_splits_are_those_of_the_release(fold, expected):
    failed, found = [Label("x", "new/0", "new", ""), Label("y", "2/0", "2", "")], []
    for seed in range(4):
        config = fpvit.load_config("vit", {"validation.seed": seed})
        plan = make_plan(config, scattered(seed)[0], failed, fold)
        found += [plan.used, plan.held_out, [plan.fingers, plan.classes]]
    assert digest(found) == expected


@pytest.mark.parametrize(
    ("by", "expected"), [("fingers", "6de536aebfe49e47"), ("subjects", "94b80cb823214e82")]
)
def test_the_draws_of_fingers_are_those_of_the_release(by, expected):
    subjects, positions = scattered(0)[1].T
    draws = Draws(4 * subjects + positions, subjects, 5, True, by)
    assert digest([draws.rows(32 * step, 32 * step + 32, step) for step in range(40)]) == expected


@pytest.mark.parametrize("share", [0.03, 0.1, 0.25])
def test_no_finger_changes_sides_when_a_set_grows(share):
    def held(fingers, seed):
        labels = [Label("", f"{n // 2:04d}", f"{n // 4:04d}", "") for n in range(2 * fingers)]
        owners = dataclasses.replace(Owners.of(labels), extensible=True)
        return hold_out(Labels(owners, list), share, 40, seed)[1].tolist()

    largest = held(2000, 0)
    assert len(largest) == 80
    for seed, fingers in enumerate([7, 50, 101, 399, 1500]):
        assert held(fingers, seed) == [position for position in largest if position < 2 * fingers]
        assert abs(len(held(fingers, seed)) / 2 - min(40, share * fingers)) <= 2


def test_a_run_on_very_many_subjects_stores_only_those_that_it_holds_out(tmp_path, monkeypatch):
    monkeypatch.setattr("fpvit.data.labels._MOST_LISTED", 100)
    labels = scattered(0)[0]
    Folds(labels, [], settings()).write(tmp_path / "folds.json", 2)
    whole = draw_folds(labels, settings())[2]
    assert read_folds(tmp_path / "folds.json")[2] == dataclasses.replace(whole, train=[])


@pytest.mark.slow
def test_a_run_starts_on_many_records_without_the_text_of_their_labels(tmp_path, monkeypatch):
    many_records.make(tmp_path, 200_000, own_prints=0)
    make_plan(fpvit.load_config("vit_pod"), Dataset(tmp_path).labels, [], None)  # This imports.
    monkeypatch.setattr(Dataset, "label_text", None)
    tracemalloc.start()
    batch = many_records.start(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(batch["finger"])) == 512
    assert peak < 100 * 200_000, "a list of labels takes over 300 bytes a print"


def people(count, fingers=2, impressions=2):
    every = itertools.product(range(count), range(fingers), range(impressions))
    return [Label(f"{s}_{f}_{i}", f"{s}_{f}", f"s{s}", "") for s, f, i in every]


def settings(**changes):
    return FoldSettings(**fpvit.load_config("vit").folds.to_dict() | changes)


@pytest.mark.parametrize("seed", range(25))
def test_no_subject_is_on_two_sides_or_tested_twice(seed):
    rng = np.random.default_rng(seed)
    count, labels = int(rng.integers(2, 7)), people(rng.integers(12, 60))
    shares = {"test_share": rng.uniform(0.3, 1) / count, "validation_share": rng.uniform(0.05, 0.3)}
    config = fpvit.load_config(
        "vit", {f"folds.{k}": v for k, v in (shares | {"count": count, "seed": seed}).items()}
    )
    labels = [labels[index] for index in rng.permutation(len(labels))]
    folds = draw_folds(labels, FoldSettings(**config.folds))
    for number, fold in enumerate(folds):
        plan = make_plan(config, labels, [], number)
        parts = [plan.used, plan.held_out, fold.positions("test", labels)]
        assert sorted(np.concatenate(parts)) == list(range(len(labels)))
        for first, second in itertools.combinations(parts, 2):
            assert not {labels[i].subject for i in first} & {labels[i].subject for i in second}
    tested = [subject for fold in folds for subject in fold.test]
    assert len(set(tested)) == len(tested)


def test_the_papers_split_of_sd_302_and_a_fifth_of_minex():
    for fold in draw_folds(people(200, 10), settings()):
        assert [10 * len(getattr(fold, part)) for part in PARTS] == [1600, 200, 200]
    folds = draw_folds(people(25), settings(test_share=0.2))
    assert len({subject for fold in folds for subject in fold.test}) == 25


def test_folds_depend_on_the_seed_and_the_subjects_alone(tmp_path):
    folds = draw_folds(people(20), settings())
    assert folds[0].test == ["s15", "s18"], "saved runs rely on this order"
    assert draw_folds(people(20, 3, 4)[::-1], settings()) == folds
    assert draw_folds(people(20), settings(seed=1)) != folds
    write_folds(tmp_path / "folds.json", settings(), folds)
    assert read_folds(tmp_path / "folds.json") == folds


@pytest.mark.parametrize(
    ("labels", "changes", "message"),
    [
        (people(4), {}, "Of 4 subjects, fold 0 has 0 finger"),
        (people(20, impressions=1), {}, "two impressions"),
        (people(20), {"test_share": 0.3}, "no subject is tested twice"),
        (people(20), {"validation_share": 0.9}, "leave some to train on"),
        ([*people(20), Label("x", "0_0", "s1", "")], {}, "belongs to the subjects s0 and s1"),
    ],
)
def test_mistakes(labels, changes, message):
    with pytest.raises(fpvit.InputError, match=message):
        draw_folds(labels, settings(**changes))
