"""Runs the manual's Python and Node programs on a --pixels graph, and fpvit on the same files."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image

import fpvit
from fpvit.cli.main import main
from tests.support import ON_CPU

MANUAL = (Path(__file__).parents[2] / "docs/export.md").read_text()
NODE_MODULES = Path(__file__).with_name("node") / "node_modules"
NO_NODE = "needs Node's packages: run npm ci --ignore-scripts --prefix tests/inference/node"
_BARRED = "import sys; sys.modules.update(fpvit=None, jax=None, flax=None, scipy=None)\n"


def exported(shared):
    """Returns v2 in ONNX with its matcher. Whichever test process comes first exports it."""
    out = shared / "with_matcher/model.onnx"
    with FileLock(shared / "with_matcher.lock"):
        if not out.exists():
            assert not main(["export", "--model=v2", "--matcher", f"--out={out}"])
    return out


def run_program(language, folder, files):
    """Returns the embeddings and qualities that the manual's program prints for the files."""
    blocks = re.findall(rf"```{language}\n(.*?)```", MANUAL, re.S)
    (code,) = (block for block in blocks if '"pixels.onnx"' in block)
    if language == "python":
        line = [sys.executable, "-c", _BARRED + code]
    else:
        (folder / "embed.mjs").write_text(code)
        if not (folder / "node_modules").exists():
            (folder / "node_modules").symlink_to(NODE_MODULES)
        line = ["node", "embed.mjs"]
    done = subprocess.run([*line, *files], cwd=folder, env=ON_CPU, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    rows = list(map(json.loads, done.stdout.splitlines()))
    assert [row["file"] for row in rows] == list(map(str, files))
    return tuple(np.array([row[key] for row in rows]) for key in ("embedding", "quality"))


def by_fpvit(model, images, ppi=500):
    """Returns fpvit's embeddings and qualities, with zeros for the images that it refuses."""
    embedder = fpvit.load(model, workers=1)
    results = list(embedder.stream(images, ppi=ppi))
    vectors = [np.zeros(embedder.width) if one.failure else one.embedding for one in results]
    return np.array(vectors), np.array([0 if one.failure else one.quality for one in results])


def agreement(first, second):
    """The cosine of two unit vectors. It is 1 if both are zeros, and 0.5 if only one is."""
    return 1 - ((first - second) ** 2).sum(-1) / 2


def at_500_ppi(source, folder):
    """Returns a print's own file, or a resized copy if it has another resolution."""
    if source.ppi in (None, 500):
        return Path(source.path)
    image, copy = Image.open(source.path), folder / f"{Path(source.path).stem}.png"
    size = [round(side * 500 / source.ppi) for side in image.size]
    image.resize(size, Image.Resampling.LANCZOS).save(copy)
    return copy
