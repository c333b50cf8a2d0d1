"""Checks a training step for hardware that this machine lacks.

JAX fixes its devices when it starts, so the check runs in a child process that simulates the right
number of CPU devices. That process opens no GPU or TPU. It sets itself up before it imports JAX, so
this module must not import JAX either.
"""

import gc
import sys
import types
from typing import Any

import loky
from ml_collections import ConfigDict

from fpvit.base.errors import InputError
from fpvit.base.hardware import Hardware
from fpvit.base.plugins import RegisteredClasses
from fpvit.prints.canvas import CanvasSettings
from fpvit.training.inspection import StepReport

_CUDNN_VERSION = 91900
_USUAL_CANVAS = CanvasSettings()
_IDLE_S = 10  # A child whose parent was killed ends after this long.


def rehearse(
    config: ConfigDict,
    hardware: Hardware,
    *,
    canvas: CanvasSettings = _USUAL_CANVAS,
    fingers: int = 1000,
    most_minutiae: int = 128,
    key: str = "batch_size",
    ignore_memory: bool = False,
) -> StepReport:
    """Does what `lower_for` does, and also refuses a step that will not fit in memory."""
    report = lower_for(hardware, config, canvas, fingers, 1000, most_minutiae, key)
    if not ignore_memory:
        report.require_fit()
    return report


def lower_for(
    hardware: Hardware,
    config: ConfigDict,
    canvas: CanvasSettings,
    fingers: int,
    steps: int,
    most_minutiae: int,
    key: str = "batch_size",
) -> StepReport:
    """Builds the step that would run on `hardware`, lowers it, and reports what it takes.

    Args:
        hardware: The devices to build the step for.
        config: The training config. Any mistake in it raises `InputError`.
        canvas: The canvas settings of the shards.
        fingers: The number of training fingers, which sets the size of the classifier.
        steps: The length of the run, which the learning-rate schedule depends on.
        most_minutiae: The most minutiae that any print of the shards has.
        key: The config key that a message names if the batch does not divide.
    """
    environment = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(hardware.devices)}
    with loky.ProcessPoolExecutor(
        1, timeout=_IDLE_S, initializer=stand_in_for_cudnn, env=environment
    ) as child:
        try:
            arguments = hardware, config, canvas, fingers, steps, most_minutiae, key
            return child.submit(_inspect, RegisteredClasses(), *arguments).result()
        except loky.BrokenProcessPool as error:
            raise InputError(
                f"This machine could not simulate the {hardware.devices:,} devices of "
                f"{hardware.name}. It may have too little memory."
            ) from error


def stand_in_for_cudnn() -> None:
    """Lets JAX trace and lower cuDNN's attention without CUDA. Call it before importing JAX.

    JAX asks its CUDA plug-in for the version of cuDNN first, and needs nothing else from it.
    """
    versions: Any = types.ModuleType("jax_cuda13_plugin._versions")
    versions.cudnn_get_version = lambda: _CUDNN_VERSION
    sys.modules[versions.__name__] = versions


def _inspect(own_classes: RegisteredClasses, *arguments: Any) -> StepReport:
    gc.set_threshold(50_000)  # Tracing makes many objects, which the collector would walk often.
    from fpvit.training.inspection import inspect_for

    own_classes.receive()
    return inspect_for(*arguments)
