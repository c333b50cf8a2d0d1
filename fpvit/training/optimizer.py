"""Builds the optimiser and its schedule of learning rates from the `optimizer` keys of a config."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from fpvit.base.errors import InputError, unknown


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


def make_schedule(config: ConfigDict, total_steps: int) -> optax.Schedule:
    """Returns a schedule with a linear warm-up, any constant stretch, and a polynomial decay.

    A run that was made longer keeps the rates that it has had. From there it passes to the longer
    run's schedule, in as many steps as its warm-up took, because the rate may have to rise again.
    """
    extensions = [tuple(map(int, one.split("/"))) for one in config.extensions.split(",") if one]
    lengths = [*(length for _, length in extensions), total_steps]
    warmup = config.warmup_steps or round(config.warmup_share * lengths[0])
    schedule = _of_one_length(config, warmup, lengths[0])
    for (step, old), new in zip(extensions, lengths[1:], strict=True):
        if not step <= old < new:
            raise InputError(
                f"optimizer.extensions={config.extensions} does not fit {total_steps:,} steps."
            )
        longer, passing = _of_one_length(config, warmup, new), min(warmup, (new - step) // 2)
        schedule = _blended(schedule, longer, step, passing)
    return schedule


def _of_one_length(config: ConfigDict, warmup: int, steps: int) -> optax.Schedule:
    peak, decay_from = config.learning_rate, max(warmup, steps - round(config.decay_share * steps))
    rise = optax.linear_schedule(peak / (warmup + 1), peak, max(1, warmup))
    fall = optax.polynomial_schedule(
        peak, peak * config.final_share, config.decay_power, max(1, steps - decay_from - 1)
    )
    parts = [rise, optax.constant_schedule(peak), fall]
    joined = optax.join_schedules(parts, [warmup, decay_from])
    return lambda step: joined(jnp.minimum(step, steps - 1))


def _blended(old: optax.Schedule, new: optax.Schedule, start: int, steps: int) -> optax.Schedule:
    share = optax.linear_schedule(0.0, 1.0, steps + 1, max(0, start - 1))
    return lambda step: old(step) + share(step) * (new(step) - old(step))
