"""Trains the network of front end 2, stage by stage. Each stage can stop and resume.

The stages make the masters, train the layers for ridges and minutiae, train those for the pose, and
fit the quality, so that it predicts whether a careless touch matches a careful one.

The packaged weights came from five continued runs on the prints of generator 1. Their patches were
48% synthetic, 40% MINEX and 12% not prints.
"""

import functools
import hashlib
import itertools
import json
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
from flax import nnx
from jaxtyping import Array
from ml_collections import ConfigDict
from sklearn.linear_model import LogisticRegression

from fpvit.base.checksums import read_npz
from fpvit.base.deadline import stop_if_due
from fpvit.base.errors import InputError
from fpvit.base.mesh import local_mesh
from fpvit.base.storage import atomic, write_bytes
from fpvit.base.terminal import progress
from fpvit.base.workers import ordered_map, worker_count
from fpvit.front_ends.sources import Source
from fpvit.front_ends.v2 import findings, kernels, pose
from fpvit.front_ends.v2.batched import FrontEndNetwork, initial_weights
from fpvit.front_ends.v2.findings import Findings, assess, complete, padded
from fpvit.front_ends.v2.grading import measures
from fpvit.front_ends.v2.grids import LARGEST_STRIDE, Grid, channel_mean, fold, join, pool
from fpvit.front_ends.v2.operations import WEIGHTS_FILE, NumpyOperations, Operations, Weights
from fpvit.front_ends.v2.restoration import restore
from fpvit.front_ends.v2.spirals import Spirals, find_spirals, rate, ridge_flow, ridge_period
from fpvit.front_ends.v2.survey import even_contrast, survey
from fpvit.front_ends.v2.window import draw, in_bytes
from fpvit.inference.model import embed_canvases, load_model
from fpvit.inference.runs import FRONT_END_RECIPE
from fpvit.matching.local_on_devices import LocalFeatures, match
from fpvit.prints.canvas import Canvas, CanvasSettings
from fpvit.training import front_end_examples as examples
from fpvit.training.front_end_examples import Example, Examples, Master

_LOSS_WEIGHTS = {
    "ridges": 4.0,
    "flow": 2.0,
    "period": 2.0,
    "cover": 1.0,
    "clarity": 0.7,
    "edge": 1.5,
    "skin": 0.6,
    "minutiae": 0.4,
}
_TOLERANCE_PX = 7.0  # A spiral's label falls to 0.6 at this distance from a true minutia.
_SAVE_EVERY = 100
_NARROWEST_FOR_MUON = 16
_CANVAS = CanvasSettings(front_end=2)
_FAR = 0.001  # The quality predicts a match at this rate.
_BLOCK = 8  # The local matcher is slow, so it scores impostors only within blocks of this size.
_UNFITTED = {"grade.kernel": np.zeros((1, 1, 5, 1), np.float32), "grade.bias": np.zeros(1, "f")}

# A function of this kind returns the loss, and some figures to log.
Objective = Callable[[Operations, Any], tuple[Array, dict[str, Array]]]

_log = logging.getLogger(__name__)


def train_front_end(
    recipe: ConfigDict, real: Mapping[Source, str], workdir: Path, workers: int | None
) -> Path:
    """Trains the network, and returns the file of its weights.

    Args:
        recipe: The settings, as in `configs/recipes.py`.
        real: The real prints to learn from, each with the label of its finger. It may be empty.
        workdir: The folder for the masters, the checkpoints and the result.
        workers: The number of processes that make the masters.
    """
    settings = {"recipe": recipe.to_dict(), "real": [source.name for source in real]}
    with FRONT_END_RECIPE.claim(workdir, settings):
        masters = _masters(recipe, list(real), workdir / "masters.npz", workers)
        weights = _fit_layers(recipe, masters, workdir)
        by_finger = defaultdict(list)
        for master, finger in zip(masters, real.values(), strict=False):
            by_finger[finger].append(master)
        mates = [(found[0], found[1]) for found in by_finger.values() if len(found) > 1]
        if len(mates) < 2:
            mates = [(master, master) for master in masters if not master.is_real]
        _log.info("Fitting the quality")
        weights = {**weights, **_fit_grades(weights, mates, recipe.grades.prints, recipe.seed)}

        content = safetensors.numpy.save({n: a.astype(np.float16) for n, a in weights.items()})
        write_bytes(workdir / WEIGHTS_FILE.name, content)
        result = {"weights_sha256": hashlib.sha256(content).hexdigest()}
        FRONT_END_RECIPE.write(workdir, settings | result)
    return workdir / WEIGHTS_FILE.name


