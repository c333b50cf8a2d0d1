"""Fine-tuning against training from scratch: python -m tests.benchmarks.fine_tuning DATA OUT

All runs take the same steps of the preset `vit1` on half of the MINEX subjects, and are then
scored on the other half. Finished runs are kept in OUT.
"""

import sys
from pathlib import Path

import fpvit
from fpvit.data_prep.layouts import ListingOptions
from fpvit.inference.model import load_model
from fpvit.training import recipe
from tests.benchmarks.accuracy import canvases_of, row
from tests.benchmarks.headline import all_pairs, rates

STEPS = 200
# Each run has its first weights and its learning rate. From scratch, that is the preset's.
RUNS = {
    "scratch": (None, fpvit.load_config("vit1").optimizer.learning_rate),
    **{f"tuned at {rate:g}": ("vit1", rate) for rate in (3e-4, 1e-4, 3e-5)},
}


def main(real_data, out):
    taught, held_out = recipe._split(real_data / "minex", ListingOptions(), 0.5)
    recipe._prepare_real(taught, out / "shards", fpvit.CanvasSettings(), None)
    models = {"vit1": "vit1"}
    for name, (start, rate) in RUNS.items():
        changes = {"total_steps": STEPS, "validation.share": 0}
        changes |= {"optimizer.learning_rate": rate, "optimizer.warmup_share": 0.05}
        models[name] = fpvit.train(
            "vit1", out / "shards", out / name, overrides=changes, init_from=start
        )
    canvases = canvases_of([entry.source for entry in held_out.entries])
    row("Model", "EER / TAR at FAR 0.1%")
    for name, model in models.items():
        trial = all_pairs(load_model(model), held_out.entries, canvases)
        row(name, "{:.2f} / {:.1f}".format(*rates([trial], "embedding")))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
