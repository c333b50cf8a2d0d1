"""Checks the data that a launched command would make, and every network that it would train.

This is the only module of the launchers that imports JAX. It opens no GPU or TPU.
"""

import contextlib
import dataclasses
import functools
import json
import logging
import math
import os
import posixpath
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, cast
from unittest import mock

import jax
from ml_collections import ConfigDict

from fpvit.base.errors import InputError, unknown
from fpvit.base.hardware import Hardware, find_hardware
from fpvit.base.storage import any_path, decode_document, is_remote, local_path
from fpvit.base.terminal import aligned
from fpvit.cli.data import estimate
from fpvit.cli.launchers.shell import Access
from fpvit.configs.reproductions import REPRODUCTIONS
from fpvit.data import dataset, records
from fpvit.data.labels import FoldSettings
from fpvit.data_prep.costs import Estimate
from fpvit.inference import hub
from fpvit.inference.checkpoints import require_savable
from fpvit.inference.model import load_model
from fpvit.inference.model_files import DOCUMENT as MODEL_DOCUMENT
from fpvit.inference.model_files import IN_WORKDIR, model_path
from fpvit.inference.runs import EER, METRICS, RUN, SWEEP, decode_run
from fpvit.networks.published import HUB, is_published
from fpvit.networks.table import from_training_config
from fpvit.prints.canvas import CanvasSettings
from fpvit.training import dry_run, sweep
from fpvit.training.config import (
    PRESETS,
    REMOVED_PRESETS,
    config_for_run,
    flatten,
    load_config,
    require_divisible,
)
from fpvit.training.job import (
    differences,
    initial_weights,
    make_plan,
    steps_of,
    warn_of_epochs,
    warn_of_no_places,
)
from fpvit.training.paper import study
from fpvit.training.recipe import canvas_of, in_recipe_keys, network_of, read_recipe
from fpvit.training.validation import ValidationSet, deciding_names, names_of, open_sets

log = logging.getLogger(__name__)

_SOME_CORES = (100, 1000)  # These stand in for machines that are not known.
_ANY_LENGTH = 1 << 30  # This stands in for a run's epochs, and exceeds any length that it has had.


@dataclasses.dataclass(frozen=True)
class Sizes:
    """Holds the facts about a data set that shape a training step."""

    canvas: CanvasSettings = dataclasses.field(default_factory=CanvasSettings)
    fingers: int = 1000
    most_minutiae: int = 128


@dataclasses.dataclass(frozen=True)
class Training:
    """Describes one network that the command trains."""

    name: str
    config: ConfigDict
    key: str = "batch_size"  # This key of the command's config sets the batch size.
    init_from: str | None = None
    fold: int | None = None
    # Inside this context, a message about the run's config names the command's own keys.
    wording: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext
    folder: str = ""  # A run of a sweep has this folder in the workdir.


