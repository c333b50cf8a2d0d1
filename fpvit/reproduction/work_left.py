"""Lists what a reproduction has left to do, with the arithmetic that it takes."""

import dataclasses

import jax
import numpy as np

from fpvit.canvas.arrays import MOST_MINUTIAE
from fpvit.canvas.settings import CanvasSettings
from fpvit.parallel.mesh import make_mesh
from fpvit.reproduction.run_configs import PRETRAIN
from fpvit.reproduction.study import Run, Study
from fpvit.terminal import aligned, columns
from fpvit.training.config import load_config
from fpvit.training.flops import step_flops
from fpvit.workflows.resumable_stages import is_prepared

_BYTES_PER_PIXEL = 1.2  # A compressed record takes about this much for each canvas pixel.
_SUSTAINED_FLOPS = {"100 TFLOP/s, as from one large GPU": 1e14, "2 PFLOP/s": 2e15}


def describe_cost(study: Study) -> str:
    """Describes the data to prepare, the steps and FLOPs left, and the projected hours."""
    facts: list[tuple[str, object]] = [("canvas", study.canvas)]
    canvas_px = study.canvas.size_px**2
    for name, data in study.data.items():
        labels = data.labels()[0]
        size_gb = len(labels) * canvas_px * _BYTES_PER_PIXEL / 1e9
        state = f"to {'synthesise and ' * bool(data.synthetic)}prepare, into about {size_gb:.1f} GB"
        state = "prepared" if is_prepared(data.shards) else state
        fingers = len({label.finger for label in labels})
        facts.append((name, f"{len(labels):,} prints of {fingers:,} fingers, {state}"))

    runs = study.runs()
    step_flops = {
        run.model: _step_flops(run, study.canvas) for run in runs if run.stage == PRETRAIN
    }
    rows = [["Run", "Prints", "Steps", "Steps left", "TFLOP left"]]
    left = [run.steps_left for run in runs]
    flops = [steps * step_flops[run.model] for run, steps in zip(runs, left, strict=True)]
    for run, steps, work in zip(runs, left, flops, strict=True):
        counts = f"{len(run.plan.used):,}", f"{run.plan.total_steps:,}", f"{steps:,}"
        rows.append([f"{run.model}/{run.folder.name}", *counts, f"{work / 1e12:,.1f}"])
    whole = sum(run.plan.total_steps for run in runs)
    name = f"{len(runs)} runs, {np.count_nonzero(left)} left"
    rows.append([name, "", f"{whole:,}", f"{sum(left):,}", f"{sum(flops) / 1e12:,.1f}"])
    times = [
        ("projection", f"{sum(flops) / rate / 3600:,.2f} hours of training at a sustained {words}")
        for words, rate in _SUSTAINED_FLOPS.items()
    ]
    return "\n\n".join([aligned(facts), columns(rows), aligned(times)])


def _step_flops(run: Run, canvas: CanvasSettings) -> float:
    """Counts the floating-point operations of one training step, as if on a single device."""
    whole = load_config(run.config, {"mesh.fsdp": 1})
    trainer = dataclasses.replace(run, config=whole).trainer(
        canvas, make_mesh(jax.local_devices()[:1])
    )
    return step_flops(trainer, run.config.most_minutiae or MOST_MINUTIAE)
