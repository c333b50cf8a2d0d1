"""Counts the bytes of compiled programs. test_dry_run.py runs the GPU compiler itself."""

import jax
import numpy as np
import pytest

from fpvit.base.gpu_compiler import bound_of, compile_untuned, kernels_of
from fpvit.base.hardware import KINDS

# Each kernel's bytes are worked out in the test below.
PROGRAM = """HloModule jit_f, is_scheduled=true

%inner (p: bf16[10,20]) -> f32[10] {
  %p = bf16[10,20]{1,0} parameter(0)
  ROOT %inside = f32[10]{0} reduce(%p), dimensions={1}
}

%small (a: f32[10]) -> pred[10] {
  %a = f32[10]{0} parameter(0)
  ROOT %signs = pred[10]{0} is-finite(%a)
}

%large (b: f32[10]) -> c64[10] {
  %b = f32[10]{0} parameter(0)
  ROOT %both = c64[10]{0} complex(%b, %b)
}

ENTRY %main.1 (x: bf16[200], i: s32[]) -> c64[10] {
  %x = bf16[200]{0} parameter(0), metadata={op_name="f(x)"}
  %i = s32[] parameter(1)
  %view = bf16[10,20]{1,0} bitcast(%x)
  %gemm = (bf16[10,10]{1,0}, s8[4194304]{0}) custom-call(%view, %view), custom_call_target="g"
  %sums = f32[10]{0} fusion(%view), kind=kInput, calls=%inner
  %start = f32[10]{0} all-reduce-start(%sums), replica_groups={}
  %done = f32[10]{0} all-reduce-done(%start)
  ROOT %one = c64[10]{0} conditional(%i, %done, %done), branch_computations={%small, %large}
}
"""


def test_each_kernel_counts_its_operands_and_results():
    moved = [kernel.bytes_moved for kernel in kernels_of(PROGRAM)]
    assert moved == [400 + 400 + 200, 400 + 40, 40 + 40, 40 + 40 + 80]


def test_the_count_is_xlas_own_and_a_loop_counts_each_turn():
    def moved(function):
        compiled = jax.jit(function).lower(np.ones((300, 300), np.float32)).compile()
        return sum(one.bytes_moved for one in kernels_of(compiled.as_text())), compiled

    once, compiled = moved(lambda matrix: jax.numpy.sin(matrix @ matrix))
    assert once == compiled.cost_analysis()["bytes accessed"]
    few, many = (
        moved(lambda matrix, n=n: jax.lax.fori_loop(0, n, lambda _, one: jax.lax.sin(one), matrix))
        for n in (10, 30)
    )
    assert many[0] - few[0] == pytest.approx(20 * 2 * 4 * 300**2, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "dtype", "tflops", "gb_per_s"),
    [
        ("t4", "float32", 8.1, 320),
        ("l4", "float32", 30.3, 300),
        ("l40s", "float32", 91.6, 864),
        ("a100", "float32", 19.5, 1555),
        ("h100", "float32", 67, 3350),
        ("h100", "bfloat16", 989, 3350),
    ],
)
def test_a_bound_follows_nvidias_data_sheets(name, dtype, tflops, gb_per_s):
    bound = bound_of(PROGRAM, 1e12 * tflops, KINDS[name], dtype)
    assert (bound.kernels, bound.bytes_moved) == (4, 1680)
    assert bound.arithmetic_s == pytest.approx(1, rel=0.01)
    assert bound.memory_s == pytest.approx(1680e-9 / gb_per_s)


def test_only_a_failure_that_cublas_shares_is_raised():
    class Lowered:
        def __init__(self, works_with):
            self.works_with = works_with

        def compile(self, options=None):
            if options != self.works_with:
                raise jax.errors.JaxRuntimeError("INTERNAL: no tile sizes")
            return "compiled"

    assert compile_untuned(Lowered(None)) == "compiled"
    assert compile_untuned(Lowered({"xla_gpu_enable_triton_gemm": False})) == "compiled"
    with pytest.raises(jax.errors.JaxRuntimeError):
        compile_untuned(Lowered("nothing"))
