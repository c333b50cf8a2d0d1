"""Defines the state of training, and the one sharded step that advances it."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array
from ml_collections import ConfigDict

from fpvit.base.errors import InputError
from fpvit.base.hardware import DeviceKind
from fpvit.base.mesh import by_rows, by_weights, compiler_options, fetch, make_mesh, replicated
from fpvit.data.augmentation import AugmentationConfig, augment
from fpvit.data.records import RecordForm
from fpvit.networks.losses import Metrics, loss_config
from fpvit.networks.network import (
    AbstractModule,
    Network,
    Tree,
    by_name,
    choose_runtime,
    count_parameters,
    names_of,
    replaced,
    stored_tree,
)
from fpvit.networks.table import build, from_training_config
from fpvit.prints.canvas import Canvas, CanvasSettings
from fpvit.training.config import load_config, require_divisible, rows_together
from fpvit.training.optimizer import make_optimizer, make_schedule
from fpvit.training.teaching import TeachingConfig, with_teaching

Named = dict[str, Array]  # This holds arrays by dotted name, such as "network.norm.scale".


class State(NamedTuple):
    """The state is everything that a checkpoint holds."""

    step: Array  # This is the number of steps that are done.
    # This holds the weights, running statistics and any other state, under "network" and "head".
    # With weight averaging these weights are the averages, so whatever reads a state or a
    # checkpoint gets them. `optimizer` then also holds the weights that the gradients move.
    params: Tree
    optimizer: optax.OptState


class Trainer:
    """Builds the training step for a config.

    The batch is split across all devices, and the state across each group of `mesh.fsdp` devices.
    With `device`, the step is built for that kind of device instead of the mesh's own.
    """

    def __init__(
        self,
        config: ConfigDict,
        canvas: CanvasSettings,
        fingers: int,
        total_steps: int,
        mesh: Mesh,
        device: DeviceKind | None = None,
    ) -> None:
        require_divisible(config, mesh.size)
        self.config, self.canvas, self.fingers = config, canvas, fingers
        self.total_steps, self._device = total_steps, device
        self.mesh = mesh = make_mesh(list(mesh.devices.flat), config.mesh.fsdp)
        self.architecture, self.loss = from_training_config(config.model), loss_config(config.loss)
        self.augmentation = AugmentationConfig.from_section(config.augmentation.to_dict())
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
        self._average_decay = config.optimizer.average_decay

        modules = nnx.eval_shape(self._modules)
        network = modules["network"]
        _require_hashable(network)
        self._abstract = {name: AbstractModule(module) for name, module in modules.items()}
        self._learnt = names_of(modules, nnx.Param)
        # Checkpoints have always held optimiser state for running statistics, which stays zero.
        self._optimised = self._learnt | names_of(modules, nnx.BatchStat)
        self.parameters = count_parameters(network)
        # These are the parts of a record that a batch must hold.
        extra = (*network.learns_from, *getattr(modules["head"], "learns_from", ()))
        if not {*extra} <= {*RecordForm(canvas, places=True).parts} - {"pose"}:
            raise InputError(f"The loss learns from {extra}, and a batch has no such part.")
        self.reads, wanted = network.reads, getattr(modules["head"], "profits_from", ())
        self.parts = self.augmentation.needs((*network.reads, *extra, *wanted))
        # The shards must hold these. Any other part is blank where they lack it.
        self.required = (*network.reads, *self.augmentation.needs((*network.reads, *extra)))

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
        """Creates the state of step 0, with some or all of the network's weights given by name.

        The head is always new, since a classifier belongs to the fingers of one data set.
        """
        return self._create(dict(start_from or {}))

    def abstract_state(self) -> State:
        """Returns the shapes and shardings of the state, into which a checkpoint is restored."""
        return self._create.eval_shape({})

    def network(self, state: State) -> Network:
        """Returns the network for one host to run alone, with all its weights in host memory."""
        return self._network_for_one_host.merge(fetch(state.params["network"]))

    def augmented(self, step: Array | int, batch: Canvas) -> Canvas:
        """Returns the batch of a step as the network gets it."""
        key = jax.random.fold_in(jax.random.key(self.config.seed + 1), step)
        return augment(key, batch, self.augmentation, self.canvas, self.runtime.resampling)

    @functools.cached_property
    def _network_for_one_host(self) -> AbstractModule[Network]:
        # The cuDNN kernel is bound to the mesh of all hosts.
        plain = self if self.runtime.mesh is None else self.changed({"attention": "xla"})
        return plain._abstract["network"]

    def _modules(self) -> dict[str, Any]:
        rngs = nnx.Rngs(self.config.seed)
        network = build(self.architecture, self.canvas, self.runtime, rngs)
        head = network.make_head(self.loss, self.fingers, rngs)
        teaching = TeachingConfig(**self.config.teaching)
        return {
            "network": network,
            "head": with_teaching(head, network, teaching, self.canvas, rngs),
        }

    def _new_state(self, network: Named) -> State:
        params = {name: stored_tree(module) for name, module in self._modules().items()}
        params["network"] = replaced(params["network"], network)
        optimizer = self._optimizer.init(self._to_optimise(params))
        if self._average_decay:
            optimizer = {"inner": optimizer, "moving": self._split(params)[0]}
        return State(jnp.int32(0), params, optimizer)

    def _step(self, state: State, batch: Canvas) -> tuple[State, Metrics]:
        # By default, TPUs multiply float32 matrices in bfloat16, and recent GPUs in TF32.
        exact = self.runtime.dtype == "float32"
        with jax.default_matmul_precision("highest" if exact else "default"):
            return (self._advance_average if self._average_decay else self._advance)(state, batch)

    def _advance_average(self, state: State, batch: Canvas) -> tuple[State, Metrics]:
        """Advances the moving weights, and draws their exponential average towards them."""
        stored: Any = state.optimizer
        before = State(state.step, replaced(state.params, stored["moving"]), stored["inner"])
        after, metrics = self._advance(before, batch)
        moving = self._split(after.params)[0]
        # The decay starts low, so that the random initial weights soon leave the average.
        decay = jnp.minimum(self._average_decay, state.step / (state.step + 9))
        average = optax.incremental_update(moving, self._split(state.params)[0], 1 - decay)
        optimizer = {"inner": after.optimizer, "moving": moving}
        return State(after.step, replaced(after.params, average), optimizer), metrics

    def _advance(self, state: State, batch: Canvas) -> tuple[State, Metrics]:
        layers_key = jax.random.fold_in(jax.random.key(self.config.seed), ~state.step)
        canvases = self.augmented(state.step, batch)
        learn = self._gradients if self.config.accumulation_steps == 1 else self._accumulated
        gradients, metrics, others = learn(state.params, canvases, layers_key)

        before = self._to_optimise(state.params)
        gradient_tree = replaced(optax.tree.zeros_like(before), gradients)
        updates, optimizer = self._optimizer.update(gradient_tree, state.optimizer, before)
        params = replaced(state.params, by_name(optax.apply_updates(before, updates)) | others)
        metrics |= {
            "gradient_norm": optax.tree.norm(gradients),
            "learning_rate": jnp.asarray(self._schedule(state.step)),
        }
        return State(state.step + 1, params, optimizer), metrics

    def _gradients(
        self, params: Tree, canvases: Canvas, key: Array
    ) -> tuple[Named, Metrics, Named]:
        """Returns the gradients, the metrics, and all state but the weights after this pass."""

        def objective(weights: Named) -> tuple[Array, tuple[Metrics, Named]]:
            arrays, modules = replaced(params, weights), {}
            for index, (name, abstract) in enumerate(self._abstract.items()):
                modules[name] = abstract.merge(arrays[name], jax.random.fold_in(key, index))
                modules[name].train()
            metrics = modules["head"].loss_and_metrics(modules["network"], canvases)
            after = {name: stored_tree(module) for name, module in modules.items()}
            return metrics["loss"], (metrics, self._split(after)[1])

        # Each device gets whole weights. Left to itself, XLA would move the activations instead.
        params = jax.lax.with_sharding_constraint(params, replicated(self.mesh))
        gradients, (metrics, others) = jax.grad(objective, has_aux=True)(self._split(params)[0])
        # The gradients are whole at first too, or their split would spread into the backward pass.
        gradients = jax.lax.with_sharding_constraint(gradients, replicated(self.mesh))
        return self._sharded(gradients), metrics, others

    def _accumulated(
        self, params: Tree, canvases: Canvas, key: Array
    ) -> tuple[Named, Metrics, Named]:
        """Does what `_gradients` does, for one part of the batch after another."""
        count, together = self.config.accumulation_steps, rows_together(self.config)

        def into_parts(rows: Array) -> Array:
            # Rows, or pairs of rows, are dealt out in turn, so that none leaves its device.
            parts = rows.reshape(-1, count, together, *rows.shape[1:]).swapaxes(0, 1)
            split = jax.NamedSharding(self.mesh, jax.P(None, self.mesh.axis_names))
            parts = parts.reshape(count, -1, *rows.shape[1:])
            return jax.lax.with_sharding_constraint(parts, split)

        def add(sums: tuple[Named, Named], part: tuple[Canvas, Array]) -> tuple[Any, Metrics]:
            total, others = sums
            gradients, metrics, others = self._gradients(replaced(params, others), *part)
            return (optax.tree.add_scale(total, 1 / count, gradients), others), metrics

        weights, others = self._split(params)
        start = self._sharded(optax.tree.zeros_like(weights)), others
        parts = jax.tree.map(into_parts, canvases), jax.random.split(key, count)
        (gradients, others), metrics = jax.lax.scan(add, start, parts)
        return gradients, jax.tree.map(jnp.mean, metrics), others

    def _split(self, params: Tree) -> tuple[Named, Named]:
        """Separates the weights, which gradients change, from the state that a pass changes."""
        named = by_name(params)
        weights = {name: named.pop(name) for name in sorted(self._learnt)}
        return weights, named

    def _to_optimise(self, params: Tree) -> Tree:
        return replaced(params, dict.fromkeys(by_name(params).keys() - self._optimised))

    def _layout(self, tree: Any) -> Any:
        return jax.tree.map(lambda leaf: by_weights(self.mesh, leaf.shape), tree)

    def _sharded(self, weights: Named) -> Named:
        return jax.lax.with_sharding_constraint(weights, self._layout(weights))


def _require_hashable(network: Network) -> None:
    """The step would accept such a network, and the first validation would then fail."""
    try:
        hash(nnx.graphdef(network))
    except TypeError as error:
        raise InputError(
            f"An attribute of the network cannot be compiled ({error}). Keep settings in tuples, "
            "and layers in nnx.List."
        ) from error
