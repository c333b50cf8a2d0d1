"""Made the folder `data` with release d061068. It is kept to show how, and is not run again.

    cd CHECKOUT_OF_d061068 && PYTHONPATH=$PWD:THIS_REPOSITORY/tests python -m released.make

The files stand for what users have on their disks, so a later version must never remake them.
"""

import contextlib
import hashlib
import json
import shutil
import sqlite3
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import fpvit

from . import calls
from .calls import DATA

CANVAS = fpvit.CanvasSettings(window_px=256, size_px=32)
MODES = {"embedding": {}, "rerank": {"rerank": True}, "minutiae": {"minutiae_only": True}}


def write_json(name, content):
    Path(name).write_text(json.dumps(content, indent=1) + "\n")


def packaged_model():
    fpvit.synthesize("prints", fingers=3, impressions=2, seed=11, wear=0.3)
    embedder = fpvit.load(workers=1)
    embedder.embed("prints").save("embeddings.npz")
    np.savez("scores.npz", **{m: embedder.score("prints", **k).scores for m, k in MODES.items()})
    embedder.score("prints", rerank=True).save("scores.csv")
    for format in ("xyt", "xyt-m1", "iso"):
        fpvit.write_minutiae("prints", f"minutiae/{format}", format=format, workers=1)
    own = embedder.embed("prints", minutiae="minutiae/iso", minutiae_format="iso")
    own.save("embeddings_from_iso.npz")
    fpvit.evaluate("prints", out="report", save_matrix=True, workers=1)
    fpvit.explain("prints/000001_1.png", "explanation")
    Path("report/report.html").unlink()
    for picture in Path("explanation").glob("*.png"):
        picture.unlink()

    gallery = fpvit.Gallery("gallery_without_weights.db", workers=1)
    gallery.enroll("prints/000001_1.png", id="ann")
    gallery.enroll("prints/000002_1.png")
    gallery.add(["bare"], embedder("prints/000003_1.png"))
    # The weights are megabytes, and the package has the same bytes. The tests put them back.
    with contextlib.closing(sqlite3.connect(gallery.path, isolation_level=None)) as link:
        weights = "name LIKE 'weights-%'"
        name, content = link.execute(f"SELECT * FROM model WHERE {weights}").fetchone()
        link.execute(f"UPDATE model SET content = x'' WHERE {weights}")
        link.execute("VACUUM")
    identity = {"file": name, "sha256": hashlib.sha256(content).hexdigest()}
    facts = {"width": embedder.width, "canvas": vars(embedder.canvas), "weights": identity}
    write_json("packaged.json", facts | {"thresholds": embedder.thresholds})


def trained_models():
    with tempfile.TemporaryDirectory() as scratch:
        many = fpvit.synthesize(Path(scratch, "many"), fingers=8, impressions=2, seed=12)
        fpvit.prepare(many, "shards", canvas=CANVAS, workers=1)
        fpvit.score(many, workers=1).save("shards.csv")
        bundle = fpvit.train("deepprint", "shards", Path(scratch, "run"), overrides=calls.DEEPPRINT)
        shutil.copytree(bundle, "deepprint")
    losses = {}
    for name, (preset, overrides, fold) in calls.RUNS.items():
        fpvit.train(preset, "shards", name, overrides=overrides, fold=fold)
        log = map(json.loads, Path(name, "metrics.jsonl").read_text().splitlines())
        losses[name] = {entry["step"]: entry["loss"] for entry in log if "loss" in entry}
        # The run is left as if it had been killed before its last checkpoint.
        shutil.rmtree(f"{name}/checkpoints/4")
    write_json("losses.json", losses)


def whole_jobs():
    fpvit.run_recipe("default", "recipe", overrides=calls.RECIPE, workers=1)
    small = {"models": ["vit"], "folds": [0], "overrides": calls.REPRODUCTION, "workers": 1}
    fpvit.reproduce("small", "shards", "reproduction", **small)
    # The manual says that users may delete these.
    checkpoints = list(Path("reproduction").rglob("checkpoints"))
    for folder in ("recipe/synthetic", "reproduction/synthetic", *checkpoints):
        shutil.rmtree(folder, ignore_errors=True)
    for file in Path("reproduction/results").rglob("*"):
        if file.is_file() and file.name != "results.json":
            file.unlink()


def derived_models():
    vit = "reproduction/runs/vit/fold0"
    fpvit.fuse([vit, "pairs_run"], "uncalibrated")
    fpvit.calibrate("shards", "calibrated", "uncalibrated")
    shutil.rmtree("uncalibrated")
    fpvit.export("exports/model.onnx", vit, format="onnx")
    fpvit.export("exports/model.stablehlo", vit, format="stablehlo")
    models = ["deepprint", *calls.RUNS, "calibrated", "recipe", vit]
    vectors = {model: fpvit.embed("prints", model, workers=1).embeddings for model in models}
    np.savez("models.npz", **vectors)


def remove_local_paths():
    for folder in list(DATA.rglob("tensorboard")):
        shutil.rmtree(folder)
    for file in DATA.rglob("*"):
        if file.name.endswith(".lock"):
            file.unlink()
        elif file.name == "commit_success.txt":
            file.write_text("")  # Orbax puts an absolute path in this file, and never reads it.
        elif file.suffix == ".json":
            file.write_text(file.read_text().replace(f"{DATA}/", ""))
    local = [DATA.parent, Path(fpvit.__file__).parent, sys.prefix, tempfile.gettempdir() + "/"]
    for file in filter(Path.is_file, DATA.rglob("*")):
        assert not any(str(path).encode() in file.read_bytes() for path in local), file


def snapshot():
    keys = {}
    for name in calls.COMMANDS:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            calls.copy_data(Path(scratch))
            keys[name] = calls.keys_given_by(name)
    write_json("keys.json", keys)


STEPS = [packaged_model, trained_models, whole_jobs, derived_models, remove_local_paths, snapshot]

if __name__ == "__main__":
    assert Path(fpvit.__file__).parents[1] == Path.cwd() != DATA.parents[2], "Run the release."
    # An exported program would otherwise hold the paths of the source files that it came from.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    DATA.mkdir(exist_ok=True)
    with contextlib.chdir(DATA):
        for step in STEPS:
            if step.__name__ in sys.argv[1:] or len(sys.argv) == 1:
                step()
