"""Public functions refuse an argument of the wrong type, before they do anything."""

import inspect
import pickle
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
from ml_collections import ConfigDict

import fpvit
from fpvit.base.arguments import WrongType, as_numbers, checked
from fpvit.base.storage import StrPath, any_path

# The code that reads a print or an array says best what is wrong with it.
READ_LATER = {"self", "prints", "paths", "first", "second", "print_", "image", "content"}
READ_LATER |= {"embeddings", "scores", "fingers", "subjects", "minutiae"}
PLOTS = re.findall(r"plot_\w+", (Path(__file__).parents[2] / "docs/python.md").read_text())
WITH_METHODS = (
    "Exploration",
    "Embedder",
    "Embeddings",
    "Gallery",
    "Scores",
    "Tabulation",
    "Template",
)


def public_calls():
    for name in fpvit.__all__:
        if inspect.isfunction(found := getattr(fpvit, name)):
            yield found
        elif name in WITH_METHODS:
            own = [key for key in vars(found) if key == "__call__" or not key.startswith("_")]
            yield from filter(inspect.isroutine, (getattr(found, key) for key in own))
    yield from (call for name, call in vars(fpvit.plots).items() if name in PLOTS)
    yield from (fpvit.Embedder, fpvit.Gallery)
    yield from (fpvit.CanvasSettings, fpvit.Fingerprint, fpvit.ListingOptions)


def test_every_public_parameter_refuses_an_object_of_another_type():
    count = 0
    for call in public_calls():
        for name, parameter in inspect.signature(call).parameters.items():
            is_array = any(word in str(parameter.annotation) for word in ("numpy", "IO[", "Float"))
            if name == "self" or (is_array and name in READ_LATER):
                continue
            with pytest.raises(WrongType, match=f"for '{name}', not <object"):
                call(**{name: object()})
            count += 1
    assert count > 300


@pytest.mark.parametrize(
    ("hint", "right", "wrong"),
    [
        (bool, [True, np.False_], ["false", 0, 1, None]),
        (int, [3, np.uint8(3), np.array(3)], ["3", 2.5, 3.0, True, np.True_, None, [3]]),
        (float | None, [1, 0.5, np.float32(0.5), None], ["0.5", True, 1j]),
        (StrPath, ["a", Path("a"), np.str_("a")], [b"a", 0, None, ["a"]]),
        (Sequence[str], [[], ("a",), np.array(["a"])], ["ab", b"ab", {"a"}, {"a": 1}, ["a", 1]]),
        (Iterable[int], [{1}, range(2), np.arange(2), {1: "a"}], [1, "12", b"12", [1.5]]),
        (tuple[int, int] | str, [(1, 2), [1, 2], "1x2"], [12, (1.5, 2), {1, 2}]),
        (Mapping[str, float], [{"a": 1}, ConfigDict({"a": 1})], [[("a", 1)], {1: 1}, {"a": "1"}]),
        (StrPath | Literal[False], [False, "a"], [True, 0]),
    ],
)
def test_what_each_annotation_takes(hint, right, wrong):
    @checked
    def function(value: hint):
        return value

    for value in right:
        found = function(value)
        assert not isinstance(found, np.generic) and np.all(found == value)
    for value in wrong:
        with pytest.raises(fpvit.InputError, match=r"function\(\) takes .* for 'value', not "):
            function(value)


def test_an_iterator_is_not_used_up_and_a_bucket_is_a_path(bucket):
    @checked
    def function(paths: Iterable[StrPath]):
        return list(paths)

    assert function(iter(["a", "b"])) == ["a", "b"] and function([any_path(bucket)])


def test_prints_and_arrays_of_another_type_are_refused_where_they_are_read(grey):
    for wrong in (None, 1, [[0, 255], [255, 0]], np.full((300, 300), "1")):
        with pytest.raises(fpvit.InputError):
            fpvit.compare(wrong, grey, "v2")
    for wrong in (None, "1", ["1", "0"], b"1", [1j], [[1], [1, 0]]):
        with pytest.raises(WrongType, match="an array of numbers"):
            as_numbers(wrong, "embeddings")


def test_a_public_function_can_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(fpvit.compare)) is fpvit.compare
