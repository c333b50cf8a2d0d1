"""Gathers what a training run is made of, and checks it before anything is written."""

import functools
import json
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from fpvit import __version__
from fpvit.base import hosts
from fpvit.base.errors import InputError
from fpvit.base.mesh import FSDP, make_mesh
from fpvit.base.plugins import registered
from fpvit.base.storage import StrPath
from fpvit.data.batches import Batches
from fpvit.data.dataset import Dataset, Mixture
from fpvit.data.labels import FOLDS, Folds, FoldSettings, Owners, hold_out, occurring
from fpvit.data.records import Label, canvas_in
from fpvit.inference import trained_on
from fpvit.inference.model import load_model, weights_of
from fpvit.inference.model_files import recorded_name
from fpvit.inference.runs import CHECKPOINTS, read_run
from fpvit.networks.layers import cudnn_fault
from fpvit.networks.network import Network
from fpvit.networks.published import convert, is_published, place_of, read_published
from fpvit.networks.table import Fused, from_training_config, require_settings, to_description
from fpvit.networks.vit import LAYER_KEYS, ViTConfig
from fpvit.prints.canvas import CanvasSettings
from fpvit.training import workdir as run_folder
from fpvit.training.checkpoints import Checkpoints, intact_step
from fpvit.training.config import draw_of, flatten
from fpvit.training.step import Trainer

# Decides which prints a run trains and validates on, and for how many steps.


@dataclass(frozen=True)
class Plan:
    """A plan holds the division of a run's prints, and the sizes that follow from it."""

    used: np.ndarray  # These are the positions of the prints to train on.
    held_out: np.ndarray  # These are the positions of the prints to validate on.
    fingers: int  # This counts the fingers that are trained on.
    classes: int  # This is the most fingers of any fold, so that one compiled step serves them all.
    total_steps: int
    folds: Folds | None  # This is None for a run without --fold.


def make_plan(
    config: ConfigDict, labels: Sequence[Label], failed: Sequence[Label], fold: int | None
) -> Plan:
    """Divides the prints by the given `fold`, or else by holding some subjects out.

    The `failed` prints have no record, but their subjects still have a place in the folds.
    """
    if fold is None:
        sizes = config.validation.share, config.validation.max_fingers
        used, held_out = hold_out(labels, *sizes, config.seed)
        return replace(plan_for(config, labels, used), held_out=held_out)
    settings = FoldSettings(**config.folds)
    settings.require(fold)
    folds = Folds(labels, failed, settings)
    used, held_out = (folds.positions(fold, part) for part in ("train", "validation"))
    plan = plan_for(config, labels, used)
    return replace(plan, held_out=held_out, classes=folds.most_fingers, folds=folds)


def plan_for(config: ConfigDict, labels: Sequence[Label], used: np.ndarray) -> Plan:
    """Returns the plan of a run that trains on the prints at `used`, and validates on none."""
    fingers = Owners.of(labels).finger_count(used)
    return Plan(used, used[:0], fingers, fingers, steps_of(config, len(used)), None)


def plan_mixture(config: ConfigDict, data: Mixture, fold: int | None) -> Plan:
    """Divides each data set as a run on that set alone would.

    A `fold` divides only the first set, and the run trains on the whole of the others.
    """
    plans = []
    for index, shards in enumerate(data.sets):
        if fold is not None and index:
            plans.append(plan_for(config, shards.labels, np.arange(len(shards), dtype=np.int32)))
            continue
        try:
            plans.append(make_plan(config, shards.labels, list(shards.failed), fold))
        except InputError as error:
            if len(data.sets) == 1:
                raise
            raise InputError(f"{shards.path}: {error}") from error
    placed = list(zip(plans, data.starts.tolist(), strict=True))
    used = np.concatenate([plan.used + start for plan, start in placed])
    held_out = np.concatenate([plan.held_out + start for plan, start in placed])
    fingers, classes = sum(one.fingers for one in plans), sum(one.classes for one in plans)
    return Plan(used, held_out, fingers, classes, steps_of(config, len(used)), plans[0].folds)


def steps_of(config: ConfigDict, prints: int) -> int:
    """Returns the config's `total_steps`, or else the steps that its epochs take over `prints`."""
    return config.total_steps or math.ceil(config.epochs * prints / config.batch_size)


# Reads the earlier weights that a run starts from.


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


# Gathers what a training run is made of, and checks it before anything is written.

LESS_MEMORY = (
    "Any of --config.accumulation_steps=2, --config.remat=true and --config.mesh.fsdp=0 takes less."
)

_MOST_RANKED = 1 << 16  # Of more training prints, a model records an evenly spread sample.

_log = logging.getLogger(__name__)


