"""Measures each trained network once, so that a rerun only has to redraw the report."""

import contextlib
import itertools
import json
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fpvit.canvas.arrays import Parts
from fpvit.data.schema import Label
from fpvit.data.shards import Shards
from fpvit.deadline import stop_if_due
from fpvit.errors import InputError
from fpvit.files.archives import read_npz
from fpvit.files.storage import atomic
from fpvit.inference.extraction import extract_from_canvases
from fpvit.inference.forward import batch_size_on, embed_canvases, placed
from fpvit.inference.saliency import occlusion_saliency, share_used
from fpvit.inference.template_set import collect
from fpvit.matching.scores import ScoreMatrix
from fpvit.models.bundle import Model, load_model
from fpvit.models.bundle_files import IN_WORKDIR, read_description
from fpvit.models.calibration import EMBEDDING
from fpvit.networks.network import count_parameters
from fpvit.parallel.mesh import local_mesh
from fpvit.terminal import progress
from fpvit.workflows.labelled import canvases_in

_VERSION = 1
_TIMED_PRINTS = 4096  # The rate of comparisons is timed on this many embeddings.
_TIMINGS = 5

Stored = dict[str, Any]


class Measures:
    """Measures the model of one finished run, and keeps the results in its workdir."""

    def __init__(self, run: Path) -> None:
        self._run = run

    @cached_property
    def _model(self) -> Model:
        return load_model(self._run)

    def embeddings(self, name: str, shards: Shards, labels: Sequence[Label]) -> np.ndarray:
        """Embeds `labels`, which are in the order of the shards. A failed print gets NaN."""
        names = [label.name for label in labels]

        def embed() -> Stored:
            outcomes = extract_from_canvases(self._model, canvases_in(shards, names))
            templates = collect(outcomes, self._model.identity, EMBEDDING, warn=False)
            return {"rows": templates.all_embeddings()}

        return self._kept(name, [shards.identity, len(names)], embed)["rows"]

    def digest(self) -> str:
        """Returns the SHA-256 of the model's weights and settings, as `evaluate` reports it."""
        return str(self._kept("digest", [], lambda: {"hex": self._model.identity.digest})["hex"])

    def speed(self, canvas: Parts) -> Stored:
        """Times the network and the cosines on this host's devices, without the front end."""

        def measure() -> Stored:
            mesh = local_mesh()
            network, count = placed(self._model.network, mesh), 4 * batch_size_on(mesh)
            embedding_s = _median_s(lambda: embed_canvases(network, [canvas] * count, mesh))
            vectors = np.random.default_rng(0).normal(size=(_TIMED_PRINTS, network.width))
            matrix = ScoreMatrix(vectors.astype(np.float32), mesh)
            scored = sum(tile.scores.size for tile in matrix.tiles())
            matching_s = _median_s(
                lambda: [t.scores.block_until_ready().size for t in matrix.tiles()]
            )
            return {
                "parameters": count_parameters(network),
                "width": network.width,
                "embedding_ms": 1000 * embedding_s / count,
                "comparisons_per_second": scored / matching_s,
                "device": f"{mesh.size} x {mesh.devices.flat[0].device_kind}",
            }

        return {name: value.item() for name, value in self._kept("speed", [], measure).items()}

    def saliency(self, name: str, identity: object, canvases: Sequence[Parts]) -> Stored:
        """Returns the saliency `maps`, and the `shares` of their prints that those cover."""

        def measure() -> Stored:
            listed = progress("saliency", len(canvases), "print", canvases)
            maps = [occlusion_saliency(self._model, canvas) for canvas in listed]
            shares = itertools.starmap(share_used, zip(maps, canvases, strict=True))
            return {"maps": np.array(maps, np.float32), "shares": list(shares)}

        return self._kept(name, identity, measure)

    def _kept(self, name: str, depends_on: object, measure: Callable[[], Stored]) -> Stored:
        """Returns a stored measurement, or measures anew if the weights or `depends_on` changed."""
        path = self._run / "measures" / f"{name}.npz"
        weights = read_description(self._run / IN_WORKDIR)["weights"]["sha256"]
        key = json.dumps([_VERSION, weights, depends_on])
        if path.exists():
            with contextlib.suppress(InputError):  # A damaged measurement is made again.
                stored = read_npz(path)
                if stored.pop("key", None) == key:
                    return stored
        found: Stored = {name: np.asarray(value) for name, value in measure().items()}
        with atomic(path) as scratch, scratch.open("wb") as file:
            np.savez(file, key=key, **found)
        stop_if_due()
        return found


def _median_s(work: Callable[[], object]) -> float:
    """Returns the median seconds that `work` takes, after one call to warm it up."""
    work()
    times = []
    for _ in range(_TIMINGS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return float(np.median(times))
