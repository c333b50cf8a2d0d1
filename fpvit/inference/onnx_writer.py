"""Writes a JAX function of images with a free height and width as an ONNX graph.

jax2onnx converts the networks, but it fails on the front end's slices once the height and width
are free. This module knows only the primitives that the front end's stages trace to.
"""

import ast
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend.core import JaxprEqn, Literal
from onnx import helper, numpy_helper

Size = Any  # This is a whole number, or one of JAX's expressions in the free sizes.

# Each of these primitives is one ONNX operator with the same inputs.
_SAME = {
    **{name: name.capitalize() for name in ("abs", "add", "and", "ceil", "cos", "div", "exp")},
    **{name: name.capitalize() for name in ("floor", "log", "max", "min", "mul", "neg", "not")},
    **{name: name.capitalize() for name in ("or", "pow", "sign", "sin", "sqrt", "sub", "tanh")},
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "lt": "Less",
    "logistic": "Sigmoid",
    "round": "Round",  # Both round halves to even.
    "stop_gradient": "Identity",
}
_REDUCTIONS = {"reduce_max": "ReduceMax", "reduce_min": "ReduceMin", "reduce_sum": "ReduceSum"}
# No size is negative, so ONNX's division, which truncates, is JAX's floordiv.
_ON_SIZES = {"Mult": "Mul", "floordiv": "Div", "max": "Max", "min": "Min", "mod": "Mod"}


def write_graph(
    function: Callable[..., Mapping[str, jax.Array]],
    inputs: Mapping[str, jax.ShapeDtypeStruct],
    title: str,
) -> onnx.GraphProto:
    """Converts a function that takes and gives named arrays, whose sizes may be symbolic.

    The names inside the graph start with its `title`, so that graphs can be joined.
    """
    with jax.disable_jit():  # The calls inside jax.numpy then leave only their primitives.
        traced, outputs = jax.make_jaxpr(function, return_shape=True)(*inputs.values())
    program, graph = traced.jaxpr, _Graph(inputs, title)
    names = dict(zip(program.invars, inputs, strict=True))
    constants = dict(zip(program.constvars, traced.consts, strict=True))

    def name_of(value: Any) -> str:
        if isinstance(value, Literal):
            return graph.constant(value.val, value.aval.dtype)  # type: ignore[attr-defined]
        return names.get(value) or graph.constant(constants[value], value.aval.dtype)

    for step in _needed(program.eqns, program.outvars):
        results = graph.convert(step, *map(name_of, step.invars))
        names.update(
            zip(step.outvars, [results] if isinstance(results, str) else results, strict=True)
        )
    # JAX flattens a mapping in the order of its keys.
    for name, value in zip(sorted(outputs), program.outvars, strict=True):
        graph.nodes.append(helper.make_node("Identity", [name_of(value)], [name]))
    return helper.make_graph(
        graph.nodes, title, _declared(inputs), _declared(outputs), list(graph.constants.values())
    )


def _needed(steps: Sequence[JaxprEqn], outputs: Sequence[Any]) -> list[JaxprEqn]:
    """Leaves out the steps that no output depends on."""
    wanted, kept = set(map(id, outputs)), []
    for step in reversed(steps):
        if wanted.intersection(map(id, step.outvars)):
            wanted.update(map(id, step.invars))
            kept.append(step)
    return kept[::-1]


def _declared(arrays: Mapping[str, jax.ShapeDtypeStruct]) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(array.dtype),
            [str(size) if jax.export.is_symbolic_dim(size) else size for size in array.shape],
        )
        for name, array in arrays.items()
    ]


