"""Made the folder 76dd2c8 with that release. It is kept to show how, and is not run again.

    cd EMPTY_FOLDER && PYTHON_OF_THE_RELEASE make_76dd2c8.py

The files stand for what users have on their disks, so a later version must never remake them.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import fpvit
from fpvit.base.checksums import sealed
from fpvit.inference.checkpoints import load_checkpoint
from fpvit.inference.model import save_model

TESTS = Path(__file__).parents[1]
_WARPS = "rotation_deg shift_px scale distortion_px lost_core_chance crop_chance"
_OTHERS = "drop_minutiae jitter_px reshape_fingers reshape_px"
PLAIN = {f"augmentation.{key}": 0 for key in f"{_WARPS} {_OTHERS}".split()}
TUNING = PLAIN | {"total_steps": 2, "batch_size": 8}
RUN = {"total_steps": 4, "batch_size": 8, "log_every": 1, "checkpoint_every": 2}
RUN |= {"model.width": 8, "model.depth": 1, "model.mlp_width": 8, "model.code_width": 128}
RUN |= {"folds.count": 3, "folds.test_share": 0.25, "folds.validation_share": 0.25}
FRONT_END = {"fingers": 2, "ridges.steps": 1, "ridges.batch_size": 2, "ridges.side_px": 64}
FRONT_END |= {"pose.steps": 1, "pose.batch_size": 2, "pose.flows": 2, "grades.prints": 3}
MODES = {"embedding": {}, "rerank": {"rerank": True}, "minutiae": {"minutiae_only": True}}
MODES["codes"] = {"bits": True}


def write_json(name, content):
    Path(name).write_text(json.dumps(content, indent=1) + "\n")


def packaged_model():
    fpvit.synthesize("prints", fingers=2, impressions=2, seed=21, varied=True, truth=True)
    embedder = fpvit.load("v2", workers=1)
    embedder.embed("prints").save("embeddings.npz")
    embedder.embed("prints").save("codes.npz", bits=True)
    np.savez("scores.npz", **{m: embedder.score("prints", **k).scores for m, k in MODES.items()})
    fpvit.write_templates("prints", "templates", "v2", workers=1)
    gallery = fpvit.Gallery("gallery_3.db", "v2", workers=1)
    gallery.enroll("prints/000001_1.png", id="ann")
    gallery.enroll("templates/000002_1.fpt", id="bo")


def trained_models():
    with tempfile.TemporaryDirectory() as scratch:
        many = Path(scratch, "many")
        fpvit.synthesize(many, fingers=26, impressions=4, seed=22, look_alikes=True, workers=1)
        canvas = fpvit.CanvasSettings(size_px=32, front_end=2)
        fpvit.prepare(many, "shards", canvas=canvas, workers=1)
        fpvit.calibrate(many, "calibrated", "v2", workers=1, cautious=True)
    # The package has the same weights, and the tests put them back.
    next(Path("calibrated").glob("weights-*")).unlink()
    model = fpvit.train("minutiae_transformer", "shards", "run", overrides=RUN, fold=1)
    shutil.copytree(model, "model")
    write_json("run_settings.json", RUN)
    lines = Path("run/metrics.jsonl").read_text().splitlines(keepends=True)
    entries = list(map(json.loads, lines))
    write_json("losses.json", {one["step"]: one["loss"] for one in entries if "loss" in one})
    # The run is left as if it had been killed after its first checkpoint.
    Path("run/metrics.jsonl").write_text("".join(x for x in lines if json.loads(x)["step"] <= 2))
    shutil.rmtree("run/checkpoints/4")
    shutil.rmtree("run/model")
    save_model(load_checkpoint(Path("run/checkpoints/2").resolve()), Path("run/model"))


def derived_files():
    np.save("vectors.npy", fpvit.embed("prints", "model", workers=1).embeddings)
    gallery = fpvit.Gallery("gallery_2.db", "model", workers=1)
    gallery.enroll("prints/000001_1.png", id="ann")
    gallery.enroll("prints/000002_1.png", id="bo")
    moved = fpvit.reenroll(
        "gallery_2.db", "prints/000001_1.png", "moved.db", TESTS / "stored/v1/fused", workers=1
    )
    assert not moved.finished
    fpvit.evaluate("shards", out="report", models="model", save_matrix=True, workers=1)
    Path("report/report.html").unlink()
    for folder in ("plots", "tables", "curves"):
        shutil.rmtree(Path("report", folder))


def adaptation():
    model = fpvit.calibrate("shards", "model_with_thresholds", "model", workers=1)
    # With no record of its training, the model may be tested on any of these subjects.
    document = json.loads((model / "model.json").read_text())
    write_json(model / "model.json", sealed(document | {"training": {}}))
    fpvit.adapt("shards", "adapted", model, overrides=TUNING, workers=1)
    write_json("adapt_settings.json", TUNING)


def exports():
    fpvit.export("exports/pixels.onnx", "model", format="onnx", pixels=True)
    fpvit.export("exports/raw.stablehlo", TESTS / "stored/v1/run", format="stablehlo", raw=True)
    inputs = fpvit.Preprocessor("exports/raw.stablehlo", workers=1)("prints/000001_1.png")
    np.savez_compressed("exports/raw_inputs.npz", **inputs)
    for file in Path("exports").glob("*.golden.npz"):
        file.unlink()
    shutil.make_archive("exports", "xztar", base_dir="exports")  # The graphs are large.
    shutil.rmtree("exports")


def front_end_recipe():
    """The recipe is left as if it had been killed while it made its first prints."""
    killed = mock.patch("fpvit.training.front_end._masters", side_effect=KeyboardInterrupt)
    with killed, contextlib.suppress(KeyboardInterrupt):
        fpvit.run_recipe("front_end", "front_end", overrides=FRONT_END, workers=1)
    write_json("front_end_settings.json", FRONT_END)


def remove_local_paths():
    for folder in list(Path().rglob("tensorboard")):
        shutil.rmtree(folder)
    for file in [*Path().rglob("*.lock"), *Path().rglob("commit_success.txt")]:
        file.unlink()  # Orbax puts an absolute path in the latter, and never reads it on a disk.
    for file in Path().rglob("*.json"):
        if (here := f"{Path.cwd()}/") in (text := file.read_text()):
            write_json(file, sealed(json.loads(text.replace(here, ""))))
    local = [Path.cwd(), TESTS, sys.prefix, tempfile.gettempdir() + "/"]
    for file in filter(Path.is_file, Path().rglob("*")):
        assert not any(str(path).encode() in file.read_bytes() for path in local), file


STEPS = [packaged_model, trained_models, derived_files, adaptation, exports]
STEPS += [front_end_recipe, remove_local_paths]

if __name__ == "__main__":
    # An exported program would otherwise hold the paths of the source files that it came from.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    for step in STEPS:
        if step.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            step()
