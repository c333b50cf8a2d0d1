"""Keeps a run's folder: its config, its data and its log, so that only the same run resumes."""

import contextlib
import hashlib
import json
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict
from tensorboardX import SummaryWriter

from fpvit.base.checksums import damaged, is_intact, naming_damage, sealed, without_checksum
from fpvit.base.errors import InputError
from fpvit.base.storage import (
    decode_document,
    delivered,
    require_empty,
    upload_folder,
    write_bytes,
    write_document,
)
from fpvit.base.terminal import aligned
from fpvit.data.dataset import Dataset, Mixture, as_mixture
from fpvit.data.labels import FOLDS, Fold, read_folds
from fpvit.inference.model_files import holds_model, updated_record
from fpvit.networks.losses import LOSSES
from fpvit.networks.table import NETWORKS
from fpvit.training.config import built_in_defaults, flatten, load_config

# Writes each logged step to metrics.jsonl and to TensorBoard.

METRICS, BOARD = "metrics.jsonl", "tensorboard"
_UPLOAD_EVERY_S = 60

_log = logging.getLogger(__name__)


def read_metrics(workdir: Path, until: int | None = None) -> list[dict[str, float]]:
    """Returns one dict for each logged step, leaving out a last line that a kill cut short.

    With `until`, it reads no further than that step.
    """
    return list(map(without_checksum, logged_lines(workdir, until)))


def logged_lines(workdir: Path, until: int | None = None) -> Iterator[dict[str, Any]]:
    """Yields the verified lines of the log as they are stored, each with any checksum."""
    path = workdir / METRICS
    *lines, rest = path.read_bytes().split(b"\n") if path.exists() else [b""]
    # A power cut can leave NUL bytes in place of the last lines, which a resumed run does not need.
    if b"}" in rest.rstrip(b"\0")[:-1] or (b"\0" in rest and until is None):
        lines.append(rest + b"\0")
    for number, line in enumerate(lines, start=1):
        if (entry := _parsed(line)) is None:
            remedy = "Restore it from a copy, or delete that line, which the run can do without."
            raise damaged(path, f"line {number:,} is not as it was written", remedy)
        if until is None or entry["step"] <= until:
            yield entry
        if until is not None and entry["step"] >= until:
            return


def _parsed(line: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError):
        if is_intact(entry := json.loads(line)) and "step" in entry:
            figures = without_checksum(entry).values()
            return entry if all(isinstance(value, int | float) for value in figures) else None
    return None


class Logs:
    """Writes the logs of a run.

    Nothing in a bucket can be appended to, so the logs grow in a `local` folder and are uploaded.
    """

    def __init__(self, workdir: Path, local: Path, resumed_at: int | None) -> None:
        """Drops what was logged after the checkpoint, since those steps will be run again."""
        first_new = 0 if resumed_at is None else resumed_at + 1
        kept = [] if resumed_at is None else list(logged_lines(workdir, until=resumed_at))
        self.entries = list(map(without_checksum, kept))
        self._workdir, self._local, self._published = workdir, local, time.monotonic()
        write_bytes(local / METRICS, "".join(json.dumps(e) + "\n" for e in kept).encode())
        # The path is absolute, because tensorboardX takes a leading "s3:" or "gs:" for a bucket.
        self._board = SummaryWriter(str(local.absolute() / BOARD), purge_step=first_new)

    def write(self, step: int, values: dict[str, float]) -> None:
        """Logs the figures of one step."""
        self.entries.append({"step": step, **values})
        with (self._local / METRICS).open("a") as lines:
            print(json.dumps(sealed(self.entries[-1])), file=lines)
        for name, value in values.items():
            self._board.add_scalar(name, value, step)
        self._board.flush()
        if time.monotonic() - self._published > _UPLOAD_EVERY_S:
            self.publish()

    def publish(self) -> None:
        """Uploads the logs if the workdir is in a bucket."""
        if self._local != self._workdir:
            try:
                upload_folder(self._local, self._workdir)
            except Exception as error:  # gcsfs raises many kinds, and none should end a run.
                _log.warning("The logs could not be uploaded, and will be later (%s).", error)
        self._published = time.monotonic()

    def close(self) -> None:
        """Closes TensorBoard's writer."""
        self._board.close()


