"""Each function runs in NumPy, and as one ONNX graph at several sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

from fpvit.front_ends.v2 import grids, kernels
from fpvit.front_ends.v2.batched import FrontEndNetwork
from fpvit.front_ends.v2.operations import NumpyOperations
from fpvit.inference import export_graphs
from fpvit.inference.onnx_writer import write_graph

GRID = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, height, width, 4"), np.float32)


def padded_and_pooled(xp, ops, grid):
    extra = [(0, 2 * ((side + 1) // 2) - side) for side in grid.shape[1:3]]
    return grids.pool(xp.pad(grid, [(0, 0), *extra, (0, 0)], constant_values=np.float32(7)))


def best_rows(xp, ops, grid):
    flat = grid.reshape(grid.shape[0], -1, 1)
    return xp.take_along_axis(flat, ops.top(xp.floor(flat[..., 0]), 4)[..., None], axis=1)


def maxima(xp, ops, grid):
    def around(plane):
        return grids.maximum_around(plane, 2)

    return np.stack(list(map(around, grid[..., 0]))) if xp is np else jax.vmap(around)(grid[..., 0])


FUNCTIONS = {
    "angles": lambda xp, ops, g: xp.arctan2(
        *xp.unstack(xp.round(g[..., :2]) + 0.0 * g.max(), axis=-1)
    ),
    "arithmetic": lambda xp, ops, g: xp.where(
        (g > 0) | ~(g != -g), xp.sqrt(g**2), xp.square(g) / 2
    ),
    "positions": lambda xp, ops, g: sum(grids.centres(g, 4)) * g.shape[1] + g.min(),
    "slices": lambda xp, ops, g: xp.concatenate([g[:, 1:, :, 2], g[:, :1, :, 0]], axis=1),
    "products": lambda xp, ops, g: xp.einsum("bhwc,bhwd->bdc", g, g[..., :3]),
    "convolution": lambda xp, ops, g: ops.convolve(g, kernels.gradient()),
    "padding": padded_and_pooled,
    "maxima": maxima,
    "ranking": best_rows,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_graph_agrees_with_numpy_at_any_size(name):
    function, rng = FUNCTIONS[name], np.random.default_rng(0)
    graph = write_graph(lambda g: {"out": function(jnp, FrontEndNetwork({}), g)}, {"in": GRID}, "g")
    opsets = [onnx.helper.make_opsetid("", export_graphs.OPSET)]
    model = onnx.helper.make_model(graph, ir_version=10, opset_imports=opsets)
    onnx.checker.check_model(model, full_check=True)
    run = export_graphs.open_onnx(model.SerializeToString())
    for sizes in [(1, 1, 1), *rng.integers(1, 12, (5, 3))]:
        grid = rng.standard_normal((*sizes, 4), np.float32)
        wanted = function(np, NumpyOperations({}), grid)
        np.testing.assert_allclose(run({"in": grid})["out"], wanted, rtol=1e-5, atol=1e-4)


def test_an_unknown_primitive_is_named():
    with pytest.raises(NotImplementedError, match="cannot convert erf"):
        write_graph(lambda grid: {"out": jax.lax.erf(grid)}, {"in": GRID}, "g")
