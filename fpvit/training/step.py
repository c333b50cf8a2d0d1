"""The state of training, and the one jitted, sharded step that advances it."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array
from ml_collections import ConfigDict

from fpvit.canvas.arrays import Arrays
from fpvit.canvas.settings import CanvasSettings
from fpvit.data.augmentation import Augmentation, augment
from fpvit.errors import InputError
from fpvit.models.architectures import build, from_training_config
from fpvit.models.bundle import dotted
from fpvit.models.heads import LossConfig, Metrics, make_head
from fpvit.models.network import Network, count_parameters
from fpvit.models.runtime import choose_runtime
from fpvit.parallel.mesh import by_rows, replicated, round_up
from fpvit.training.optimizer import make_optimizer, make_schedule


class State(NamedTuple):
    step: Array  # How many are done.
    # Nested dicts of arrays, under "network" and "head". Running statistics are among them: their
    # gradient is zero, and each step puts in their place what its forward pass made of them.
    params: dict[str, Any]
    optimizer: optax.OptState


class Trainer:
    """The batch is split across the mesh and the state is replicated; XLA sums the gradients."""

    def __init__(
        self, config: ConfigDict, canvas: CanvasSettings, fingers: int, total_steps: int, mesh: Mesh
    ) -> None:
        self.loss, self.augmentation = (
            LossConfig(**config.loss),
            Augmentation(**config.augmentation),
        )
        if config.batch_size % (multiple := math.lcm(mesh.size, 2 if self.loss.in_pairs else 1)):
            raise InputError(
                f"batch_size={config.batch_size} does not divide among {mesh.size} devices"
                f"{' and into pairs' * self.loss.in_pairs}. "
                f"Try --config.batch_size={round_up(config.batch_size, multiple)}"
            )
        if self.augmentation.reshape_fingers and not self.loss.in_pairs:
            raise InputError(
                "augmentation.reshape_fingers makes fingers that a classifier has no class for. "
                "Set it to 0, or use --config.loss.kind=pairs"
            )
        self.mesh, self.canvas, self.total_steps = mesh, canvas, total_steps
        self.architecture = from_training_config(config.model)
        head_width = config.model.width // max(1, config.model.heads)
        self.runtime = choose_runtime(
            mesh.devices.flat[0], config.precision, config.attention, head_width
        )
        self._seed, self._fingers = config.seed, fingers
        self._schedule = make_schedule(config.optimizer, total_steps)
        self._optimizer = make_optimizer(config.optimizer, self._schedule)
        modules = nnx.eval_shape(self._modules)
        self._graphs = {name: nnx.graphdef(module) for name, module in modules.items()}
        network = modules["network"]
        self.parameters = count_parameters(network)
        # What a batch must hold.
        self.parts = self.augmentation.needs(network.reads + network.learns_from)
        self._create = jax.jit(self._new_state, out_shardings=replicated(mesh))
        self.step = jax.jit(
            self._step,
            in_shardings=(replicated(mesh), by_rows(mesh)),
            out_shardings=replicated(mesh),
            donate_argnums=0,
        )

    def new_state(self, start_from: Mapping[str, Any] | None = None) -> State:
        """`start_from` is some or all of the network's weights, by dotted name.

        The classifier is always new: it belongs to the fingers of one data set.
        """
        return self._create(dict(start_from or {}))

    def abstract_state(self) -> State:
        """Shapes and shardings, for a checkpoint to be restored into."""
        return self._create.eval_shape({})

    def network(self, state: State) -> Network:
        return nnx.merge(self._graphs["network"], state.params["network"])

    def _modules(self) -> dict[str, Any]:
        rngs = nnx.Rngs(self._seed)
        network = build(self.architecture, self.canvas, self.runtime, rngs)
        return {"network": network, "head": make_head(network, self._fingers, self.loss, rngs)}

    def _new_state(self, network: dict[str, Any]) -> State:
        params = {name: _weights(module) for name, module in self._modules().items()}
        params["network"] = _replaced(params["network"], network)
        return State(jnp.int32(0), params, self._optimizer.init(params))

    def _step(self, state: State, batch: Arrays) -> tuple[State, dict[str, Array]]:
        key = jax.random.fold_in(jax.random.key(self._seed + 1), state.step)
        canvases = augment(key, batch, self.augmentation, self.canvas)

        def objective(params: dict[str, Any]) -> tuple[Array, tuple[Metrics, dict[str, Any]]]:
            modules = {name: nnx.merge(self._graphs[name], params[name]) for name in params}
            modules["network"].train()
            metrics = modules["head"].judge(modules["network"], canvases)
            running = nnx.to_flat_state(nnx.state(modules, nnx.BatchStat))
            statistics = {dotted(path): value[...] for path, value in running}
            return metrics["loss"], (metrics, statistics)

        gradients, (metrics, statistics) = jax.grad(objective, has_aux=True)(state.params)
        updates, optimizer = self._optimizer.update(gradients, state.optimizer, state.params)
        params = _replaced(optax.apply_updates(state.params, updates), statistics)
        metrics |= {
            "gradient_norm": optax.tree.norm(gradients),
            "learning_rate": jnp.asarray(self._schedule(state.step)),
        }
        return State(state.step + 1, params, optimizer), metrics


def _replaced(weights: dict[str, Any], by_name: Mapping[str, Any]) -> dict[str, Any]:
    return jax.tree.map_with_path(
        lambda path, old: by_name.get(dotted(tuple(part.key for part in path)), old), weights
    )


def _weights(module: nnx.Module) -> dict[str, Any]:
    return nnx.to_pure_dict(nnx.state(module))
