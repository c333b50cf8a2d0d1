"""Times fpvit beside other libraries: python -m tests.benchmarks.run [NAME...]

It needs the extra "bench", a clone with its history, the real prints in FPVIT_TEST_DATA and a quiet
machine. Figures are units a second, so a ratio above 1 means that fpvit is faster. The row
`records` needs FPVIT_RELEASE_PYTHON, the Python of an install of the release to compare with.
"""

import argparse
import importlib
import json
import logging
import os
import sys
from pathlib import Path

if not __package__:  # Started by its path.
    sys.path[0] = str(Path(__file__).resolve().parents[2])

from tests.benchmarks.ceilings import Ceilings
from tests.benchmarks.timing import race

MODULES = {
    "extract": "minutiae",
    "rerank": "minutiae",
    "cold_compare": "commands",
    "search_batch": "search",
    "search_single": "search",
    "embed": "networks",
    "evaluate": "evaluation",
    "train": "networks",
}
if "FPVIT_RELEASE_PYTHON" in os.environ:
    MODULES["records"] = "records"


def measure(name, scale, rounds):
    ceilings = Ceilings()  # Anew for each, since a shared machine's speed drifts.
    module = importlib.import_module(f"tests.benchmarks.contests.{MODULES[name]}")
    contest = getattr(module, name)(scale, ceilings)
    rates = race(contest, rounds)
    ours, peer = rates["fpvit"], max(rates[setting] for setting in contest.peers)
    print(f"{name}: {ours / peer:.2f}x, in {contest.unit} a second")
    for who, rate in rates.items():
        print(f"  {who:36}{rate:10,.2f}")
    if contest.ceiling:
        limits = ", ".join(f"{kind} {rate / 1e9:,.0f} G/s" for kind, rate in vars(ceilings).items())
        print(f"  {ours / contest.ceiling:.0%} of the ceiling ({limits})")
    sys.stdout.flush()
    return {"ours": ours, "peer": peer, "ratio": ours / peer}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(MODULES)}")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here too")
    parser.add_argument("--rounds", type=int, default=5, help="turns of each side (default: 5)")
    parser.add_argument("--scale", type=float, default=1, help="of the sizes, but for embed's")
    options = parser.parse_args()
    if unknown := set(options.names) - set(MODULES):
        parser.error(f"there is no benchmark {min(unknown)}")
    if options.rounds < 1 or not options.scale > 0:
        parser.error("--rounds and --scale must be above 0")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The peers share the GPU.
    logging.getLogger("fpvit").setLevel(logging.ERROR)  # This hides progress bars and notices.
    results = {}
    for name in options.names or MODULES:
        results[name] = measure(name, options.scale, options.rounds)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
