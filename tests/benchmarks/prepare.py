"""Time and peak memory of preparing a set: python -m tests.benchmarks.prepare COUNT WORKERS

The set is links to 40 synthetic prints, so that a large one costs no time to make.
"""

import sys
import tempfile
import time
from pathlib import Path

import fpvit
from tests.benchmarks.pairs import peak_mib


def linked_set(root, count):
    made = fpvit.synthesize(root / "made", fingers=10, impressions=4, workers=1)
    files = sorted(made.glob("*.png"))
    (root / "set").mkdir()
    for index in range(count):
        (root / f"set/{index // 4}_{index % 4}.png").symlink_to(files[index % len(files)])
    return root / "set"


def main(count, workers):
    with tempfile.TemporaryDirectory() as scratch:
        prints = linked_set(root := Path(scratch), count)
        prepare, started = fpvit.prepare, time.perf_counter()
        shards = prepare(prints, root / "shards", workers=workers)
        rate = count / (time.perf_counter() - started)
        size = sum(shards.document["files"].values()) / count / 1000
        print(f"{rate:.1f} prints a second, {size:.0f} kB a record, peak {peak_mib()} MiB")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