@contextlib.contextmanager
def open_logs(workdir: Path, resumed_at: int | None) -> Iterator[Logs]:
    """Opens the logs of a run for writing, and uploads them a last time after the block."""
    with delivered(workdir) as local, contextlib.closing(Logs(workdir, local, resumed_at)) as logs:
        yield logs


# Records a run's config and data in its folder, so that only the same run can resume there.

DOCUMENT = "run.json"
CHECKPOINTS = "checkpoints"
_KIND, _VERSION = "fpvit run", 1
# These keys do not change what a run learns, except by rounding.
_FREE_TO_CHANGE = {
    *("log_every", "checkpoint_every", "checkpoint_minutes", "keep_checkpoints"),
    *("input.workers", "input.cache"),
    *("precision", "attention", "resampling", "mesh.fsdp", "remat"),
}
_PARTS = "accumulation_steps"
# Release 0.1.0 put these keys into a config's identity whatever their values. The list never grows.
_ALWAYS_IDENTIFYING = {
    f"{section}{key}"
    for section, keys in {
        "": "seed batch_size epochs total_steps most_minutiae",
        "model.": "name patch_px width depth heads mlp_width use_map pool border_px layer_scale "
        "token_width stages channels bottleneck map_px",
        "loss.": "kind margin scale centre_weight map_weight",
        "optimizer.": "kind learning_rate final_share decay_power warmup_share weight_decay "
        "clip_norm",
        "augmentation.": "rotation_deg shift_px scale distortion_px lost_core_chance lost_core_px "
        "crop_chance drop_minutiae jitter_px reshape_fingers contrast noise",
        "validation.": "share max_fingers keep_best",
        "folds.": "count seed test_share validation_share",
    }.items()
    for key in keys.split()
}


def holds_run(path: Path) -> bool:
    """Tells whether `path` is the workdir of a training run."""
    return (path / DOCUMENT).is_file()


def describe_run(workdir: Path) -> str:
    """Returns a few lines that name the run's data and its last logged figures."""
    run, logged = read_run(workdir), read_metrics(workdir)
    facts = [("run", f"{workdir}, on the shards {_places_of(run)}")]
    if logged:
        facts.append(("last logged", " ".join(f"{k}={v:.6g}" for k, v in logged[-1].items())))
    return aligned(facts)


def _places_of(run: dict[str, Any]) -> str:
    """Names the shards of a run, and the weights with which it mixes them."""
    data = run["data"]
    places = " and ".join(one["path"] for one in data.get("sets", [data]))
    mix = " ".join(f"{share:.9g}" for share in data.get("mix") or [])
    return f"{places}, with --mix {mix}" if mix else places


def as_begun(workdir: Path, data: Mixture) -> Mixture:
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


def require_run_or_empty(workdir: Path) -> None:
    """Refuses a workdir that holds files of some other kind."""
    if not holds_run(workdir):
        if (workdir / CHECKPOINTS).is_dir() and (workdir / METRICS).is_file():
            raise InputError(
                f"{workdir / DOCUMENT} is missing. Restore it from a copy, or choose a new "
                f"--workdir; --init-from {workdir} carries the weights over."
            )
        require_empty(workdir, "a training run")


def config_identity(config: ConfigDict) -> str:
    """Returns a digest that is the same for all configs that learn the same model.

    A key that fpvit gained after release 0.1.0 counts only if it differs from its default, so that
    adding a key changes the identity of no stored run.
    """
    defaults = built_in_defaults(config)
    learnt = {
        key: value
        for key, value in _deciding_values(config).items()
        if key in _ALWAYS_IDENTIFYING or (key, value) not in defaults.items()
    }
    return hashlib.sha256(json.dumps(learnt, sort_keys=True).encode()).hexdigest()


def _deciding_values(config: ConfigDict) -> dict[str, Any]:
    """Returns the keys that decide what a run learns, with their values."""
    # Batch statistics and the pair loss, for example, see one part of a batch at a time.
    row_wise = NETWORKS[config.model.name].is_row_wise and LOSSES[config.loss.kind].is_row_wise
    free = {*_FREE_TO_CHANGE, _PARTS} if row_wise else _FREE_TO_CHANGE
    return {key: value for key, value in flatten(config).items() if key not in free}


