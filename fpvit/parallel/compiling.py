"""What XLA is told beyond its defaults. Accelerators need none of it."""

from typing import Any

from jax.sharding import Mesh

from fpvit.parallel.mesh import on_accelerator

_ON_CPU = {
    "xla_cpu_prefer_vector_width": 512,  # Where there is AVX-512.
    # This pass drops barriers, and with them `remat` and the fences between blocks.
    "xla_disable_hlo_passes": "cse_barrier_expander",
}


def compiler_options(mesh: Mesh) -> dict[str, Any] | None:
    return None if on_accelerator(mesh) else _ON_CPU
