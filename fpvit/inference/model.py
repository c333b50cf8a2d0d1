"""Defines a model with a Flax network, saves and loads its bundle, and runs it on the devices."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float

from fpvit.base import storage
from fpvit.base.errors import InputError
from fpvit.base.machine import allocate_on_demand
from fpvit.base.mesh import (
    by_rows,
    compiler_options,
    local_mesh,
    pad_rows,
    platform_of,
    replicated,
    rows_at_once,
)
from fpvit.base.resampling import method_for
from fpvit.base.storage import StrPath
from fpvit.base.workers import require_no_fork
from fpvit.inference import model_files
from fpvit.inference.model_files import DOCUMENT, BaseModel, Bundle, ModelIdentity
from fpvit.networks.layers import unit
from fpvit.networks.network import (
    AbstractModule,
    Network,
    Runtime,
    by_name,
    count_parameters,
    replaced,
    stored_tree,
)
from fpvit.networks.table import Fused, build, from_description, own_code, to_description
from fpvit.prints.canvas import Canvas, CanvasSettings, differing_settings, stack

_WEIGHTS = "weights-" + "[0-9a-f]" * 12 + ".safetensors"  # A user's "weights-best" is not ours.


@dataclass(frozen=True)
class Model(BaseModel):
    """A model is a trained network with its canvas settings and the thresholds for its scores."""

    network: Network

    @functools.cached_property
    def identity(self) -> ModelIdentity:
        """The identity of the model. It reads every weight, so it is computed only once."""
        settings = map(_chosen_settings, (self.network.config, self.canvas))
        facts = [to_description(self.network.config)["name"], *settings]
        digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode())
        for name, values in sorted(weights_of(self.network).items()):
            digest.update(name.encode() + values.tobytes())
        return ModelIdentity(digest.hexdigest(), self.network.width, self.canvas)

    def embed_each(self, canvases: Iterable[Canvas | None]) -> Iterator[np.ndarray | None]:
        """Embeds in batches on this host's devices, where the weights stay for later calls."""
        require_no_fork()
        return _embed_each(self._on_devices, canvases, local_mesh())

    def files(self) -> dict[str, bytes]:
        """Returns the files of the bundle, in the order in which they must be written.

        The weights come first and are named after their content. The JSON then refers to them.
        """
        content = safetensors.numpy.save(weights_of(self.network))
        digest = hashlib.sha256(content).hexdigest()
        weights = {"file": f"weights-{digest[:12]}.safetensors", "sha256": digest}
        names = {"name": self.identity.name, "identity": self.identity.digest}
        described = {**names, **description_of(self), "weights": weights}
        document = storage.make_document(model_files.KIND, model_files.VERSION, described)
        return {weights["file"]: content, DOCUMENT: storage.encode_json(document)}

    def architecture(self) -> tuple[dict[str, Any], int]:
        """Counts only the values that gradient descent changes."""
        return to_description(self.network.config), count_parameters(self.network)

    @functools.cached_property
    def _on_devices(self) -> Network:
        return placed(self.network, local_mesh())


def load_model(path: StrPath | None) -> Model:
    """Opens a bundle, a workdir or a packaged model. `choose_model` says what None stands for."""
    return decode_model(Bundle(model_files.bundle_folder(path)))


def decode_model(bundle: Bundle) -> Model:
    """Builds a model from the files of its bundle."""
    allocate_on_demand()  # Training has taken its devices by the time it loads a model.
    return assemble(bundle.description, bundle.weights, bundle.place / DOCUMENT)


