"""Writes a model as one graph in StableHLO or in ONNX, and runs such a graph.

A graph takes canvases, or else whole images of any size, which it turns into canvases by the stages
of front end 2. A graph of the kind `PAIRS` decides on the templates that one from pixels gives.
"""

import contextlib
import dataclasses
import functools
import importlib.util
import logging
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import loky
import numpy as np
from jaxtyping import Array, Bool, Float, UInt8

from fpvit.base.errors import InputError
from fpvit.base.plugins import RegisteredClasses
from fpvit.front_ends.other_fingers import faint_kinds
from fpvit.front_ends.screening import passes_at_first_look
from fpvit.front_ends.sources import FEWEST_MINUTIAE
from fpvit.front_ends.v2.batched import FrontEndNetwork
from fpvit.front_ends.v2.findings import Findings, assess, complete
from fpvit.front_ends.v2.grids import LARGEST_STRIDE, join
from fpvit.front_ends.v2.operations import packaged_weights
from fpvit.front_ends.v2.single_print import Evidence, evidence_of
from fpvit.front_ends.v2.window import draw, in_bytes
from fpvit.inference import export_matcher
from fpvit.inference.export_manifest import CANVAS, PIXELS, Tensor, input_tensors
from fpvit.inference.export_matcher import PAIRS
from fpvit.inference.model import Model, decode_model, unit_vectors
from fpvit.inference.model_files import Bundle
from fpvit.matching.features import MOST_USED, extent_of
from fpvit.prints.canvas import FIELD_CELL_PX, MOST_MINUTIAE, Canvas
from fpvit.prints.minutiae import FAINT, ON_TRACE, Minutiae
from fpvit.prints.scans import MAX_SIDE_PX, MIN_SIDE_PX

_PLATFORMS = ("cpu", "cuda", "tpu")
OPSET = 20

Arrays = dict[str, np.ndarray]
Runner = Callable[[Arrays], Arrays]  # It takes an export's inputs and gives its outputs, by name.


def function_of(model: Model, kind: str = CANVAS, matcher: bool = False) -> Callable[..., Any]:
    """Returns the function to export, which takes its inputs by name.

    From canvases it gives the embeddings alone, and otherwise its outputs by name. With `matcher`,
    those from pixels include the templates.
    """
    if kind == PAIRS:
        return functools.partial(export_matcher.decide_pairs, model)

    def from_canvases(**parts: Array) -> Array:
        return unit_vectors(model.network, Canvas(**parts))

    def from_pixels(image: Array) -> dict[str, Array]:
        canvases, others = _from_pixels(image, model, matcher)
        return _outputs(from_canvases(**canvases.only(shapes_of(model, CANVAS))), *others)

    return from_pixels if kind == PIXELS else from_canvases


def runner_of(function: Callable[..., Any]) -> Runner:
    """Makes a runner of a JAX function that has the form of those from `function_of`."""

    def run(inputs: Arrays) -> Arrays:
        outputs = jax.device_get(function(**inputs))
        return outputs if isinstance(outputs, dict) else {"embedding": outputs}

    return run


def encode_stablehlo(model: Model, kind: str, matcher: bool = False) -> bytes:
    """Serialises a model with `jax.export`, for any batch and image size on CPUs, GPUs and TPUs."""
    export = jax.export.export(jax.jit(function_of(model, kind, matcher)), platforms=_PLATFORMS)
    with without_source_paths():
        return bytes(export(**shapes_of(model, kind)).serialize())


@contextlib.contextmanager
def without_source_paths() -> Iterator[None]:
    """Keeps JAX from recording in a graph the files, and so the user's folders, that made it."""
    setting = "jax_traceback_in_locations_limit"
    before = getattr(jax.config, setting)
    jax.config.update(setting, 0)
    try:
        yield
    finally:
        jax.config.update(setting, before)


def open_stablehlo(content: bytes) -> Runner:
    """Returns a function that runs a serialised StableHLO export."""
    return runner_of(jax.export.deserialize(bytearray(content)).call)


def encode_onnx(model: Model, kind: str, matcher: bool = False) -> bytes:
    """Converts a model to ONNX. The front end and the network each have their own converter."""
    if kind == PIXELS:
        return _behind_front_end(_by_jax2onnx(model, CANVAS), model, matcher)
    return _by_jax2onnx(model, kind)


def open_onnx(content: bytes) -> Runner:
    """Returns a function that runs an ONNX export on the CPU."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # The check must not send telemetry.
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


def require_onnx() -> None:
    """Raises `InputError` if the optional ONNX packages are not installed."""
    if not all(map(importlib.util.find_spec, ("jax2onnx", "onnxruntime"))):
        raise InputError(
            "ONNX needs the extra 'onnx'. Install fpvit again with it, as in: "
            'pip install ".[onnx]"'
        )


def shapes_of(model: Model, kind: str) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns the inputs of a graph by name. Each size that has a name is free."""
    scope, shapes = jax.export.SymbolicScope(), {}
    for tensor in _inputs(model, kind):
        sizes = jax.export.symbolic_shape(", ".join(map(str, tensor.shape)), scope=scope)
        shapes[tensor.name] = jax.ShapeDtypeStruct(sizes, tensor.dtype)
    return shapes


