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

from fpvit.base.checksums import sealed, without_checksum
from fpvit.base.errors import InputError
from fpvit.base.storage import (
    delivered,
    require_empty,
    upload_folder,
    write_bytes,
)
from fpvit.configs.base import built_in_defaults
from fpvit.data.dataset import Dataset, Mixture, as_mixture
from fpvit.inference.model_files import holds_model
from fpvit.inference.runs import (
    CHECKPOINTS,
    METRICS,
    RUN,
    describe_data,
    holds_run,
    logged_lines,
    read_run,
)
from fpvit.networks.losses import LOSSES
from fpvit.networks.table import NETWORKS
from fpvit.training.config import flatten, load_config

# Writes each logged step to metrics.jsonl and to TensorBoard.

BOARD = "tensorboard"
_UPLOAD_EVERY_S = 60

_log = logging.getLogger(__name__)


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
                f"{workdir / RUN.file} is missing. Restore it from a copy, or choose a new "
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
    RUN.write(workdir, content | {"fold": fold})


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
    RUN.refuse(workdir, differences(workdir, config, shards, init_from, fold))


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
        changes.append(f"other data (it was in {describe_data(run)})")
    if init_from not in (None, run["init_from"]):
        changes.append(f"--init-from {run['init_from']}" if run["init_from"] else "no --init-from")
    if fold != run.get("fold"):
        changes.append("no --fold" if run.get("fold") is None else f"--fold {run['fold']}")
    return changes
