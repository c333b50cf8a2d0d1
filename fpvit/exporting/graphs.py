"""Writes a model as one function of named arrays, in StableHLO or in ONNX."""

import importlib.util
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import loky
import numpy as np
from jaxtyping import Array

from fpvit.canvas.arrays import Arrays
from fpvit.errors import InputError
from fpvit.exporting.manifest import Tensor
from fpvit.inference.forward import unit_vectors
from fpvit.models.bundle import Model, model_files, model_from_files
from fpvit.plugins import Handover

PLATFORMS = ("cpu", "cuda", "tpu")
OPSET = 20

Runner = Callable[[Arrays], np.ndarray]


def function_of(model: Model) -> Callable[..., Array]:
    """Returns the function to export, which takes named input arrays and gives embeddings."""

    def embedding(**inputs: Array) -> Array:
        return unit_vectors(model.network, inputs)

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
        return executor.submit(_convert, Handover(), model_files(model), tensors).result()


def open_onnx(content: bytes) -> Runner:
    """Returns a function that runs an ONNX export on the CPU."""
    session = onnx_session(content)
    return lambda inputs: session.run(None, inputs)[0]


def onnx_session(content: bytes) -> Any:
    """Loads an ONNX export into onnxruntime, on the CPU."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # The check must not send telemetry.
    import onnxruntime

    return onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])


def _convert(own_classes: Handover, files: dict[str, bytes], tensors: list[Tensor]) -> bytes:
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
