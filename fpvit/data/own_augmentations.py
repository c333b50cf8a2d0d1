"""Lets users add augmentations of their own, which run before the built-in ones."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array

from fpvit.canvas.arrays import Arrays
from fpvit.plugins import Entry, Table


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """This is the base class of a user's own augmentations.

    A subclass is a frozen dataclass. Its fields are the keys of the section `augmentation.NAME` of
    a training config, and a config that has that section uses it.

    Attributes:
        chance: The share of the prints that it is applied to.
    """

    chance: float = 1.0

    def __call__(self, key: Array, canvas: Arrays) -> Arrays:
        """Changes one print, inside the jitted training step.

        Args:
            key: A random key that depends on the seed, the step and the print's row.
            canvas: The parts that the network reads, without a batch axis. "image" is float32 from
                0 to 255, with 128 outside the print. In place of a map there are "minutiae", as
                rows of x, y, angle and quality, and "present", which marks the rows in use. The
                map is drawn from those afterwards. If there are "places", they have a row for each
                minutia, and must be reordered with them.

        Returns:
            The parts that have changed, each in its old shape.
        """
        raise NotImplementedError


AUGMENTATIONS = Table("augmentation", Augmentation, {})


def register_augmentation(name: str) -> Callable[[Entry], Entry]:
    """Adds a subclass of `Augmentation`, which the config section `augmentation.NAME` turns on.

    Args:
        name: Lower-case letters, digits and underscores.

    Returns:
        A class decorator.
    """
    return AUGMENTATIONS.register(name)


def apply_own(key: Array, batch: Arrays, own: Mapping[str, Augmentation]) -> Arrays:
    """Applies each augmentation to its share of the batch, in the order of their names."""

    def change(key: Array, canvas: Arrays) -> Arrays:
        for name, augmentation in sorted(own.items()):
            chance_key, its_key = jax.random.split(
                jax.random.fold_in(key, zlib.crc32(name.encode()))
            )
            chosen = jax.random.uniform(chance_key) < augmentation.chance
            changed = augmentation(its_key, dict(canvas))
            canvas = canvas | {n: jnp.where(chosen, new, canvas[n]) for n, new in changed.items()}
        return canvas

    if "image" in batch:
        batch = batch | {"image": batch["image"].astype(jnp.float32)}
    return jax.vmap(change)(jax.random.split(key, len(batch["finger"])), batch)
