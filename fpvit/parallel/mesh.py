"""Meshes of devices, and how rows and weights are laid out on them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from fpvit.parallel import hosts

ROWS, FSDP = "rows", "fsdp"


def make_mesh(devices: Sequence[jax.Device] | None = None, fsdp: int = 1) -> Mesh:
    """Over the devices of all hosts. Groups of `fsdp` devices share one copy of the weights."""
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
    """For work that this process does alone, whatever other hosts there are."""
    return make_mesh(jax.local_devices())


def by_rows(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(mesh.axis_names))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def by_weights(mesh: Mesh, shape: tuple[int, ...]) -> NamedSharding:
    """Splits a matrix or kernel along its longest axis that divides. Vectors are too small."""
    fitting = [axis for axis, size in enumerate(shape) if size % mesh.shape.get(FSDP, 1) == 0]
    if FSDP not in mesh.shape or len(shape) < 2 or not fitting:
        return replicated(mesh)
    return NamedSharding(mesh, PartitionSpec(*[None] * max(fitting, key=shape.__getitem__), FSDP))


def put(arrays: Any, sharding: NamedSharding) -> Any:
    """For arrays that every host has in full. `device_put` would compare them across the hosts."""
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
    """Of each value, over the hosts. It queues behind the devices' work, and does not wait."""
    if not mesh.is_multi_process:
        return np.array(values)
    rows = np.broadcast_to(np.array(values, np.float32), (mesh.size, len(values)))
    return _column_maxima(put(rows, by_rows(mesh)))


@jax.jit
def _column_maxima(rows: jax.Array) -> jax.Array:
    return rows.max(0)


def own_rows(mesh: Mesh, rows: int) -> np.ndarray:
    """Those of `by_rows` that lie on this host's devices, in order."""
    parts = by_rows(mesh).addressable_devices_indices_map((rows,)).values()
    return np.sort(np.concatenate([np.arange(rows)[part] for part in parts]))


def platform_of(mesh: Any) -> str:
    """Returns "cpu", "gpu" or "tpu". Every choice between kernels for scoring depends on it."""
    return mesh.devices.flat[0].platform


def on_accelerator(mesh: Mesh) -> bool:
    return platform_of(mesh) != "cpu"


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def rows_at_once(mesh: Mesh, on_cpu: int, on_each_accelerator: int) -> int:
    """CPU devices share their cores, so more of them want no more work."""
    return mesh.size * on_each_accelerator if on_accelerator(mesh) else round_up(on_cpu, mesh.size)


def pad_rows(array: np.ndarray, rows: int, fill: float = 0) -> np.ndarray:
    """Gives the last block of a job the shape of the others, so that nothing recompiles."""
    if len(array) == rows:
        return array
    padding = np.full((rows - len(array), *array.shape[1:]), fill, array.dtype)
    return np.concatenate([array, padding])
