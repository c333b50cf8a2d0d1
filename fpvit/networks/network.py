"""Defines what every network has in common: its base class, its runtime and its named arrays."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, TypeVar, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float

from fpvit.base.errors import InputError, unknown
from fpvit.base.mesh import register_pytree
from fpvit.base.resampling import Method, method_for
from fpvit.networks.losses import Head, LossConfig, make_loss
from fpvit.prints.canvas import Canvas

register_pytree(Canvas)

_PRECISIONS = ("auto", "float32", "bfloat16")
_ATTENTIONS = ("auto", "xla", "cudnn")
_RESAMPLINGS = ("auto", "gather", "matmul")

Module = TypeVar("Module", bound=nnx.Module)
Tree = dict[str, Any]  # A tree is nested dicts of arrays, laid out like a module's attributes.


@dataclass(frozen=True)
class _NoSettings:
    """This is the config of a network that has nothing to set."""


class Network(nnx.Module):
    """This is the base class of networks, which turn a batch of canvases into embeddings.

    A subclass is built as `cls(config, canvas, runtime, rngs)`. `config` is an instance of its
    `Config`, `canvas` is the `CanvasSettings` of its data, `runtime.dtype` is the type to compute
    in, and `rngs` is an `nnx.Rngs`. Its `__init__` must set `width`. It may use dropout, batch
    normalisation and any other `nnx.Variable`.

    Attributes:
        Config: A frozen dataclass whose fields, with their defaults, are the keys of the `model`
            section of a training config.
        width: The length of the embedding.
        reads: The parts of a canvas that the network needs, among "image", "map", "mask",
            "ridge_field" and "minutiae".
        learns_from: Further parts that only its head needs, during training.
        is_row_wise: Whether the result for one print is the same whatever else is in the batch,
            during training too. Only then may `accumulation_steps` change when a run resumes.
    """

    Config: ClassVar[type] = _NoSettings
    is_row_wise: ClassVar[bool] = False
    config: Any
    width: int
    reads: tuple[str, ...] = ("image",)
    learns_from: tuple[str, ...] = ()

    def __call__(self, canvases: Canvas) -> Float[Array, "batch width"]:
        """Embeds a batch.

        Args:
            canvases: The parts in `reads`, each with a batch axis and on the scale that it is
                stored in. An image, for example, has floats from 0 to 255. The mask holds 0 and 1,
                as bytes or booleans.
                `minutiae` has rows of x, y, angle and quality, and comes with `present`, which
                marks the rows in use. A part can also be taken by name, as in `canvases["image"]`.

        Returns:
            A vector of `width` values for each canvas. fpvit scales it to unit length.
        """
        raise NotImplementedError

    def make_head(self, loss: LossConfig, fingers: int, rngs: nnx.Rngs) -> Head:
        """Builds what the network is trained with. By default that is the config's loss alone.

        Args:
            loss: The `loss` section of the training config.
            fingers: The number of fingers in the training data.
            rngs: The source of random initial weights.

        Returns:
            A module with the method `loss_and_metrics(network, batch)`.
        """
        return make_loss(loss, self.width, fingers, rngs)

    @property
    def uses_minutiae(self) -> bool:
        """Whether the embedding depends on the minutiae of a print."""
        return bool({"map", "minutiae"} & set(self.reads))


@dataclass(frozen=True)
class Runtime:
    """A runtime holds the choices that change a network's speed and memory, but not its function.

    Attributes:
        dtype: The type of the operands of matrix products. Weights, norms and losses are always
            float32.
        attention: "cudnn" selects NVIDIA's fused attention kernel.
        remat: Whether the backward pass computes each block again, and so keeps less in memory.
        barriers: Whether to keep XLA from fusing where that repeats work on a CPU. Without one
            before its patches are cut, a small ViT's training step takes half as long again.
        resampling: How images and ridge fields are read between their pixels.
        mesh: The devices among which a batch is split. Only the cuDNN kernel needs to know them.
    """

    dtype: str = "float32"
    attention: Literal["xla", "cudnn"] = "xla"
    remat: bool = False
    barriers: bool = False
    resampling: Method = "gather"
    mesh: Mesh | None = None


def choose_runtime(
    device: Any,
    precision: str,
    attention: str,
    head_width: int | None,
    remat: bool = False,
    resampling: str = "auto",
    mesh: Mesh | None = None,
) -> Runtime:
    """Replaces each "auto" by the fastest choice for a `jax.Device` or a `DeviceKind`.

    `head_width` is the width of the network's attention heads, or None if it has no attention.
    """
    if precision not in _PRECISIONS:
        raise unknown("precision", precision, _PRECISIONS)
    if attention not in _ATTENTIONS:
        raise unknown("attention", attention, _ATTENTIONS)
    if resampling not in _RESAMPLINGS:
        raise unknown("resampling", resampling, _RESAMPLINGS)
    # NVIDIA's GPUs have bfloat16 and fused attention from Ampere on, so Colab's T4 has neither.
    # AMD's compute capabilities are names and not numbers.
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    ampere = device.platform == "gpu" and major.isdigit() and int(major) >= 8
    if precision == "auto":
        precision = "bfloat16" if ampere or device.platform == "tpu" else "float32"
    can_fuse = ampere and precision == "bfloat16" and head_width in range(8, 129, 8)
    if attention == "cudnn" and head_width is not None and not can_fuse:
        raise InputError(
            "attention=cudnn needs an NVIDIA GPU from Ampere on, bfloat16, and heads whose width "
            "is a multiple of 8, up to 128. Use --config.attention=auto"
        )
    fused = can_fuse and attention != "xla"
    if resampling == "auto":
        resampling = method_for(device.platform)
    return Runtime(
        dtype=precision,
        attention="cudnn" if fused else "xla",
        remat=remat,
        barriers=device.platform == "cpu",
        resampling=cast(Method, resampling),
        mesh=mesh if fused else None,
    )


def require_positive(config: object, *names: str) -> None:
    """Refuses a network's config if one of the named sizes is below 1."""
    for name in names:
        if getattr(config, name) < 1:
            raise InputError(f"model.{name} must be at least 1.")


