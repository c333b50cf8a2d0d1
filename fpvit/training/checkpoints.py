"""Orbax checkpoints of the whole training state."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from flax import traverse_util

from fpvit.errors import InputError
from fpvit.models.bundle import Model, assemble, description_of
from fpvit.storage import check_document, make_document
from fpvit.training.step import State
from fpvit.training.workdir import CHECKPOINTS

_KIND, _VERSION = "fpvit checkpoint", 1
_METADATA = "_CHECKPOINT_METADATA"  # Orbax's file, in the folder of each step.


def for_orbax(folder: Path) -> epath.Path:
    """Orbax reaches a bucket with clients of its own."""
    return epath.Path(str(folder.absolute()))


@contextlib.contextmanager
def naming_failed_writes(folder: Path) -> Iterator[None]:
    try:
        yield
    except (InputError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # TensorStore's are ValueErrors, and gcsfs has its own.
        cause = re.sub(r" \[\w+='.*", "", str(error), flags=re.DOTALL)[-300:]
        raise InputError(
            f"Writing to {folder} failed ({cause}). If the disk is full, free some space. Earlier "
            "checkpoints are intact, and the same command goes on from the last."
        ) from error


class Checkpoints:
    """Saves run in the background, and a step's folder appears only once it is whole."""

    def __init__(self, folder: Path, keep: int) -> None:
        self._folder = folder
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(for_orbax(folder), options=options)

    @staticmethod
    def latest_in(folder: Path) -> int | None:
        """Looks without making or changing anything."""
        steps = ocp.utils.checkpoint_steps(for_orbax(folder)) if folder.is_dir() else []
        return max(steps, default=None)

    @property
    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, state: State, model: Model) -> None:
        """It says what `model` is, so that it can be exported with nothing else at hand."""
        described = make_document(_KIND, _VERSION, description_of(model))
        arguments = ocp.args.StandardSave(state)
        with naming_failed_writes(self._folder):
            self._manager.save(step, args=arguments, force=True, custom_metadata=described)

    def require_no_failure(self) -> None:
        """Of the save in the background."""
        with naming_failed_writes(self._folder):
            self._manager.check_for_errors()

    def wait(self) -> None:
        with naming_failed_writes(self._folder):
            self._manager.wait_until_finished()

    def restore(self, like: State, step: int) -> State:
        """Laid out as `like` is, whatever devices wrote it."""
        try:
            return self._manager.restore(step, args=ocp.args.StandardRestore(like))
        except Exception as error:  # Orbax wraps TensorStore's errors in a bare Exception.
            raise InputError(
                f"The checkpoint {self._folder / str(step)} cannot be read "
                f"({str(error)[:200]}). Move it away to resume from the one before."
            ) from error

    def close(self) -> None:
        """Waits for the save in progress."""
        with naming_failed_writes(self._folder):
            self._manager.close()


def find_checkpoint(path: Path) -> Path | None:
    """The folder of one step: `path` itself, or the latest in it or in its checkpoints."""
    if (path / _METADATA).is_file():
        return path
    for folder in (path / CHECKPOINTS, path):
        if (step := Checkpoints.latest_in(folder)) is not None:
            return folder / str(step)
    return None


def load_checkpoint(folder: Path) -> Model:
    """Reads the network alone into this host's memory, whatever devices wrote it."""

    def read_weights() -> dict[str, np.ndarray]:
        item = for_orbax(folder) / "default"
        with ocp.PyTreeCheckpointer() as reader:
            stored = reader.handler.metadata(item).tree["params"]["network"]
            wanted: Any = {"params": {"network": stored}}
            in_memory = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), wanted)
            arguments = ocp.args.PyTreeRestore(wanted, in_memory, partial_restore=True)
            weights = reader.restore(item, args=arguments)["params"]["network"]
        return traverse_util.flatten_dict(weights, sep=".")

    try:
        described = json.loads((folder / _METADATA).read_bytes()).get("custom_metadata")
        return assemble(check_document(described, folder, _KIND, _VERSION), read_weights, folder)
    except InputError:
        raise
    except Exception as error:  # Orbax wraps TensorStore's errors in a bare Exception.
        raise InputError(
            f"The checkpoint {folder} cannot be read ({str(error)[:200]}). Copy it again, whole."
        ) from error
