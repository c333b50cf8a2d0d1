"""Gathers what a training run is made of: its prints, its steps and its initial weights.

A job checks all of that before anything is written. It then records it in the workdir, so that only
the same run resumes there.
"""

import contextlib
import functools
import json
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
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
from fpvit.base.storage import StrPath, is_remote, remove_folder, require_empty
from fpvit.data.batches import Batches
from fpvit.data.dataset import Dataset, Mixture
from fpvit.data.labels import FOLDS, Folds, FoldSettings, Owners, hold_out, occurring, renumbered
from fpvit.data.records import Label, canvas_in
from fpvit.data.staging import staged
from fpvit.inference import hub, runs, trained_on
from fpvit.inference.checkpoints import intact_step, steps_done
from fpvit.inference.model import Model, load_model, save_model, single_networks, weights_of
from fpvit.inference.model_files import IN_WORKDIR, holds_model, recorded_name
from fpvit.inference.runs import CHECKPOINTS, METRICS, RUN, describe_data, holds_run, read_run
from fpvit.networks.layers import cudnn_fault
from fpvit.networks.published import convert, is_published, place_of, read_published
from fpvit.networks.table import from_training_config, require_settings, to_description
from fpvit.networks.vit import LAYER_KEYS, ViTConfig
from fpvit.prints.canvas import CanvasSettings
from fpvit.training.config import (
    config_identity,
    deciding_values,
    draw_of,
    flatten,
    lacks_margin,
    load_config,
    overridden,
)
from fpvit.training.step import Trainer
from fpvit.training.validation import ValidationSet, deciding_names

