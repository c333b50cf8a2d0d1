"""Writes a model as one graph in StableHLO or in ONNX, and runs such a graph.

A graph takes canvases, or else whole images of any size, which it turns into canvases by the stages
of front end 2.
"""

import dataclasses
import functools
import importlib.util
import logging
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import loky
import numpy as np
from jaxtyping import Array, Bool, Float, UInt8

from fpvit.base.errors import InputError
from fpvit.base.plugins import RegisteredClasses
from fpvit.front_ends.screening import passes
from fpvit.front_ends.sources import FEWEST_MINUTIAE
from fpvit.front_ends.v2.batched import FrontEndNetwork
from fpvit.front_ends.v2.findings import Findings, assess, complete
from fpvit.front_ends.v2.grids import LARGEST_STRIDE, join
from fpvit.front_ends.v2.operations import packaged_weights
from fpvit.front_ends.v2.single_print import evidence_of
from fpvit.front_ends.v2.window import draw, in_bytes
from fpvit.inference.export_manifest import CANVAS, PIXELS, input_tensors
from fpvit.inference.model import Model, decode_model, unit_vectors
from fpvit.inference.model_files import Bundle
from fpvit.matching.features import extent_of
from fpvit.prints.canvas import FIELD_CELL_PX, MOST_MINUTIAE, Canvas, CanvasSettings
from fpvit.prints.scans import MAX_SIDE_PX, MIN_SIDE_PX

_PLATFORMS = ("cpu", "cuda", "tpu")
OPSET = 20

Arrays = dict[str, np.ndarray]
Runner = Callable[[Arrays], Arrays]  # It takes an export's inputs and gives its outputs, by name.


def function_of(model: Model, kind: str = CANVAS) -> Callable[..., Any]:
    """Returns the function to export, which takes its inputs by name.

    From canvases it gives the embeddings alone, and from pixels its two outputs by name.
    """

    def from_canvases(**parts: Array) -> Array:
        return unit_vectors(model.network, Canvas(**parts))

    def from_pixels(image: Array) -> dict[str, Array]:
        canvases, usable, quality = _canvases_from_pixels(image, model.canvas)
        vectors = from_canvases(**canvases.only(_shapes(model, CANVAS)))
        return {"embedding": jnp.where(usable[:, None], vectors, 0), "quality": quality}

    return from_pixels if kind == PIXELS else from_canvases


def runner_of(function: Callable[..., Any]) -> Runner:
    """Makes a runner of a JAX function that has the form of those from `function_of`."""

    def run(inputs: Arrays) -> Arrays:
        outputs = jax.device_get(function(**inputs))
        return outputs if isinstance(outputs, dict) else {"embedding": outputs}

    return run


def encode_stablehlo(model: Model, kind: str) -> bytes:
    """Serialises a model with `jax.export`, for any batch and image size on CPUs, GPUs and TPUs."""
    export = jax.export.export(jax.jit(function_of(model, kind)), platforms=_PLATFORMS)
    return bytes(export(**_shapes(model, kind)).serialize())


def open_stablehlo(content: bytes) -> Runner:
    """Returns a function that runs a serialised StableHLO export."""
    return runner_of(jax.export.deserialize(bytearray(content)).call)


def encode_onnx(model: Model, kind: str) -> bytes:
    """Converts a model to ONNX. The front end and the network each have their own converter."""
    network = _network_as_onnx(model)
    return _behind_front_end(network, model) if kind == PIXELS else network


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