def check_recipe(recipe: ConfigDict) -> None:
    """Raises `InputError` for a setting that would fail only once its stage is reached."""
    least = {"fingers": 2, "pose.flows": 1, "grades.prints": 2, "ridges.side_px": 64}
    least |= {f"{stage}.steps": 1 for stage in ("ridges", "pose")}
    least |= {f"{stage}.batch_size": 2 for stage in ("ridges", "pose")}
    for key, bound in least.items():
        if recipe[key] < bound:
            raise InputError(f"{key} must be at least {bound}.")
    if recipe.ridges.side_px % LARGEST_STRIDE or recipe.ridges.batch_size % 2:
        raise InputError(
            f"ridges.side_px must be a multiple of {LARGEST_STRIDE}, and ridges.batch_size even."
        )
    if recipe.held_out_share >= 1:
        raise InputError("held_out_share must be at least 0 and below 1.")


def _masters(
    recipe: ConfigDict, real: list[Source], file: Path, workers: int | None
) -> list[Master]:
    """Returns the masters of the real prints in order, and then those of synthetic fingers."""
    if not file.exists():
        workers = worker_count(workers, len(real) + recipe.fingers)
        grow = functools.partial(examples.synthetic_master, recipe.seed)
        real_ones = ordered_map(examples.real_master, real, workers)
        made = list(progress("analyse", len(real), "print", real_ones))
        grown = ordered_map(grow, range(recipe.fingers), workers)
        made += progress("grow", recipe.fingers, "finger", grown)
        with atomic(file) as scratch, scratch.open("wb") as stream:
            np.savez(stream, *(master.planes for master in made))
    return [Master(planes) for planes in read_npz(file).values()]


def _fit_layers(recipe: ConfigDict, masters: list[Master], workdir: Path) -> Weights:
    """Trains the layers for ridges and minutiae, and then those for the pose."""
    stage, seed = recipe.ridges, recipe.seed
    patches = functools.partial(Examples(masters, stage.side_px, seed).batch, size=stage.batch_size)
    start = initial_weights(findings.RIDGE_LAYERS, seed)
    ridges = _descend(start, _ridge_objective, patches, stage, workdir / "ridges.npz")

    stage, start = recipe.pose, initial_weights(pose.LAYERS, seed)
    synthetic = [examples.synthetic_flow(seed, number) for number in range(stage.flows)]
    real = [flow for master in masters if master.is_real and (flow := examples.real_flow(master))]
    flows = functools.partial(examples.pose_batch, synthetic, real, seed, size=stage.batch_size)
    poses = _descend(start, examples.pose_objective, flows, stage, workdir / "pose.npz")
    return {**ridges, **poses}


def _descend(
    start: Weights,
    objective: Objective,
    batch_at: Callable[[int], Any],
    stage: ConfigDict,
    checkpoint: Path,
) -> Weights:
    """Trains from `start`, or from the checkpoint if there is one, and returns the weights."""
    structure, parameters = nnx.split(FrontEndNetwork(start))
    steps, optimizer = stage.steps, _optimizer(stage.steps, stage.learning_rate)
    leaves, tree = jax.tree.flatten((parameters, optimizer.init(parameters)))
    done = 0
    if checkpoint.exists():
        stored = read_npz(checkpoint)
        done, leaves = int(stored["step"]), [stored[f"arr_{n}"] for n in range(len(leaves))]

    @jax.jit
    def update(leaves: list[Array], batch: Any) -> tuple[list[Array], dict[str, Array]]:
        parameters, state = jax.tree.unflatten(tree, leaves)
        gradient = jax.grad(lambda p: objective(nnx.merge(structure, p), batch), has_aux=True)
        gradients, figures = gradient(parameters)
        updates, state = optimizer.update(gradients, state, parameters)
        return jax.tree.leaves((optax.apply_updates(parameters, updates), state)), figures

    recent = []
    for step in range(done + 1, steps + 1):
        leaves, figures = update(leaves, batch_at(step))
        recent.append(jax.device_get(figures))
        if step % _SAVE_EVERY == 0 or step == steps:
            _save(checkpoint, step, leaves, recent)
            recent = []
            stop_if_due()
    return nnx.merge(structure, jax.tree.unflatten(tree, leaves)[0]).weights()


