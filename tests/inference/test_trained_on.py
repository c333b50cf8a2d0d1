"""Tests the record of a model's training prints, and the search for them among other prints."""

import dataclasses
import json

import numpy as np
import pytest

from fpvit.data.labels import hold_out
from fpvit.data.records import canvas_in
from fpvit.inference import trained_on
from fpvit.inference.model import fused, load_model
from fpvit.inference.trained_on import mark_of, overlap, record_of
from fpvit.prints.canvas import Canvas
from tests.inference.record_v1 import canvases_of, tuned_and_held_out


def canvas(seed):
    field = np.random.default_rng(seed).integers(256, size=(16, 16, 3), dtype=np.uint8)
    return Canvas(ridge_field=field, mask=np.ones((16, 16), np.uint8))


def marks(seeds):
    return [mark_of(canvas(seed)) for seed in seeds]


def training_on(subjects):
    """Print i of this data set has the canvas of seed i."""
    return {"trained_on": [record_of("mine", "id", subjects, lambda chosen: map(canvas, chosen))]}


def test_names_count_only_within_the_same_collection():
    training, names = training_on(["101", "101", "102", "103"]), ["101", "102", "104"]
    assert not overlap(training, names, marks([50, 51, 52]))
    assert not overlap(training, names, marks([50, 51, 52]), identity="other")
    assert overlap(training, names, marks([50, 51, 52]), identity="id").subjects == ["101", "102"]
    same_people = overlap(training, names, marks([1, 51, 52]))
    assert dataclasses.astuple(same_people) == ([0], ["101", "102"], ["mine"], True)
    renumbered = overlap(training, names, marks([50, 51, 3]))
    assert (renumbered.images, renumbered.subjects) == ([2], ["104"])


def test_blank_and_failed_prints_are_never_identical():
    blank = canvas(0) | {"mask": np.zeros((16, 16), np.uint8)}
    training = {"trained_on": [record_of("mine", "id", ["a"], lambda _: [blank])]}
    assert not overlap(training, ["a", "a"], [mark_of(blank), mark_of(None)])


def test_the_record_of_a_large_set_is_bounded_and_still_finds_every_subject():
    subjects = [str(index // 20) for index in range(40_000)]
    found = overlap(training_on(subjects), [*subjects[:200], "new"], marks([*range(200), 10**6]))
    assert found.subjects == list("0123456789") and not found.is_complete
    assert len(json.dumps(training_on(list(map(str, range(40_000)))))) < 45_000


def test_a_run_records_its_prints_and_not_those_that_it_held_out(run, shards):
    used, _ = hold_out(shards.labels, 0.25, 500, seed=0)
    model, subjects = load_model(run), [label.subject for label in shards.labels]
    all_marks = list(
        map(mark_of, map(canvas_in, shards.read(range(len(shards)), trained_on.READS)))
    )
    descendant = {"data": "later", "before": fused({"a": model, "b": model}, [1, 1]).training}
    for training in (model.training, descendant):
        found = overlap(training, subjects, all_marks)
        assert found.images == used.tolist()
        assert found.subjects == sorted({subjects[position] for position in used})


@pytest.mark.slow
def test_v1_knows_the_real_prints_that_it_was_tuned_on(real_data):
    tuned, held_out = tuned_and_held_out(real_data / "minex")
    entries = [*tuned[::64], *held_out[::68]]
    subjects = [entry.label.subject for entry in entries]
    training = load_model("v1").training
    for record in (training, {"before": training["members"][1]}):
        found = overlap(record, subjects, list(map(mark_of, canvases_of(entries))))
        assert (found.images, found.subjects) == ([0, 1, 2], subjects[:3])