def _inputs(model: Model, kind: str) -> list[Tensor]:
    if kind == PAIRS:
        return export_matcher.input_tensors(model)
    return input_tensors(kind, model.network.reads, model.canvas)


def _by_jax2onnx(model: Model, kind: str) -> bytes:
    """Converts a graph in a process of its own, since the converter patches JAX and Flax."""
    environment = {"JAX_PLATFORMS": "cpu", "ORT_DISABLE_TELEMETRY": "1"}
    with loky.ProcessPoolExecutor(1, env=environment) as executor:
        return executor.submit(_convert, RegisteredClasses(), model.files(), kind).result()


def _convert(own_classes: RegisteredClasses, files: dict[str, bytes], kind: str) -> bytes:
    """Converts the network or the matcher. This runs in the process that `_by_jax2onnx` starts."""
    own_classes.receive()
    model = decode_model(Bundle(Path(), files))
    tensors = _inputs(model, kind)
    names = [tensor.name for tensor in tensors]

    def of_one_print(*arrays: Array) -> dict[str, Array]:
        batch = {name: a[None] for name, a in zip(names, arrays, strict=True)}
        return {"embedding": function_of(model)(**batch)[0]}

    of_one_row = functools.partial(export_matcher.decide, model) if kind == PAIRS else of_one_print
    # The model is traced before the converter is imported. The converter's stand-ins for jax.numpy
    # take fewer arguments than the real functions, but it handles the primitives that they trace
    # to.
    with jax.disable_jit():
        traced, outputs = jax.make_jaxpr(of_one_row, return_shape=True)(
            *(jax.ShapeDtypeStruct(tensor.shape[1:], tensor.dtype) for tensor in tensors)
        )

    import jax2onnx
    import onnx_ir
    from jax.extend.core import jaxpr_as_fun
    from onnx_ir.passes import common

    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # It warns of each untyped inner value.
    graph = jax2onnx.to_onnx(
        (export_matcher.in_turn if kind == PAIRS else jax.vmap)(jaxpr_as_fun(traced)),
        [jax.ShapeDtypeStruct(tensor.shape, tensor.dtype) for tensor in tensors],
        model_name="fpvit",
        opset=OPSET,
        input_names=names,
        output_names=sorted(outputs),
    )
    # The body of a loop keeps unused constants, and ONNX Runtime would warn of each.
    tidied = onnx_ir.from_proto(graph)
    common.LiftSubgraphInitializersToMainGraphPass()(tidied)
    common.RemoveUnusedNodesPass()(tidied)
    return onnx_ir.to_proto(tidied).SerializeToString()


def _behind_front_end(content: bytes, model: Model, matcher: bool) -> bytes:
    """Connects three graphs: the front end, the network, and the refusal of unusable prints."""
    import onnx

    from fpvit.inference.onnx_writer import write_graph

    network, inputs = onnx.load_from_string(content), shapes_of(model, PIXELS)
    joints = [(f"canvas/{name}", name) for name in shapes_of(model, CANVAS)]
    vectors = jax.ShapeDtypeStruct((inputs["image"].shape[0], model.network.width), np.float32)
    results = {"network/embedding": vectors}

    def front_end(image: Array) -> dict[str, Array]:
        canvases, others = _from_pixels(image, model, matcher)
        named = {f"found/{number}": array for number, array in enumerate(others)}
        results.update({name: jax.ShapeDtypeStruct(a.shape, a.dtype) for name, a in named.items()})
        return {joint: canvases[name] for joint, name in joints} | named

    as_model = functools.partial(
        onnx.helper.make_model, ir_version=network.ir_version, opset_imports=network.opset_import
    )
    first = as_model(write_graph(front_end, inputs, "front_end"))
    last = as_model(write_graph(_outputs, {f"{n}/in": a for n, a in results.items()}, "refusal"))
    whole = onnx.compose.merge_models(first, network, joints, prefix2="network/")
    joints = [(name, f"{name}/in") for name in results]
    whole = onnx.compose.merge_models(whole, last, joints, name="fpvit", producer_name="fpvit")
    return whole.SerializeToString()


def _outputs(
    vectors: Float[Array, "batch width"],
    has_vector: Bool[Array, " batch"],
    quality: Float[Array, " batch"],
    features: Float[Array, "batch values"] | None = None,
) -> dict[str, Array]:
    """Joins the network's results with those of `_from_pixels`, and gives zeros for a refusal."""
    outputs = {
        "embedding": jnp.where(has_vector[:, None], vectors, 0),
        "quality": jnp.where(has_vector, quality, 0),
    }
    if features is not None:
        outputs["template"] = jnp.where(features[:, :1] > 0, join(features, vectors), 0)
    return outputs


