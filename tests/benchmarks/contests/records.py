"""Synthetic records, against `synthesize` and `prepare` of another install of fpvit."""

import os
import subprocess

import fpvit
from tests.benchmarks.prints import scratch
from tests.benchmarks.timing import Contest

# The other install stays running, so that neither side's start-up is timed.
SERVE = """
import logging, sys, fpvit
logging.getLogger("fpvit").setLevel(logging.ERROR)
for line in sys.stdin:
    fingers, out = line.strip().split(" ", 1)
    prints = fpvit.synthesize(
        out + "/prints", fingers=int(fingers), impressions=2, wear=0.8, varied=True,
        look_alikes=True, workers=1,
    )
    canvas = fpvit.CanvasSettings(front_end=2)
    shards = fpvit.prepare(prints, out + "/shards", canvas=canvas, workers=1)
    print(len(shards.labels), flush=True)
"""


def records(scale, ceilings):
    """One worker on each side. FPVIT_RELEASE_PYTHON is the other install's Python."""
    fingers, pipe = max(2, round(100 * scale)), subprocess.PIPE
    line = [os.environ["FPVIT_RELEASE_PYTHON"], "-I", "-c", SERVE]
    release = subprocess.Popen(line, stdin=pipe, stdout=pipe, text=True)

    def ours():
        return len(fpvit.synthesize_shards(scratch("records"), fingers=fingers, workers=1).labels)

    def theirs():
        print(fingers, scratch("records"), file=release.stdin, flush=True)
        return int(release.stdout.readline())

    def check(our_count, their_count, _):
        assert our_count >= their_count > fingers

    return Contest(2 * fingers, "records", ours, {"synthesize and prepare": theirs}, check)
