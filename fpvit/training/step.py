"""The state of training, and the one jitted, sharded step that advances it."""

import math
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
from fpvit.models.heads import LossConfig, make_head
from fpvit.models.network import Network
from fpvit.models.runtime import choose_runtime
from fpvit.parallel.mesh import by_rows, replicated, round_up
from fpvit.training.optimizer import make_optimizer, make_schedule


class State(NamedTuple):
    step: Array  # How many are done.
    params: dict[str, Any]  # Nested dicts of arrays, under "network" and "head".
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
        self.parts = self.augmentation.needs(modules["network"].reads)  # That a batch must hold.
        self._create = jax.jit(self._new_state, out_shardings=replicated(mesh))
        self.step = jax.jit(
            self._step,
            in_shardings=(replicated(mesh), by_rows(mesh)),
            out_shardings=replicated(mesh),
            donate_argnums=0,
        )

    def new_state(self, start_from: Network | None = None) -> State:
        """The classifier is always new: it belongs to the fingers of one data set."""
        return self._create(None if start_from is None else _weights(start_from))

    def abstract_state(self) -> State:
        """Shapes and shardings, for a checkpoint to be restored into."""
        return self._create.eval_shape(None)

    def network(self, state: State) -> Network:
        return nnx.merge(self._graphs["network"], state.params["network"])

    def _modules(self) -> dict[str, Any]:
        rngs = nnx.Rngs(self._seed)
        return {
            "network": build(self.architecture, self.canvas, self.runtime, rngs),
            "head": make_head(self.architecture.width, self._fingers, self.loss, rngs),
        }

    def _new_state(self, network: dict[str, Any] | None) -> State:
        params = {name: _weights(module) for name, module in self._modules().items()}
        if network is not None:
            params["network"] = network
        return State(jnp.int32(0), params, self._optimizer.init(params))

    def _step(self, state: State, batch: Arrays) -> tuple[State, dict[str, Array]]:
        key = jax.random.fold_in(jax.random.key(self._seed + 1), state.step)
        canvases = augment(key, batch, self.augmentation, self.canvas)

        def objective(params: dict[str, Any]) -> tuple[Array, Array]:
            network = nnx.merge(self._graphs["network"], params["network"])
            head = nnx.merge(self._graphs["head"], params["head"])
            return head(network(canvases), batch["finger"])

        (loss, accuracy), gradients = jax.value_and_grad(objective, has_aux=True)(state.params)
        updates, optimizer = self._optimizer.update(gradients, state.optimizer, state.params)
        metrics = {
            "loss": loss,
            "accuracy": accuracy,
            "gradient_norm": optax.tree.norm(gradients),
            "learning_rate": jnp.asarray(self._schedule(state.step)),
        }
        return State(state.step + 1, optax.apply_updates(state.params, updates), optimizer), metrics


def _weights(module: nnx.Module) -> dict[str, Any]:
    return nnx.to_pure_dict(nnx.state(module))