def _save(checkpoint: Path, step: int, leaves: list[Array], recent: list[Mapping]) -> None:
    means = {name: round(float(np.mean([f[name] for f in recent])), 4) for name in recent[0]}
    if not all(map(math.isfinite, means.values())):
        raise InputError(f"The loss is not finite at step {step}. Lower the learning rate.")
    _log.info("%s, step %d: %s", checkpoint.stem, step, json.dumps(means))
    with atomic(checkpoint) as scratch, scratch.open("wb") as stream:
        np.savez(stream, *leaves, step=step)


def _optimizer(steps: int, learning_rate: float) -> optax.GradientTransformation:
    """Returns Muon for the wide kernels and Adam for the rest, with a rate that falls linearly."""
    warm, steady = max(1, min(60, steps // 10)), max(1, steps // 4)
    rate = optax.join_schedules(
        [
            optax.linear_schedule(learning_rate / warm, learning_rate, warm),
            optax.linear_schedule(learning_rate, learning_rate / 50, max(1, steps - steady)),
        ],
        [steady],
    )

    def as_matrix(weights: Array) -> optax.contrib.MuonDimensionNumbers | None:
        wide = weights.ndim == 4 and weights.shape[-1] >= _NARROWEST_FOR_MUON
        return optax.contrib.MuonDimensionNumbers((0, 1, 2), 3) if wide else None

    muon = optax.contrib.muon(
        rate,
        beta=0.9,
        weight_decay=0.03,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=lambda tree: jax.tree.map(as_matrix, tree),
    )
    return optax.chain(optax.clip_by_global_norm(3.0), muon)


def _ridge_objective(ops: Operations, batch: Example) -> tuple[Array, dict[str, Array]]:
    """Returns the loss of the survey, the restoration and the rating of minutiae.

    The figures beside it are each part of that loss, and the precision and recall of the minutiae.
    """
    contrast = even_contrast(ops, batch.image / 255, batch.inside * 1.0, batch.contrast)
    found = survey(ops, contrast)
    restored = restore(ops, found)
    inside, ridges = contrast.inside[4], ops.fixed(restored.ridges)
    spirals = find_spirals(ops, ridges, inside)
    logits = rate(ops, found, restored, spirals)

    def blur(grid: Grid, sigma_px: float) -> Grid:
        return ops.convolve(grid, kernels.smoothing(sigma_px))

    truth, cover, trust = fold(batch.ridges) * inside, pool(batch.cover), pool(batch.trust)
    # The ridges are learnt a little past the rim, so that they do not all seem to end there.
    known = trust * jnp.minimum(2 * blur(cover, 4.0), 1) * inside
    true_spirals = find_spirals(ops, truth, inside)
    here, there = _cells(spirals), _cells(true_spirals) * cover
    count, true_count = (4 * pool(each.found) for each in (spirals, true_spirals))
    peak = 1 / kernels.smoothing(_TOLERANCE_PX).max()
    nearby = peak * join(blur(there[..., :1], _TOLERANCE_PX), blur(there[..., 1:], _TOLERANCE_PX))
    label = jnp.clip(1.15 * (here * nearby).sum(-1, keepdims=True), 0, 1)
    # Ridges matter most around a minutia, and around a spiral that should not be one.
    attention = 1 + 2 * jnp.minimum(peak * blur(count + true_count, _TOLERANCE_PX), 1)

    agreement = blur(channel_mean(ridges * truth), 6.0)
    clarity = jnp.clip(agreement / (blur(channel_mean(truth * truth), 6.0) + 0.02), 0, 1) * cover
    flow = ridge_flow(ops, truth, inside, 5.0)
    log_period = jnp.log(ridge_period(ops, truth, inside, 7.0) / kernels.USUAL_PERIOD_PX)
    sure = 1 - batch.is_real * (1 - jnp.maximum(trust, 0.4 * (1 - cover)))
    binary = optax.sigmoid_binary_cross_entropy
    targets = (
        cover * batch.is_finger,
        clarity * batch.is_finger,
        pool(batch.edge),
        batch.is_finger,
    )
    of_cover, of_clarity, of_edge, of_skin = (
        binary(found.logits[..., n : n + 1], target) for n, target in enumerate(targets)
    )
    candidates = count * sure * jnp.maximum(cover, ops.fixed(found.cover)) * batch.is_finger
    kept = candidates * (logits > 0)
    parts = {
        "ridges": _mean(channel_mean((restored.ridges - truth) ** 2), known * attention),
        "flow": _mean(jnp.sqrt(channel_mean((found.flow - flow) ** 2) + 0.003), known),
        "period": _mean(jnp.abs(found.log_period - log_period), known),
        # A texture that is not skin may still count as ridged, since `skin` tells them apart.
        "cover": _mean(of_cover, inside * jnp.maximum(sure, 0.3) * (0.1 + 0.9 * batch.is_finger)),
        "clarity": _mean(of_clarity, inside * sure * batch.is_finger),
        "edge": _mean(of_edge, inside * (1 - 0.5 * batch.is_real) * batch.is_finger),
        "skin": _mean(of_skin, cover * sure * (3 - 2 * batch.is_finger)),
        "minutiae": _mean(binary(logits, label), candidates),
        "precision": _mean(label > 0.3, kept),
        "recall": (kept * (label > 0.3)).sum() / ((true_count * cover * trust).sum() + 1e-3),
    }
    return jnp.stack([weight * parts[name] for name, weight in _LOSS_WEIGHTS.items()]).sum(), parts


def _mean(values: Grid, weights: Grid) -> Array:
    return (values * weights).sum() / (weights.sum() + 1e-3)


def _cells(spirals: Spirals) -> Grid:
    """Returns the sum of the directions of the spirals in each cell of stride 4."""
    return 4 * pool(spirals.direction)


def _fit_grades(
    weights: Weights, mates: Sequence[tuple[Master, Master]], prints: int, seed: int
) -> Weights:
    """Returns the weights of the layer that grades a print.

    Args:
        weights: The other layers, already trained.
        mates: Two masters of each of at least two fingers.
        prints: The number of careless touches to simulate.
        seed: The random seed.
    """
    rng, ops = np.random.default_rng([seed, 2]), NumpyOperations({**weights, **_UNFITTED})
    mates = mates[:prints]
    fingers = np.arange(prints) % len(mates)
    careful = [_analyse(ops, examples.whole_print(first, 0.0, rng))[0] for first, _ in mates]
    touches = (examples.whole_print(mates[int(n)][1], rng.random(), rng) for n in fingers)
    careless, values = zip(*(_analyse(ops, touch) for touch in touches), strict=True)
    accepted = _accepted(careless, careful, fingers)
    # One invented success and one failure keep the fit defined when every touch has matched.
    inputs = np.array([*values, *values, np.zeros(5), np.array([-3, -2, 2, -2, 0])])
    fitted = LogisticRegression().fit(inputs, [*itertools.chain(*accepted), True, False])
    return {
        "grade.kernel": fitted.coef_.reshape(1, 1, -1, 1).astype(np.float32),
        "grade.bias": fitted.intercept_.astype(np.float32),
    }


def _analyse(ops: NumpyOperations, image: np.ndarray) -> tuple[Canvas, np.ndarray]:
    """Returns the canvas of an image, and the measures that its grade depends on."""
    assessment = assess(ops, *padded(image / 255))
    found = Findings(*(part[0] for part in complete(ops, assessment)))
    rows = found.minutiae[found.minutiae[:, 4] > 0]
    drawn = draw(found, rows, np.ones(len(rows), np.float32), _CANVAS)
    return in_bytes(drawn), measures(assessment.survey, assessment.mask, assessment.pose).ravel()


def _accepted(
    probes: Sequence[Canvas], references: Sequence[Canvas], fingers: np.ndarray
) -> list[np.ndarray]:
    """Tells whether each probe matches its finger: by the vectors of `v1`, and by its minutiae."""
    mesh, network = local_mesh(), load_model("v1").network
    cosines = embed_canvases(network, probes, mesh) @ embed_canvases(network, references, mesh).T
    ours, theirs = (LocalFeatures.of(canvases, _CANVAS) for canvases in (probes, references))
    local = np.full_like(cosines, np.nan)
    for first in range(0, len(probes), _BLOCK):
        rows = np.arange(first, min(first + _BLOCK, len(probes)))
        local[np.ix_(rows, fingers[rows])] = match(ours[rows], theirs[fingers[rows]], mesh)
    genuine = fingers[:, None] == np.arange(len(references))
    return [s[genuine] > np.nanquantile(s[~genuine], 1 - _FAR) for s in (cosines, local)]