_MOST_RANKED = 1 << 16  # Of more training prints, a model records an evenly spread sample.
_MOST_EPOCHS = 500  # The presets take 30 to 150 on the data that they are meant for.
_LENGTH, _EXTENSIONS = ("epochs", "total_steps"), "optimizer.extensions"

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """A plan holds the division of a run's prints, and the sizes that follow from it."""

    used: np.ndarray  # These are the positions of the prints to train on.
    held_out: np.ndarray  # These are the positions of the prints to validate on.
    fingers: int  # This counts the fingers that are trained on.
    classes: int  # This is the most fingers of any fold, so that one compiled step serves them all.
    total_steps: int
    folds: Folds | None  # This is None for a run without --fold.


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
    validate: dict[str, ValidationSet] = field(default_factory=dict)  # The keys are their names.

    def __post_init__(self) -> None:
        self.data = _as_begun(self.workdir, self.data)
        facts = {"version": [__version__, jax.__version__], "data": self.data.identity}
        flags: dict[str, Any] = {"--fold": self.fold, "--init-from": self.init_from is None}
        flags["--validate"] = [(name, len(one.labels)) for name, one in self.validate.items()]
        hosts.require_alike({**facts, **flags, **flatten(self.config)})
        self.chosen_on = deciding_names(self.config, list(self.validate))
        done, recorded = hosts.on_writer(self._progress)
        before = None if recorded is None else load_config(ConfigDict(recorded))
        if before:
            self.config = _with_own_split(self.config, before)
        if self.only is None:
            self.plan = plan_mixture(self.config, self.data, self.fold)
        else:
            (shards,) = self.data.sets
            self.plan = _plan_for(self.config, shards.labels, self.only)
        self._finished_at = None  # This is set for a run that had finished, and is made longer.
        if before:
            length = steps_of(before, len(self.plan.used))
            self.config = _with_extensions(self.config, before, done, length, self.plan.total_steps)
            if done == length < self.plan.total_steps:
                self._finished_at = done
        self._parent = None if self.init_from is None else origin_of(self.init_from)
        hosts.on_writer(self._require_own_folder)
        hosts.require_shared(self.workdir)

    @functools.cached_property
    def trainer(self) -> Trainer:
        """Builds the step for this job's devices. A dry run for other hardware never uses it."""
        sizes = self.data.settings, self.plan.classes, self.plan.total_steps
        trainer = _trainer(json.dumps(self.config.to_dict()), *sizes, make_mesh(), registered())
        self.data.require_parts(trainer.required)
        for prints in self.validate.values():
            prints.require_parts(trainer.reads)
        return trainer

    def batches(self, data: Mixture) -> Batches:
        """Returns the run's batches, read from `data`, which is this job's or a copy of it."""
        config, trainer, draw_by = self.config, self.trainer, draw_of(self.config, len(data.sets))
        form = (trainer.parts, trainer.loss.in_pairs, config.most_minutiae, draw_by)
        return Batches(data, self.plan.used, config.batch_size, config.seed, *form)

    @contextlib.contextmanager
    def staged(self) -> Iterator[Mixture]:
        """Yields the job's data, read from local copies that last until the block ends."""
        with contextlib.ExitStack() as stack:
            sets = [one.extended or one for one in self.data.sets]
            copies = [stack.enter_context(staged(one, self.stage)) for one in sets]
            lacks_room = self.stage is None and any(is_remote(copy.path) for copy in copies)
            if any(hosts.exchange(lacks_room)):
                _log.warning(
                    "There is no room for a local copy of the shards, so every print is a request "
                    "to the bucket. --stage DIR on a larger disk is much faster."
                )
            yield self.data.read_from(copies)

    def resumable_step(self) -> int | None:
        """Returns the last intact step or None, and refuses a workdir that holds another run."""
        self.require_same_run()
        return intact_step(self.workdir / CHECKPOINTS)

    def require_same_run(self) -> None:
        """Refuses a workdir that holds another run, unless this is that run made longer."""
        workdir, begun = self.workdir, steps_done(self.workdir) > 0
        # Without checkpoints a run starts anew, but only the same run may replace a model.
        if not (begun or _holds_trained_model(workdir)):
            return
        run, inputs = read_run(workdir), (self.data.identity, self._parent, self.fold)
        changes = differences(run, self.config, *inputs, may_grow=begun, prints=len(self.plan.used))
        chosen_on = run.get("chosen_on", {})
        if not changes and chosen_on != self._chosen_on_identities:
            changes.append(
                f"other prints to choose the model by (--validate {' '.join(chosen_on)})"
            )
        RUN.refuse(workdir, changes)
        if run["init_from"] and not (begun or self._parent):
            raise InputError(f"{workdir} holds a fine-tuned model. Choose a new --workdir.")

    def warn(self) -> None:
        """Warns of settings that are likely to waste the run."""
        config = self.config
        for shards, epochs in zip(self.data.sets, self._epochs(), strict=True):
            warn_of_epochs(epochs, shards.path)
        if config.most_fingers > self.plan.fingers:
            words = f"{config.most_fingers:,}", f"{self.plan.fingers:,}"
            _log.warning("most_fingers is %s, but there are only %s to train on.", *words)
        warn_of_no_places(config, [shards.document for shards in self.data.sets])
        if lacks_margin(config):
            _log.warning("The loss %s has no margin. Set --config.loss.margin.", config.loss.kind)

    def initial_weights(self) -> tuple[dict[str, np.ndarray], dict[str, Any] | None]:
        """Returns the weights of `init_from` by name, and a record of how they were trained."""
        if self.init_from is None:
            return {}, None
        architecture, shards = from_training_config(self.config.model), self.data.sets[0]
        return initial_weights(self.init_from, architecture, shards.settings, shards.path)

    def keep_finished_model(self) -> None:
        """Copies the model of a finished run that goes on, since its next ones may be worse."""
        if self._finished_at and holds_model(self.workdir):
            copy = self.workdir / f"{IN_WORKDIR}_after_{self._finished_at}"
            save_model(load_model(self.workdir), copy)
            _log.info("The run is made longer. Its model until now stays in %s.", copy)

    def discard_start(self) -> None:
        """Removes the starting weights that an earlier try exported, if it got no further."""
        workdir = self.workdir
        if holds_run(workdir) and holds_model(workdir) and not _holds_trained_model(workdir):
            remove_folder(workdir / IN_WORKDIR)

    def claim(self, resuming: bool, before: dict[str, Any] | None) -> dict[str, Any]:
        """Records the run in its workdir, and returns what its models say about their training."""
        parent, documents = self._parent, [shards.document for shards in self.data.sets]
        if resuming:
            run = read_run(self.workdir)
            parent, before = run["init_from"], run["before"]
        sets = [{"path": str(s.path.absolute()), "identity": s.identity} for s in self.data.sets]
        data: dict[str, Any] = sets[0] | {"identity": self.data.identity}
        if len(sets) > 1:
            data |= {"sets": sets, "mix": self.data.weights}
        start = {"init_from": parent, "before": before, "fold": self.fold}
        record = {"config": self.config.to_dict(), "data": data, **start}
        record |= {"total_steps": self.plan.total_steps, "chosen_on": self._chosen_on_identities}
        RUN.write(self.workdir, record)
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
            "config_identity": config_identity(self.config),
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
    def epochs_in_words(self) -> str:
        """Says how often the whole run draws each print."""
        counts = [f"{one:,.0f}" if one >= 100 else f"{one:.3g}" for one in self._epochs()]
        if len(counts) == 1:
            return counts[0]
        return ", ".join(f"{n} of {s.path}" for n, s in zip(counts, self.data.sets, strict=True))

    @property
    def devices_in_words(self) -> str:
        """Says which devices and hosts the run uses, and in which precision."""
        mesh = self.trainer.mesh
        words = f"{mesh.size} {mesh.local_devices[0].device_kind} device(s)"
        if hosts.count() > 1:
            words += f" on {hosts.count()} hosts"
        if FSDP in mesh.shape:
            words += f", weights split over {mesh.shape[FSDP]}"
        return f"{words}, {self.trainer.runtime.dtype}"

    def _epochs(self) -> list[float]:
        """Returns the number of epochs of each data set."""
        sizes = [len(own) for _, own in self.data.divided(self.plan.used)]
        shares = self.data.weights or [size / sum(sizes) for size in sizes]
        drawn = self.plan.total_steps * self.config.batch_size
        return [drawn * share / size for share, size in zip(shares, sizes, strict=True)]

    @property
    def _chosen_on_identities(self) -> dict[str, str]:
        return {name: self.validate[name].identity for name in self.chosen_on}

    def _progress(self) -> tuple[int, dict[str, Any] | None]:
        """Returns the step of the last checkpoint, and the config of any run that has a result."""
        if not holds_run(self.workdir):
            return 0, None
        done = steps_done(self.workdir)
        has_result = done or _holds_trained_model(self.workdir)
        return done, read_run(self.workdir)["config"] if has_result else None

    def _require_own_folder(self) -> None:
        workdir = self.workdir
        if holds_run(workdir):
            return
        if (workdir / CHECKPOINTS).is_dir() and (workdir / METRICS).is_file():
            raise InputError(
                f"{workdir / RUN.file} is missing. Restore it from a copy, or choose a new "
                f"--workdir; --init-from {workdir} carries the weights over."
            )
        require_empty(workdir, "those of a run")


