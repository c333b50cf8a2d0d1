"""Changes a canvas's geometry in the same way for its pixels, points and directions."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Complex, Float


class Warp(NamedTuple):
    """A warp mirrors, turns, scales, shifts and bends a canvas.

    A point is the complex number x + iy, in pixels at 500 ppi from the middle of the canvas. It is
    mirrored, multiplied by `turn` and shifted to w, and then lands on the z with z + bend(z) = w.
    """

    mirrored: Bool[Array, ""]
    turn: Complex[Array, ""]
    shift: Complex[Array, ""]
    bends: Complex[Array, " 4"]  # These multiply conj(z), z², z conj(z) and conj(z)².

    def origin(self, points: Array) -> Array:
        """Returns where the given points of the new canvas come from."""
        return self._mirror((points + self._bend(points) - self.shift) * (1 / self.turn))

    def destination(self, points: Array) -> Array:
        """Returns where the given points of the old canvas land, by fixed-point iteration."""
        landed = unbent = self._mirror(points) * self.turn + self.shift
        for _ in range(5):
            landed = unbent - self._bend(landed)
        return landed

    def angle(self, angle_rad: Float[Array, "..."], landed: Array) -> Array:
        """Returns the new value of each direction `angle_rad`, whose point is now at `landed`."""
        along, against = self._slopes(landed)
        direction = self._mirror(jnp.exp(1j * angle_rad)) * self.turn
        return jnp.angle(along.conj() * direction - against * direction.conj())

    def ridges(self, doubled_normal: Array, landed: Array) -> tuple[Array, Array]:
        """Returns the ridges' new normals at `landed`, and the factor on their frequency.

        A normal is a complex number whose angle is doubled. The given ones must have length 1.
        """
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
        """Returns the derivatives of z + bend(z) by z and by conj(z)."""
        a, b, c, d = self.bends
        return 1 + 2 * b * z + c * z.conj(), a + c * z + 2 * d * z.conj()