@dataclasses.dataclass(frozen=True)
class Preflight:
    """Holds the networks that a command trains, and the data that it trains them on."""

    trainings: Sequence[Training]
    data: Sequence[str] = ()
    only_shards: bool = False  # Otherwise the data may also be images.
    assumed: Sizes = dataclasses.field(default_factory=Sizes)  # These stand in for unread data.
    config_file: str | None = None  # This is None for a preset.
    workdir: str | None = None  # This is given for `train`.
    swept: Sequence[str] = ()  # These are the keys of its --sweep.
    validate: Sequence[str] = ()
    ignore_memory: bool = False
    mix: Sequence[float] | None = None  # These are the shares of the data sets of `train`.
    # An earlier command of the job has yet to write these inputs. Shards have their planned sizes.
    pending: Mapping[str, dict[str, Any] | None] = dataclasses.field(default_factory=dict)

    @property
    def bucket_documents(self) -> list[str]:
        """Returns the objects that `run` reads if it may reach buckets."""
        files = (SWEEP.file, RUN.file) if self.workdir else ()
        run = [f"{self.workdir}/{file}" for file in files]
        data = [_document_url(path) for path in self.data if path not in self.pending]
        return list(filter(is_remote, [*data, *run]))

    def require_divisible(self, devices: int) -> None:
        """Refuses a batch or a mesh that does not divide among so many devices."""
        for training in self.trainings:
            with sweep.naming(training.folder):
                require_divisible(training.config, devices, key=training.key)

    def run(self, hardware: Hardware | None, access: Access) -> None:
        """Checks every network for `hardware`, and logs what each step takes.

        None stands for a TPU whose type is not known.
        """
        if hardware is None:
            devices = math.lcm(*(training.config.mesh.fsdp or 1 for training in self.trainings))
            hardware = find_hardware(f"tpu-{devices}")
            log.info("The TPU's type is not known, so its memory and size are not checked.")
        documents = {path: self._document(path, access) for path in self.data}
        if self.only_shards and len(self.data) > 1:
            self._require_mixable(documents)
        sizes, are_known = self._sizes(documents)
        if self.workdir:
            self._require_resumable(self.workdir, list(documents.values()), access)
        # `prepare` learns its window only from the images.
        is_exact = all(one and "content_digest" in one for one in documents.values())
        sets = list(self._validation_sets(sizes.canvas if is_exact else None, access))
        checked: list[dict[str, Any]] = []
        for training in self.trainings:
            values = flatten(training.config) | {"seed": 0}
            if self.swept and values in checked:
                continue
            checked.append(values)
            log.info("Checking the training step of %s for %s.", training.name, hardware.name)
            # Loading a model sets a variable, which sbatch would hand on to the job.
            with training.wording(), mock.patch.dict(os.environ):
                if training.init_from not in self.pending:
                    _check_start(training, sizes.canvas if are_known else None, access)
                report = dry_run.rehearse(
                    training.config,
                    hardware,
                    **vars(sizes),
                    steps=training.config.total_steps or _ANY_LENGTH,
                    key=training.key,
                    ignore_memory=self.ignore_memory,
                )
                if self.only_shards:
                    _require_pictures({**self.pending, **documents}, report.parts)
                    _warn_of_epochs(training.config, documents)
                    if all(documents.values()):
                        warn_of_no_places(training.config, [*filter(None, documents.values())])
                for prints in sets:
                    prints.require_parts(
                        [part for part in report.parts if part in records.PICTURES]
                    )
            log.info(aligned(report.facts()))

    def _validation_sets(
        self, canvas: CanvasSettings | None, access: Access
    ) -> Iterator[ValidationSet]:
        """Opens the sets of --validate that are in reach, which refuses unfit ones.

        `canvas` is that of the training data, if it is known.
        """
        for path in self.validate:
            if path in self.pending:
                if canvas and (planned := self.pending[path]) and "content_digest" in planned:
                    own = CanvasSettings.from_dict(planned["canvas"])
                    own.require_same(canvas, path, "the shards to train on")
            elif place := _within_reach(path, access):
                settings = canvas or self.assumed.canvas
                if canvas is None and dataset.holds_shards(place):
                    settings = dataset.Dataset(place).settings
                yield from open_sets([place], settings).values()
            else:
                log.info("%s was not read from here, so the workers will check it.", path)

    def _require_resumable(
        self, workdir: str, data: Sequence[dict[str, Any] | None], access: Access
    ) -> None:
        """Refuses a workdir that holds another sweep or another run's model, as `train` would."""

        def read(name: str) -> bytes | None:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                if is_remote(workdir) and access.read_object:
                    return access.read_object(f"{workdir}/{name}")
                if access.same_disk and not is_remote(workdir):
                    return (local_path(workdir) / name).read_bytes()
            return None

        of_sweep, of_run = read(SWEEP.file), read(RUN.file)
        if of_run if self.swept else of_sweep:
            found = "one run, and not a sweep" if self.swept else "a sweep, and not one run"
            raise InputError(f"{workdir} holds {found}. Choose a new --workdir.")
        begun = {"": of_run}
        if of_sweep:
            place = cast(Path, f"{workdir}/{SWEEP.file}")
            earlier = decode_document(of_sweep, place, SWEEP.kind, SWEEP.version, SWEEP.needs)
            if (keys := " ".join(sorted(self.swept))) != earlier["keys"]:
                SWEEP.refuse(workdir, [f"keys={earlier['keys']} (now {keys})"])
            names = earlier["runs"].keys() & {training.folder for training in self.trainings}
            begun = {name: read(f"{name}/{RUN.file}") for name in sorted(names)}
        for training in self.trainings:
            folder = posixpath.join(workdir, training.folder).rstrip("/")
            if (record := begun.get(training.folder)) and _is_trained(read, training.folder):
                RUN.refuse(folder, self._changes(decode_run(record, folder), training, data))

    def _changes(
        self, run: dict[str, Any], training: Training, data: Sequence[dict[str, Any] | None]
    ) -> list[str]:
        """Describes how a recorded run differs from `training`, as far as can be told from here."""
        identity = None
        if all(data) and self.pending.keys().isdisjoint(self.data):
            identities = [_identity_for(run, document) for document in data if document]
            identity = dataset.identity_of(identities, self.mix)
        # The workers resolve --init-from on their own disks, so they compare that.
        changes = differences(run, training.config, identity, None, training.fold)
        chosen_on = sorted(run.get("chosen_on", {}))
        if not changes and chosen_on != deciding_names(training.config, names_of(self.validate)):
            return [f"other prints to choose the model by (--validate {' '.join(chosen_on)})"]
        return changes

    def _require_mixable(self, documents: Mapping[str, dict[str, Any] | None]) -> None:
        """Refuses data sets that `train` would not mix, as far as they could be read."""
        dataset.require_mixable(
            [
                (path, CanvasSettings.from_dict(document["canvas"]), document["content_digest"])
                for path in self.data
                if (document := documents[path]) and "content_digest" in document
            ]
        )

    def _sizes(self, documents: Mapping[str, dict[str, Any] | None]) -> tuple[Sizes, bool]:
        """Returns the sizes of the data, and whether they were read and not assumed."""
        known = [document for document in documents.values() if document]
        sizes = self.assumed
        if known:
            sizes = Sizes(
                CanvasSettings.from_dict(known[0]["canvas"]),
                # `train` mixes its data sets, and the other commands train on each alone.
                (sum if self.only_shards else max)([document["fingers"] for document in known]),
                max(document["most_minutiae"] for document in known),
            )
        if not self.only_shards:  # Prints that are yet to be prepared may have more fingers.
            sizes = dataclasses.replace(sizes, fingers=max(sizes.fingers, self.assumed.fingers))
        if not known:
            log.info(
                "%s, so the check assumes a canvas of %d px, %s fingers and at most %d minutiae.",
                f"No shards were read from {' or '.join(self.data)}"
                if self.data
                else "The shards do not exist yet",
                *(sizes.canvas.size_px, f"{sizes.fingers:,}", sizes.most_minutiae),
            )
        return sizes, bool(known)

    def _document(self, path: str, access: Access) -> dict[str, Any] | None:
        """Returns the fpvit.json of shards, or None if there is none within reach."""
        if path in self.pending:
            return self.pending[path]
        if is_remote(path):
            return self._bucket_document(_document_url(path), access)
        if not (dataset.holds_shards(local_path(path)) or (access.same_disk and self.only_shards)):
            return None
        shards = dataset.Dataset(path)
        for training in self.trainings if self.only_shards else ():
            if training.fold is None or path == self.data[0]:  # A fold divides only the first set.
                with training.wording():
                    make_plan(training.config, shards.labels, list(shards.failed), training.fold)
        return shards.document

    def _bucket_document(self, url: str, access: Access) -> dict[str, Any] | None:
        try:
            content = access.read_object(url) if access.read_object else None
        except FileNotFoundError:
            if not self.only_shards:
                return None
            raise InputError(
                f"{url.rpartition('/')[0]} holds no prepared shards. Make them with: "
                "fpvit prepare IMAGES --out DIR"
            ) from None
        if content is None:
            return None
        return decode_document(content, cast(Path, url), records.KIND, records.VERSION)


