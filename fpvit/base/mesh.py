"""Builds meshes of devices, and says how rows and weights are laid out on them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from fpvit.base import hosts
from fpvit.base.workers import require_no_fork

ROWS, FSDP = "rows", "fsdp"

# These are the options of the XLA compiler on CPUs. Accelerators need none.
_ON_CPU = {
    "xla_cpu_prefer_vector_width": 512,  # This takes effect where the processor has AVX-512.
    # This pass drops barriers, and with them `remat` and the fences between blocks.
    "xla_disable_hlo_passes": "cse_barrier_expander",
}


def make_mesh(devices: Sequence[jax.Device] | None = None, fsdp: int = 1) -> Mesh:
    """Builds a mesh over the given devices, or by default over those of all hosts.

    Groups of `fsdp` devices share one copy of the weights, and 0 puts all devices in one group.
    """
    require_no_fork()
    devices = list(devices or hosts.devices())
    fsdp = fsdp or len(devices)
    shape = (len(devices),) if fsdp == 1 else (len(devices) // fsdp, fsdp)
    if devices[0].platform == "tpu" and len(set(map(_slice_of, devices))) == 1:
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    else:  # A group stays within a host or a slice, where the links are fast.
        grid = np.reshape(sorted(devices, key=lambda d: (_slice_of(d), d.process_index)), shape)
    # Explicit axes refuse products whose operands are both sharded.
    return Mesh(grid, (ROWS, FSDP)[: len(shape)], axis_types=(AxisType.Auto,) * len(shape))


def _slice_of(device: jax.Device) -> int:
    return getattr(device, "slice_index", 0)


def local_mesh() -> Mesh:
    """Builds a mesh over this process's own devices, for work that involves no other host."""
    return make_mesh(jax.local_devices())


def by_rows(mesh: Mesh) -> NamedSharding:
    """Returns the sharding that splits an array's first axis over all devices."""
    require_no_fork()
    return NamedSharding(mesh, PartitionSpec(mesh.axis_names))


def replicated(mesh: Mesh) -> NamedSharding:
    """Returns the sharding that gives every device a whole copy of an array."""
    require_no_fork()
    return NamedSharding(mesh, PartitionSpec())


def by_weights(mesh: Mesh, shape: tuple[int, ...]) -> NamedSharding:
    """Returns the sharding of a weight array, which splits its longest axis that divides evenly.

    Vectors are too small to be worth splitting, so they are replicated.
    """
    fitting = [axis for axis, size in enumerate(shape) if size % mesh.shape.get(FSDP, 1) == 0]
    if FSDP not in mesh.shape or len(shape) < 2 or not fitting:
        return replicated(mesh)
    return NamedSharding(mesh, PartitionSpec(*[None] * max(fitting, key=shape.__getitem__), FSDP))


def put(arrays: Any, sharding: NamedSharding) -> Any:
    """Places arrays that every host has in full on the devices.

    `jax.device_put` alone would compare the arrays across the hosts.
    """
    if sharding.is_fully_addressable:
        return jax.device_put(arrays, sharding)
    return jax.tree.map(
        lambda array: jax.make_array_from_callback(array.shape, sharding, array.__getitem__), arrays
    )


def fetch(arrays: Any) -> Any:
    """Brings arrays whole into the memory of every host that has a part in them."""
    leaves, tree = jax.tree.flatten(arrays)
    if leaves and not leaves[0].is_fully_addressable:
        leaves = _gather(leaves[0].sharding.mesh)(leaves)
    return jax.tree.unflatten(tree, jax.device_get(leaves))


@functools.cache
def _gather(mesh: Mesh) -> Any:
    return jax.jit(lambda arrays: arrays, out_shardings=replicated(mesh))


def max_over_hosts(values: Sequence[float], mesh: Mesh) -> Any:
    """Returns the maximum of each value over all hosts.

    The computation queues behind the devices' other work, and this call does not wait for it.
    """
    if not mesh.is_multi_process:
        return np.array(values)
    rows = np.broadcast_to(np.array(values, np.float32), (mesh.size, len(values)))
    return _column_maxima(put(rows, by_rows(mesh)))


@jax.jit
def _column_maxima(rows: jax.Array) -> jax.Array:
    return rows.max(0)


def own_rows(mesh: Mesh, rows: int) -> np.ndarray:
    """Returns the ascending numbers of the rows that `by_rows` puts on this host's devices."""
    parts = by_rows(mesh).addressable_devices_indices_map((rows,)).values()
    return np.sort(np.concatenate([np.arange(rows)[part] for part in parts]))


def platform_of(mesh: Any) -> str:
    """Returns "cpu", "gpu" or "tpu". Every choice between kernels for scoring depends on it."""
    return mesh.devices.flat[0].platform


def on_accelerator(mesh: Mesh) -> bool:
    """Tells whether the mesh is made of GPUs or TPUs."""
    return platform_of(mesh) != "cpu"


def round_up(count: int, multiple: int) -> int:
    """Rounds a count up to the next multiple of `multiple`."""
    return -(-count // multiple) * multiple


def rows_at_once(mesh: Mesh, on_cpu: int, on_each_accelerator: int) -> int:
    """Returns the number of rows in one block of work, as a multiple of the number of devices.

    It grows with the number of accelerators, but not with CPU devices, which share their cores.
    """
    return mesh.size * on_each_accelerator if on_accelerator(mesh) else round_up(on_cpu, mesh.size)


@functools.cache
def register_pytree(dataclass: type) -> None:
    """Makes a dataclass of arrays a pytree, for a type that is defined without importing JAX.

    Each module that hands the type to JAX calls this.
    """
    jax.tree_util.register_dataclass(dataclass)


def pad_rows(array: np.ndarray, rows: int, fill: float = 0) -> np.ndarray:
    """Pads an array to `rows` rows, so that a job's last block needs no program of its own."""
    if len(array) == rows:
        return array
    padding = np.full((rows - len(array), *array.shape[1:]), fill, array.dtype)
    return np.concatenate([array, padding])


def compiler_options(mesh: Mesh) -> dict[str, Any] | None:
    """Returns the `compiler_options` to give `jax.jit` for these devices."""
    return None if on_accelerator(mesh) else _ON_CPU
