"""Makes the decision of `compare` as one JAX function of two templates, for `export --matcher`.

It has no branches, so it takes every step of `Pair` in decisions.py and keeps the results that
count. A graph's template is a row of floats, since a graph could not compress an .fpt file.
"""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from PIL import Image

from fpvit.base.errors import InputError
from fpvit.data.synthesis.generator import Generator
from fpvit.front_ends.sources import Source
from fpvit.inference import decisions
from fpvit.inference.export_manifest import PIXELS, WHITE, Tensor
from fpvit.inference.extraction import extract
from fpvit.inference.model_files import BaseModel
from fpvit.inference.template import Template
from fpvit.matching import local
from fpvit.matching.features import (
    MOST_USED,
    READS,
    STRETCHES,
    LocalFeatures,
    extent_of,
    period_gap,
    shrunk,
    stretches_explain,
)
from fpvit.matching.matcher import EMBEDDING, MINUTIAE, RERANK, Matcher, reranked
from fpvit.prints.canvas import FIELD_CELL_PX, Canvas
from fpvit.prints.scans import PPI

PAIRS = "pairs"  # This is the matcher's kind of input.
TEMPLATE_VERSION = 1
OUTPUTS = [
    Tensor("match", ("batch",), "bool", (0, 1), "None.", "Whether the two prints match."),
    Tensor(
        "score",
        ("batch",),
        "float32",
        None,
        "None.",
        "The re-ranked score. It is minus infinity if a template is all zeros or another model's.",
    ),
    Tensor(
        "threshold",
        ("batch",),
        "float32",
        None,
        "None.",
        "The lowest score of a match for this pair. It is infinity if `far` is out of range.",
    ),
]

_RATES_IN_A_DECADE = 16  # Straight lines between so many thresholds are within 0.00001 of theirs.
_HIGHEST_LOCAL = 10.0  # No local score comes near this.
_LARGEST_GAP = 0.02  # Rounding may tip a doubtful minutia, which moves a score by less than this.
_SEED = 78

Arrays = dict[str, np.ndarray]


def require_matcher(model: BaseModel, kind: str) -> None:
    """Refuses an export for which a matcher could make no decisions."""
    if kind != PIXELS:
        raise InputError(
            "--matcher needs a graph that takes pixels, and so a model that was trained on the "
            "minutiae of front end 2. Leave out --no-pixels, or else --matcher."
        )
    if not model.calibration.thresholds.get(RERANK):
        raise InputError(
            "--matcher needs thresholds for re-ranking, and this model has none. Set them with "
            "'fpvit calibrate', and export the model that it writes."
        )
    decisions.warn_of_other_threshold(model.calibration, ["builtin"])


def template_tensor(model: BaseModel) -> Tensor:
    """Describes the output that a graph from pixels gains."""
    content = "What the matcher needs of a print. It is all 0 where the image cannot be used."
    return Tensor("template", ("batch", sum(_lengths(model))), "float32", None, "None.", content)


def input_tensors(model: BaseModel) -> list[Tensor]:
    """Describes the inputs of the matcher."""
    template, rates = template_tensor(model), _stored_rates(model)
    content = "The false-accept rate of each pair's decision, such as 0.001."
    return [
        dataclasses.replace(template, name="first", content="A `template` of each pair."),
        dataclasses.replace(template, name="second", content="The other one."),
        Tensor("far", ("batch",), "float32", (rates[0], rates[-1]), "None.", content),
    ]


def packed(
    model: BaseModel, quality: Array, faint_share: Array, field: Canvas, used: Array, strong: Array
) -> Float[Array, " values"]:
    """Returns the start of a template, which the embedding completes.

    `used` are the rows of the matcher's minutiae, and `strong` those without the faint ones.
    """
    cells = field.ridge_field[..., 0] + 256 * field.ridge_field[..., 2] + 65_536 * field.mask
    parts = _marks(model), quality, faint_share, cells, used, strong
    return jnp.concatenate([jnp.ravel(part) for part in parts])


def _marks(model: BaseModel) -> np.ndarray:
    """Returns the format's version, and as much of the model's digest as a float holds."""
    return np.array([TEMPLATE_VERSION, int(model.identity.digest[:6], 16)], np.float32)