@dataclasses.dataclass(frozen=True)
class DataPreflight:
    """Holds a `synthesize` or `prepare` command, whose own dry run makes the checks."""

    given: Mapping[str, Any]  # These are the values of all its flags.
    out: str
    source: str | None = None  # Only `prepare` has one.
    planned: dict[str, Any] | None = None  # This is what is known of the shards' fpvit.json.
    is_source_pending: bool = False

    @property
    def bucket_documents(self) -> list[str]:
        """Returns the objects that `run` reads through its `Access`."""
        if self.source or not is_remote(self.out):
            return []
        return [f"{self.out.rstrip('/')}/{name}" for name in (records.DOCUMENT, dataset.BEGUN)]

    def run(self, cores: int | None, access: Access) -> None:
        """Refuses what the command would refuse, and logs its time on `cores` and its storage."""
        log.info("Measuring a sample of %s on this machine's cores.", self.out)
        try:
            if self.source and not self._has_source(self.source, access):
                log.warning("%s cannot be read from here, so there is no estimate.", self.source)
                return
            found = self._estimate(access)
        except OSError as error:  # The workers may have access that this machine lacks.
            log.warning("The data could not be read, so there is no estimate: %s", error)
            return
        log.info(aligned(found.facts(*([cores] if cores else _SOME_CORES))))

    def _has_source(self, source: str, access: Access) -> bool:
        if self.is_source_pending:
            return False
        if access.read_object is None:  # A dry run may be tried before the bucket is set up.
            with contextlib.suppress(InputError):
                return any_path(source).exists()
            return False
        exists = any_path(source).exists()
        if not exists and is_remote(source):
            raise InputError(f"{source} does not exist. The job would start only to fail.")
        return exists

    def _estimate(self, access: Access) -> Estimate:
        """Estimates for the real --out if that is in reach, and else for a stand-in."""
        is_in_reach = is_remote(self.source) if is_remote(self.out) else access.same_disk
        if is_in_reach:
            return estimate(self.given)
        with tempfile.TemporaryDirectory() as folder:
            # Its two documents say what a synthetic set holds. Without the rest, it is unfinished.
            for url in self.bucket_documents:
                with contextlib.suppress(FileNotFoundError):
                    if access.read_object and (content := access.read_object(url)):
                        Path(folder, dataset.UNFINISHED).mkdir(exist_ok=True)
                        Path(folder, url.removeprefix(self.out).lstrip("/")).write_bytes(content)
            try:
                return estimate({**self.given, "out": folder})
            except InputError as error:
                raise InputError(str(error).replace(folder, self.out.rstrip("/"))) from error


