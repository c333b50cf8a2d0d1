"""A change of a canvas's geometry, applied alike to its pixels, points and directions."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Complex, Float


class Warp(NamedTuple):
    """Points are x + iy in pixels at 500 ppi from the middle of the canvas.

    A point is mirrored, turned and shifted to w, and then lands on the z with z + bend(z) = w.
    """

    mirrored: Bool[Array, ""]
    turn: Complex[Array, ""]
    shift: Complex[Array, ""]
    bends: Complex[Array, " 4"]  # Of conj(z), z², z conj(z) and conj(z)².

    def origin(self, points: Array) -> Array:
        """Where the points of the new canvas come from."""
        return self._mirror((points + self._bend(points) - self.shift) * (1 / self.turn))

    def destination(self, points: Array) -> Array:
        landed = unbent = self._mirror(points) * self.turn + self.shift
        for _ in range(5):
            landed = unbent - self._bend(landed)
        return landed

    def angle(self, angle_rad: Float[Array, "..."], landed: Array) -> Array:
        """The new direction of what has landed there."""
        along, against = self._slopes(landed)
        direction = self._mirror(jnp.exp(1j * angle_rad)) * self.turn
        return jnp.angle(along.conj() * direction - against * direction.conj())

    def ridges(self, doubled_normal: Array, landed: Array) -> tuple[Array, Array]:
        """The new doubled normal of unit ones, and the factor on the ridges' frequency."""
        along, against = self._slopes(landed)
        normal = jnp.where(self.mirrored, doubled_normal.conj(), doubled_normal)
        normal *= (self.turn / jnp.abs(self.turn)) ** 2
        squared = (
            along.conj() ** 2 * normal + 2 * along.conj() * against + against**2 * normal.conj()
        )
        return squared, jnp.sqrt(jnp.abs(squared)) / jnp.abs(self.turn)

    def _mirror(self, points: Array) -> Array:
        return jnp.where(self.mirrored, -points.conj(), points)

    def _bend(self, z: Array) -> Array:
        a, b, c, d = self.bends
        return (a + c * z + d * z.conj()) * z.conj() + b * z * z

    def _slopes(self, z: Array) -> tuple[Array, Array]:
        """The derivatives of z + bend(z) by z and by conj(z)."""
        a, b, c, d = self.bends
        return 1 + 2 * b * z + c * z.conj(), a + c * z + 2 * d * z.conj()
