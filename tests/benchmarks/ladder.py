"""Runs a ladder of short training runs, and prints its table, which docs/paper.md quotes.

    python -m tests.benchmarks.ladder SYNTHETIC MINEX FVC SCRATCH [RUNG...]

SYNTHETIC is the shards of `synthesize --shards --fingers 3000 --seed 3000`, and MINEX is shards
too. FVC has a folder for each set, from `prepare --allow-unusable`. SCRATCH gets 5 GB of augmented
batches. Each run is added to ladder.json, and a run that is already there is skipped, so delete
that file to start again.
"""

import json
import statistics
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

RESULTS = Path(__file__).with_suffix(".json")


@dataclass(frozen=True)
class Rung:
    """A rung is its `parent` with the `changes` to the config, or with other data or weights."""

    parent: str | None
    words: str
    changes: dict = field(default_factory=dict)
    seeds: int = 1
    data: str | None = None
    from_dinov2: bool = False


def keys(section, **values):
    return {f"{section}.{key}": value for key, value in values.items()}


SIZE = {"batch_size": 32}
SIZE |= keys("model", patch_px=20, border_px=32, width=96, depth=2, heads=4, mlp_width=192)
MUON = keys("optimizer", kind="muon", learning_rate=6e-3, decay_power=1.0, final_share=0.02)
MUON |= keys("optimizer", warmup_share=0.03, weight_decay=0.05)
TRIAL = {"loss.kind": "trial_pairs"}
RUNGS = {
    "paper": Rung(None, "`vit_concat` at this size", SIZE, data="few"),
    "muon": Rung("paper", "Muon at a rate of 0.006, with linear decay", MUON),
    "pairs": Rung("muon", "The pair loss", keys("loss", kind="pairs", margin=0.0, scale=20.0)),
    "mean": Rung("pairs", "The mean of the tokens", keys("model", pool="mean")),
    "phase": Rung("mean", "The phase-coded readout", keys("model", pool="phase")),
    "cells": Rung("phase", "The map in cells of 5 px", keys("model", map_cell_px=5)),
    "gated": Rung("cells", "Gated MLPs", keys("model", gated=True, mlp_width=128)),
    "rotary": Rung("gated", "Rotary attention", keys("model", rotary=True), seeds=3),
    "flow": Rung("rotary", "A ridge-field loss", TRIAL | keys("loss", token_flow_weight=10.0)),
    "no_map": Rung("rotary", "No minutiae map", keys("model", use_map=False), seeds=2),
    "teacher": Rung("rotary", "Distilling", TRIAL | keys("loss", teacher_weight=30.0)),
    "map_loss": Rung("rotary", "A minutiae-map loss", TRIAL | keys("loss", token_map_weight=3.0)),
    "overlap": Rung("rotary", "Overlapping patches", keys("model", name="overlapping_vit")),
    "patch": Rung("rotary", "Patches of 16 px", keys("model", patch_px=16, map_cell_px=4)),
    "deep": Rung("rotary", "Four blocks", keys("model", depth=4)),
    "code": Rung("rotary", "A code of 1,024 values", keys("model", code_width=1024)),
    "scale": Rung("rotary", "A scale of 10 in the loss", keys("loss", scale=10.0)),
    "spread": Rung("rotary", "A loss on the impostors' spread", keys("loss", spread_weight=10.0)),
    "arcface": Rung("rotary", "ArcFace", keys("loss", kind="arcface", margin=0.3)),
    "drop_path": Rung("rotary", "Drop-path of 0.1", keys("model", name="drop_path_vit")),
    "smoothing": Rung("rotary", "Label smoothing of 0.1", TRIAL | keys("loss", smoothing=0.1)),
    "average": Rung("rotary", "Weight averaging", keys("optimizer", average_decay=0.99)),
    "reshaped": Rung("rotary", "Mirrored and reshaped fingers", data="reshaped"),
    "shaken": Rung("rotary", "Larger turns, shifts and bends", data="shaken"),
    "many": Rung("rotary", "2,700 fingers, in place of 700", data="many"),
    "minex": Rung("rotary", "An eighth of real prints", data="minex"),
    "dinov2": Rung("phase", "DINOv2's weights as the start", from_dinov2=True),
}


def lineage(name):
    """Returns the rungs from the first one to this one."""
    return [*lineage(RUNGS[name].parent), RUNGS[name]] if name else []


def changes_of(name):
    """Returns all that a rung changes in `vit_concat`."""
    return {key: value for rung in lineage(name) for key, value in rung.changes.items()}


def table():
    """Returns the table of all rungs. A rung with several seeds has their mean and spread."""

    def figure(values):
        spread = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
        return f"{statistics.mean(values):.1f}{spread}"

    results = json.loads(RESULTS.read_text())
    lines = ["| Rung | Change | From | Synthetic | MINEX | FVC | Step, ms |"]
    lines.append("|---|---|---|--:|--:|--:|--:|")
    for name in filter(results.get, RUNGS):
        rung, runs = RUNGS[name], results[name]
        cells = [name, rung.words, rung.parent or ""]
        for test in ("synthetic", "minex", "fvc"):
            cells.append(" / ".join(figure([run[test][at] for run in runs]) for at in (0, 1)))
        cells.append(f"{1000 * min(run['step_s'] for run in runs):.0f}")
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main(synthetic, minex, fvc, scratch, *names):
    from tests.benchmarks import ladder_parts, ladder_runs

    data = ladder_runs.Data(synthetic, minex, fvc, scratch)
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for name in names or RUNGS:
        trainer = ladder_runs.trainer_for(tuple(changes_of(name).items()), data.synthetic.settings)
        kind = [rung.data for rung in lineage(name) if rung.data][-1]
        runs, start = results.setdefault(name, []), {}
        for seed in range(len(runs), RUNGS[name].seeds):
            if RUNGS[name].from_dinov2:
                start = ladder_parts.dinov2_weights(trainer.architecture, trainer.canvas)
            network, step_s = ladder_runs.train(trainer, data, kind, seed, start)
            runs.append(data.figures(network) | {"step_s": round(step_s, 3)})
            rows = (f" {json.dumps(one)}: {json.dumps(results[one])}" for one in results)
            RESULTS.write_text("{\n" + ",\n".join(rows) + "\n}\n")
            # The FVC figures are left out here, because they must not guide a choice.
            print(name, seed, runs[-1] | {"fvc": ...}, round(time.process_time()), file=sys.stderr)
    print(table())


if __name__ == "__main__":
    main(*sys.argv[1:])