class _Graph:
    """Collects ONNX nodes. Its methods take and return the names of values.

    The method `_NAME` converts the primitive NAME, and is given its step and its inputs.
    """

    def __init__(self, inputs: Mapping[str, jax.ShapeDtypeStruct], title: str) -> None:
        self.title = title
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[tuple[Any, ...], onnx.TensorProto] = {}
        self._values: dict[str, list[str]] = {}
        self._free = {
            str(size): (name, axis)
            for name, array in inputs.items()
            for axis, size in enumerate(array.shape)
        }

    def convert(self, step: JaxprEqn, *inputs: str) -> str | list[str]:
        """Adds the nodes of one step."""
        name = step.primitive.name
        if name in _SAME:
            # onnxruntime applies a bare scalar to a grid with one channel one value at a time.
            ones = [1] * len(_result_shape(step))
            given = zip(inputs, _shapes(step), strict=True)
            return self.add(_SAME[name], *(self.resize(a, s, s or ones) for a, s in given))
        if name in _REDUCTIONS:
            return self.add(_REDUCTIONS[name], *inputs, self.sizes(step.params["axes"]), keepdims=0)
        if not hasattr(self, f"_{name}"):
            raise _unknown(step)
        return getattr(self, f"_{name}")(step, *inputs)

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """Adds a node with one output."""
        return self.add_many(1, operator, *inputs, **attributes)[0]

    def add_many(self, count: int, operator: str, *inputs: str, **attributes: Any) -> list[str]:
        """Adds a node with `count` outputs, unless the graph has the same node already."""
        key = repr((operator, inputs, attributes))
        if key not in self._values:
            name = f"{self.title}/{operator}_{len(self.nodes)}"
            self._values[key] = [f"{name}:{number}" for number in range(count)]
            self.nodes.append(
                helper.make_node(operator, inputs, self._values[key], name, **attributes)
            )
        return self._values[key]

    def constant(self, values: Any, dtype: Any) -> str:
        """Stores an array in the graph, once."""
        array = np.asarray(values, dtype)
        key = array.dtype.str, array.shape, array.tobytes()
        if key not in self.constants:
            name = f"{self.title}/constant_{len(self.constants)}"
            self.constants[key] = numpy_helper.from_array(array, name)
        return self.constants[key].name

    def sizes(self, sizes: Sequence[Size]) -> str:
        """Returns a vector of sizes. Those that are free follow from the shapes of the inputs."""
        if not any(map(jax.export.is_symbolic_dim, sizes)):
            return self.constant(sizes, np.int64)
        # The text of an expression is all that JAX makes public of it.
        parsed = (ast.parse(str(size).replace("^", "**"), mode="eval").body for size in sizes)
        return self.add("Concat", *map(self.evaluate, parsed), axis=0)

    def evaluate(self, size: ast.expr) -> str:
        """Computes one size, as a vector of length 1."""
        match size:
            case ast.Name(name):
                array, axis = self._free[name]
                return self.add("Shape", array, start=axis, end=axis + 1)
            case ast.UnaryOp(ast.USub(), operand):
                return self.add("Neg", self.evaluate(operand))
            case ast.BinOp(left, operator, right):
                name, operands = type(operator).__name__, [left, right]
            case ast.Call(ast.Name(name), operands):
                pass
            case _:
                return self.sizes([ast.literal_eval(size)])
        return self.add(_ON_SIZES.get(name, name), *map(self.evaluate, operands))

    def cast(self, array: str, dtype: Any) -> str:
        """Changes the type of an array."""
        return self.add("Cast", array, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def permute(self, array: str, axes: Sequence[int]) -> str:
        """Puts the axes of an array in this order."""
        order = list(map(int, axes))
        return array if order == sorted(order) else self.add("Transpose", array, perm=order)

    def resize(self, array: str, old: Sequence[Size], new: Sequence[Size]) -> str:
        """Reshapes an array."""
        return array if tuple(old) == tuple(new) else self.add("Reshape", array, self.sizes(new))

    def spread(
        self, array: str, old: Sequence[Size], new: Sequence[Size], kept: Sequence[int]
    ) -> str:
        """Broadcasts an array, whose axes become the axes `kept` of the new shape."""
        if added := [axis for axis in range(len(new)) if axis not in kept]:
            array = self.add("Unsqueeze", array, self.sizes(added))
        same = [size for size in old if size != 1] == [size for size in new if size != 1]
        return array if same else self.add("Expand", array, self.sizes(new))

    def _atan2(self, step: JaxprEqn, y: str, x: str) -> str:
        zero, tiny, half_turn = (self.constant(v, np.float32) for v in (0, 1e-30, math.pi))
        # The angle is found in the right half plane, and then mirrored.
        angle = self.add("Atan", self.add("Div", y, self.add("Max", self.add("Abs", x), tiny)))
        turn = self.add("Where", self.add("Less", y, zero), self.add("Neg", half_turn), half_turn)
        return self.add("Where", self.add("Less", x, zero), self.add("Sub", turn, angle), angle)

    def _broadcast_in_dim(self, step: JaxprEqn, array: str) -> str:
        kept = step.params["broadcast_dimensions"]
        return self.spread(array, _shapes(step)[0], step.params["shape"], kept)

    def _concatenate(self, step: JaxprEqn, *arrays: str) -> str:
        return self.add("Concat", *arrays, axis=step.params["dimension"])

    def _conv_general_dilated(self, step: JaxprEqn, grid: str, kernel: str) -> str:
        given = step.params
        if given["lhs_dilation"] != (1, 1) or given["batch_group_count"] != 1:
            raise _unknown(step)
        of_grid, of_kernel, of_result = given["dimension_numbers"]
        result = self.add(
            "Conv",
            self.permute(grid, of_grid),
            self.permute(kernel, of_kernel),
            pads=np.transpose(given["padding"]).ravel().tolist(),
            strides=given["window_strides"],
            dilations=given["rhs_dilation"],
            group=given["feature_group_count"],
        )
        return self.permute(result, np.argsort(of_result).tolist())

    def _convert_element_type(self, step: JaxprEqn, array: str) -> str:
        return self.cast(array, step.params["new_dtype"])

    def _dim_as_value(self, step: JaxprEqn) -> str:
        size = self.add("Squeeze", self.sizes([step.params["dim"]]))
        return self.cast(size, step.outvars[0].aval.dtype)  # type: ignore[attr-defined]

    def _dot_general(self, step: JaxprEqn, *factors: str) -> str:
        matrices, sides = [], []
        summed, batched = step.params["dimension_numbers"]
        for index, (factor, shape) in enumerate(zip(factors, _shapes(step), strict=True)):
            own = [n for n in range(len(shape)) if n not in (*summed[index], *batched[index])]
            rows, columns = (summed[index], own) if index else (own, summed[index])
            order = [*batched[index], *rows, *columns]
            sides.append([shape[axis] for axis in batched[index]])
            sides[-1] += [math.prod(shape[axis] for axis in axes) for axes in (rows, columns)]
            permuted = self.permute(factor, order)
            matrices.append(self.resize(permuted, [shape[axis] for axis in order], sides[-1]))
        product = self.add("MatMul", *matrices)
        return self.resize(product, [*sides[0][:-1], sides[1][-1]], _result_shape(step))

    def _gather(self, step: JaxprEqn, array: str, places: str) -> str:
        layout, lengths = step.params["dimension_numbers"], step.params["slice_sizes"]
        axes, places = layout.start_index_map, self.cast(places, np.int64)
        if len(_shapes(step)[1]) == 1:  # JAX takes a slice this way when some size is free.
            if any(lengths[n] != size for n, size in enumerate(_shapes(step)[0]) if n not in axes):
                raise _unknown(step)
            ends = self.add("Add", places, self.sizes([lengths[axis] for axis in axes]))
            part = self.add("Slice", array, places, ends, self.sizes(axes))
            return self.resize(part, lengths, _result_shape(step))
        rows_of_each = jax.lax.GatherDimensionNumbers((2,), (1,), (1,), (0,), (0,))
        if layout != rows_of_each or lengths[2] != _shapes(step)[0][2]:
            raise _unknown(step)
        return self.add("GatherND", array, places, batch_dims=1)

    def _integer_pow(self, step: JaxprEqn, array: str) -> str:
        if step.params["y"] < 1:
            raise _unknown(step)
        return functools.reduce(functools.partial(self.add, "Mul"), [array] * step.params["y"])

    def _iota(self, step: JaxprEqn) -> str:
        shape, axis = step.params["shape"], step.params["dimension"]
        end = self.add("Squeeze", self.sizes([shape[axis]]))
        steps = self.add("Range", self.constant(0, np.int64), end, self.constant(1, np.int64))
        return self.spread(self.cast(steps, step.params["dtype"]), [shape[axis]], shape, [axis])

    def _ne(self, step: JaxprEqn, *arrays: str) -> str:
        return self.add("Not", self.add("Equal", *arrays))

    def _pad(self, step: JaxprEqn, array: str, filling: str) -> str:
        before, after, between = zip(*step.params["padding_config"], strict=True)
        if any(between):
            raise _unknown(step)
        return self.add("Pad", array, self.sizes([*before, *after]), filling)

    def _reduce_window_max(self, step: JaxprEqn, grid: str) -> str:
        given = step.params
        window, others = given["window_dimensions"], ("base_dilation", "window_dilation")
        steps = {one for name in ("window_strides", *others) for one in given[name]}
        if len(window) != 4 or steps | {window[0], window[3]} != {1}:
            raise _unknown(step)
        pads = np.transpose(given["padding"][1:3]).ravel().tolist()
        planes = self.permute(grid, (0, 3, 1, 2))
        pooled = self.add("MaxPool", planes, kernel_shape=window[1:3], pads=pads)
        return self.permute(pooled, (0, 2, 3, 1))

    def _reshape(self, step: JaxprEqn, array: str) -> str:
        permuted = self.permute(array, step.params["dimensions"] or ())
        return self.add("Reshape", permuted, self.sizes(_result_shape(step)))

    def _select_n(self, step: JaxprEqn, choice: str, if_false: str, if_true: str) -> str:
        return self.add("Where", choice, if_true, if_false)

    def _slice(self, step: JaxprEqn, array: str) -> str:
        starts, ends = step.params["start_indices"], step.params["limit_indices"]
        strides = step.params["strides"] or [1] * len(starts)
        return self.add("Slice", array, *map(self.sizes, (starts, ends, range(len(ends)), strides)))

    def _split(self, step: JaxprEqn, array: str) -> list[str]:
        sizes, axis = step.params["sizes"], step.params["axis"]
        return self.add_many(len(sizes), "Split", array, self.sizes(sizes), axis=axis)

    def _square(self, step: JaxprEqn, array: str) -> str:
        return self.add("Mul", array, array)

    def _squeeze(self, step: JaxprEqn, array: str) -> str:
        return self.add("Squeeze", array, self.sizes(step.params["dimensions"]))

    def _stack(self, step: JaxprEqn, *arrays: str) -> str:
        axis = step.params["axis"]
        parts = (self.add("Unsqueeze", array, self.sizes([axis])) for array in arrays)
        return self.add("Concat", *parts, axis=axis)

    def _top_k(self, step: JaxprEqn, array: str) -> list[str]:
        count, axis = self.sizes([step.params["k"]]), step.params["axis"]
        values, places = self.add_many(2, "TopK", array, count, axis=axis)
        return [values, self.cast(places, np.int32)]

    def _transpose(self, step: JaxprEqn, array: str) -> str:
        return self.permute(array, step.params["permutation"])

    def _unstack(self, step: JaxprEqn, array: str) -> list[str]:
        axis, count = step.params["axis"], len(step.outvars)
        parts = self.add_many(count, "Split", array, axis=axis, num_outputs=count)
        return [self.add("Squeeze", part, self.sizes([axis])) for part in parts]


def _shapes(step: JaxprEqn) -> list[tuple[Size, ...]]:
    return [np.shape(value.aval) for value in step.invars]  # type: ignore[call-overload]


def _result_shape(step: JaxprEqn) -> tuple[Size, ...]:
    return step.outvars[0].aval.shape  # type: ignore[attr-defined]


def _unknown(step: JaxprEqn) -> NotImplementedError:
    return NotImplementedError(f"{__name__} cannot convert {step.primitive} with {step.params}.")
