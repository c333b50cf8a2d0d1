"""Estimates how much memory a traced program needs on an accelerator, without compiling it.

Only the accelerator's own compiler knows the true figure, and XLA's CPU back end is a poor guide,
because it widens bfloat16 to float32. So this module follows the program's operations in order, and
adds up the arrays that are alive. Like XLA, it takes a cheap operation to be fused into whatever
uses it: its result needs no memory, but its inputs stay alive instead.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jax.extend import core

# These operations run as library kernels, which read their operands from memory.
_KERNELS = {"dot_general", "conv_general_dilated", "sort", "top_k", "optimization_barrier"}
_KERNEL_PREFIXES = ("dot_product_attention", "scatter")
_LOOPS_AND_BRANCHES = {"scan", "while", "cond"}
# A value is fused if its inputs are no larger than itself. This allows for a bias or a mean too.
_FUSED_UP_TO = 1.1


@dataclass(eq=False)
class _Buffer:
    """A buffer is a block of memory, which is alive from its first use to its last."""

    size: int
    first_use: int
    last_use: int


@dataclass
class _Value:
    """A value is an array that lies in its own buffer, or is computed from `sources` on use."""

    size: int
    sources: frozenset[_Buffer]
    stored: bool


def working_bytes(program: core.Jaxpr) -> int:
    """Returns the most memory that a program needs at one time, besides its arguments."""
    timeline = _Timeline()
    # Arguments take no working memory, but their size decides what is fused.
    arguments = [
        _Value(_size(variable), frozenset([_Buffer(_size(variable), 0, 0)]), stored=True)
        for variable in program.invars
    ]
    timeline.follow(program, arguments)
    changes = [0] * (timeline.now + 2)
    for buffer in timeline.buffers:
        changes[buffer.first_use] += buffer.size
        changes[buffer.last_use + 1] -= buffer.size
    return max(itertools.accumulate(changes))


class _Timeline:
    """A timeline records the buffers that a program allocates, one operation after another."""

    def __init__(self) -> None:
        self.buffers: list[_Buffer] = []
        self.now = 0

    def follow(self, program: core.Jaxpr, arguments: Sequence[_Value]) -> list[_Value]:
        """Goes through the operations of `program`, and returns the values of its results."""
        values = dict(zip(program.invars, arguments, strict=True))

        def look_up(variable: Any) -> _Value:
            known = None if isinstance(variable, core.Literal) else values.get(variable)
            return known or _Value(_size(variable), frozenset(), stored=True)

        for operation in program.eqns:
            results = self._apply(operation, list(map(look_up, operation.invars)))
            values.update(zip(operation.outvars, results, strict=True))
        return list(map(look_up, program.outvars))

    def _apply(self, operation: core.JaxprEqn, operands: list[_Value]) -> list[_Value]:
        name, inner = operation.primitive.name, list(core.jaxprs_in_params(operation.params))
        is_call = len(inner) == 1 and len(inner[0].invars) == len(operands)
        if is_call and name not in _LOOPS_AND_BRANCHES:
            if operation.params.get("differentiated"):
                # The backward pass of `remat` starts from stored inputs.
                for operand in operands:
                    self._store(operand)
            return self.follow(inner[0], operands)
        is_kernel = bool(inner) or name in _KERNELS or name.startswith(_KERNEL_PREFIXES)
        if is_kernel and not _is_matrix_times_vector(operation):
            for operand in operands:
                self._store(operand)
        self.now += 1
        sources = frozenset().union(*(operand.sources for operand in operands))
        if inner:
            self._allocate(max(map(working_bytes, inner)), sources)
        results = [_Value(_size(variable), sources, stored=False) for variable in operation.outvars]
        for result in results:
            if is_kernel or sum(source.size for source in sources) > _FUSED_UP_TO * result.size:
                self._store(result)
        return results

    def _store(self, value: _Value) -> None:
        if not value.stored:
            value.sources = frozenset([self._allocate(value.size, value.sources)])
            value.stored = True

    def _allocate(self, size: int, made_from: frozenset[_Buffer]) -> _Buffer:
        for source in made_from:
            source.last_use = self.now
        self.buffers.append(_Buffer(size, self.now, self.now))
        return self.buffers[-1]


def _is_matrix_times_vector(operation: core.JaxprEqn) -> bool:
    """Tells whether an operation multiplies a matrix by a vector.

    XLA turns such a product into a sum, into which the making of the matrix is fused.
    """
    if operation.primitive.name != "dot_general":
        return False
    variables: Any = operation.invars
    return any(
        math.prod(n for axis, n in enumerate(operand.aval.shape) if axis not in (*summed, *batch))
        == 1
        for operand, summed, batch in zip(
            variables, *operation.params["dimension_numbers"], strict=True
        )
    )


def _size(variable: Any) -> int:
    shape = getattr(variable.aval, "shape", None)
    return 0 if shape is None else math.prod(shape) * variable.aval.dtype.itemsize
