"""Saves, verifies and restores a run's checkpoints with Orbax, and reads a model from one.

A checkpoint is a folder that is named after its step. It holds the whole state of training, and a
description of the network, so that it can be exported by itself.

Orbax keeps no checksums, so the description has one for each array. Each host sums the blocks that
its devices hold, and a split array is never gathered. The record of an array is the shape of its
blocks and the sum of their CRC-32Cs, which any topology can verify.
"""

import contextlib
import dataclasses
import itertools
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import psutil
from etils import epath
from google_crc32c import extend

from fpvit.base import hosts
from fpvit.base.checksums import DAMAGED, Finding, damaged, examined, is_sealed
from fpvit.base.errors import InputError
from fpvit.base.storage import (
    absolute,
    check_document,
    is_remote,
    make_document,
    move_folder,
    remove_folder,
)
from fpvit.base.workers import on_daemon_thread
from fpvit.inference.model import Model, assemble, description_of
from fpvit.inference.model_files import IN_WORKDIR
from fpvit.inference.runs import CHECKPOINTS, METRICS, logged_lines
from fpvit.networks.network import by_name

_KIND, _VERSION = "fpvit checkpoint", 1
_METADATA = "_CHECKPOINT_METADATA"  # This file marks a step's folder. Only Orbax reads it.
_ITEM = "default"
_UNFINISHED = re.compile(rf"\d+{re.escape(ocp.utils.TMP_DIR_SUFFIX)}.*")
_NETWORK = "params.network."
# In a bucket's URL, gcsfs takes the first three for a pattern and TensorStore parses the others.
_NOT_IN_URLS = "[*?#%|"
_MOUNTED_BUCKETS = ("fuse.gcsfuse", "fuse")  # GKE's driver mounts a bucket with the second type.

_log = logging.getLogger(__name__)


class _Unreadable(InputError):
    """Orbax could not read a checkpoint. It reports a failed request as it does a damaged file."""


class _DiskPath(epath.gpath.PosixGPath):
    """This is a local path for Orbax, in which no name has a special meaning."""

    _uri_scheme = None  # Otherwise /gs/lab would be the bucket gs://lab.

    def glob(self, pattern: str) -> Iterator[Any]:
        """Matches `pattern` below this folder. etils would match the folder's own path too.

        Below "run[1]", Orbax would then find none of the arrays that it has just written.
        """
        return map(type(self), Path(self).glob(pattern))


class Checkpoints:
    """Keeps a run's checkpoints. Saves run in the background, and only a whole step counts.

    Orbax's CheckpointManager is not used, because it holds back one host's failed write until the
    other hosts have timed out. tests/base/test_libraries.py shows that.
    """

    def __init__(self, folder: Path, keep: int) -> None:
        require_savable(str(folder))
        self._folder, self._keep = folder, keep
        self._is_in_bucket = _is_in_bucket(folder)
        marking = ocp.path.atomicity.CommitFileTemporaryPath if self._is_in_bucket else None
        self._orbax = ocp.AsyncCheckpointer(
            ocp.CompositeCheckpointHandler(
                composite_options=ocp.CompositeOptions(temporary_path_class=marking)
            ),
            async_options=ocp.AsyncOptions(create_directories_asynchronously=False),
            file_options=ocp.options.FileOptions(None if self._is_in_bucket else 0o700),
            temporary_path_class=marking,
        )
        self._remover = ThreadPoolExecutor(1)
        self._removals: list[Future[None]] = []

    @staticmethod
    def latest_in(folder: Path) -> int | None:
        """Returns the last whole step in `folder`, or None. It makes and changes nothing."""
        return max(whole_steps(folder), default=None)

    def save(self, step: int, state: Any, model: Model) -> None:
        """Begins to save `state`, whose network is that of `model`."""
        content = description_of(model) | {"arrays": checksums_of(state)}
        described = make_document(_KIND, _VERSION, content)
        arguments = ocp.args.Composite(**{_ITEM: ocp.args.StandardSave(state)})
        options: Any = {"args": arguments, "force": True, "custom_metadata": described}
        # After a failed write, one of Orbax's threads can wait for ever and so prevent the exit.
        with naming_failed_writes(self._folder):
            on_daemon_thread(lambda: self._orbax.save(self._of(step), **options))

    def require_no_failure(self) -> None:
        """Raises an error if the save in the background has failed."""
        with naming_failed_writes(self._folder):
            self._orbax.check_for_errors()

    def tidy(self) -> None:
        """Waits for the save in progress, and removes old steps and any that a kill cut short.

        An old step stops counting at once, and its files are removed in the background.
        """
        with naming_failed_writes(self._folder):
            self._orbax.wait_until_finished()
        self._wait_for_removals()
        if not hosts.is_writer():
            return
        names = _names_in(self._folder)
        for name in filter(_UNFINISHED.fullmatch, names):  # The next save may need that name.
            remove_folder(self._folder / name)
        oldest = min(whole_steps(self._folder)[-self._keep :], default=0)
        for step in [self._folder / n for n in names if n.isdecimal() and int(n) < oldest]:
            if self._is_in_bucket:
                (step / _METADATA).unlink(missing_ok=True)
            else:
                step = step.rename(f"{step}{ocp.utils.TMP_DIR_SUFFIX}")
            self._removals.append(self._remover.submit(remove_folder, step))

    def restore(self, like: Any, step: int) -> Any:
        """Returns the state of a step, laid out as `like` is, whatever devices wrote it.

        It compares no checksums, since no host may hold a whole array. `intact_step` does that.
        """
        arguments = ocp.args.StandardRestore(like)
        try:
            with contextlib.closing(ocp.StandardCheckpointHandler()) as reader:
                return reader.restore(self._of(step) / _ITEM, args=arguments)
        except jax.errors.JaxRuntimeError:
            raise
        except Exception as error:  # Orbax wraps TensorStore's errors in a bare Exception.
            raise InputError(
                f"The checkpoint {self._folder / str(step)} cannot be read ({str(error)[:200]}). "
                "If that lasts, move it away to resume from the one before."
            ) from error

    def close(self) -> None:
        """Waits for the save and the removals in progress."""
        with self._remover, naming_failed_writes(self._folder):
            self._orbax.close()
        self._wait_for_removals()

    def _wait_for_removals(self) -> None:
        while self._removals:
            self._removals.pop().result()

    def _of(self, step: int) -> epath.Path:
        return for_orbax(self._folder) / str(step)