def read_run(workdir: Path) -> dict[str, Any]:
    """Reads the record that `write_run` wrote."""
    return decode_run((workdir / DOCUMENT).read_bytes(), workdir / DOCUMENT)


def decode_run(content: bytes, place: Any) -> dict[str, Any]:
    """Reads such a record from its bytes. Messages name `place`."""
    run = decode_document(content, place, _KIND, _VERSION, ("config", "data", "before"))
    with naming_damage(place):
        data = {key: run["data"][key] for key in ("path", "identity")}
        return run | {"data": run["data"] | data, "init_from": updated_record(run.get("init_from"))}


def fold_of(workdir: Path) -> Fold | None:
    """Returns the fold that the run was trained for, or None if it had no `--fold`."""
    fold = read_run(workdir).get("fold")
    with naming_damage(workdir / FOLDS):
        return None if fold is None else read_folds(workdir / FOLDS)[fold]


def write_run(
    workdir: Path,
    config: ConfigDict,
    shards: Dataset | Mixture,
    init_from: str | None,
    before: dict[str, Any] | None,
    fold: int | None,
) -> None:
    """Records a run in its workdir. `before` says what the initial weights were trained on."""
    mixture = as_mixture(shards)
    sets = [{"path": str(one.path.absolute()), "identity": one.identity} for one in mixture.sets]
    data: dict[str, Any] = sets[0] | {"identity": mixture.identity}
    if len(sets) > 1:
        data |= {"sets": sets, "mix": mixture.weights}
    content = {"config": config.to_dict(), "data": data, "init_from": init_from, "before": before}
    write_document(workdir / DOCUMENT, _KIND, _VERSION, content | {"fold": fold})


def require_no_model_to_lose(
    workdir: Path,
    config: ConfigDict,
    shards: Dataset | Mixture,
    init_from: str | None,
    fold: int | None,
) -> None:
    """Checks a workdir that has no checkpoints. Only the same run may replace a model in it."""
    if holds_run(workdir) and holds_model(workdir):
        require_same_run(workdir, config, shards, init_from, fold)
        if read_run(workdir)["init_from"] and not init_from:
            raise InputError(f"{workdir} holds a fine-tuned model. Choose a new --workdir.")


def require_same_run(
    workdir: Path,
    config: ConfigDict,
    shards: Dataset | Mixture,
    init_from: str | None,
    fold: int | None,
) -> None:
    """Refuses to resume the run in `workdir` with another config, data set, parent or fold."""
    refuse_differences(workdir, differences(workdir, config, shards, init_from, fold))


def refuse_differences(workdir: object, changes: list[str]) -> None:
    """Raises an error that names the `changes`, if there are any."""
    if changes:
        raise InputError(
            f"{workdir} holds a run with {', '.join(changes)}. Restore that to resume, or choose "
            f"a new --workdir; --init-from {workdir} carries the weights over."
        )


def differences(
    workdir: Path,
    config: ConfigDict,
    shards: Dataset | Mixture,
    init_from: str | None,
    fold: int | None,
) -> list[str]:
    """Describes each way in which the run in `workdir` was begun differently from this one."""
    return differences_from(read_run(workdir), config, shards.identity, init_from, fold)


def differences_from(
    run: dict[str, Any],
    config: ConfigDict,
    data: str | None,
    init_from: str | None,
    fold: int | None,
) -> list[str]:
    """Does what `differences` does for a record of a run. `data` is the shards' identity."""
    before, now = flatten(load_config(ConfigDict(run["config"]))), _deciding_values(config)
    keys = [*now, *(key for key in before if key not in flatten(config))]
    changes = [
        f"{key}={before.get(key, 'unset')} (now {now.get(key, 'unset')})"
        for key in keys
        if before.get(key) != now.get(key)
    ]
    if data not in (None, run["data"]["identity"]):
        changes.append(f"other data (it was in {_places_of(run)})")
    if init_from not in (None, run["init_from"]):
        changes.append(f"--init-from {run['init_from']}" if run["init_from"] else "no --init-from")
    if fold != run.get("fold"):
        changes.append("no --fold" if run.get("fold") is None else f"--fold {run['fold']}")
    return changes
