"""Shortens importing and compiling, which take most of the time of a short command."""

import atexit
import gc
import os
import sys

_MAX_BYTES = 256 << 20


def start_quickly() -> None:
    """Tunes the garbage collector and turns on JAX's cache of compiled programs."""
    if "jax" in sys.modules:
        return  # JAX is loaded already, so fpvit is running inside somebody else's program.
    # Imports make many lasting objects, which the collector would walk again and again.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    _cache_programs()


def _cache_programs() -> None:
    """Turns on JAX's compilation cache, through variables that JAX reads when it is imported.

    Any of those variables that the user has set is kept.
    """
    import platformdirs

    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    folder = platformdirs.user_cache_path("fpvit") / "compiled"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return  # A service's account may have no home.
    if os.access(folder, os.W_OK):
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_MAX_BYTES))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