def require_savable(folder: str) -> None:
    """Refuses a place where Orbax would fail, lose checkpoints, or delete another run's."""
    if re.search("[\\ud800-\\udfff]", place := absolute(folder)):
        raise InputError(f"Checkpoints cannot be kept in {place!a}, whose name is not UTF-8.")
    if is_remote(folder) and (signs := [sign for sign in _NOT_IN_URLS if sign in folder]):
        raise InputError(
            f"Checkpoints cannot be kept in {folder}, because of its '{signs[0]}'. In a bucket, "
            f"choose a --workdir with none of {' '.join(_NOT_IN_URLS)}."
        )


def steps_done(workdir: Path) -> int:
    """Returns the step of a run's latest checkpoint, or 0 if it has none."""
    return Checkpoints.latest_in(workdir / CHECKPOINTS) or 0


def whole_steps(folder: Path) -> list[int]:
    """Lists the steps in `folder` whose save was finished, in ascending order."""
    return sorted(int(n) for n in _names_in(folder) if n.isdecimal() and _is_whole(folder / n))


def find_checkpoint(path: Path) -> Path | None:
    """Returns `path` if it is a step's folder, or else the latest step in it or its checkpoints."""
    if _holds_checkpoint(path):
        return path
    if (path / IN_WORKDIR).is_dir() and any((path / IN_WORKDIR).glob("weights-*")):
        # The run's model may have been that of an earlier, better step than the latest.
        remedy = f"Restore it from a copy, or name one step in {path / CHECKPOINTS}."
        raise damaged(path / IN_WORKDIR, "it lacks model.json", remedy)
    for folder in (path / CHECKPOINTS, path):
        if (step := Checkpoints.latest_in(folder)) is not None:
            return folder / str(step)
    return None


def intact_step(folder: Path) -> int | None:
    """Returns the last step in `folder` that is undamaged, or None if there are no steps.

    It raises an error if all are damaged, so that a run never starts again by itself.
    """
    require_savable(str(folder))  # Runs and dry runs ask this before they write anything.
    faults: list[InputError] = []
    for step in reversed(whole_steps(folder)):
        try:
            verify_checkpoint(folder / str(step))
        except InputError as error:
            if isinstance(error, _Unreadable) and is_remote(folder):
                raise  # The bucket may only be out of reach.
            faults.append(error)
        else:
            for fault in faults:
                _log.warning("%s The run goes on from step %d instead.", fault, step)
            return step
    if faults:
        raise InputError(
            f"{faults[0]} No earlier checkpoint is intact. To train from the first step again, "
            f"move {folder} away."
        ) from faults[0]
    return None


