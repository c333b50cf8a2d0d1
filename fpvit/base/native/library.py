"""Loads the compiled kernels, and calls them with arrays whose types are checked."""

import contextlib
import ctypes
import functools
import logging
import math
import os
import sys
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from fpvit.base.errors import InputError, unknown

SETTING = "FPVIT_KERNELS"
_CHOICES = ("auto", "avx2", "portable", "numpy")
_FOLDER = Path(__file__).parent
_SCALARS: dict[type, Any] = {int: ctypes.c_int64, float: ctypes.c_float}
_NOT_BUILT = (
    "fpvit's C kernels are not built, so it runs several times slower on a CPU. Install it again "
    f"where GCC or Clang is present, or set {SETTING}=numpy to hide this message."
)
_log = logging.getLogger(__name__)
_in_use: ctypes.CDLL | None = None  # Reading the setting takes longer than a small kernel runs.


class Kernel:
    """A kernel is a C function. Other threads run while it does.

    Args:
        name: The name of the function.
        arguments: The type of each argument. It is `int` or `float` for a number, and a NumPy type
            for an array, which must be contiguous. None may take the place of an array.
    """

    def __init__(self, name: str, *arguments: type) -> None:
        self._name = name
        self._arrays = [(n, np.dtype(a)) for n, a in enumerate(arguments) if a not in _SCALARS]
        types = (_SCALARS.get(kind, ctypes.c_void_p) for kind in arguments)
        prototype = ctypes.CFUNCTYPE(ctypes.c_int, *types)
        self._in = functools.cache(lambda library: prototype((name, library)))

    def __call__(self, *values: Any) -> None:
        given = list(values)
        for place, dtype in self._arrays:
            if (array := values[place]) is not None:
                if array.dtype != dtype or not array.flags.c_contiguous:
                    raise TypeError(f"Argument {place} of {self._name} is no plain {dtype} array.")
                given[place] = _address(array)
        if (library := _in_use or _library()) is None:
            raise InputError(f"{SETTING} has changed since the model was loaded. Load it again.")
        if self._in(library)(*given):
            raise MemoryError(f"There is not enough memory for {self._name}.")


def has_kernels() -> bool:
    """Tells whether the kernels are installed and wanted. If not, callers use NumPy or JAX.

    This reads the setting, and the kernels that are called after it use the build that it names.
    """
    return _library() is not None


def aligned(*shape: int) -> np.ndarray:
    """Returns an empty float32 array that starts at a cache line, which kernels read faster."""
    room = np.empty(4 * math.prod(shape) + 64, np.uint8)
    return np.ndarray(shape, np.float32, room, -_address(room) % 64)


def _address(array: np.ndarray) -> int:
    try:  # This takes a quarter of the time, but it refuses an empty or read-only array.
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return array.ctypes.data


def _library() -> ctypes.CDLL | None:
    global _in_use
    _in_use = _chosen(os.environ.get(SETTING, ""))
    return _in_use


@functools.cache
def _chosen(setting: str) -> ctypes.CDLL | None:
    choice = setting.strip().lower() or "auto"
    if choice not in _CHOICES:
        raise unknown(f"value of {SETTING}", choice, _CHOICES)
    if choice == "numpy":
        return None
    if (portable := _built("portable")) is None:
        from multiprocessing import current_process

        if current_process().name == "MainProcess":  # Each worker would say it again.
            _log.warning(_NOT_BUILT)
        return None
    if choice == "auto" and portable.has_avx512() and (widest := _built("avx512")):
        return widest
    if choice != "portable" and portable.has_avx2() and (wider := _built("avx2")):
        return wider
    return portable


def _built(name: str) -> ctypes.CDLL | None:
    """Opens a build of the sources that lie beside this file, if there is one."""
    checksum = zlib.crc32(b"".join(file.read_bytes() for file in sorted(_FOLDER.glob("*.[ch]"))))
    # Python imports a checkout in the working directory before the install, which has the builds.
    for folder in (_FOLDER, *(Path(root, "fpvit", "base", "native") for root in sys.path)):
        for file in folder.glob(f"{name}.*so"):
            with contextlib.suppress(OSError):  # A launch may have brought it from another system.
                library = ctypes.CDLL(str(file.resolve()))
                if library.source_checksum() & 0xFFFFFFFF == checksum:
                    return library
    return None
