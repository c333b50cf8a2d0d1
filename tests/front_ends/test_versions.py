"""Front ends live side by side, and version 1 depends on nothing that may change."""

import ast
import dataclasses
from pathlib import Path

import numpy as np
import pytest

import fpvit
from fpvit.front_ends.resolver import find_sources
from fpvit.front_ends.v1 import stages
from fpvit.front_ends.v2 import single_print
from fpvit.inference.extraction import extract
from fpvit.inference.model import load_model
from fpvit.prints.canvas import FRONT_ENDS
from tests.support import changed_copy


def negative_canvas(print_, minutiae, settings, pictures):
    canvas = single_print.FRONT_END.make_canvas(print_, minutiae, settings, pictures)
    return dataclasses.replace(canvas, image=255 - canvas.image) if pictures else canvas


FRONT_END = dataclasses.replace(single_print.FRONT_END, make_canvas=negative_canvas, on_devices="")


def test_one_line_in_the_table_adds_a_front_end_and_old_models_keep_theirs(
    prints, run, tmp_path, monkeypatch
):
    image, old = prints / "000001_1.png", load_model(run)
    before = fpvit.embed(image, run).embeddings
    with monkeypatch.context() as patch:
        patch.setitem(FRONT_ENDS, 99, __name__)
        canvas = dataclasses.replace(old.canvas, front_end=99)
        new = changed_copy(run, tmp_path / "new", canvas=canvas)
        first, second = (
            next(extract(m, find_sources(image))).product for m in (old, load_model(new))
        )
    np.testing.assert_array_equal(first.embedding, before[0])
    assert np.abs(first.embedding - second.embedding).max() > 0.01
    assert 0 < first.quality == second.quality <= 100  # Screening serves every front end.
    with pytest.raises(fpvit.InputError, match=r"front_end is 99.*Upgrade fpvit"):
        load_model(new)


def test_version_1_takes_only_three_functions_from_the_rest_of_fpvit():
    taken = {
        alias.name
        for file in Path(stages.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("fpvit")
        if not node.module.startswith("fpvit.front_ends.v1")
        for alias in node.names
    }
    # Every front end shares these, so the golden canvases of each version hold them still.
    shared = {"choose_resolution", "to_500_ppi", "canvas_map"}
    assert {name for name in taken if name[0].islower()} == shared
