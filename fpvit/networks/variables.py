"""Takes the arrays out of a Flax module by dotted name, and puts them back.

The keys of random layers such as dropout are never stored. Training derives them from the seed and
the step, so that a resumed run draws what an unbroken one would.
"""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

Module = TypeVar("Module", bound=nnx.Module)
Tree = dict[str, Any]  # A tree is nested dicts of arrays, laid out like a module's attributes.

_STORED = nnx.Not(nnx.RngState)


class Blueprint(Generic[Module]):
    """A blueprint is a module without its arrays. It can be made from an abstract module."""

    def __init__(self, module: Module) -> None:
        parts: Any = nnx.split(module, nnx.RngKey, nnx.RngCount, ...)
        self._graph, self._keys, self._counts, _ = parts
        self.shapes = stored_tree(module)

    def filled(self, arrays: Tree, key: jax.Array | None = None) -> Module:
        """Builds the module with these stored arrays. Its random layers draw from `key`."""
        leaves, layout = jax.tree.flatten(self._keys)
        keys = [
            jax.random.split(
                jax.random.fold_in(jax.random.key(0) if key is None else key, i), k.shape
            )
            for i, k in enumerate(leaves)
        ]
        counts = jax.tree.map(lambda count: jnp.zeros(count.shape, count.dtype), self._counts)
        random = map(nnx.to_pure_dict, (jax.tree.unflatten(layout, keys), counts))
        return nnx.merge(self._graph, arrays, *random)


def stored_tree(module: nnx.Module) -> Tree:
    """Returns the weights, the running statistics and any other state of a module."""
    return nnx.to_pure_dict(nnx.state(module, _STORED))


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