def assemble(
    description: Mapping[str, Any], read_weights: Callable[[], Mapping[str, Any]], place: Path
) -> Model:
    """Builds a model from its description and its weights, which must all fit the network."""
    require_no_fork()
    try:
        config = from_description(description["architecture"], description.get("code"))
        canvas = CanvasSettings.from_dict(description["canvas"])
        calibration = model_files.calibration_in(description)
        empty = nnx.eval_shape(lambda: build(config, canvas, Runtime(), nnx.Rngs(0)))
    except InputError as error:
        raise InputError(f"{place}: {error}") from error
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise InputError(f"{place} is damaged or too new ({error}).") from error

    weights, abstract = read_weights(), AbstractModule(empty)
    wanted = {name: array.shape for name, array in by_name(abstract.shapes).items()}
    if wanted != {name: array.shape for name, array in weights.items()}:
        raise InputError(f"The weights do not fit the architecture in {place}.")
    network = abstract.merge(replaced(abstract.shapes, weights))
    return Model(network, canvas, description.get("training", {}), calibration)


def save_model(model: Model, folder: Path, *, is_new: bool = False) -> None:
    """Writes a bundle. An older bundle there stays valid until its model.json is replaced.

    With `is_new`, an older bundle is refused.
    """
    files = model.files()
    if is_new:
        require_no_other_files(folder)
    may_replace = storage.never if is_new else None
    for name, content in files.items():
        storage.write_bytes(folder / name, content, may_replace=may_replace)
    for old in folder.glob(_WEIGHTS):
        if old.name not in files:
            old.unlink()


def require_no_other_files(folder: Path) -> None:
    """Refuses to write a bundle among other files, unless they are what a killed write left."""
    if (folder / DOCUMENT).exists():
        raise InputError(f"{folder} holds a model already. Choose another --out, or delete it.")
    if not any(folder.glob(_WEIGHTS)):
        storage.require_empty(folder, "a model")


@contextlib.contextmanager
def new_bundle(folder: Path) -> Iterator[None]:
    """Reserves a folder for the bundle that the block makes, before the work on it begins."""
    require_no_other_files(folder)
    storage.require_writable(folder)
    if storage.is_remote(folder):
        yield
        return
    existed = folder.exists()
    with storage.exclusive(folder):
        try:
            require_no_other_files(folder)  # Another process may have finished meanwhile.
            yield
        finally:
            (folder / ".lock").unlink(missing_ok=True)
            if not existed:
                with contextlib.suppress(OSError):
                    folder.rmdir()  # This succeeds only if nothing was written.


def description_of(model: Model) -> dict[str, Any]:
    """Returns all of a model except its weights, as JSON values."""
    code = own_code(model.network.config)
    return ({"code": code} if code else {}) | {
        "architecture": to_description(model.network.config),
        "canvas": dataclasses.asdict(model.canvas),
        "training": model.training,
        "calibration": dataclasses.asdict(model.calibration),
    }


def weights_of(network: Network) -> dict[str, np.ndarray]:
    """Returns the arrays of a network by dotted name."""
    return {n: np.asarray(a, order="C") for n, a in by_name(stored_tree(network)).items()}


def members_of(model: Model) -> list[Model]:
    """Returns the models that a fused model was made of, and none for any other.

    They have no thresholds, since those held only for the whole.
    """
    if not isinstance(model.network, Fused):
        return []
    parts = zip(model.network.members, model.training["members"], strict=True)
    return [Model(network, model.canvas, training) for network, training in parts]


def single_networks(model: Model) -> list[Model]:
    """Returns each network of a model that may be fused, as a model of its own."""
    return [one for member in members_of(model) for one in single_networks(member)] or [model]


def fused(models: dict[str, Model], weights: Sequence[float]) -> Model:
    """Returns a model whose score is the weighted mean of the models' scores."""
    (name, first), *others = models.items()
    if len(models) < len(weights):
        raise InputError("A model is given twice. Give it once, with a larger --weight.")
    for other_name, other in others:
        if differing := sorted(differing_settings(first.canvas, other.canvas)):
            ours, theirs = (
                " ".join(f"{key}={getattr(model.canvas, key)}" for key in differing)
                for model in (first, other)
            )
            raise InputError(
                f"Fused models share one canvas, but {first.identity.name or name} has "
                f"{ours} and {other.identity.name or other_name} has "
                f"{theirs}. Choose models with the same canvas settings."
            )
    network = Fused(
        [model.network for model in models.values()], [w / sum(weights) for w in weights]
    )
    users = [model for model in models.values() if model.network.uses_minutiae]
    training = {
        "minutiae_from": sorted(
            {code for m in users for code in m.training.get("minutiae_from", [])}
        ),
        "members": [_training_of(model) for model in models.values()],
    }
    return Model(network, first.canvas, training)


