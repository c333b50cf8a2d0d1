"""Writes a sample of every stored format: python -m tests.stored.make NEW_FOLDER

Run it for a new format or front-end version, and commit the folder. Never remake an old one:
it stands for what users have on their disks.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np

import fpvit
from fpvit.front_ends.resolver import find_sources
from fpvit.front_ends.sources import make_canvases
from fpvit.inference.runs import read_metrics
from tests.support import SMALL_CANVAS, SMALL_RUN

GOLDEN = {"grey": {}, "enhanced": {"image": "enhanced", "centre": "mask", "window_px": 512}}
RUN = SMALL_RUN | {
    "model.width": 8,
    "model.token_width": 4,
    "model.patch_px": 8,
    "model.mlp_width": 8,
    "validation.share": 0,
}


def golden_canvases(prints, front_end):
    arrays = {}
    for name, settings in GOLDEN.items():
        settings = fpvit.CanvasSettings(**settings, front_end=front_end)
        for outcome in make_canvases(find_sources(prints), settings):
            parts = outcome.product | {"pose": None}
            arrays |= {f"{name}.{outcome.name}.{part}": value for part, value in parts.items()}
    return arrays


def add_gallery_and_export(folder):
    fpvit.Gallery(folder / "gallery.db", folder / "fused").enroll(folder / "prints")
    fpvit.export(folder / "export", folder / "run", format="bundle")


def add_synthetic_shards(folder):
    canvas = fpvit.CanvasSettings(window_px=256, size_px=32)
    fpvit.synthesize_shards(folder / "synthetic_shards", fingers=4, canvas=canvas, places=True)


def main(folder):
    folder.mkdir()
    prints = fpvit.synthesize(folder / "prints", fingers=2, impressions=1, seed=3)
    np.savez_compressed(folder / "canvases.npz", **golden_canvases(prints, SMALL_CANVAS.front_end))
    fpvit.prepare(prints, folder / "shards", canvas=SMALL_CANVAS)
    fpvit.train("tiny", folder / "shards", folder / "run", overrides=RUN)
    fpvit.embed(prints, folder / "run").save(folder / "embeddings.npz")
    second = RUN | {"model.name": "minutiae_net", "loss.kind": "pairs"}
    fpvit.train("tiny", folder / "shards", folder / "second", overrides=second)
    fpvit.fuse([folder / "run", folder / "second"], folder / "fused", weights=[1, 2])
    shutil.rmtree(folder / "second")
    fpvit.embed(prints, folder / "fused").save(folder / "fused.npz")
    np.save(folder / "reranked.npy", fpvit.score(prints, folder / "fused", rerank=True).scores)
    add_gallery_and_export(folder)
    add_synthetic_shards(folder)
    # Left as if killed before its last checkpoint, with the losses that resuming must give.
    np.save(folder / "losses.npy", [entry["loss"] for entry in read_metrics(folder / "run")[1:]])
    shutil.rmtree(folder / "run/checkpoints/6")
    shutil.rmtree(folder / "run/tensorboard")
    run = json.loads((folder / "run/run.json").read_text())
    run["data"]["path"] = "shards"
    (folder / "run/run.json").write_text(json.dumps(run, indent=1))
    for lock in folder.rglob(".lock"):
        lock.unlink()
    for marker in folder.rglob("commit_success.txt"):
        marker.write_text("")  # Orbax puts an absolute path in these, and never reads it.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