def count_parameters(network: nnx.Module) -> int:
    """Counts the values that gradient descent changes."""
    return sum(leaf.size for leaf in jax.tree.leaves(nnx.state(network, nnx.Param)))


class AbstractModule(Generic[Module]):
    """An abstract module has a module's structure and shapes, and none of its arrays.

    The keys of random layers such as dropout are never stored. Training derives them from the seed
    and the step, so that a resumed run draws what an unbroken one would.
    """

    def __init__(self, module: Module) -> None:
        parts: Any = nnx.split(module, nnx.RngKey, nnx.RngCount, ...)
        self._graph, self._keys, self._counts, _ = parts
        self.shapes = stored_tree(module)

    def merge(self, arrays: Tree, key: jax.Array | None = None) -> Module:
        """Builds the module with these stored arrays. Its random layers draw from `key`."""
        leaves, layout = jax.tree.flatten(self._keys)
        key = jax.random.key(0) if key is None else key
        keys = [jax.random.split(jax.random.fold_in(key, i), k.shape) for i, k in enumerate(leaves)]
        counts = jax.tree.map(lambda count: jnp.zeros(count.shape, count.dtype), self._counts)
        random = map(nnx.to_pure_dict, (jax.tree.unflatten(layout, keys), counts))
        return nnx.merge(self._graph, arrays, *random)


def stored_tree(module: nnx.Module) -> Tree:
    """Returns the weights, the running statistics and any other state of a module."""
    return nnx.to_pure_dict(nnx.state(module, nnx.Not(nnx.RngState)))


def names_of(module: Any, kind: Any) -> set[str]:
    """Returns the dotted names of a module's variables of one type, such as `nnx.Param`."""
    return {".".join(map(str, path)) for path, _ in nnx.to_flat_state(nnx.state(module, kind))}


def by_name(tree: Tree) -> dict[str, Any]:
    """Flattens a tree to dotted names, such as "blocks.0.qkv.kernel"."""
    return {_dotted(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def replaced(tree: Tree, named: Mapping[str, Any]) -> Tree:
    """Returns a copy of a tree in which the named leaves have new values."""
    return jax.tree.map_with_path(lambda path, old: named.get(_dotted(path), old), tree)


def _dotted(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
