"""Writes front end 2 and a model's network as one graph, from images to embeddings."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from fpvit.canvas.arrays import Arrays
from fpvit.exporting import graphs
from fpvit.exporting.manifest import PIXEL_TENSOR, canvas_tensors
from fpvit.exporting.pixels import canvases_from_pixels
from fpvit.inference.forward import unit_vectors
from fpvit.models.bundle import Model

Runner = Callable[[np.ndarray], Arrays]  # It takes images, and gives the outputs by name.


def encode_stablehlo(model: Model) -> bytes:
    """Serialises a model with `jax.export`, for images of any size on CPUs, GPUs and TPUs."""
    names = [tensor.name for tensor in canvas_tensors(model.network.reads, model.canvas)]

    def from_pixels(image: Array) -> Arrays:
        canvases = canvases_from_pixels(image, model.canvas)
        vectors = unit_vectors(model.network, {name: canvases[name] for name in names})
        return {
            "embedding": jnp.where(canvases["usable"][:, None], vectors, 0),
            "quality": canvases["quality"],
        }

    export = jax.export.export(jax.jit(from_pixels), platforms=graphs.PLATFORMS)
    return bytes(export(image=any_images()).serialize())


def open_stablehlo(content: bytes) -> Runner:
    """Returns a function that runs a serialised StableHLO export."""
    exported = jax.export.deserialize(bytearray(content))
    return lambda image: jax.device_get(exported.call(image=image))


def encode_onnx(model: Model) -> bytes:
    """Converts the front end and the network, each by its own converter, and joins the two."""
    import onnx

    from fpvit.exporting.onnx_writer import write_graph

    tensors = canvas_tensors(model.network.reads, model.canvas)
    joints = [(f"canvas/{tensor.name}", tensor.name) for tensor in tensors]

    def front_end(image: Array) -> Arrays:
        canvases = canvases_from_pixels(image, model.canvas)
        parts = {joint: canvases[name] for joint, name in joints}
        parts["canvas/usable"] = canvases["usable"][:, None]
        return parts | {"quality": canvases["quality"]}

    def keep_usable(vectors: Array, usable: Array) -> Arrays:
        return {"embedding": jnp.where(usable, vectors, 0)}

    network = onnx.load_from_string(graphs.encode_onnx(model, tensors))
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


def open_onnx(content: bytes) -> Runner:
    """Returns a function that runs an ONNX export on the CPU."""
    session = graphs.onnx_session(content)
    names = [output.name for output in session.get_outputs()]
    return lambda image: dict(zip(names, session.run(names, {"image": image}), strict=True))


def any_images() -> jax.ShapeDtypeStruct:
    """Returns the input of a graph, whose three sizes are all free."""
    sizes = jax.export.symbolic_shape(", ".join(map(str, PIXEL_TENSOR.shape)))
    return jax.ShapeDtypeStruct(sizes, PIXEL_TENSOR.dtype)
