"""Writes a sample of each format that has checksums: python -m tests.damage.make NEW_FOLDER

tests/stored/checked came from this. Never remake it: it stands for what users have on their disks.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np

import fpvit
from fpvit.base.checksums import sealed
from fpvit.base.storage import write_json
from tests.stored.make import RUN
from tests.support import PLAIN_RUN, SMALL_CANVAS

OLD = Path(__file__).parents[1] / "stored/v1"
SAMPLES = OLD.with_name("checked")
SETTINGS = PLAIN_RUN | RUN


def bare_vectors():
    vectors = np.random.default_rng(0).normal(size=(12, 8)).astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main(folder):
    folder.mkdir()
    prints, run = OLD / "prints", folder / "run"
    fpvit.prepare(prints, folder / "shards", canvas=SMALL_CANVAS)
    fpvit.train("tiny", folder / "shards", run, overrides=SETTINGS)
    fpvit.embed(prints, run).save(folder / "embeddings.npz")
    gallery = fpvit.Gallery(folder / "gallery.db", run)
    gallery.enroll(prints)
    gallery.add([f"bare {number // 2}" for number in range(12)], bare_vectors())
    fpvit.export(folder / "export", run, format="bundle")
    shutil.rmtree(run / "tensorboard")
    document = json.loads((run / "run.json").read_text())
    document["data"]["path"] = "shards"
    write_json(run / "run.json", sealed(document))
    for file in [*folder.rglob(".lock"), *folder.rglob("commit_success.txt")]:
        file.unlink()  # Orbax puts an absolute path in the latter, and never reads it on a disk.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