@dataclass
class Job:
    """A job holds the config, data and workdir of one run. All hosts must make the same job."""

    config: ConfigDict
    data: Mixture
    workdir: Path
    init_from: StrPath | None
    fold: int | None
    stage: Path | Literal[False] | None
    # If this is given, the run trains on the prints at these positions, and validates on none.
    only: np.ndarray | None = None

    def __post_init__(self) -> None:
        self.data = run_folder.as_begun(self.workdir, self.data)
        facts: dict[str, Any] = {
            "version": [__version__, jax.__version__],
            "data": self.data.identity,
        }
        facts |= {"--fold": self.fold, "--init-from": self.init_from is None}
        hosts.require_alike(facts | flatten(self.config))
        if self.only is None:
            self.plan = plan_mixture(self.config, self.data, self.fold)
        else:
            (shards,) = self.data.sets
            self.plan = plan_for(self.config, shards.labels, self.only)
        self._parent = None if self.init_from is None else origin_of(self.init_from)
        hosts.on_writer(lambda: run_folder.require_run_or_empty(self.workdir))
        hosts.require_shared(self.workdir)

    @functools.cached_property
    def trainer(self) -> Trainer:
        """Builds the step for this job's devices. A dry run for other hardware never uses it."""
        sizes = self.data.settings, self.plan.classes, self.plan.total_steps
        trainer = _trainer(json.dumps(self.config.to_dict()), *sizes, make_mesh(), registered())
        self.data.require_parts((*trainer.reads, *trainer.parts))
        return trainer

    def batches(self, data: Mixture) -> Batches:
        """Returns the run's batches, read from `data`, which is this job's or a copy of it."""
        config, trainer, draw_by = self.config, self.trainer, draw_of(self.config, len(data.sets))
        form = (trainer.parts, trainer.loss.in_pairs, config.most_minutiae, draw_by)
        return Batches(data, self.plan.used, config.batch_size, config.seed, *form)

    def resumable_step(self) -> int | None:
        """Returns the last intact step or None, and refuses a workdir that holds another run."""
        folder = self.workdir / CHECKPOINTS
        begun = Checkpoints.latest_in(folder) is not None
        check = run_folder.require_same_run if begun else run_folder.require_no_model_to_lose
        check(self.workdir, self.config, self.data, self._parent, self.fold)
        return intact_step(folder)

    def initial_weights(self) -> tuple[dict[str, np.ndarray], dict[str, Any] | None]:
        """Returns the weights of `init_from` by name, and a record of how they were trained."""
        if self.init_from is None:
            return {}, None
        architecture, shards = from_training_config(self.config.model), self.data.sets[0]
        return initial_weights(self.init_from, architecture, shards.settings, shards.path)

    def claim(self, resuming: bool, before: dict[str, Any] | None) -> dict[str, Any]:
        """Records the run in its workdir, and returns what its models say about their training."""
        parent, documents = self._parent, [shards.document for shards in self.data.sets]
        if resuming:
            run = read_run(self.workdir)
            parent, before = run["init_from"], run["before"]
        run_folder.write_run(self.workdir, self.config, self.data, parent, before, self.fold)
        if self.plan.folds and self.fold is not None:
            self.plan.folds.write(self.workdir / FOLDS, self.fold)
        return {
            "data": " + ".join(document["source"] for document in documents),
            "data_identity": self.data.identity,
            "fold": self.fold,
            "prints": len(self.plan.used),
            "fingers": self.plan.fingers,
            "minutiae_from": sorted({code for one in documents for code in one["minutiae_from"]}),
            "total_steps": self.plan.total_steps,
            "config_identity": run_folder.config_identity(self.config),
            "before": before,
        }

    def record_of_prints(self, data: Mixture) -> dict[str, Any]:
        """Returns what models record of the training prints. It reads some of them from `data`."""
        return {trained_on.KEY: [_record_of(*part) for part in data.divided(self.plan.used)]}

    @property
    def data_in_words(self) -> str:
        """Says how many prints and fingers are trained on, and how many prints are held out."""
        used, held_out = len(self.plan.used), len(self.plan.held_out)
        words = f"{used:,} prints of {self.plan.fingers:,} fingers, {held_out:,} held out"
        if len(self.data.sets) == 1:
            return words
        parts = self.data.divided(self.plan.used)
        shares = self.data.weights or [len(own) / used for _, own in parts]
        each = [
            f"{100 * share:.3g}% of a batch from the {len(own):,} of {shards.path}"
            for (shards, own), share in zip(parts, shares, strict=True)
        ]
        return f"{words} ({', '.join(each)})"

    @property
    def devices_in_words(self) -> str:
        """Says which devices and hosts the run uses, and in which precision."""
        mesh = self.trainer.mesh
        words = f"{mesh.size} {mesh.local_devices[0].device_kind} device(s)"
        words += f" on {hosts.count()} hosts" * (hosts.count() > 1)
        words += f", weights split over {mesh.shape.get(FSDP)}" * (FSDP in mesh.shape)
        return f"{words}, {self.trainer.runtime.dtype}"


def _record_of(shards: Dataset, used: np.ndarray) -> dict[str, Any]:
    """Returns what a model records of the prints at the positions `used`."""
    owners, sample = shards.labels.owners, used
    if len(used) > _MOST_RANKED:
        sample = used[np.linspace(0, len(used) - 1, trained_on.MOST_SUBJECTS).astype(np.intp)]
    record = trained_on.record_of(
        shards.document["source"],
        shards.identity,
        owners.subjects_at(sample),
        lambda chosen: map(canvas_in, shards.read(sample[chosen], trained_on.READS)),
    )
    subjects = owners.subject_names[np.flatnonzero(occurring(owners.subjects[used]))]
    record |= {"prints": len(used), "subjects": len(subjects)}
    if origin := shards.document.get("synthetic"):
        record["synthetic"] = trained_on.synthetic_record(origin, subjects)
    return record


@functools.lru_cache(maxsize=1)
def _trainer(
    config: str, canvas: CanvasSettings, classes: int, total_steps: int, mesh: Mesh, _: object = ()
) -> Trainer:
    """Keeps the last trainer, so that folds that are run one after another compile once.

    The last argument holds the user's classes, so that an edited one gets a new trainer.
    """
    trainer = Trainer(ConfigDict(json.loads(config)), canvas, classes, total_steps, mesh)
    if trainer.runtime.attention != "cudnn":
        return trainer
    fault = next(filter(None, hosts.exchange(cudnn_fault(trainer.head_width))), None)
    if fault is None:
        return trainer
    problem = f"cuDNN's attention does not work on this GPU ({fault})."
    if trainer.config.attention == "cudnn":
        raise InputError(f"{problem} Use --config.attention=xla")
    _log.warning("%s Training uses XLA's, which is slower and takes more memory.", problem)
    return trainer.changed({"attention": "xla"})