def differences(
    run: dict[str, Any],
    config: ConfigDict,
    data: str | None,
    init_from: str | None,
    fold: int | None,
    *,
    may_grow: bool = True,
    prints: int | None = None,
) -> list[str]:
    """Describes each way in which a recorded `run` was begun differently from this one.

    `data` is the identity of the shards. If it or `init_from` is None, it is not compared. With
    `may_grow`, a greater length is no difference. Epochs are compared with steps only if the number
    of training `prints` is given.
    """
    recorded = load_config(ConfigDict(run["config"]))
    before, now = flatten(recorded), deciding_values(_with_own_split(config, recorded))
    ignored = [_EXTENSIONS]
    if may_grow and not _is_shorter(config, recorded, prints):
        ignored += _LENGTH
    keys = [*now, *(key for key in before if key not in flatten(config))]
    changes = [
        f"{key}={before.get(key, 'unset')} (now {now.get(key, 'unset')})"
        for key in keys
        if before.get(key) != now.get(key) and key not in ignored
    ]
    if data not in (None, run["data"]["identity"]):
        changes.append(f"other data (it was in {describe_data(run)})")
    if init_from not in (None, run["init_from"]):
        changes.append(f"--init-from {run['init_from']}" if run["init_from"] else "no --init-from")
    if fold != run.get("fold"):
        changes.append("no --fold" if run.get("fold") is None else f"--fold {run['fold']}")
    return changes


def make_plan(
    config: ConfigDict, labels: Sequence[Label], failed: Sequence[Label], fold: int | None
) -> Plan:
    """Divides the prints by the given `fold`, or else by holding some subjects out.

    The `failed` prints have no record, but their subjects still have a place in the folds.
    """
    if fold is None:
        sizes = config.validation.share, config.validation.max_fingers
        used, held_out = hold_out(labels, *sizes, config.validation.seed)
        return replace(_plan_for(config, labels, used), held_out=held_out)
    settings = FoldSettings(**config.folds)
    settings.require(fold)
    folds = Folds(labels, failed, settings)
    used, held_out = (folds.positions(fold, part) for part in ("train", "validation"))
    plan = _plan_for(config, labels, used)
    classes = min(folds.most_fingers, config.most_fingers or folds.most_fingers)
    return replace(plan, held_out=held_out, classes=classes, folds=folds)


def plan_mixture(config: ConfigDict, data: Mixture, fold: int | None) -> Plan:
    """Divides each data set as a run on that set alone would.

    A `fold` divides only the first set, and the run trains on the whole of the others.
    """
    plans = []
    for index, shards in enumerate(data.sets):
        if fold is not None and index:
            plans.append(_plan_for(config, shards.labels, np.arange(len(shards), dtype=np.int32)))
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


def warn_of_epochs(epochs: float, shards: object) -> None:
    """Warns if a run draws each print so often that it will learn the prints by heart."""
    if epochs > _MOST_EPOCHS:
        _log.warning(
            "The run takes %s epochs of %s, so the network is likely to learn its prints by heart. "
            "Train on more fingers, or for fewer steps, as with --config.epochs=100",
            *(f"{epochs:,.0f}", shards),
        )