def for_data(given: Mapping[str, Any], is_source_pending: bool) -> DataPreflight:
    """Plans a `synthesize` or `prepare` command, whose flags are `given`."""
    planned = None
    if "source" in given or given["shards"]:
        sizes = Sizes(CanvasSettings.from_dict(given["canvas"]))
        planned = dataclasses.asdict(sizes) | {"pictures": not given["no_pictures"]}
        planned |= {"synthetic": "fingers" in given, "places": given.get("places")}
        if "fingers" in given:  # `prepare` learns its fingers and its window only from the images.
            planned |= {"fingers": given["fingers"], "content_digest": given["out"]}
            planned["prints"] = given["fingers"] * given["impressions"]
    else:
        local_path(given["out"])  # Image files cannot go to a bucket.

    return DataPreflight(given, given["out"], given.get("source"), planned, is_source_pending)


def for_train(given: Mapping[str, Any]) -> Preflight:
    """Loads the config of each run of a `train` command, whose flags are `given`."""
    source, data, workdir = given["config"], given["data"], given["workdir"].rstrip("/")
    require_savable(workdir)
    is_recorded = source is None or source in REMOVED_PRESETS
    trainings, start, fold = [], given["init_from"], given["fold"]
    for name, overrides in sweep.runs_of(given["sweep"], given["overrides"]).items():
        wording = functools.partial(sweep.naming, name)
        with wording():
            if is_recorded:  # Only then is the workdir opened, which may take access to its bucket.
                config = config_for_run(source, any_path(f"{workdir}/{name}"), overrides)
            else:
                config = load_config(source, overrides)
            if fold is not None:
                FoldSettings(**config.folds).require(fold)
            deciding_names(config, names_of(given["validate"]))
        title = name or source or "the run"
        trainings.append(
            Training(title, config, init_from=start, fold=fold, wording=wording, folder=name)
        )
    return Preflight(
        trainings,
        data,
        only_shards=True,
        config_file=None if is_recorded or source in PRESETS else source,
        workdir=workdir,
        swept=list(overrides.keys() - given["overrides"].keys()),
        validate=given["validate"],
        mix=dataset.checked_weights(given["mix"], len(data)),
    )


def for_reproduce(given: Mapping[str, Any]) -> Preflight:
    """Loads the config of a `reproduce` command, whose flags are `given`."""
    require_savable(given["workdir"])
    whole = study.load_reproduction(given["config"], given["overrides"])
    study.choose_folds(whole, given["folds"])
    starts = given["init_from"]
    for model in starts.keys() - set(whole.models):
        raise unknown("model", model, whole.models)
    trainings = []
    for model in study.choose_models(given["models"]):
        # The two stages differ only in their length, so one step stands for both.
        config, _ = (study.run_config(whole, model, one) for one in study.STAGES)
        key = f"own.{model}.batch_size" if whole.own[model].batch_size else "train.batch_size"
        wording = functools.partial(_in_keys_of_reproduce, model, key)
        trainings.append(Training(model, config, key, starts.get(model), wording=wording))
    assumed = Sizes(CanvasSettings(**whole.canvas))
    if given["pretrain"] is None:
        assumed = dataclasses.replace(assumed, fingers=whole.synthetic.fingers)
    data = [path for path in (given["pretrain"], given["finetune"]) if path]
    file = None if given["config"] in REPRODUCTIONS else given["config"]
    return Preflight(trainings, data, assumed=assumed, config_file=file)


