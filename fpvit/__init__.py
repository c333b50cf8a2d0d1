"""Minutiae-guided fingerprint embeddings with Vision Transformers.

The names in `__all__` are the public interface. Each is imported on first use, so that a program
pays only for the libraries that it needs.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# In a checkout, fpvit.configs and fpvit.data_prep lie beside this folder rather than inside it.
if not os.path.isdir(os.path.join(__path__[0], "data_prep")):
    __path__.append(os.path.dirname(__path__[0]))

if TYPE_CHECKING:
    from fpvit.canvas.minutiae_files import write_minutiae
    from fpvit.canvas.settings import CanvasSettings
    from fpvit.data_prep.layouts import ListingOptions
    from fpvit.data_prep.preparation import prepare
    from fpvit.errors import InputError
    from fpvit.evaluation.systems import evaluate_embeddings
    from fpvit.experiments.calibration import calibrate
    from fpvit.experiments.evaluation import evaluate
    from fpvit.experiments.quickstart import quickstart
    from fpvit.experiments.recipe import run_recipe
    from fpvit.inference.comparison import compare, score
    from fpvit.inference.embedding import embed
    from fpvit.inference.fusion import fuse
    from fpvit.synthesis.dataset import synthesize
    from fpvit.training.config import load_config
    from fpvit.training.run import train

_HOMES = {
    "CanvasSettings": "canvas.settings",
    "InputError": "errors",
    "ListingOptions": "data_prep.layouts",
    "calibrate": "experiments.calibration",
    "compare": "inference.comparison",
    "embed": "inference.embedding",
    "evaluate": "experiments.evaluation",
    "evaluate_embeddings": "evaluation.systems",
    "fuse": "inference.fusion",
    "load_config": "training.config",
    "prepare": "data_prep.preparation",
    "quickstart": "experiments.quickstart",
    "run_recipe": "experiments.recipe",
    "score": "inference.comparison",
    "synthesize": "synthesis.dataset",
    "train": "training.run",
    "write_minutiae": "canvas.minutiae_files",
}
__all__ = [
    "CanvasSettings",
    "InputError",
    "ListingOptions",
    "calibrate",
    "compare",
    "embed",
    "evaluate",
    "evaluate_embeddings",
    "fuse",
    "load_config",
    "prepare",
    "quickstart",
    "run_recipe",
    "score",
    "synthesize",
    "train",
    "write_minutiae",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fpvit' has no attribute '{name}'")
    return getattr(importlib.import_module(f"fpvit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
