"""Writes a model as one graph, from canvases or from pixels, in StableHLO or in ONNX."""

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
from fpvit.inference.export_manifest import PIXEL_TENSOR, Tensor, canvas_tensors
from fpvit.inference.forward import unit_vectors
from fpvit.inference.model import Model, model_files, model_from_files
from fpvit.matching.features import extent_of
from fpvit.prints.canvas import FIELD_CELL_PX, MOST_MINUTIAE, Canvas, CanvasSettings
from fpvit.prints.scans import MAX_SIDE_PX, MIN_SIDE_PX

# Writes a model as one function of named arrays, in StableHLO or in ONNX.

PLATFORMS = ("cpu", "cuda", "tpu")
OPSET = 20

Runner = Callable[[dict[str, np.ndarray]], np.ndarray]


def function_of(model: Model) -> Callable[..., Array]:
    """Returns the function to export, which takes named input arrays and gives embeddings."""

    def embedding(**inputs: Array) -> Array:
        return unit_vectors(model.network, Canvas(**inputs))

    return embedding


def encode_stablehlo(model: Model, tensors: list[Tensor]) -> bytes:
    """Serialises a model with `jax.export`, for any batch size on CPUs, GPUs and TPUs."""
    (batch,) = jax.export.symbolic_shape("batch")
    shapes = {t.name: jax.ShapeDtypeStruct((batch, *t.shape[1:]), t.dtype) for t in tensors}
    exported = jax.export.export(jax.jit(function_of(model)), platforms=PLATFORMS)(**shapes)
    return bytes(exported.serialize())


def open_stablehlo(content: bytes) -> Runner:
    """Returns a function that runs a serialised StableHLO export."""
    exported = jax.export.deserialize(bytearray(content))
    return lambda inputs: np.asarray(exported.call(**inputs))


def require_onnx() -> None:
    """Raises `InputError` if the optional ONNX packages are not installed."""
    if not all(map(importlib.util.find_spec, ("jax2onnx", "onnxruntime"))):
        raise InputError(
            "ONNX needs the extra 'onnx'. Install fpvit again with it, as in: "
            'pip install ".[onnx]"'
        )


def encode_onnx(model: Model, tensors: list[Tensor]) -> bytes:
    """Converts a model in a process of its own, since the converter patches JAX and Flax."""
    with loky.ProcessPoolExecutor(
        1, env={"JAX_PLATFORMS": "cpu", "ORT_DISABLE_TELEMETRY": "1"}
    ) as executor:
        return executor.submit(_convert, RegisteredClasses(), model_files(model), tensors).result()


def open_onnx(content: bytes) -> Runner:
    """Returns a function that runs an ONNX export on the CPU."""
    session = onnx_session(content)
    return lambda inputs: session.run(None, inputs)[0]


