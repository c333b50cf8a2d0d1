"""What several test modules share."""

import contextlib
import dataclasses
import functools
import io
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import optimize

import fpvit
from fpvit.cli.main import main
from fpvit.data.synthesis.generator import Generator
from fpvit.front_ends.v1.ridges import extract
from fpvit.front_ends.v1.stages import make_canvas, make_print
from fpvit.prints.scans import Scan

FVC_SETS = (
    "FVC2000_DB1_B",
    "FVC2000_DB2_B",
    "FVC2000_DB3_B",
    "FVC2002_DB1_B",
    "FVC2002_DB2_B",
    "FVC2004_DB1_B",
)
SMALL_CANVAS = fpvit.CanvasSettings(window_px=256, size_px=64)
SMALL_RUN = {
    "total_steps": 6,
    "batch_size": 8,
    "log_every": 1,
    "checkpoint_every": 3,
    "validation.share": 0.25,
    "optimizer.kind": "adamw",
    "model.patch_px": 16,
    "model.width": 24,
    "model.depth": 1,
    "model.heads": 2,
    "model.token_width": 16,
    "model.mlp_width": 32,
}
# Warps are most of a step's compilation, so runs that are not about them go without.
_WARPS = ("rotation_deg", "shift_px", "scale", "distortion_px", "lost_core_chance", "crop_chance")
_OTHERS = ("drop_minutiae", "jitter_px", "reshape_fingers")
PLAIN_RUN = SMALL_RUN | {f"augmentation.{key}": 0 for key in (*_WARPS, *_OTHERS)}
KERNEL_BUILDS = ("auto", "avx2", "portable")  # Values of FPVIT_KERNELS that reach every build.
FPVIT = [sys.executable, "-m", "fpvit"]
ON_CPU = os.environ | {"JAX_PLATFORMS": "cpu", "ORT_DISABLE_TELEMETRY": "1"}


@functools.cache
def finger(number):
    return Generator(1).finger(number)


@functools.cache
def impression(number, index=1):
    return Generator(1).prints(number, index)[-1]


def print_of(image, ppi=500):
    return make_print(Scan((np.asarray(image) / 255).astype(np.float32)), ppi)


def minutiae_of(image):
    print_ = print_of(image)
    return extract(print_.ridges, print_.mask)


@functools.cache
def canvas_parts(number, index=1):
    return parts_of_image(impression(number, index).image)


def parts_of_image(image, canvas=None):
    print_ = print_of(image)
    minutiae = extract(print_.ridges, print_.mask)
    return make_canvas(print_, minutiae, canvas or fpvit.CanvasSettings(front_end=1))


def changed_copy(model, folder, nudge=0, **changes):
    """A bundle of a ViT, with `nudge` added to its class token."""
    from fpvit.inference.model import load_model, save_model

    loaded = dataclasses.replace(load_model(model), **changes)
    loaded.network.class_token.set_value(loaded.network.class_token.get_value() + np.float32(nudge))
    save_model(loaded, folder)
    return folder


def saved_state(workdir, step):
    import jax
    import orbax.checkpoint as ocp

    folder = workdir / f"checkpoints/{step}/default"
    reader = ocp.PyTreeCheckpointer()
    layout = reader.metadata(folder).item_metadata.tree
    as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), layout)
    return reader.restore(folder, restore_args=as_numpy)


def logged(workdir):
    """Without the timings."""
    from fpvit.inference.runs import read_metrics

    timings = dict.fromkeys(("images_per_second", "peak_flops_share", "input_wait_share"))
    return [entry | timings for entry in read_metrics(workdir)]


def pixel_mask(print_):
    height, width = print_.grey.shape
    return print_.mask.repeat(2, 0).repeat(2, 1)[:height, :width]


def paired(first, second, distance_px=12, angle_deg=30):
    """Indices of a largest one-to-one pairing of two sets of minutiae, within the tolerances."""
    gaps = np.abs(first.position[:, None] - second.position)
    agree = np.cos(first.angle_rad[:, None] - second.angle_rad) >= np.cos(np.radians(angle_deg))
    close = (gaps <= distance_px) & agree
    rows, columns = optimize.linear_sum_assignment(np.where(close, gaps, 1e6))
    return rows[close[rows, columns]], columns[close[rows, columns]]


def save(image, path: Path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path


def touch(root: Path, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def flags(overrides, group="config"):
    return [f"--{group}.{key}={value}" for key, value in overrides.items()]


def command(*arguments, timeout_s=1800):
    """Runs fpvit in a process of its own, and returns it once it has succeeded."""
    line = [*FPVIT, *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True, env=ON_CPU, timeout=timeout_s)
    assert done.returncode == 0, done.stderr
    return done


def run_command(*words):
    """Runs fpvit in this process, and returns its exit status and its output."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        try:
            status = main(list(map(str, words)))
        except SystemExit as stop:
            status = stop.code or 0
    return status, out.getvalue()


def kill_when(ready, *arguments):
    """Starts fpvit, and sends it SIGKILL as soon as `ready()` holds."""
    line = [*FPVIT, *map(str, arguments)]
    with subprocess.Popen(line, env=ON_CPU, stderr=subprocess.DEVNULL) as process:
        deadline = time.monotonic() + 300
        while not ready() and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -9, "the command ended before it could be killed"


NARROW = {"model.width": 16, "model.stages": "1,1,1,1", "model.channels": 4, "model.map_px": 16}


def random_network(preset, canvas=SMALL_CANVAS, **overrides):
    """No weight or statistic is at its start, where many are zero and would hide mistakes."""
    import jax
    from flax import nnx

    from fpvit.networks.network import Runtime
    from fpvit.networks.table import build, from_training_config

    config = from_training_config(fpvit.load_config(preset, overrides).model)
    graph, empty = nnx.split(nnx.eval_shape(lambda: build(config, canvas, Runtime(), nnx.Rngs(0))))
    rng = np.random.default_rng(0)

    def draw(path, leaf):
        values, name = rng.normal(size=leaf.shape), path[-1].key
        if name in ("scale", "var"):
            return np.float32(1 + 0.1 * values)
        return np.float32(
            values * ((2 * leaf.shape[-1] / leaf.size) ** 0.5 if name == "kernel" else 0.1)
        )

    return nnx.merge(graph, jax.tree.map_with_path(draw, nnx.to_pure_dict(empty)))