def warn_of_no_places(config: ConfigDict, documents: Sequence[dict[str, Any]]) -> None:
    """Warns if synthetic shards lack what a loss learns from. Real prints cannot have it."""
    is_synthetic = any(one.get("synthetic") for one in documents)
    if config.teaching.mate_weight and is_synthetic and not any(d.get("places") for d in documents):
        _log.warning(
            "teaching.mate_weight has no effect, since the data holds no places of minutiae. "
            "'fpvit synthesize --shards --places' makes shards that do."
        )


def origin_of(source: StrPath) -> str:
    """Returns the name under which a workdir records its --init-from."""
    return place_of(source) if is_published(source) else recorded_name(source)


def initial_weights(
    source: StrPath, architecture: Any, canvas: CanvasSettings, shards: object
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Returns the weights of `source` by dotted name, and a record of how they were trained.

    A fused model gives the weights of the member that is most like `architecture`.
    """
    if is_published(source) and not hub.holds_bundle(source):
        if isinstance(architecture, ViTConfig):
            plain = {key: getattr(ViTConfig, key) for key in LAYER_KEYS}
            require_settings(architecture, plain, source)
        published = read_published(source)
        return convert(published, architecture, canvas), {"published": published.name}
    model = load_model(source)
    canvas.require_same(model.canvas, shards, f"the model {source}")
    ours = to_description(architecture)

    def likeness(member: Model) -> tuple[bool, bool]:
        theirs = to_description(member.network.config)
        return theirs == ours, theirs["name"] == ours["name"]

    member = max(single_networks(model), key=likeness)
    require_settings(architecture, to_description(member.network.config), source)
    return weights_of(member.network), member.training


def _plan_for(config: ConfigDict, labels: Sequence[Label], used: np.ndarray) -> Plan:
    """Returns the plan of a run that trains on the prints at `used`, and validates on none."""
    owners = Owners.of(labels)
    if config.most_fingers:
        used = used[renumbered(owners.fingers[used]) < config.most_fingers]
    fingers = owners.finger_count(used)
    return Plan(used, used[:0], fingers, fingers, steps_of(config, len(used)), None)


def _holds_trained_model(workdir: Path) -> bool:
    """Tells whether a run has a model, other than the start that fine-tuning exports at once."""
    if not (holds_run(workdir) and holds_model(workdir)):
        return False
    with contextlib.suppress(InputError, KeyError):
        return runs.read_training(workdir)["step"] > 0 or runs.is_finished(workdir)
    return True


def _with_own_split(config: ConfigDict, before: ConfigDict) -> ConfigDict:
    """Keeps the split of a run that was begun when `seed` chose the held-out fingers too."""
    if not config.validation.seed and before.validation.seed == before.seed == config.seed:
        return overridden(config, {"validation.seed": config.seed})
    return config


def _with_extensions(
    config: ConfigDict, before: ConfigDict, done: int, old_steps: int, new_steps: int
) -> ConfigDict:
    """Notes in the config each time that the run was made longer, which its schedule depends on."""
    if new_steps < old_steps:
        return overridden(config, {_EXTENSIONS: ""})  # The run will be refused for its length.
    extensions = [before.optimizer.extensions]
    if new_steps > old_steps:
        extensions.append(f"{min(done, old_steps)}/{old_steps}")
    return overridden(config, {_EXTENSIONS: ",".join(filter(None, extensions))})


def _is_shorter(config: ConfigDict, before: ConfigDict, prints: int | None) -> bool:
    if prints is not None:
        return steps_of(config, prints) < steps_of(before, prints)
    if config.total_steps and before.total_steps:
        return config.total_steps < before.total_steps
    return not (config.total_steps or before.total_steps) and config.epochs < before.epochs


def _as_begun(workdir: Path, data: Mixture) -> Mixture:
    """Returns the data without any fingers that were added after the run in `workdir` began."""
    if not any(shards.document.get("earlier") for shards in data.sets) or not holds_run(workdir):
        return data
    if not (holds_model(workdir) or (workdir / CHECKPOINTS).is_dir()):
        return data
    recorded = read_run(workdir)["data"]
    begun = recorded.get("sets", [recorded])
    if len(begun) != len(data.sets):
        return data
    sets = [shards.as_it_was(one["identity"]) for shards, one in zip(data.sets, begun, strict=True)]
    for shards in sets:
        if shards.extended:
            _log.info(
                "%s has been extended. This run keeps to the %s prints that it began with; a new "
                "--workdir trains on all of them.",
                *(shards.path, f"{len(shards):,}"),
            )
    mixture = Mixture(sets)
    mixture.weights = data.weights
    return mixture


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
