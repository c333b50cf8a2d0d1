"""Runs the manual's programs for TensorFlow, LiteRT and timm, in processes without fpvit."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.support import ON_CPU

MANUAL = (Path(__file__).parents[2] / "docs/export.md").read_text()
MARKERS = {"savedmodel": '"served/1"', "litert": '"pixels.tflite"', "timm": '"local-dir:for_timm"'}
PLACES = {"savedmodel": "served/1", "litert": "pixels.tflite", "timm": "for_timm"}


def missing(format):
    """Says what this format's programs lack, if anything."""
    if format == "timm":
        if "FPVIT_TEST_TIMM" in os.environ or importlib.util.find_spec("timm"):
            return None
        return "needs timm: install it, or set FPVIT_TEST_TIMM to a Python that has it"
    wanted = ["tensorflow", "ai_edge_quantizer"] if format == "litert" else ["tensorflow"]
    lacking = [name for name in wanted if not importlib.util.find_spec(name)]
    return f"needs {' and '.join(lacking)}" if lacking else None


def manuals_program(format):
    blocks = re.findall(r"```python\n(.*?)```", MANUAL, re.S)
    (code,) = (block for block in blocks if MARKERS[format] in block)
    return code


def run(format, code, folder, *arguments):
    """Runs code in the runtime of a format, and returns what it prints."""
    barred = ["fpvit", "jax", "jaxlib", "flax", *(["tensorflow"] if format != "savedmodel" else [])]
    python = os.environ.get("FPVIT_TEST_TIMM") if format == "timm" else None
    code = f"import sys; sys.modules.update(dict.fromkeys({barred}))\n{code}"
    environment = dict(ON_CPU)
    if "XLA_FLAGS" in environment:  # TensorFlow's XLA would stop at a flag that only JAX's knows.
        environment["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    line = [python or sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def embed_files(format, folder, files, afterwards=""):
    """Returns the embeddings and qualities that the manual's program prints for the files."""
    printed = run(format, manuals_program(format) + afterwards, folder, *files)
    rows = list(map(json.loads, printed.splitlines()))
    assert [row["file"] for row in rows] == list(map(str, files))
    return tuple(np.array([row[key] for row in rows]) for key in ("embedding", "quality"))
