"""Builds the learning-rate schedule and the optimiser."""

from typing import Any

import jax
import optax
from ml_collections import ConfigDict

from fpvit.errors import unknown


def make_schedule(config: ConfigDict, total_steps: int) -> optax.Schedule:
    """Returns a schedule with a linear warm-up and then a polynomial decay."""
    peak = config.learning_rate
    warmup = round(config.warmup_share * total_steps)
    rise = optax.linear_schedule(peak / (warmup + 1), peak, max(1, warmup))
    fall = optax.polynomial_schedule(
        peak, peak * config.final_share, config.decay_power, max(1, total_steps - warmup - 1)
    )
    return optax.join_schedules([rise, fall], [warmup])


def make_optimizer(config: ConfigDict, schedule: optax.Schedule) -> optax.GradientTransformation:
    """Returns an optimiser that uses AdamW or Muon on kernels, and plain Adam on all else."""
    if config.kind == "adamw":
        for_matrices = optax.adamw(schedule, weight_decay=config.weight_decay)
    elif config.kind == "muon":
        # Muon's updates are scaled to the size of Adam's, so that one learning rate serves both.
        for_matrices = optax.contrib.muon(
            schedule,
            weight_decay=config.weight_decay,
            consistent_rms=0.2,
            muon_weight_dimension_numbers=_as_matrices,
        )
    else:
        raise unknown("optimizer.kind", config.kind, ("adamw", "muon"))
    clip = optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity()
    groups = {"matrix": for_matrices, "other": optax.adam(schedule)}
    return optax.chain(clip, optax.partition(groups, _groups))


def _as_matrices(kernels: Any) -> Any:
    """Tells Muon to take each kernel as a matrix from all its inputs to its output channels."""
    return jax.tree.map(
        lambda kernel: optax.contrib.MuonDimensionNumbers(tuple(range(kernel.ndim - 1)), -1),
        kernels,
    )


def _groups(params: Any) -> Any:
    return jax.tree.map_with_path(
        lambda path, _: "matrix" if path[-1].key == "kernel" else "other", params
    )
