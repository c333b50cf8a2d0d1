"""The state of training, and the one jitted, sharded step that advances it."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx, traverse_util
from jax.sharding import Mesh
from jaxtyping import Array
from ml_collections import ConfigDict

from fpvit.canvas.arrays import Arrays
from fpvit.canvas.settings import CanvasSettings
from fpvit.data.augmentation import Augmentation, augment
from fpvit.errors import InputError
from fpvit.hardware import DeviceKind
from fpvit.models.architectures import build, from_training_config
from fpvit.models.bundle import dotted
from fpvit.models.heads import LossConfig, Metrics, make_head
from fpvit.models.network import Network, count_parameters
from fpvit.models.runtime import choose_runtime
from fpvit.parallel.compiling import compiler_options
from fpvit.parallel.mesh import (
    by_rows,
    by_weights,
    fetch,
    make_mesh,
    replicated,
)
from fpvit.training.config import load_config, require_divisible
from fpvit.training.optimizer import make_optimizer, make_schedule

Weights = dict[str, Any]


class State(NamedTuple):
    step: Array  # How many are done.
    # Nested dicts of arrays, under "network" and "head". Running statistics are among them: their
    # gradient is zero, and each step puts in their place what its forward pass made of them.
    params: dict[str, Any]
    optimizer: optax.OptState


class Trainer:
    """The batch is split across all devices, and the state across each group of `mesh.fsdp`."""

    def __init__(
        self,
        config: ConfigDict,
        canvas: CanvasSettings,
        fingers: int,
        total_steps: int,
        mesh: Mesh,
        device: DeviceKind | None = None,
    ) -> None:
        """With `device`, the step is built for that kind of device instead of the mesh's own."""
        self.config, self.fingers, self._device = config, fingers, device
        self.loss, self.augmentation = (
            LossConfig(**config.loss),
            Augmentation(**config.augmentation),
        )
        require_divisible(config, mesh.size)
        mesh = make_mesh(list(mesh.devices.flat), config.mesh.fsdp)
        self._together = 2 if self.loss.in_pairs else 1  # Rows that a part must not separate.
        if self.augmentation.reshape_fingers and not self.loss.in_pairs:
            raise InputError(
                "augmentation.reshape_fingers makes fingers that a classifier has no class for. "
                "Set it to 0, or use --config.loss.kind=pairs"
            )
        self.mesh, self.canvas, self.total_steps = mesh, canvas, total_steps
        self.architecture = from_training_config(config.model)
        self.head_width: Any = getattr(self.architecture, "head_width", None)
        self.runtime = choose_runtime(
            device or mesh.devices.flat[0],
            config.precision,
            config.attention,
            self.head_width,
            config.remat,
            config.resampling,
            mesh,
        )
        self._schedule = make_schedule(config.optimizer, total_steps)
        self._optimizer = make_optimizer(config.optimizer, self._schedule)
        modules = nnx.eval_shape(self._modules)
        self._graphs = {name: nnx.graphdef(module) for name, module in modules.items()}
        network = modules["network"]
        self.parameters = count_parameters(network)
        # What a batch must hold.
        self.parts = self.augmentation.needs(network.reads + network.learns_from)
        running = nnx.to_flat_state(nnx.state(modules, nnx.BatchStat))
        self._running = {dotted(path) for path, _ in running}
        layout = replicated(mesh)
        if config.mesh.fsdp != 1:
            layout = self._layout(jax.eval_shape(self._new_state, {}))
        self._create = jax.jit(self._new_state, out_shardings=layout)
        self.step = jax.jit(
            self._step,
            in_shardings=(layout, by_rows(mesh)),
            out_shardings=(layout, replicated(mesh)),
            donate_argnums=0,
            compiler_options=compiler_options(mesh),
        )

    def changed(self, overrides: Mapping[str, Any], mesh: Mesh | None = None) -> "Trainer":
        """Builds the same trainer with other values for some config keys."""
        sizes = self.canvas, self.fingers, self.total_steps
        return Trainer(load_config(self.config, overrides), *sizes, mesh or self.mesh, self._device)

    def new_state(self, start_from: Mapping[str, Any] | None = None) -> State:
        """`start_from` is some or all of the network's weights, by dotted name.

        The classifier is always new: it belongs to the fingers of one data set.
        """
        return self._create(dict(start_from or {}))

    def abstract_state(self) -> State:
        """Shapes and shardings, for a checkpoint to be restored into."""
        return self._create.eval_shape({})

    def network(self, state: State) -> Network:
        """Returns the network for one host to run alone, with all its weights in host memory."""
        return nnx.merge(self._graph_for_one_host, fetch(state.params["network"]))

    @functools.cached_property
    def _graph_for_one_host(self) -> nnx.GraphDef[Network]:
        # The cuDNN kernel is bound to the mesh of all hosts.
        plain = self if self.runtime.mesh is None else self.changed({"attention": "xla"})
        return plain._graphs["network"]

    def _modules(self) -> dict[str, Any]:
        rngs = nnx.Rngs(self.config.seed)
        network = build(self.architecture, self.canvas, self.runtime, rngs)
        return {"network": network, "head": make_head(network, self.fingers, self.loss, rngs)}

    def _new_state(self, network: dict[str, Any]) -> State:
        params = {name: _weights(module) for name, module in self._modules().items()}
        params["network"] = _replaced(params["network"], network)
        return State(jnp.int32(0), params, self._optimizer.init(params))

    def _step(self, state: State, batch: Arrays) -> tuple[State, Metrics]:
        # By default, TPUs multiply float32 matrices in bfloat16, and recent GPUs in TF32.
        exact = self.runtime.dtype == "float32"
        with jax.default_matmul_precision("highest" if exact else "default"):
            return self._advance(state, batch)

    def _advance(self, state: State, batch: Arrays) -> tuple[State, Metrics]:
        key = jax.random.fold_in(jax.random.key(self.config.seed + 1), state.step)
        canvases = augment(key, batch, self.augmentation, self.canvas, self.runtime.resampling)
        learn = self._gradients if self.config.accumulation_steps == 1 else self._accumulated
        gradients, metrics, statistics = learn(state.params, canvases)
        updates, optimizer = self._optimizer.update(gradients, state.optimizer, state.params)
        params = _replaced(optax.apply_updates(state.params, updates), statistics)
        metrics |= {
            "gradient_norm": optax.tree.norm(gradients),
            "learning_rate": jnp.asarray(self._schedule(state.step)),
        }
        return State(state.step + 1, params, optimizer), metrics

    def _gradients(self, params: Weights, canvases: Arrays) -> tuple[Weights, Metrics, Weights]:
        """And the running statistics after this pass, by dotted name."""

        def objective(params: Weights) -> tuple[Array, tuple[Metrics, Weights]]:
            modules = {name: nnx.merge(self._graphs[name], params[name]) for name in params}
            modules["network"].train()
            metrics = modules["head"].judge(modules["network"], canvases)
            running = nnx.to_flat_state(nnx.state(modules, nnx.BatchStat))
            statistics = {dotted(path): value[...] for path, value in running}
            return metrics["loss"], (metrics, statistics)

        # Weights travel to the rows. Left to itself, XLA would send activations to the weights.
        whole = jax.lax.with_sharding_constraint(params, replicated(self.mesh))
        gradients, (metrics, statistics) = jax.grad(objective, has_aux=True)(whole)
        return self._spread(gradients), metrics, statistics

    def _accumulated(self, params: Weights, canvases: Arrays) -> tuple[Weights, Metrics, Weights]:
        count = self.config.accumulation_steps

        def deal(rows: Array) -> Array:
            """In turn, so that no row leaves its device, however many of those there are."""
            parts = rows.reshape(-1, count, self._together, *rows.shape[1:]).swapaxes(0, 1)
            split = jax.NamedSharding(self.mesh, jax.P(None, self.mesh.axis_names))
            parts = parts.reshape(count, -1, *rows.shape[1:])
            return jax.lax.with_sharding_constraint(parts, split)

        def add(sums: tuple[Weights, Weights], part: Arrays) -> tuple[Any, Metrics]:
            total, statistics = sums
            gradients, metrics, statistics = self._gradients(_replaced(params, statistics), part)
            return (optax.tree.add_scale(total, 1 / count, gradients), statistics), metrics

        running = {name: leaf for name, leaf in _by_name(params).items() if name in self._running}
        start = self._spread(optax.tree.zeros_like(params)), running
        (gradients, statistics), metrics = jax.lax.scan(add, start, jax.tree.map(deal, canvases))
        return gradients, jax.tree.map(jnp.mean, metrics), statistics

    def _layout(self, tree: Any) -> Any:
        return jax.tree.map(lambda leaf: by_weights(self.mesh, leaf.shape), tree)

    def _spread(self, weights: Weights) -> Weights:
        return jax.lax.with_sharding_constraint(weights, self._layout(weights))


def _by_name(weights: Weights) -> Weights:
    return {dotted(path): leaf for path, leaf in traverse_util.flatten_dict(weights).items()}


def _replaced(weights: Weights, by_name: Mapping[str, Any]) -> Weights:
    return jax.tree.map_with_path(
        lambda path, old: by_name.get(dotted(tuple(part.key for part in path)), old), weights
    )


def _weights(module: nnx.Module) -> dict[str, Any]:
    return nnx.to_pure_dict(nnx.state(module))
