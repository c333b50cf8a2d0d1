"""Converts a model to a SavedModel with jax2tf, and from there to LiteRT, and runs the result.

TensorFlow gets a process of its own. In fpvit's it would claim a GPU's memory, and print its notes
among the command's results.
"""

import contextlib
import dataclasses
import functools
import importlib.util
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import loky
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from fpvit.base.errors import InputError
from fpvit.base.plugins import RegisteredClasses
from fpvit.front_ends.v2.batched import LAYER_SCOPE
from fpvit.inference.export_graphs import Arrays, Runner, function_of, without_source_paths
from fpvit.inference.export_manifest import LITERT, Tensor
from fpvit.inference.export_matcher import PAIRS
from fpvit.inference.model import Model, decode_model, weights_of
from fpvit.inference.model_files import Bundle
from fpvit.networks.network import AbstractModule, Network, replaced
from fpvit.prints.canvas import Canvas

EXACT = "float32"  # This is the type of weights that are not made smaller.
_MAIN, _MATCHER = "serving_default", "matcher"  # These are the names of the signatures.
_NETWORK_SCOPE = "embedding_network"
_TOP_K = "mhlo.topk"
_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    # Compiling is most of the check. This also drops any flag that only JAX's XLA would know.
    "XLA_FLAGS": "--xla_backend_optimization_level=0",
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e15",  # Otherwise loky takes a compiled graph for a leak.
}

Graphs = dict[str, list[Tensor]]  # This holds the inputs of each graph to write, by their kind.


def require_tensorflow(format: str, weights: str) -> None:
    """Raises `InputError` if what these choices need of the extra is not installed."""
    needed = ["tensorflow"] if weights == EXACT else ["tensorflow", "ai_edge_quantizer"]
    if not all(map(importlib.util.find_spec, needed)):
        raise InputError(
            f"--format {format} needs the extra 'tensorflow'. Install fpvit again with it, as in: "
            'pip install ".[tensorflow]"'
        )


@contextlib.contextmanager
def converted(
    model: Model, format: str, graphs: Graphs, weights: str
) -> Iterator[tuple[dict[str, bytes], dict[str, Runner]]]:
    """Yields the files of an export, and a runner for each graph, which lasts until the block ends.

    The files of a SavedModel are named by their paths in its folder. LiteRT has one file for each
    graph, which is named by its kind, as the runners are.
    """
    with (
        tempfile.TemporaryDirectory() as scratch,
        loky.ProcessPoolExecutor(1, initializer=_silence, env=_ENVIRONMENT) as executor,
    ):

        def in_tensorflow(function: Callable[..., Any], *arguments: Any) -> Any:
            try:
                return executor.submit(_naming_failure, function, *arguments).result()
            except loky.BrokenProcessPool as error:
                raise InputError(
                    "TensorFlow's process died, so nothing was written. Check that there is "
                    "enough memory, and that Python can import tensorflow."
                ) from error

        folder = Path(scratch)
        in_tensorflow(_convert, RegisteredClasses(), model.files(), format, graphs, weights, folder)
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        run = _run_litert if format == LITERT else _run_savedmodel
        yield (
            {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths},
            {kind: functools.partial(in_tensorflow, run, folder, kind) for kind in graphs},
        )


# The rest runs in TensorFlow's process.


def _silence() -> None:
    """Discards the output, since no setting quiets all of TensorFlow's libraries."""
    with open(os.devnull, "wb") as nowhere:
        for stream in (1, 2):
            os.dup2(nowhere.fileno(), stream)


def _naming_failure(function: Callable[..., Any], *arguments: Any) -> Any:
    """Turns an error into one that the parent can receive without importing TensorFlow."""
    try:
        return function(*arguments)
    except Exception as error:  # The converters and the runtimes each have their own kinds.
        text = str(error).strip()
        # The converter's errors begin with a long location, and then name the operation.
        cause = match[1] if (match := re.search(r"('[\w.]+' op .+)", text)) else text
        raise InputError(
            f"TensorFlow could not convert or run this model, so nothing was written "
            f"({type(error).__name__}: {' '.join(cause.split())[:400]}). Express that operation "
            "differently if the network is your own, or else try a newer TensorFlow."
        ) from None


@without_source_paths()
def _convert(
    own_classes: RegisteredClasses,
    files: dict[str, bytes],
    format: str,
    graphs: Graphs,
    weights: str,
    folder: Path,
) -> None:
    """Writes the export of the model that has these `files` into `folder`."""
    import tensorflow as tf

    own_classes.receive()
    mlir.register_lowering(jax.lax.top_k_p, _lower_top_k)
    model = decode_model(Bundle(Path(), files))
    # As constants, the weights would be compiled in again for each shape that a server is sent.
    module = tf.Module()
    module.weights = {
        name: tf.Variable(values, trainable=False, name=name)
        for name, values in weights_of(model.network).items()
    }
    platforms = ("cpu",) if format == LITERT else ("cpu", "cuda", "tpu")
    signatures = {
        kind: _signature(model, module.weights, kind, inputs, PAIRS in graphs, platforms)
        for kind, inputs in graphs.items()
    }
    if format != LITERT:
        named = {_signature_name(kind): function for kind, function in signatures.items()}
        tf.saved_model.save(module, str(folder), named)
        return
    for kind, function in signatures.items():
        with tempfile.TemporaryDirectory() as saved:
            tf.saved_model.save(module, saved, {_MAIN: function})
            content = tf.lite.TFLiteConverter.from_saved_model(saved).convert()
        (folder / kind).write_bytes(content if weights == EXACT else _smaller(content, weights))