def _lengths(model: BaseModel) -> list[int]:
    cells = (model.canvas.size_px // FIELD_CELL_PX) ** 2
    return [2, 1, 1, cells, 4 * MOST_USED, 4 * MOST_USED, model.network.width]


def _stored_rates(model: BaseModel) -> list[float]:
    return sorted(map(float, model.calibration.thresholds[RERANK]))


def decide_pairs(model: BaseModel, first: Array, second: Array, far: Array) -> dict[str, Array]:
    """Decides on a batch. A graph that is fixed at one pair gets no loop."""
    if first.shape[0] == 1:
        found = decide(model, first[0], second[0], far[0])
        return {name: value[None] for name, value in found.items()}
    return in_turn(functools.partial(decide, model))(first, second, far)


def in_turn(function: Callable[..., Any]) -> Callable[..., Any]:
    """Is like `jax.vmap`, but takes one row at a time, so its memory does not grow with them."""
    return lambda *arrays: jax.lax.scan(lambda _, row: (None, function(*row)), None, arrays)[1]


def decide(model: BaseModel, first: Array, second: Array, far: Array) -> dict[str, Array]:
    """Decides on one pair."""
    share, front_end = model.calibration.cosine_share, model.canvas.front_end
    marks, faint_share, whole, strong, vectors = _unpacked(model, jnp.stack([first, second]))
    of_whole, of_strong, at_one_scale = _local_scores(whole, strong, front_end)
    cosine, extent = (vectors[0] * vectors[1]).sum(), extent_of(whole.canvases, whole.scale)
    score = reranked(cosine, of_whole, share)
    raised = _threshold(model, far) * decisions.allowance_of(extent)

    # A match must stand without the evidence that is in doubt.
    doubts_cosine = (extent.sufficiency.max() < 1) | (faint_share.max() >= decisions.MOST_FAINT)
    is_doubted = (doubts_cosine | (faint_share.max() > 0)) & (score >= raised)
    trusted_cosine = jnp.where(doubts_cosine, _borne_out(model, cosine, of_strong), cosine)
    trusted = reranked(trusted_cosine, of_strong, share)
    threshold = jnp.where(is_doubted & (trusted < raised), raised + score - trusted, raised)

    # A pair that does not match is tried again with the coarser print shrunk.
    rescored = reranked(_borne_out(model, cosine, at_one_scale), at_one_scale, share)
    higher = raised * decisions.RISE_FOR_OTHER_SCALE
    is_rescaled = (score < threshold) & (at_one_scale > 0) & (rescored >= higher)
    score = jnp.where(is_rescaled, rescored, score)
    threshold = jnp.where(is_rescaled, higher, threshold)

    score = jnp.where(jnp.abs(marks - _marks(model)).sum() == 0, score, -np.inf)
    return {"match": score >= threshold, "score": score, "threshold": threshold}


def _unpacked(
    model: BaseModel, both: Float[Array, "2 values"]
) -> tuple[Array, Array, LocalFeatures, LocalFeatures, Array]:
    """Returns the marks, faint shares, features, strong features and embeddings of a pair."""
    ends, side = [0, *itertools.accumulate(_lengths(model))], model.canvas.size_px // FIELD_CELL_PX
    marks, _, faint_share, cells, used, strong, vectors = (
        both[:, start:end] for start, end in itertools.pairwise(ends)
    )
    cells = cells.reshape(2, side, side)
    mask, rest = jnp.floor(cells / 65_536), jnp.floor(cells / 256)
    field = jnp.stack([cells - 256 * rest, 0 * cells, rest - 256 * mask], -1)

    def features(values: Array) -> LocalFeatures:
        rows = values.reshape(2, MOST_USED, 4)
        canvases = Canvas(mask=mask, ridge_field=field, minutiae=rows, present=rows[..., 3] > 0)
        return LocalFeatures(canvases, model.canvas.scale)

    return marks, faint_share, features(used), features(strong), vectors


def _either(is_first: Array, pair: LocalFeatures) -> LocalFeatures:
    """Chooses one print of a pair. ONNX Runtime's `Where` takes no booleans."""
    parts = pair.canvases.only(READS).apply(lambda part: jnp.where(is_first, part[:1], part[1:]))
    return dataclasses.replace(pair, canvases=parts | {"present": parts.minutiae[..., 3] > 0})


def _local_scores(whole: LocalFeatures, strong: LocalFeatures, front_end: int) -> list[Array]:
    """Scores a pair with all minutiae, with the strong ones, and with those at one scale.

    The last score is 0 if no stretch is likely.
    """
    gap = period_gap(whole[:1], whole[1:], front_end)
    coarse, fine = _either(gap > 0, strong), _either(gap <= 0, strong)
    prints = [
        dict(one.canvases) for one in (whole, fine, coarse, shrunk(coarse, STRETCHES, front_end))
    ]
    parts = jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *prints)
    described = jax.vmap(lambda one: local.descriptors(Canvas(**one), whole.scale))(parts)

    def scores(probe: int, others: slice) -> Array:
        sides = (local.Descriptors(*(part[at] for part in described)) for at in (probe, others))
        return local.score_block(*sides)

    of_strong = scores(2, slice(3, None))
    rescaled = jnp.where(stretches_explain(coarse, jnp.abs(gap)), of_strong[1:], 0)
    return [scores(0, slice(1, 2))[0], of_strong[0], rescaled.max()]


def _borne_out(model: BaseModel, cosine: Array, local_score: Array) -> Array:
    """Lowers a cosine to the one that impostors reach as seldom as they do the local score."""
    knots = [0, *model.calibration.thresholds.get(MINUTIAE, {}).values(), _HIGHEST_LOCAL]
    points = {at: decisions.equivalent(at, model.calibration, EMBEDDING) for at in knots}
    return cosine if math.isinf(points[0]) else jnp.minimum(cosine, _between(points, local_score))


