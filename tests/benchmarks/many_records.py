"""Time and peak memory from opening a large set to its first batch, as a run of `vit_pod` does it.

    python -m tests.benchmarks.many_records make FOLDER PRINTS
    python -m tests.benchmarks.many_records start FOLDER [FOLD]

The records are tiny. Every print has its own label, but only the first shards, from which the
validation prints come, have records of their own. The others are links to one of those.
"""

import os
import sys
import time

import numpy as np

import fpvit
from fpvit.data import records
from fpvit.data.batches import Batches
from fpvit.data.dataset import Dataset, Mixture
from fpvit.prints.canvas import Canvas
from fpvit.training.job import _record_of, plan_mixture
from tests.benchmarks.pairs import peak_mib

CANVAS = fpvit.CanvasSettings(size_px=32)
LINE = '{"name": "%s", "finger": "%s", "subject": "%s", "sensor": "%s"}\n'


def make(out, prints, own_prints=12_000):
    from fpvit.base.storage import write_json
    from fpvit.data_prep.preparation import plan_synthesis
    from fpvit.data_prep.shard_writer import assemble, read_receipt, write_shard
    from fpvit.front_ends.sources import Outcome

    rng, written = np.random.default_rng(0), {}
    wanted = plan_synthesis(out, prints // 2, canvas=CANVAS, pictures=False)

    def outcome():
        field, minutiae = rng.integers(256, size=(8, 8, 3)), rng.uniform(0, 32, (8, 5))
        arrays = Canvas(mask=np.ones((8, 8)), ridge_field=field, minutiae=minutiae)
        return Outcome("", arrays | {"pose": np.zeros(3)}, quality=50.0)

    for part in wanted.shards:
        owners = [(f"{(n + 1) // 2:06d}", 2 - n % 2) for n in part.prints.numbers]
        labels = [(f"{s}_{f}_{k}", f"{s}_{f}", s, "") for s, f in owners for k in (1, 2)]
        if 2 * part.prints.numbers.start < own_prints or len(labels) not in written:
            write_shard(part, ((records.Label(*label), outcome()) for label in labels))
            written[len(labels)] = part.path, read_receipt(part)
        else:
            shard, receipt = written[len(labels)]
            os.link(shard, part.path)
            write_json(part.receipt, receipt | {"labels": "".join(LINE % one for one in labels)})
    started = time.process_time()
    assemble(wanted)
    return time.process_time() - started


def start(folder, fold=None):
    config, data = fpvit.load_config("vit_pod"), Mixture([Dataset(folder)])
    plan = plan_mixture(config, data, fold)
    _record_of(data.sets[0], plan.used)
    parts = ("mask", "ridge_field", "minutiae")
    return Batches(data, plan.used, config.batch_size, 0, parts, True, 0, "subjects").at(0)


if __name__ == "__main__":
    if sys.argv[1] == "make":
        print(f"assembled in {make(sys.argv[2], int(sys.argv[3])):.1f} CPU s, {peak_mib()} MiB")
    else:
        records.example_class()  # This imports TFDS.
        imports_mib, started = peak_mib(), time.process_time()
        start(sys.argv[2], *map(int, sys.argv[3:]))
        spent_s = time.process_time() - started
        print(f"{spent_s:.1f} CPU s, and {peak_mib() - imports_mib} MiB beyond the imports")