def _smaller(content: bytes, weights: str) -> bytes:
    """Stores the weights of a LiteRT graph in fewer bits. All arithmetic stays in float32.

    The converter's own options would also round the front end's thresholds, indices and filters,
    and so spoil the screening. Its learnt weights are float16 values to begin with.
    """
    from ai_edge_quantizer import Quantizer

    quantizer = Quantizer(bytearray(content))
    for operation in ("FULLY_CONNECTED", "CONV_2D"):
        learnt = f"{LAYER_SCOPE}|{_NETWORK_SCOPE}"
        quantizer.add_weight_only_config(learnt, operation, 16, algorithm_key="float_casting")
        if weights == "int8":
            quantizer.add_weight_only_config(_NETWORK_SCOPE, operation, 8)
    return bytes(quantizer.quantize().quantized_model)


class _Scoped(Network):
    """Marks the operations of a network, so that `_smaller` can find them."""

    def __init__(self, network: Network) -> None:
        self.network, self.width, self.reads = network, network.width, network.reads

    def __call__(self, canvases: Canvas) -> jax.Array:
        with jax.named_scope(_NETWORK_SCOPE):
            return self.network(canvases)


def _signature(
    model: Model,
    variables: dict[str, Any],
    kind: str,
    inputs: list[Tensor],
    matcher: bool,
    platforms: tuple[str, ...],
) -> Any:
    """Returns a graph as a TensorFlow function, which takes and gives its arrays by name."""
    import tensorflow as tf
    from jax.experimental import jax2tf

    abstract = AbstractModule(model.network)

    def in_jax(weights: dict[str, jax.Array], arrays: dict[str, jax.Array]) -> Any:
        network = _Scoped(abstract.merge(replaced(abstract.shapes, weights)))
        traced = dataclasses.replace(model, network=network)
        vars(traced)["identity"] = model.identity  # Traced weights have no digest.
        outputs = function_of(traced, kind, matcher)(**arrays)
        return outputs if isinstance(outputs, dict) else {"embedding": outputs}

    shapes = {tensor.name: ", ".join(map(str, tensor.shape)) for tensor in inputs}
    function = jax2tf.convert(
        in_jax,
        polymorphic_shapes=[None, shapes],
        with_gradient=False,
        native_serialization_platforms=platforms,
        native_serialization_disabled_checks=[jax.export.DisabledSafetyCheck.custom_call(_TOP_K)],
    )
    specs = {
        tensor.name: tf.TensorSpec(
            [size if isinstance(size, int) else None for size in tensor.shape],
            tensor.dtype,
            tensor.name,
        )
        for tensor in inputs
    }
    graph = tf.function(lambda arrays: function(dict(variables), arrays), autograph=False)
    return graph.get_concrete_function(specs)


def _lower_top_k(context: Any, values: Any, *, k: int, axis: int, **_: Any) -> Any:
    """Writes `top_k` as JAX 0.10 does. TensorFlow 2.21 cannot read the form that JAX 0.11 has."""
    given = ir.RankedTensorType(values.type)
    if axis != given.rank - 1 or jax.export.is_symbolic_dim(k):

        def by_sorting(array: jax.Array) -> tuple[jax.Array, jax.Array]:
            order = jax.lax.slice_in_dim(array.argsort(axis, descending=True), 0, k, axis=axis)
            return jax.numpy.take_along_axis(array, order, axis), order

        return mlir.lower_fun(by_sorting)(context, values)
    elements = given.element_type, ir.IntegerType.get_signless(32)
    results = [ir.RankedTensorType.get([*given.shape[:-1], k], element) for element in elements]
    call = stablehlo.CustomCallOp(results, [values], call_target_name=_TOP_K)
    call.attributes["mhlo.attributes"] = ir.Attribute.parse(f"{{k = {k} : i64, largest = true}}")
    call.attributes["mhlo.version"] = ir.Attribute.parse("1 : i64")
    return call.results


def _signature_name(kind: str) -> str:
    return _MATCHER if kind == PAIRS else _MAIN


def _run_savedmodel(folder: Path, kind: str, inputs: Arrays) -> Arrays:
    outputs = _loaded(folder).signatures[_signature_name(kind)](**inputs)
    return {name: values.numpy() for name, values in outputs.items()}


@functools.cache
def _loaded(folder: Path) -> Any:
    import tensorflow as tf

    return tf.saved_model.load(str(folder))


def _run_litert(folder: Path, kind: str, inputs: Arrays) -> Arrays:
    """Runs each row of the inputs as a batch of one."""
    import tensorflow as tf

    run = tf.lite.Interpreter(str(folder / kind)).get_signature_runner()
    rows = [
        run(**{name: values[None] for name, values in zip(inputs, row, strict=True)})
        for row in zip(*inputs.values(), strict=True)
    ]
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