def _threshold(model: BaseModel, far: Array) -> Array:
    """Does what `threshold_at` does, and gives infinity for a rate that it refuses."""
    rates = stored = _stored_rates(model)
    for low, high in itertools.pairwise(stored):
        count = round(_RATES_IN_A_DECADE * math.log10(high / low))
        rates = [*rates, *np.geomspace(low, high, count + 1)[1:-1]]
    known = model.calibration.thresholds[RERANK]
    points: Any = {math.log(rate): decisions.threshold_at(known, rate) for rate in rates}
    is_known = (far >= stored[0]) & (far <= stored[-1])
    return jnp.where(is_known, _between(points, jnp.log(far)), np.inf)


def _between(points: dict[float, float], at: Array) -> Array:
    """Interpolates as a sum of ramps, since not every converter takes the search of `interp`."""
    x, y = np.array(sorted(points.items())).T
    return y[0] + (np.diff(y) * jnp.clip((at - x[:-1]) / np.diff(x), 0, 1)).sum()


def checked(
    model: BaseModel,
    run_pixels: Callable[[Arrays], Arrays],
    run_pairs: Callable[[Arrays], Arrays],
    shape: tuple[int, ...],
) -> tuple[dict[str, Any], Arrays]:
    """Holds both graphs to `compare` on synthetic images of a height and width.

    Returns:
        The manifest's facts about the matcher, and its golden inputs and outputs.
    """
    images = hard_images(*shape)
    sources = [Source(str(number), "", PPI, image=image) for number, image in enumerate(images)]
    ours = [outcome.product for outcome in extract(model, sources, workers=1, label=None)]
    theirs = run_pixels({"image": images})["template"]
    # A graph refuses some doubtful images that fpvit takes, but the first two leave no doubt.
    ours[2:] = [one if row.any() else None for one, row in zip(ours[2:], theirs[2:], strict=True)]
    if not (ours[0] and ours[1]):
        raise InputError(
            f"Images of {shape[1]} x {shape[0]} px show too little of a finger to match."
        )
    first, second = np.triu_indices(len(images), 1)
    rates = np.resize(_stored_rates(model)[::-1], len(first))
    inputs = {"first": theirs[first], "second": theirs[second], "far": rates.astype(np.float32)}
    pairs = [(ours[a], ours[b], far) for a, b, far in zip(first, second, rates, strict=True)]
    wanted = by_compare(model, pairs)
    found, is_decided = run_pairs(inputs), np.isfinite(wanted["score"])
    gaps = [found[name][is_decided] - wanted[name][is_decided] for name in ("score", "threshold")]
    gap = float(np.abs(gaps).max())
    # A pair that fpvit refuses is never close.
    is_close = np.abs(wanted["score"] - wanted["threshold"]) <= 2 * gap
    if not gap <= _LARGEST_GAP or ((found["match"] != wanted["match"]) & ~is_close).any():
        raise InputError(
            f"The exported matcher does not decide as fpvit does, and its scores differ by "
            f"{gap:.4f}, so nothing was written. Try other versions of JAX and the converter."
        )
    facts = {
        "thresholds": model.calibration.thresholds[RERANK],
        "template_version": TEMPLATE_VERSION,
        "self_check": {"pairs": int(is_decided.sum()), "largest_score_gap": gap},
    }
    return facts, inputs | {name: np.asarray(found[name]) for name in wanted}


def by_compare(
    model: BaseModel, pairs: Iterable[tuple[Template | None, Template | None, float]]
) -> Arrays:
    """Gives the outputs that a matcher should. A print that was refused is None."""
    matcher, rows = Matcher(RERANK, model.calibration), []
    log = logging.getLogger(decisions.__name__)
    was_disabled, log.disabled = log.disabled, True  # It warns of each pair of different scales.
    try:
        for first, second, far in pairs:
            found = decisions.decide([first], [second], matcher, far) if first and second else None
            rows.append((-np.inf, 0) if found is None else (found.score, found.threshold))
    finally:
        log.disabled = was_disabled
    score, threshold = np.array(rows).T
    return {"match": score >= threshold, "score": score, "threshold": threshold}


def hard_images(height: int, width: int) -> np.ndarray:
    """Returns five images whose pairs take every route through a decision.

    They show a finger, its mate, a part of that, the mate enlarged, and a stranger by its trace.
    """
    one, mate = (made.image for made in Generator(_SEED).prints(0, 2))
    stranger = Generator(_SEED).prints(1, 1)[0].image

    def ink(image: np.ndarray, times: float = 1.0, right_px: int = 0) -> np.ndarray:
        paper, size = np.percentile(image, 80), [round(side * times) for side in image.shape[::-1]]
        resized = Image.fromarray(np.float32(1 - image / paper)).resize(size)
        frame = Image.new("F", (width, height))
        frame.paste(resized, ((width - size[0]) // 2 + right_px, (height - size[1]) // 2))
        return np.asarray(frame).clip(0, 1)

    beside = 1 - (1 - ink(stranger, right_px=130)) * (1 - 0.25 * ink(one, right_px=-40))
    inks = np.array([ink(one), ink(mate), ink(mate[60:160, 80:-80]), ink(mate, 1.4), beside])
    return np.rint(WHITE * (1 - inks)).astype(np.uint8)
