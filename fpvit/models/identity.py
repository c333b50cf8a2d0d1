"""Defines a model's identity, which says whose vectors may be compared. It needs no JAX."""

from dataclasses import dataclass

from fpvit.canvas.settings import CanvasSettings
from fpvit.models.names import name_of_digest


@dataclass(frozen=True)
class ModelIdentity:
    """Two models have equal identities if they differ in nothing but thresholds and history."""

    digest: str  # This is the SHA-256 of the architecture, the canvas settings and the weights.
    width: int  # This is the number of values in an embedding.
    canvas: CanvasSettings

    @property
    def name(self) -> str | None:
        """The permanent name, if this is a packaged model or a copy of one."""
        return name_of_digest(self.digest)

    def __str__(self) -> str:
        return self.name or self.digest[:12]
