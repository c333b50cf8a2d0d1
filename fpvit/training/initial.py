"""Reads the earlier weights that a run starts from."""

from typing import Any

import numpy as np

from fpvit.canvas.settings import CanvasSettings
from fpvit.files.storage import StrPath
from fpvit.models.bundle import load_model, weights_of
from fpvit.models.names import recorded_name
from fpvit.models.published.conversion import convert
from fpvit.models.published.downloads import is_published, place_of, read_published
from fpvit.networks.fused import Fused
from fpvit.networks.network import Network
from fpvit.networks.table import require_settings, to_description
from fpvit.networks.vit import LAYER_KEYS, ViTConfig


def origin_of(source: StrPath) -> str:
    """Returns the name under which a workdir records its --init-from."""
    return place_of(source) if is_published(source) else recorded_name(source)


def initial_weights(
    source: StrPath, architecture: Any, canvas: CanvasSettings, shards: object
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Returns the weights of `source` by dotted name, and a record of how they were trained.

    A fused model gives the weights of the member that is most like `architecture`.
    """
    if is_published(source):
        if isinstance(architecture, ViTConfig):
            plain = {key: getattr(ViTConfig, key) for key in LAYER_KEYS}
            require_settings(architecture, plain, source)
        published = read_published(source)
        return convert(published, architecture, canvas), {"published": published.name}
    model = load_model(source)
    canvas.require_same(model.canvas, shards, f"the model {source}")
    ours = to_description(architecture)
    network, training = max(
        _members(model.network, model.training),
        key=lambda member: _likeness(to_description(member[0].config), ours),
    )
    require_settings(architecture, to_description(network.config), source)
    return weights_of(network), training


def _members(network: Network, training: dict[str, Any]) -> list[tuple[Network, dict[str, Any]]]:
    """Returns each single network in a possibly fused one, with its record of training."""
    if not isinstance(network, Fused):
        return [(network, training)]
    parts = zip(network.members, training["members"], strict=True)
    return [member for part in parts for member in _members(*part)]


def _likeness(theirs: dict[str, Any], ours: dict[str, Any]) -> tuple[bool, bool]:
    """Ranks a network: the same settings count most, and the same name comes next."""
    return theirs == ours, theirs["name"] == ours["name"]