def set_aside_after(folder: Path, step: int) -> None:
    """Renames the damaged checkpoints after `step`, so that new ones can take their place."""
    for later in whole_steps(folder):
        if later > step:
            names = (folder / f"{later}.damaged{number or ''}" for number in itertools.count())
            move_folder(folder / str(later), aside := next(n for n in names if not n.exists()))
            _log.warning("The damaged checkpoint is now %s, which you can delete.", aside)


def verify_checkpoint(step: Path) -> bool:
    """Reads all of a checkpoint, and raises an error if it is damaged.

    Returns:
        Whether the checkpoint has checksums. Without them, it is only known to be readable.
    """
    described = _description_in(step)
    _read_arrays(step, described, network_only=False)
    return "arrays" in described


def load_checkpoint(folder: Path) -> Model:
    """Reads the network alone into this host's memory, whatever devices wrote it."""
    described = _description_in(folder)

    def read_weights() -> dict[str, np.ndarray]:
        arrays = _read_arrays(folder, described, network_only=True)
        return {name.removeprefix(_NETWORK): array for name, array in arrays.items()}

    return assemble(described, read_weights, folder)


def check_checkpoint(step: Path) -> Finding:
    """Reads every array of one checkpoint."""
    return examined(step, "checkpoint", lambda: verify_checkpoint(step))


def check_progress(workdir: Path) -> list[Finding]:
    """Checks a run's checkpoints and its log, and says from which step it can go on."""
    folder = workdir / CHECKPOINTS
    found = {step: check_checkpoint(folder / str(step)) for step in whole_steps(folder)}
    good = [step for step, finding in found.items() if finding.state != DAMAGED]
    advice = "No checkpoint is intact. --init-from can begin a new run from an intact model."
    if good:
        advice = (
            f"The same 'fpvit train' goes on from step {good[-1]:,}, and 'fpvit export --model "
            f"{folder / str(good[-1])} --format bundle' makes a model of that step."
        )
    findings = [
        one if step in good else dataclasses.replace(one, detail=f"{one.detail}\n{advice}")
        for step, one in found.items()
    ]
    # A step that was validated or is the last is logged and exported before it is saved.
    records = [_description_in(folder / str(step)).get("training", {}) for step in good]
    exported = [
        step
        for step, record in zip(good, records, strict=True)
        if record.get("validation_eer") is not None or step == record.get("total_steps")
    ]
    model = workdir / IN_WORKDIR
    if exported and not (model.is_dir() and any(model.iterdir())):
        findings.append(Finding(str(model), "model", DAMAGED, f"It is missing.\n{advice}"))
    if exported or (workdir / METRICS).exists():
        findings.append(check_log(workdir, max(exported, default=None)))
    return findings


def check_log(workdir: Path, reaches: int | None = None) -> Finding:
    """Checks each line of a run's log, and that the log has not lost the step `reaches`."""

    def verify() -> bool:
        lines = list(logged_lines(workdir))
        if reaches is not None and not any(line["step"] >= reaches for line in lines):
            remedy = "The run can go on without the missing lines."
            raise damaged(workdir / METRICS, f"it ends before step {reaches:,}", remedy)
        return all(map(is_sealed, lines))

    return examined(workdir / METRICS, "log", verify)


def for_orbax(folder: Path) -> epath.Path:
    """Returns a path as Orbax takes it. Orbax reaches a bucket with clients of its own."""
    return epath.Path(str(folder)) if is_remote(folder) else _DiskPath(folder.absolute())


