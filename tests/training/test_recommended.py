"""Checks that the manual says of the recommended presets what they are, and what was measured."""

import json
import re
from pathlib import Path

import pytest
from flax import nnx
from ml_collections import ConfigDict

import fpvit
from fpvit import plots
from fpvit.inference.runs import read_metrics
from fpvit.networks.network import Runtime, count_parameters
from fpvit.networks.table import build, from_training_config
from fpvit.training.config import flatten
from tests.benchmarks import ladder, scaling

DOCS = Path(__file__).parents[2] / "docs"


def rows(page, heading):
    """Returns the cells of the table under a heading, with its header and without its rule."""
    section = (DOCS / page).read_text().partition(f"## {heading}\n")[2].partition("\n#")[0]
    return [line.replace("`", "").split(" | ") for line in re.findall(r"(?m)^\| (.*) \|$", section)]


def test_the_manual_quotes_the_stored_runs_of_the_ladder():
    means = re.sub(r" ± [\d.]+", "", ladder.table()).splitlines()[2:]
    stored = {cells[0]: cells[3:6] for cells in (line[2:].split(" | ") for line in means)}
    assert list(stored) == list(ladder.RUNGS)
    quoted = rows("paper.md", "What makes the ViT learn")[1:]
    assert quoted
    for name, _, *figures in quoted:
        assert figures == stored[name]


def test_the_manual_quotes_every_stored_run_of_the_scaling_study_and_no_other():
    headings = (
        "Width and learning rate",
        "Teaching, depth and patches",
        "Fingers and the minutiae map",
    )
    quoted = {tuple(row[-3:]) for heading in headings for row in rows("paper.md", heading)}
    stored = {tuple(scaling.cells(run)) for run in json.loads(scaling.RESULTS.read_text()).values()}
    assert quoted ^ stored == {("Synthetic", "MINEX", "FVC")}


@pytest.mark.parametrize("preset", ["v3", "vit1", "vit_concat", "vit_cpu", "vit_pod"])
def test_the_manual_has_the_size_of_a_preset(preset):
    config = fpvit.load_config(preset)
    architecture = from_training_config(config.model)
    network = nnx.eval_shape(
        lambda: build(architecture, fpvit.CanvasSettings(), Runtime(), nnx.Rngs(0))
    )
    (row,) = (row for row in rows("training.md", "Presets") if row[1].endswith(f" {preset}"))
    assert row[-1] == f"{count_parameters(network):,}"


def test_the_stored_curve_is_that_of_the_preset_as_it_is_now():
    stored = ConfigDict(json.loads((DOCS / "vit_cpu/config.json").read_text()))
    assert flatten(fpvit.load_config(stored)) == flatten(fpvit.load_config("vit_cpu"))
    assert read_metrics(DOCS / "vit_cpu")[-1]["step"] == stored.total_steps


def test_the_manual_quotes_the_stored_curve_and_can_draw_it():
    log = {entry["step"]: entry for entry in read_metrics(DOCS / "vit_cpu")}
    quoted = [row for row in rows("training.md", "Is my run healthy?")[1:] if len(row) == 4]
    assert quoted
    for step, *figures in quoted:
        entry = log[int(step.replace(",", ""))]
        assert figures == "{loss:.2f} {accuracy:.0%} {validation_eer:.1%}".format(**entry).split()
    (curve,) = plots.plot_training(DOCS / "vit_cpu").axes[2].lines
    assert list(curve.get_xdata()) == list(range(0, 2501, 250))