def _from_pixels(
    image: UInt8[Array, "batch height width"], model: Model, matcher: bool
) -> tuple[Canvas, tuple[Array, ...]]:
    """Returns canvases as `stack` gives them, and the other arguments of `_outputs`."""
    ops, canvas = FrontEndNetwork(packaged_weights()), model.canvas
    grey = image.astype(jnp.float32)[..., None] / 255
    height, width = map(jnp.asarray, image.shape[1:])

    def one(found: Findings, evidence: Evidence) -> tuple[Canvas, Array, Array, Array | None]:
        present = found.minutiae[:, 4] > 0
        columns: Any = jnp.unstack(found.minutiae, axis=1)
        kinds = faint_kinds(Minutiae(*columns), present, evidence)
        drawn = draw(found, found.minutiae, present.astype(jnp.float32), canvas)
        usable = passes_at_first_look(ops, evidence, (height * width).astype(jnp.float32))
        usable &= (present & _on_ridges(drawn.minutiae, drawn.mask)).sum() >= FEWEST_MINUTIAE
        best = _best_first(drawn.minutiae, canvas.size_px / 2)
        made = dataclasses.replace(in_bytes(drawn), minutiae=best, present=best[:, 3] > 0)
        features = _features(model, drawn, kinds >= FAINT, found.quality) if matcher else None
        return made, usable, (kinds == ON_TRACE).sum() > 0, features

    with jax.default_matmul_precision("highest"):
        assessment = assess(ops, _padded(grey), _padded(jnp.ones_like(grey)))
        found = complete(ops, assessment)
        canvases, usable, has_trace, features = jax.vmap(one)(found, evidence_of(ops, assessment))
    usable &= grey.max((1, 2, 3)) > grey.min((1, 2, 3))
    for side in (height, width):
        usable &= (side >= MIN_SIDE_PX) & (side <= MAX_SIDE_PX)
    has_vector = usable & ~has_trace & (extent_of(canvases, canvas.scale).sufficiency >= 1)
    if features is None:
        return canvases, (has_vector, found.quality)
    return canvases, (has_vector, found.quality, jnp.where(usable[:, None], features, 0))


def _features(
    model: Model, drawn: Canvas, is_faint: Bool[Array, " slots"], quality: Float[Array, ""]
) -> Float[Array, " values"]:
    """Packs all of a template but the embedding. It chooses minutiae as `LocalFeatures.of` does."""
    rows, size_px = drawn.minutiae, model.canvas.size_px
    inside = (rows[:, :2].min(1) >= 0) & (rows[:, :2].max(1) < size_px)
    used, strong = (
        _best_first(jnp.where(kept[:, None], rows, 0), size_px / 2)[:MOST_USED]
        for kept in (inside, inside & ~is_faint)
    )
    faint_share = is_faint.sum() / jnp.maximum((rows[:, 4] > 0).sum(), 1)
    return export_matcher.packed(model, quality, faint_share, drawn, used, strong)


def _padded(grid: Array) -> Array:
    """Pads as `findings.padded` does, in a form whose sides JAX can prove to be multiples of 32."""
    extra = [
        (0, LARGEST_STRIDE * ((side + LARGEST_STRIDE - 1) // LARGEST_STRIDE) - side, 0)
        for side in grid.shape[1:3]
    ]
    return jax.lax.pad(grid, 0.0, [(0, 0, 0), *extra, (0, 0, 0)])


def _on_ridges(
    rows: Float[Array, "slots 5"], mask: Float[Array, "cells cells"]
) -> Bool[Array, " slots"]:
    """Marks the minutiae that `usable_canvas` counts: those whose nearest cell is in the mask."""
    cells = jnp.arange(len(mask), dtype=jnp.float32)
    x, y = ((rows[:, axis : axis + 1] + 0.5) / FIELD_CELL_PX - 0.5 for axis in (0, 1))
    column, row = (
        ((jnp.floor(at + 0.5) == cells) & (at >= 0) & (at <= len(mask) - 1)).astype(jnp.float32)
        for at in (x, y)
    )
    return (row @ mask * column).sum(1) > 0.5


def _best_first(rows: Float[Array, "slots 5"], middle: float) -> Float[Array, "most 4"]:
    """Chooses and orders the minutiae as `stack` does. ONNX cannot sort by two keys, so it counts.

    Two minutiae in one cell have the same confidence, so ties are common.
    """
    x, y, angle, _, confidence = jnp.split(rows, 5, axis=1)
    slot = jnp.arange(len(rows), dtype=jnp.float32)[:, None]
    ahead = slot > slot.T
    for key in ((x - middle) ** 2 + (y - middle) ** 2, -confidence):
        ahead = (key > key.T) | ((key == key.T) & ahead)
    chosen = (slot[:MOST_MINUTIAE] == ahead.astype(jnp.float32).sum(1)) & (confidence.T > 0)
    angle = jnp.where(angle < 2 * math.pi, angle, 0)
    return chosen.astype(jnp.float32) @ join(x, y, angle, confidence)