@contextlib.contextmanager
def naming_failed_writes(folder: Path) -> Iterator[None]:
    """Turns a failure to write in `folder` into a message that says what to do."""
    try:
        yield
    except (InputError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # TensorStore raises ValueError, and gcsfs has its own kinds.
        if isinstance(error.__cause__, jax.errors.JaxRuntimeError):  # Another host has gone.
            raise error.__cause__ from None
        cause = re.sub(r" \[\w+='.*", "", str(error), flags=re.DOTALL)
        if len(cause) > 300:  # The system's reason comes last.
            cause = "... " + cause[-300:].partition(" ")[2]
        raise InputError(
            f"Writing to {folder} failed ({cause}). If the disk is full, free some space. Earlier "
            "checkpoints are intact, and the same command goes on from the last."
        ) from error


def _names_in(folder: Path) -> set[str]:
    """Returns the names of the folders in `folder`, and raises an error if the listing fails.

    Orbax's own listing would report no checkpoints in that case.
    """
    return {item.name for item in folder.iterdir() if item.is_dir()} if folder.is_dir() else set()


def _is_whole(step: Path) -> bool:
    """Tells whether the save of a step was finished.

    On disk, a step's folder gets its name last. In a bucket, Orbax marks a step with a commit file,
    which a copy from a disk lacks. Both kinds of step have the time of their commit.
    """
    if not _is_in_bucket(step):
        return True
    return (step / _METADATA).is_file() and bool(_metadata_of(step).commit_timestamp_nsecs)


def _is_in_bucket(path: Path) -> bool:
    """Tells whether a path is a URL or lies on gcsfuse, which by default renames no full folder."""
    if is_remote(path):
        return True
    types = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    mounts = filter(types.__contains__, map(str, [path.resolve(), *path.resolve().parents]))
    return types.get(next(mounts, "")) in _MOUNTED_BUCKETS


def _metadata_of(step: Path) -> ocp.metadata.StepMetadata:
    with _reading(step):
        return ocp.metadata.get_step_metadata(for_orbax(step))


@contextlib.contextmanager
def _reading(step: Path) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Orbax wraps TensorStore's errors in a bare Exception.
        raise _Unreadable(
            f"The checkpoint {step} cannot be read ({str(error)[:200]}). If that lasts, copy it "
            "again or move it away."
        ) from error


def _holds_checkpoint(path: Path) -> bool:
    """Tells whether `path` is the folder of one step, whole or not."""
    return (path / _METADATA).is_file() or (path / _ITEM / "_METADATA").is_file()


def _description_in(step: Path) -> dict[str, Any]:
    """Returns what a checkpoint says of its network and its arrays."""
    if not (described := _metadata_of(step).custom_metadata):
        raise damaged(f"The checkpoint {step}", f"its {_METADATA} is missing or incomplete")
    return check_document(described, step / _METADATA, _KIND, _VERSION)


def _read_arrays(
    step: Path, described: dict[str, Any], network_only: bool
) -> dict[str, np.ndarray]:
    """Returns a step's arrays by dotted name, after comparing them with any checksums."""
    with _reading(step), contextlib.closing(ocp.PyTreeCheckpointHandler()) as reader:
        item = for_orbax(step) / _ITEM
        wanted: Any = reader.metadata(item).tree
        if network_only:
            wanted = {"params": {"network": wanted["params"]["network"]}}
        in_memory = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), wanted)
        arguments = ocp.args.PyTreeRestore(wanted, in_memory, partial_restore=network_only)
        arrays = by_name(reader.restore(item, args=arguments))
    if "arrays" in described:
        prefix = _NETWORK if network_only else ""
        records = {n: one for n, one in described["arrays"].items() if n.startswith(prefix)}
        if names := changed_arrays(arrays, records):
            raise damaged(f"The checkpoint {step}", f"{names[0]} does not agree with its checksum")
    return arrays


def checksums_of(state: Any) -> dict[str, Any]:
    """Returns the record of each array by dotted name. All hosts must call this together."""
    arrays = by_name(state)
    own = [
        sum(
            _block_checksum(np.asarray(shard.data), [part.start or 0 for part in shard.index])
            for shard in array.addressable_shards
            if shard.replica_id == 0
        )
        for array in arrays.values()
    ]
    totals = map(sum, zip(*hosts.exchange(own), strict=True))
    return {
        name: {"block": list(array.sharding.shard_shape(array.shape)), "crc32c": total}
        for (name, array), total in zip(arrays.items(), totals, strict=True)
    }


def changed_arrays(arrays: Mapping[str, np.ndarray], records: Mapping[str, Any]) -> list[str]:
    """Returns the names of the arrays that are missing, unexpected or not as they were saved."""
    return [
        name
        for name in sorted({*arrays, *records})
        if name not in arrays
        or name not in records
        or _array_checksum(np.asarray(arrays[name]), records[name]["block"])
        != records[name]["crc32c"]
    ]


def _array_checksum(array: np.ndarray, block: Sequence[int]) -> int | None:
    if array.ndim != len(block):
        return None
    total = 0
    for corner in itertools.product(*map(range, [0] * array.ndim, array.shape, block)):
        index = tuple(slice(start, start + size) for start, size in zip(corner, block, strict=True))
        total += _block_checksum(array[index], corner)
    return total


def _block_checksum(values: np.ndarray, corner: Sequence[int]) -> int:
    place = ascii([values.dtype.name, list(values.shape), list(map(int, corner))])
    return extend(extend(0, place.encode()), values.tobytes())
