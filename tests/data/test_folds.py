import itertools

import numpy as np
import pytest

import fpvit
from fpvit.data.labels import PARTS, FoldSettings, draw_folds, read_folds, write_folds
from fpvit.data.records import Label
from fpvit.training.job import make_plan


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
