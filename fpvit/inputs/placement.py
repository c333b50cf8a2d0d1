"""Decides whether a front end runs in worker processes, or in batches on JAX's devices."""

import importlib
import os

from fpvit.canvas.settings import CanvasSettings
from fpvit.errors import unknown
from fpvit.front_ends.interface import Batches, front_end_of
from fpvit.parallel.gpus import allocate_on_demand
from fpvit.parallel.presence import has_accelerator

SETTING = "FPVIT_FRONT_END_ON"
_CHOICES = ("auto", "workers", "devices")


def batches_for(settings: CanvasSettings) -> Batches | None:
    """Returns the front end's stages for devices, or None if workers are to run it."""
    choice = os.environ.get(SETTING, "").strip().lower() or "auto"
    if choice not in _CHOICES:
        raise unknown(f"value of {SETTING}", choice, _CHOICES)
    module = front_end_of(settings).on_devices
    if not module or choice == "workers" or (choice == "auto" and not has_accelerator()):
        return None
    allocate_on_demand()
    return importlib.import_module(module).BATCHES
