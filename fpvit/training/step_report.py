"""Holds what a dry run found out about a training step, and puts it into words."""

import logging
from dataclasses import dataclass, field
from typing import Any

from fpvit.errors import InputError

Remedy = tuple[dict[str, Any], int]  # Changes to a config, and the memory needed with them.

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class StepReport:
    """A report says what one training step takes on some hardware. Memory is for one device."""

    hardware: str
    mesh: dict[str, int]
    precision: str
    attention: str
    resampling: str
    parts: tuple[str, ...]  # These are the parts of a record that a batch must hold.
    parameters: int
    head_parameters: int
    flops: float
    checkpoint_bytes: int
    state_bytes: int
    memory_bytes: int
    memory_limit: int | None
    memory_is_estimated: bool
    # Each remedy is a set of config changes, with the memory that the step would then need.
    remedies: tuple[Remedy, ...]
    # This counts the arrays and the values that each kind of collective exchanges.
    collectives: dict[str, tuple[int, int]]
    program: str = field(repr=False)  # This is the step as StableHLO text.

    def facts(self) -> list[tuple[str, str]]:
        """Lists the findings as (name, text), for `terminal.aligned`."""
        mesh = " x ".join(f"{size} {axis}" for axis, size in self.mesh.items())
        limit = f" of {in_bytes(self.memory_limit)}" if self.memory_limit else ""
        exchanged = [
            f"{kind} of {values:,} values in {arrays:,} arrays"
            for kind, (arrays, values) in self.collectives.items()
        ]
        return [
            ("mesh", f"{mesh} on {self.hardware}"),
            (
                "kernels",
                f"{self.precision}, {self.attention} attention, {self.resampling} resampling",
            ),
            ("parameters", f"{self.parameters:,}, and {self.head_parameters:,} in the classifier"),
            ("FLOPs", f"{self.flops:.3g} a step"),
            (
                "memory",
                f"{self._needed} a device{limit}, of which {in_bytes(self.state_bytes)} is weights "
                "and optimiser state",
            ),
            ("collectives", "; ".join(exchanged) or "none"),
        ]

    def require_fit(self) -> None:
        """Refuses a step that needs more memory than a device has, and warns of a tight one."""
        if not self.memory_limit:
            return
        need = (
            f"A step needs {self._needed} on each device, and {self.hardware} offers "
            f"{in_bytes(self.memory_limit)}."
        )
        choices = [
            " ".join(f"--config.{key}={str(value).lower()}" for key, value in changes.items())
            + f" (about {in_bytes(memory)})"
            for changes, memory in self.remedies
        ]
        if self.memory_bytes > self.memory_limit:
            otherwise = "Choose a smaller network or batch, or devices with more memory."
            raise InputError(f"{need} {f'Add {_either(choices)}.' if choices else otherwise}")
        if choices:
            _log.warning("%s If it runs out, add %s.", need, _either(choices))

    @property
    def _needed(self) -> str:
        return "about " * self.memory_is_estimated + in_bytes(self.memory_bytes)


def in_bytes(count: int) -> str:
    """Writes a number of bytes in MB or GB."""
    return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def _either(choices: list[str]) -> str:
    return " or ".join(choices)
