"""Keeps decoded prints in memory, so that each is read from the shards only once."""

import threading

import numpy as np

from fpvit.canvas.arrays import Arrays
from fpvit.data.readers import Read, empty_rows

_ABSENT, _COMING, _HERE = range(3)


class Cache:
    """Wraps a `read` function and remembers its rows. Several threads may call it at once.

    It fills as prints are asked for, so training starts without waiting for it.
    """

    def __init__(self, read: Read, like: Arrays, positions: np.ndarray) -> None:
        """Reserves a row for each of the `positions`, shaped as in `like`, a result of `read`."""
        is_sorted = (positions[1:] > positions[:-1]).all()  # Millions take seconds to sort.
        self._read, self._positions = read, positions if is_sorted else np.unique(positions)
        self._arrays = empty_rows(like, len(self._positions))
        self._state = np.full(len(self._positions), _ABSENT, np.int8)
        self._changed = threading.Condition()

    def __call__(self, positions: np.ndarray) -> Arrays:
        rows = np.searchsorted(self._positions, positions)
        while len(absent := self._claim(rows)):
            outcome = _ABSENT
            try:
                for name, array in self._read(self._positions[absent]).items():
                    self._arrays[name][absent] = array
                outcome = _HERE
            finally:
                with self._changed:
                    self._state[absent] = outcome
                    self._changed.notify_all()
        taken = empty_rows(self._arrays, len(rows))
        for name, array in self._arrays.items():
            array.take(rows, axis=0, out=taken[name], mode="clip")  # The default mode copies twice.
        return taken

    def _claim(self, rows: np.ndarray) -> np.ndarray:
        """Returns the rows that this thread must read, or none once all of `rows` are here."""
        with self._changed:
            while True:
                state = self._state[rows]
                absent = np.unique(rows[state == _ABSENT])
                if len(absent) or (state == _HERE).all():
                    self._state[absent] = _COMING
                    return absent
                self._changed.wait()
