"""Tells whether this machine has a GPU or a TPU, without importing JAX on one that cannot."""

import importlib.util
import os

from fpvit.parallel.gpus import allocate_on_demand


def has_accelerator() -> bool:
    """Tells whether JAX's default device is a GPU or TPU."""
    return accelerator_count() > 0


def accelerator_count() -> int:
    """Returns the number of GPUs or TPUs that this process has."""
    if os.environ.get("JAX_PLATFORMS") == "cpu" or not _has_driver():
        return 0
    from fpvit.parallel.mesh import local_mesh, on_accelerator

    allocate_on_demand()
    mesh = local_mesh()
    return mesh.size if on_accelerator(mesh) else 0


def _has_driver() -> bool:
    # JAX reaches GPUs through packages in `jax_plugins`, and TPUs through `libtpu`.
    find = importlib.util.find_spec
    return bool((find("jax_plugins") or find("libtpu")) and find("jax"))
