"""fpvit makes minutiae-guided fingerprint embeddings with Vision Transformers.

The public interface is listed in __init__.pyi, which type checkers read as well. Each name is
imported on first use, so that a program pays only for the libraries that it needs.
"""

import os
import types

import lazy_loader

__version__ = "0.3.0"

# Where TensorFlow is installed, as in Colab, TFDS and Orbax would otherwise load it to reach a
# bucket. With this setting they use gcsfs, as they do everywhere else.
os.environ.setdefault("EPATH_USE_TF", "false")

# In a checkout, fpvit.configs and fpvit.data_prep lie beside this folder rather than inside it.
if not os.path.isdir(os.path.join(__path__[0], "data_prep")):
    __path__.append(os.path.dirname(__path__[0]))

_import, _, _names = lazy_loader.attach_stub(__name__, __file__)
# `from fpvit import *` leaves out the figures, since Matplotlib is slow to import.
__all__ = [name for name in _names if name != "plots"]


def __getattr__(name: str) -> object:
    """Imports a public name. A function is made to refuse arguments of the wrong type."""
    found = _import(name)
    if isinstance(found, types.FunctionType):
        from fpvit.base.arguments import checked

        found = checked(found)
        found.__module__ = __name__  # Pickle finds a function by its module and name.
    globals()[name] = found
    return found


def __dir__() -> list[str]:
    return [*_names, "__version__"]
