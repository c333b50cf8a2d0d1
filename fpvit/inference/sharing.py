"""Divides prints among the hosts, and brings together what they made of them."""

import hashlib
import json
from typing import Any

import numpy as np

from fpvit.base import hosts
from fpvit.front_ends.sources import NAMES_SHOWN, OutcomeCounts, Source
from fpvit.inference.loading import Loaded, files_of
from fpvit.inference.model_files import DOCUMENT
from fpvit.prints.canvas import Canvas


def require_same_model(model: Loaded) -> None:
    """Refuses to go on unless every host has the same weights and thresholds."""
    if hosts.count() > 1:
        hosts.require_alike({"the model": _digest(files_of(model)[DOCUMENT])})


def own_sources(sources: list[Source]) -> list[Source]:
    """Returns this host's share of the prints, which every host must have listed alike."""
    hosts.require_alike({"the prints": _digest(json.dumps([s.name for s in sources]).encode())})
    return hosts.own_share(sources)


def joined_lists(items: list[Any]) -> list[Any]:
    """Joins the lists of all hosts, in the order of the hosts."""
    return [item for part in hosts.exchange(items) for item in part]


def joined_canvases(canvases: Canvas) -> Canvas:
    """Joins the batches of all hosts. A host with no prints may give a canvas with no parts."""
    own = {name: (part.shape[1:], part.dtype.name) for name, part in canvases.items()}
    parts = {
        name: hosts.joined_rows(canvases.get(name, np.empty((0, *shape), dtype)))
        for name, (shape, dtype) in max(hosts.exchange(own), key=len).items()
    }
    return Canvas(**parts)


def joined_counts(counts: OutcomeCounts) -> OutcomeCounts:
    """Adds up the counts of all hosts."""
    whole = OutcomeCounts()
    for part in hosts.exchange(vars(counts)):
        whole.failed |= part["failed"]
        whole.resolutions.update(part["resolutions"])
        whole.notices.update(part["notices"])
        for notice, names in part["examples"].items():
            whole.examples[notice] = [*whole.examples.get(notice, []), *names][:NAMES_SHOWN]
    return whole


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
