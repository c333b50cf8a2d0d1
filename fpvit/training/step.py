"""The state of training, and the one jitted, sharded step that advances it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array
from ml_collections import ConfigDict

from fpvit.canvas.settings import CanvasSettings
from fpvit.data.augmentation import Augmentation, augment
from fpvit.data.batches import Batch
from fpvit.errors import InputError
from fpvit.models.heads import Classifier, LossConfig
from fpvit.models.runtime import choose_runtime
from fpvit.models.vit import ViT, ViTConfig
from fpvit.parallel.mesh import by_rows, replicated, round_up
from fpvit.training.optimizer import make_optimizer, make_schedule


class State(NamedTuple):
    step: Array  # How many are done.
    params: dict[str, Any]  # Nested dicts of arrays, under "network" and "classifier".
    optimizer: optax.OptState


class Trainer:
    """The batch is split across the mesh and the state is replicated; XLA sums the gradients."""

    def __init__(
        self, config: ConfigDict, canvas: CanvasSettings, fingers: int, total_steps: int, mesh: Mesh
    ) -> None:
        if config.batch_size % mesh.size:
            raise InputError(
                f"batch_size={config.batch_size} does not divide among {mesh.size} devices. "
                f"Try --config.batch_size={round_up(config.batch_size, mesh.size)}"
            )
        self.mesh, self.canvas, self.total_steps = mesh, canvas, total_steps
        self.architecture = ViTConfig(**config.model)
        head_width = self.architecture.width // self.architecture.heads
        self.runtime = choose_runtime(
            mesh.devices.flat[0], config.precision, config.attention, head_width
        )
        self.augmentation = Augmentation(**config.augmentation)
        self._seed, self._fingers, self._loss = config.seed, fingers, LossConfig(**config.loss)
        self._schedule = make_schedule(config.optimizer, total_steps)
        self._optimizer = make_optimizer(config.optimizer, self._schedule)
        self._graphs = {name: nnx.graphdef(m) for name, m in nnx.eval_shape(self._modules).items()}
        self._create = jax.jit(self._new_state, out_shardings=replicated(mesh))
        self.step = jax.jit(
            self._step,
            in_shardings=(replicated(mesh), by_rows(mesh)),
            out_shardings=replicated(mesh),
            donate_argnums=0,
        )

    def new_state(self, start_from: ViT | None = None) -> State:
        """The classifier is always new: it belongs to the fingers of one data set."""
        return self._create(None if start_from is None else _weights(start_from))

    def abstract_state(self) -> State:
        """Shapes and shardings, for a checkpoint to be restored into."""
        return self._create.eval_shape(None)

    def network(self, state: State) -> ViT:
        return nnx.merge(self._graphs["network"], state.params["network"])

    def _modules(self) -> dict[str, nnx.Module]:
        rngs = nnx.Rngs(self._seed)
        return {
            "network": ViT(self.architecture, self.canvas, self.runtime, rngs),
            "classifier": Classifier(self.architecture.width, self._fingers, self._loss, rngs),
        }

    def _new_state(self, network: dict[str, Any] | None) -> State:
        params = {name: _weights(module) for name, module in self._modules().items()}
        if network is not None:
            params["network"] = network
        return State(jnp.int32(0), params, self._optimizer.init(params))

    def _step(self, state: State, batch: Batch) -> tuple[State, dict[str, Array]]:
        key = jax.random.fold_in(jax.random.key(self._seed + 1), state.step)
        images, maps = augment(key, batch, self.augmentation, self.canvas)
        fingers = batch["finger"]

        def objective(params: dict[str, Any]) -> tuple[Array, Array]:
            network = nnx.merge(self._graphs["network"], params["network"])
            classifier = nnx.merge(self._graphs["classifier"], params["classifier"])
            logits, plain = classifier(network(images, maps), fingers)
            loss = optax.softmax_cross_entropy_with_integer_labels(logits, fingers).mean()
            return loss, (plain.argmax(-1) == fingers).mean()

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