def _training_of(model: Model) -> dict[str, Any]:
    name = model.identity.name
    return {"model": name, **model.training} if name else model.training


def history(training: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Lists the training records of a model, its members and all that they started from."""
    earlier = [*training.get("members", []), *filter(None, [training.get("before")])]
    return [training, *(run for one in earlier for run in history(one))]


def _chosen_settings(value: Any) -> Any:
    """Leaves out settings that have their default, so that a new setting changes no identity."""
    if isinstance(value, tuple):
        return list(map(_chosen_settings, value))
    if not dataclasses.is_dataclass(value):
        return value
    usual = {f.name: f.metadata.get("unstated", f.default) for f in dataclasses.fields(value)}
    chosen = (name for name in usual if vars(value)[name] != usual[name])
    return {name: _chosen_settings(vars(value)[name]) for name in chosen}


def placed(network: Network, mesh: Mesh) -> Network:
    """Returns the network with its weights on the devices, so that later calls need no transfer."""
    graph, weights = nnx.split(network)
    return nnx.merge(graph, jax.device_put(weights, replicated(mesh)))


def batch_size_on(mesh: Mesh) -> int:
    """Returns the number of canvases that inference embeds at once on these devices."""
    return rows_at_once(mesh, on_cpu=8, on_each_accelerator=64)


def embed_canvases(
    network: Network, canvases: Iterable[Canvas], mesh: Mesh
) -> Float[np.ndarray, "prints width"]:
    """Returns a matrix with the unit vector of each canvas as a row."""
    vectors = _embed_each(network, canvases, mesh)
    return np.fromiter(vectors, np.dtype((np.float32, (network.width,))))


def unit_vectors(network: Network, canvases: Canvas) -> Float[Array, "batch width"]:
    """Runs a network on one batch at full precision, and scales its outputs to unit length."""
    # Augmentation makes floats of these, so a user's `image - 128` must not wrap around here.
    stored = canvases.only([name for name in ("image", "map", "ridge_field") if name in canvases])
    canvases |= stored.apply(lambda part: part.astype(np.float32))
    # The default precision of TPUs and GPUs would move scores against stored thresholds.
    with jax.default_matmul_precision("highest"):
        return unit(network(canvases))


def _embed_each(
    network: Network, canvases: Iterable[Canvas | None], mesh: Mesh
) -> Iterator[Float[np.ndarray, " width"] | None]:
    """Pads every batch, so that one compiled program serves any number of prints."""
    batch_size = batch_size_on(mesh)
    graph, weights = nnx.split(network)
    weights = jax.device_put(weights, replicated(mesh))
    canvases = iter(canvases)
    while batch := list(itertools.islice(canvases, batch_size)):
        vectors: Iterator[np.ndarray] = iter([])
        if usable := [canvas for canvas in batch if canvas is not None]:
            padded = stack(usable, network.reads).apply(lambda part: pad_rows(part, batch_size))
            vectors = iter(
                np.array(_forward_on(mesh)(graph, weights, jax.device_put(padded, by_rows(mesh))))
            )
        yield from (None if canvas is None else next(vectors) for canvas in batch)


@functools.cache
def _forward_on(mesh: Mesh) -> Any:
    def _forward(graph: nnx.GraphDef[Network], weights: nnx.State, canvases: Canvas) -> Array:
        network = nnx.merge(graph, weights)
        network.set_attributes(resample_by=method_for(platform_of(mesh)), raise_if_not_found=False)
        return unit_vectors(network, canvases)

    return jax.jit(_forward, static_argnums=0, compiler_options=compiler_options(mesh))
