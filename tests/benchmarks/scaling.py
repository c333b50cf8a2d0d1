"""How the error of `vit1` depends on its size, rate, batch, length, fingers, maps and losses.

    python -m tests.benchmarks.scaling SHARDS NEW_SHARDS FOLDER_OF_REAL_DATA OUT

SHARDS are those that configs/vit1.py names, and NEW_SHARDS come from `synthesize --shards --fingers
3000 --seed 7000`. The runs train in OUT, where they resume. Each is added to scaling.json, and a
run that is already there is skipped, so delete that file to start again.
"""

import functools
import json
import sys
from pathlib import Path

import numpy as np

import fpvit
from fpvit.data.dataset import Dataset
from fpvit.data_prep.layouts import ListingOptions, list_prints
from fpvit.inference.extraction import open_model
from tests.benchmarks.accuracy import canvases_of, cosines_of, figures, row
from tests.support import FVC_SETS

RESULTS = Path(__file__).with_suffix(".json")
SHORT, LONG = 1500, 4000  # These are numbers of steps.
WIDTH, BATCH, FINGERS = 192, 64, 50_000
# For each width, batch size and number of steps, the search for the best learning rate starts here.
FIRST_RATES = {
    (48, BATCH, SHORT): 1.2e-2,
    (96, BATCH, SHORT): 6e-3,
    (192, BATCH, SHORT): 3e-3,
    (384, BATCH, SHORT): 1.5e-3,
    (48, 4 * BATCH, SHORT): 1.2e-2,
    (48, BATCH, 4 * SHORT): 6e-3,
}
# Each of these changes one thing in the best run of this width. The seed shows what chance does.
VARIED_WIDTH = 96
VARIANTS = {
    "Another seed": {"seed": 1},
    "v3 as the teacher": {"teaching.teacher": "v3"},
    "No losses on tokens": {f"teaching.{one}_weight": 0 for one in ("mate", "field", "teacher")},
    "The depth of vit_pod": {"model.depth": 12},
    "The patches of vit_pod": {"model.patch_px": 16, "model.map_cell_px": 4, "model.border_px": 0},
}
TESTS = ("synthetic", "minex", "fvc")


class Study:
    def __init__(self, shards, new_shards, real_data, out):
        self.shards, self.new, self.real_data, self.out = shards, new_shards, real_data, out
        self.results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}

    def run(self, width, rate, steps=SHORT, fingers=FINGERS, maps=True, **others):
        """Returns the EER and the TAR of a run on each test, and first trains it if it is new."""
        name = f"width={width},rate={rate:g},steps={steps},fingers={fingers},maps={maps}"
        name += "".join(f",{key}={value}" for key, value in others.items())
        if name not in self.results:
            changes = {"model.width": width, "model.mlp_width": 2 * width, "model.use_map": maps}
            changes |= {"optimizer.learning_rate": rate, "optimizer.warmup_steps": 100}
            changes |= {"total_steps": steps, "most_fingers": fingers, **others}
            model = fpvit.train("vit1", self.shards, self.out / name, overrides=changes)
            self.results[name] = self.figures(open_model(model))
            rows = (f" {json.dumps(key)}: {json.dumps(one)}" for key, one in self.results.items())
            RESULTS.write_text("{\n" + ",\n".join(rows) + "\n}\n")
        return self.results[name]

    def by_rate(self, width, batch=BATCH, steps=SHORT):
        """Doubles and halves the rate until the best one has a worse one on each side.

        It returns the runs by rate, with the best first. Only the synthetic fingers choose.
        """
        runs, best = {}, FIRST_RATES[width, batch, steps]
        others = {} if batch == BATCH else {"batch_size": batch}
        while new := [rate for rate in (best, best / 2, best * 2) if rate not in runs]:
            runs |= {rate: self.run(width, rate, steps, **others) for rate in new}
            runs = dict(sorted(runs.items(), key=lambda item: -item[1]["synthetic"][1]))
            best = next(iter(runs))
        return runs

    def figures(self, model):
        new = Dataset(self.new)
        canvases = new.canvases(np.arange(len(new)), model.network.reads)
        found = {"synthetic": of_all_pairs(model, canvases, new.labels.owners.fingers)}
        found["minex"] = of_all_pairs(model, *real_prints(self.real_data / "minex"))
        sets = (real_prints(self.real_data / "fvc" / name) for name in FVC_SETS)
        found["fvc"] = np.mean([of_all_pairs(model, *one) for one in sets], axis=0)
        return {test: pair.round(2).tolist() for test, pair in found.items()}


@functools.cache
def real_prints(folder):
    entries = list_prints(folder, ListingOptions()).entries
    fingers = np.array([entry.label.finger for entry in entries])
    return canvases_of([entry.source for entry in entries]), fingers


def of_all_pairs(model, canvases, fingers):
    return figures(*cosines_of(np.array(list(model.embed_each(canvases))), fingers))


def cells(run):
    return ("{:.2f} / {:.1f}".format(*run[test]) for test in TESTS)


def main(*folders):
    study = Study(*folders)
    row("Change", *TESTS)
    rate = next(iter(study.by_rate(VARIED_WIDTH)))
    for name, changes in VARIANTS.items():
        row(name, *cells(study.run(VARIED_WIDTH, rate, **changes)))
    row("Width", "Batch", "Steps", "Learning rate", *TESTS)
    for sizes in FIRST_RATES:
        for rate, run in study.by_rate(*sizes).items():
            row(*sizes, rate, *cells(run))
    rate = next(iter(study.by_rate(WIDTH)))
    row("Fingers", "Maps", *TESTS)
    for fingers, maps in ((FINGERS, True), (FINGERS, False), (5000, True), (500, True)):
        row(fingers, maps, *cells(study.run(WIDTH, rate, LONG, fingers, maps)))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
