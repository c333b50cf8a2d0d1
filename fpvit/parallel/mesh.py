"""One mesh over all devices, with rows split across it and everything else replicated."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

ROWS = "rows"


def make_mesh(devices: Sequence[jax.Device] | None = None) -> Mesh:
    devices = devices or jax.devices()
    # Explicit axes, the default, refuse products whose operands are both sharded.
    return jax.make_mesh((len(devices),), (ROWS,), (AxisType.Auto,), devices=devices)


def local_mesh() -> Mesh:
    """For work that this process does alone, whatever other hosts there are."""
    return make_mesh(jax.local_devices())


def by_rows(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(ROWS))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def on_accelerator(mesh: Mesh) -> bool:
    return mesh.devices.flat[0].platform != "cpu"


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