def onnx_session(content: bytes) -> Any:
    """Loads an ONNX export into onnxruntime, on the CPU."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # The check must not send telemetry.
    import onnxruntime

    return onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])


def _convert(
    own_classes: RegisteredClasses, files: dict[str, bytes], tensors: list[Tensor]
) -> bytes:
    """Converts a model to ONNX. This runs in the process that `encode_onnx` starts."""
    own_classes.receive()
    embedding = function_of(model_from_files(files, Path()))
    names = [tensor.name for tensor in tensors]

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


# Turns whole images of any size into canvases inside a graph, by the stages of front end 2.


def suits_pixels(model: Model) -> bool:
    """Tells whether a graph can make the canvases that a model learnt from, minutiae included."""
    origins = model.training.get("minutiae_from") or ["builtin"]
    needs_other_minutiae = model.network.uses_minutiae and "builtin" not in origins
    return model.canvas.front_end == 2 and not needs_other_minutiae


def require_pixels_are_possible(canvas: CanvasSettings) -> None:
    """Refuses --pixels for a model whose front end does not fit in a graph."""
    if canvas.front_end != 2:
        raise InputError(
            f"--pixels needs a model that was trained on front end 2, and this one uses front end "
            f"{canvas.front_end}, which only fpvit can run. Leave out --pixels, or train a model "
            "on shards that were prepared with --canvas.front_end=2."
        )


def canvases_from_pixels(
    image: UInt8[Array, "batch height width"], canvas: CanvasSettings
) -> tuple[Canvas, Bool[Array, " batch"], Float[Array, " batch"]]:
    """Returns canvases as `stack` gives them, whether each is usable, and its quality."""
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


# Writes front end 2 and a model's network as one graph, from images to embeddings.

# A function of this type takes images, and gives the outputs by name.
PixelRunner = Callable[[np.ndarray], dict[str, np.ndarray]]


def encode_pixel_stablehlo(model: Model) -> bytes:
    """Serialises a model with `jax.export`, for images of any size on CPUs, GPUs and TPUs."""
    names = [tensor.name for tensor in canvas_tensors(model.network.reads, model.canvas)]

    def from_pixels(image: Array) -> dict[str, Array]:
        canvases, usable, quality = canvases_from_pixels(image, model.canvas)
        vectors = unit_vectors(model.network, canvases.only(names))
        return {
            "embedding": jnp.where(usable[:, None], vectors, 0),
            "quality": quality,
        }

    export = jax.export.export(jax.jit(from_pixels), platforms=PLATFORMS)
    return bytes(export(image=any_images()).serialize())


def open_pixel_stablehlo(content: bytes) -> PixelRunner:
    """Returns a function that runs a serialised StableHLO export."""
    exported = jax.export.deserialize(bytearray(content))
    return lambda image: jax.device_get(exported.call(image=image))


def encode_pixel_onnx(model: Model) -> bytes:
    """Converts the front end and the network, each by its own converter, and joins the two."""
    import onnx

    from fpvit.inference.onnx_writer import write_graph

    tensors = canvas_tensors(model.network.reads, model.canvas)
    joints = [(f"canvas/{tensor.name}", tensor.name) for tensor in tensors]

    def front_end(image: Array) -> dict[str, Array]:
        canvases, usable, quality = canvases_from_pixels(image, model.canvas)
        parts = {joint: canvases[name] for joint, name in joints}
        parts["canvas/usable"] = usable[:, None]
        return parts | {"quality": quality}

    def keep_usable(vectors: Array, usable: Array) -> dict[str, Array]:
        return {"embedding": jnp.where(usable, vectors, 0)}

    network = onnx.load_from_string(encode_onnx(model, tensors))
    as_model = functools.partial(
        onnx.helper.make_model, ir_version=network.ir_version, opset_imports=network.opset_import
    )
    images = any_images()
    results = {
        "vectors": jax.ShapeDtypeStruct((images.shape[0], model.network.width), np.float32),
        "usable": jax.ShapeDtypeStruct((images.shape[0], 1), np.bool_),
    }
    first = as_model(write_graph(front_end, {"image": images}, "front_end"))
    last = as_model(write_graph(keep_usable, results, "refusal"))
    whole = onnx.compose.merge_models(first, network, joints, prefix2="network/")
    joints = [("network/embedding", "vectors"), ("canvas/usable", "usable")]
    whole = onnx.compose.merge_models(whole, last, joints, name="fpvit", producer_name="fpvit")
    whole.graph.output.sort(key=lambda output: output.name)
    return whole.SerializeToString()


def open_pixel_onnx(content: bytes) -> PixelRunner:
    """Returns a function that runs an ONNX export on the CPU."""
    session = onnx_session(content)
    names = [output.name for output in session.get_outputs()]
    return lambda image: dict(zip(names, session.run(names, {"image": image}), strict=True))


def any_images() -> jax.ShapeDtypeStruct:
    """Returns the input of a graph, whose three sizes are all free."""
    sizes = jax.export.symbolic_shape(", ".join(map(str, PIXEL_TENSOR.shape)))
    return jax.ShapeDtypeStruct(sizes, PIXEL_TENSOR.dtype)
