"""The earlier weights that a run starts from."""

from typing import Any

from fpvit.data.shards import Shards
from fpvit.errors import InputError
from fpvit.models.architectures import to_description
from fpvit.models.bundle import load_model
from fpvit.models.fused import Fused
from fpvit.models.network import Network
from fpvit.storage import StrPath
from fpvit.training.step import Trainer


def initial_network(
    path: StrPath, trainer: Trainer, shards: Shards
) -> tuple[Network, dict[str, Any]]:
    """And what that network was trained on. Of a fused model, the member that fits best."""
    model = load_model(path)
    shards.settings.require_same(model.canvas, shards.path, f"the model {path}")
    ours = to_description(trainer.architecture)
    network, training = max(
        _members(model.network, model.training),
        key=lambda member: _likeness(to_description(member[0].config), ours),
    )
    theirs = to_description(network.config)
    if flags := [f"--config.model.{k}={v}" for k, v in theirs.items() if ours.get(k) != v]:
        raise InputError(f"The model {path} has another architecture. Add {' '.join(flags)}")
    return network, training


def _members(network: Network, training: dict[str, Any]) -> list[tuple[Network, dict[str, Any]]]:
    if not isinstance(network, Fused):
        return [(network, training)]
    parts = zip(network.members, training["members"], strict=True)
    return [member for part in parts for member in _members(*part)]


def _likeness(theirs: dict[str, Any], ours: dict[str, Any]) -> tuple[bool, bool]:
    return theirs == ours, theirs["name"] == ours["name"]