def _shapes(model: Model, kind: str) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns the inputs of a graph by name. Each size that has a name is free."""
    scope, shapes = jax.export.SymbolicScope(), {}
    for tensor in input_tensors(kind, model.network.reads, model.canvas):
        sizes = jax.export.symbolic_shape(", ".join(map(str, tensor.shape)), scope=scope)
        shapes[tensor.name] = jax.ShapeDtypeStruct(sizes, tensor.dtype)
    return shapes


def _network_as_onnx(model: Model) -> bytes:
    """Converts a network in a process of its own, since the converter patches JAX and Flax."""
    environment = {"JAX_PLATFORMS": "cpu", "ORT_DISABLE_TELEMETRY": "1"}
    with loky.ProcessPoolExecutor(1, env=environment) as executor:
        return executor.submit(_convert, RegisteredClasses(), model.files()).result()


def _convert(own_classes: RegisteredClasses, files: dict[str, bytes]) -> bytes:
    """Converts a model to ONNX. This runs in the process that `_network_as_onnx` starts."""
    own_classes.receive()
    model = decode_model(Bundle(Path(), files))
    tensors = input_tensors(CANVAS, model.network.reads, model.canvas)
    embedding, names = function_of(model), [tensor.name for tensor in tensors]

    def of_one_print(*arrays: Array) -> Array:
        return embedding(**{name: a[None] for name, a in zip(names, arrays, strict=True)})[0]

    # The model is traced before the converter is imported. The converter's stand-ins for jax.numpy
    # take fewer arguments than the real functions, but it handles the primitives that they trace
    # to.
    with jax.disable_jit():
        traced = jax.make_jaxpr(of_one_print)(
            *(jax.ShapeDtypeStruct(tensor.shape[1:], tensor.dtype) for tensor in tensors)
        )

    import jax2onnx
    from jax.extend.core import jaxpr_as_fun

    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # It warns of each untyped inner value.
    graph = jax2onnx.to_onnx(
        jax.vmap(lambda *arrays: jaxpr_as_fun(traced)(*arrays)[0]),
        [jax.ShapeDtypeStruct(tensor.shape, tensor.dtype) for tensor in tensors],
        model_name="fpvit",
        opset=OPSET,
        input_names=names,
        output_names=["embedding"],
    )
    return graph.SerializeToString()


def _behind_front_end(content: bytes, model: Model) -> bytes:
    """Connects three graphs: the front end, the network, and the refusal of unusable prints."""
    import onnx

    from fpvit.inference.onnx_writer import write_graph

    joints = [(f"canvas/{name}", name) for name in _shapes(model, CANVAS)]

    def front_end(image: Array) -> dict[str, Array]:
        canvases, usable, quality = _canvases_from_pixels(image, model.canvas)
        parts = {joint: canvases[name] for joint, name in joints}
        return parts | {"canvas/usable": usable[:, None], "quality": quality}

    def keep_usable(vectors: Array, usable: Array) -> dict[str, Array]:
        return {"embedding": jnp.where(usable, vectors, 0)}

    network, inputs = onnx.load_from_string(content), _shapes(model, PIXELS)
    as_model = functools.partial(
        onnx.helper.make_model, ir_version=network.ir_version, opset_imports=network.opset_import
    )
    batch = inputs["image"].shape[0]
    results = {
        "vectors": jax.ShapeDtypeStruct((batch, model.network.width), np.float32),
        "usable": jax.ShapeDtypeStruct((batch, 1), np.bool_),
    }
    first = as_model(write_graph(front_end, inputs, "front_end"))
    last = as_model(write_graph(keep_usable, results, "refusal"))
    whole = onnx.compose.merge_models(first, network, joints, prefix2="network/")
    joints = [("network/embedding", "vectors"), ("canvas/usable", "usable")]
    whole = onnx.compose.merge_models(whole, last, joints, name="fpvit", producer_name="fpvit")
    whole.graph.output.sort(key=lambda output: output.name)
    return whole.SerializeToString()


def _canvases_from_pixels(
    image: UInt8[Array, "batch height width"], canvas: CanvasSettings
) -> tuple[Canvas, Bool[Array, " batch"], Float[Array, " batch"]]:
    """Returns canvases as `stack` gives them, whether each is usable, and its quality.

    A print is unusable where `embed` would refuse it, except that no trace of another finger and no
    edge of a sensor's window is looked for.
    """
    ops = FrontEndNetwork(packaged_weights())
    grey = image.astype(jnp.float32)[..., None] / 255
    with jax.default_matmul_precision("highest"):
        assessment = assess(ops, _padded(grey), _padded(jnp.ones_like(grey)))
        found = complete(ops, assessment)
        canvases, usable = jax.vmap(functools.partial(_one_canvas, canvas=canvas))(found)
        usable &= passes(evidence_of(ops, assessment))
    usable &= extent_of(canvases, canvas.scale).sufficiency >= 1
    usable &= grey.max((1, 2, 3)) > grey.min((1, 2, 3))
    for side in map(jnp.asarray, image.shape[1:]):
        usable &= (side >= MIN_SIDE_PX) & (side <= MAX_SIDE_PX)
    return canvases, usable, jnp.where(usable, found.quality, 0)


def _padded(grid: Array) -> Array:
    """Pads as `findings.padded` does, in a form whose sides JAX can prove to be multiples of 32."""
    extra = [
        (0, LARGEST_STRIDE * ((side + LARGEST_STRIDE - 1) // LARGEST_STRIDE) - side, 0)
        for side in grid.shape[1:3]
    ]
    return jax.lax.pad(grid, 0.0, [(0, 0, 0), *extra, (0, 0, 0)])


def _one_canvas(found: Findings, canvas: CanvasSettings) -> tuple[Canvas, Bool[Array, ""]]:
    present = (found.minutiae[:, 4] > 0).astype(jnp.float32)
    drawn = draw(found, found.minutiae, present, canvas)
    usable = (present * _on_ridges(drawn.minutiae, drawn.mask)).sum() >= FEWEST_MINUTIAE
    best = _best_first(drawn.minutiae, canvas.size_px / 2)
    return dataclasses.replace(in_bytes(drawn), minutiae=best, present=best[:, 3] > 0), usable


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
