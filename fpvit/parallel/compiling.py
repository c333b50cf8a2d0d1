"""Holds the XLA compiler options that fpvit sets on CPUs. Accelerators need none."""

from typing import Any

from jax.sharding import Mesh

from fpvit.parallel.mesh import on_accelerator

_ON_CPU = {
    "xla_cpu_prefer_vector_width": 512,  # This takes effect where the processor has AVX-512.
    # This pass drops barriers, and with them `remat` and the fences between blocks.
    "xla_disable_hlo_passes": "cse_barrier_expander",
}


def compiler_options(mesh: Mesh) -> dict[str, Any] | None:
    """Returns the `compiler_options` to give `jax.jit` for these devices."""
    return None if on_accelerator(mesh) else _ON_CPU
