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
    from fpvit import plots as plots
    from fpvit.canvas.inputs import Fingerprint
    from fpvit.canvas.minutiae_files import write_minutiae
    from fpvit.canvas.settings import CanvasSettings
    from fpvit.data_prep.layouts import ListingOptions
    from fpvit.data_prep.preparation import prepare
    from fpvit.errors import InputError
    from fpvit.evaluation.systems import evaluate_embeddings
    from fpvit.experiments.calibration import calibrate
    from fpvit.experiments.evaluation import evaluate
    from fpvit.experiments.explanation import explain
    from fpvit.experiments.exploration import explore
    from fpvit.experiments.export import export
    from fpvit.experiments.fusion import fuse
    from fpvit.experiments.quickstart import quickstart
    from fpvit.experiments.recipe import run_recipe
    from fpvit.experiments.reproduction.reproduce import reproduce
    from fpvit.inference.comparison import Comparison, Scores
    from fpvit.inference.embedder import Embedded, Embedder, compare, embed, load, score
    from fpvit.inference.embedding import Embeddings
    from fpvit.inference.export.preprocessing import Preprocessor
    from fpvit.inference.gallery.enrolment import Enrolment
    from fpvit.inference.gallery.gallery import Gallery
    from fpvit.inference.gallery.search import Candidate, SearchResult
    from fpvit.reports.exploration import Exploration
    from fpvit.synthesis.dataset import synthesize
    from fpvit.training.config import load_config
    from fpvit.training.run import train

_HOMES = {
    "Candidate": "inference.gallery.search",
    "CanvasSettings": "canvas.settings",
    "Comparison": "inference.comparison",
    "Embedded": "inference.embedder",
    "Embedder": "inference.embedder",
    "Embeddings": "inference.embedding",
    "Enrolment": "inference.gallery.enrolment",
    "Exploration": "reports.exploration",
    "Fingerprint": "canvas.inputs",
    "Gallery": "inference.gallery.gallery",
    "InputError": "errors",
    "ListingOptions": "data_prep.layouts",
    "Preprocessor": "inference.export.preprocessing",
    "Scores": "inference.comparison",
    "SearchResult": "inference.gallery.search",
    "calibrate": "experiments.calibration",
    "compare": "inference.embedder",
    "embed": "inference.embedder",
    "evaluate": "experiments.evaluation",
    "evaluate_embeddings": "evaluation.systems",
    "explain": "experiments.explanation",
    "explore": "experiments.exploration",
    "export": "experiments.export",
    "fuse": "experiments.fusion",
    "load": "inference.embedder",
    "load_config": "training.config",
    "prepare": "data_prep.preparation",
    "quickstart": "experiments.quickstart",
    "reproduce": "experiments.reproduction.reproduce",
    "run_recipe": "experiments.recipe",
    "score": "inference.embedder",
    "synthesize": "synthesis.dataset",
    "train": "training.run",
    "write_minutiae": "canvas.minutiae_files",
}
__all__ = [
    "Candidate",
    "CanvasSettings",
    "Comparison",
    "Embedded",
    "Embedder",
    "Embeddings",
    "Enrolment",
    "Exploration",
    "Fingerprint",
    "Gallery",
    "InputError",
    "ListingOptions",
    "Preprocessor",
    "Scores",
    "SearchResult",
    "calibrate",
    "compare",
    "embed",
    "evaluate",
    "evaluate_embeddings",
    "explain",
    "explore",
    "export",
    "fuse",
    "load",
    "load_config",
    "prepare",
    "quickstart",
    "reproduce",
    "run_recipe",
    "score",
    "synthesize",
    "train",
    "write_minutiae",
]


def __getattr__(name: str) -> Any:
    if name == "plots":
        return importlib.import_module("fpvit.plots")
    if name not in _HOMES:
        raise AttributeError(f"module 'fpvit' has no attribute '{name}'")
    return getattr(importlib.import_module(f"fpvit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "plots", "__version__"]
