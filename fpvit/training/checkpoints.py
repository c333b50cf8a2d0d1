"""Orbax checkpoints of the whole training state."""

from pathlib import Path

import orbax.checkpoint as ocp

from fpvit.errors import InputError
from fpvit.training.step import State


class Checkpoints:
    """Saves run in the background, and a step's folder appears only once it is whole."""

    def __init__(self, folder: Path, keep: int) -> None:
        self._folder = folder
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(folder.absolute(), options=options)

    @staticmethod
    def latest_in(folder: Path) -> int | None:
        """Looks without making or changing anything."""
        return max(ocp.utils.checkpoint_steps(folder), default=None) if folder.is_dir() else None

    @property
    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, state: State) -> None:
        self._manager.save(step, args=ocp.args.StandardSave(state), force=True)

    def restore(self, like: State) -> State:
        """The latest checkpoint, laid out as `like` is, whatever devices wrote it."""
        try:
            return self._manager.restore(self.latest_step, args=ocp.args.StandardRestore(like))
        except Exception as error:  # Orbax wraps TensorStore's errors in a bare Exception.
            raise InputError(
                f"The checkpoint {self._folder / str(self.latest_step)} cannot be read "
                f"({str(error)[:200]}). Move it away to resume from the one before."
            ) from error

    def close(self) -> None:
        """Waits for the save in progress."""
        self._manager.close()