def for_recipe(given: Mapping[str, Any]) -> Preflight:
    """Loads the config of a `recipe` command, whose flags are `given`."""
    for path in filter(None, (given["workdir"], given["real"])):
        local_path(path)
    recipe = read_recipe(given["config"], given["overrides"])
    name = network_of(recipe)
    config, wording = load_config(recipe[name].train), functools.partial(in_recipe_keys, name)
    trainings = [Training(name, config, f"{name}.train.batch_size", wording=wording)]
    return Preflight(trainings, assumed=Sizes(canvas_of(recipe), fingers=recipe.synthetic.fingers))


FOR_TRAINING = {"train": for_train, "reproduce": for_reproduce, "recipe": for_recipe}


def check_on_hub(model: str, access: Access) -> None:
    """Refuses a model that the job could not fetch. Nodes that share this disk find it cached."""
    if not access.same_disk:
        hub.require_public(model)
    jax.config.update("jax_platforms", "cpu")
    with mock.patch.dict(os.environ):
        load_model(model)


def _identity_for(run: dict[str, Any], document: dict[str, Any]) -> str:
    """Returns the identity of shards for a run, which keeps to the fingers that it began with."""
    begun = {one["identity"] for one in run["data"].get("sets", [run["data"]])}
    earlier = [one["content_digest"] for one in document.get("earlier", [])]
    return next((one for one in earlier if one in begun), document["content_digest"])


def _is_trained(read: Callable[[str], bytes | None], run: str) -> bool:
    """Tells whether the run in this folder of the workdir has validated or exported a later step.

    Fine-tuning exports its start at once, and keeps that until a checkpoint is as good.
    """
    if (model := read(posixpath.join(run, IN_WORKDIR, MODEL_DOCUMENT))) is None:
        return False
    with contextlib.suppress(ValueError, LookupError, TypeError):
        if json.loads(model)["training"]["step"] == 0:
            lines = (read(posixpath.join(run, METRICS)) or b"").splitlines()
            return any(EER.encode() in line for line in lines[1:])
    return True


def _within_reach(path: str, access: Access) -> Path | None:
    """Returns the place that the workers will see at `path`, if this machine may read it."""
    if not is_remote(path):
        return local_path(path) if access.same_disk else None
    with contextlib.suppress(InputError):  # The workers may have access that this machine lacks.
        return any_path(path) if access.read_object else None
    return None


def _warn_of_epochs(config: ConfigDict, documents: Mapping[str, dict[str, Any] | None]) -> None:
    prints = 0
    for document in documents.values():
        if not (document and document.get("prints")):
            return
        share = min(1, config.most_fingers / document["fingers"]) or 1
        prints += math.ceil(share * document["prints"])
    drawn = steps_of(config, prints) * config.batch_size
    warn_of_epochs(drawn / prints, " and ".join(documents))


def _require_pictures(documents: Mapping[str, dict[str, Any] | None], parts: Sequence[str]) -> None:
    for path, document in documents.items():
        if document and not document.get("pictures", True) and {*parts} & {*records.PICTURES}:
            raise InputError(
                f"The network reads the pictures, which --no-pictures leaves out of {path}."
            )


def _document_url(shards: str) -> str:
    return f"{shards.rstrip('/')}/{records.DOCUMENT}"


def _check_start(training: Training, canvas: CanvasSettings | None, access: Access) -> None:
    """Checks that the weights of --init-from fit the network, if they are on this machine."""
    if (start := training.init_from) is None:
        return
    elsewhere = is_remote(start) or start.startswith(HUB)
    if elsewhere or not (access.same_disk or model_path(start).exists()):
        log.info("%s is not on this machine, so the workers will check it.", start)
        return
    # The variable JAX_PLATFORMS would do the same, but sbatch would hand it on to the job.
    jax.config.update("jax_platforms", "cpu")
    if canvas is None:  # An assumed canvas must not get the weights refused.
        canvas = CanvasSettings() if is_published(start) else load_model(start).canvas
    initial_weights(start, from_training_config(training.config.model), canvas, "to train on")


@contextlib.contextmanager
def _in_keys_of_reproduce(model: str, key: str) -> Iterator[None]:
    try:
        with study.in_our_keys(study.PRETRAIN, model):
            yield
    except InputError as error:  # The key of the batch size was whole already.
        raise InputError(str(error).replace(f"train.{key}", key)) from error
