"""Shows what `fpvit adapt` does: python -m tests.benchmarks.adaptation FOLDER_OF_REAL_DATA OUT

It prints each report, and then a table of all the cases. Finished cases are kept in OUT.
The models there were tuned on prints that are for evaluation only, so they must never be shipped.
"""

import argparse
import json
import time
from pathlib import Path

import fpvit
from fpvit.cli.main import start_quickly

# Prints of 500 ppi come out 23% too small if they are read at 650 ppi, and 43% too large at 350.
CASES = {  # A case has a title, a folder of prints, and the resolution at which they are read.
    "minex": ("MINEX", "minex", None),
    "fcj2020": ("FCJ2020", "fcj2020", None),
    "shifted": ("FCJ2020 read at 650 ppi", "fcj2020", 650),
    "enlarged": ("FCJ2020 read at 350 ppi", "fcj2020", 350),
}
FIGURES = {"eer": "EER", "mean_frr": "Mean FRR"}


def measured(case, real_data, model, out):
    """Returns the report of one case, with the CPU time of its last try, all in this process."""
    title, folder, ppi = CASES[case]
    if not (file := out / f"{case}.json").is_file():
        options, started = fpvit.ListingOptions(ppi=ppi), time.process_time()
        result = fpvit.adapt(real_data / folder, out / case, model, options=options, workers=1)
        seconds = time.process_time() - started
        file.write_text(json.dumps(result.report | {"cpu_s": seconds}))
        print(f"{title}, in {seconds:.0f} s of CPU time\n\n{result}\n", flush=True)
    return json.loads(file.read_text())


def rows_of(case, report):
    """Returns one row of the table for each figure. Only the first names the case."""
    sizes = f"{report['tuning']['prints']} / {report['held_out']['prints']}"
    rows = [
        [title, *(shown(report, side, key) for side in ("before", "after", "difference"))]
        for key, title in FIGURES.items()
    ]
    first, *others = rows
    return [[CASES[case][0], sizes, *first, report["kept"]], *(["", "", *r, ""] for r in others)]


def shown(report, side, key):
    figure, sign = report[side][key], "+" * (side == "difference")
    values = figure["value"], *figure["interval"]
    return "{} [{}, {}]".format(*(f"{100 * value:{sign}.1f}" for value in values))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("real_data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="latest")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    given = parser.parse_args()
    start_quickly()  # The cases then share their compiled programs.
    reports = {c: measured(c, given.real_data, given.model, given.out) for c in given.cases}
    print("| Prints | Tuned on / held out | Figure, % | Before | After | Change | Weights kept |")
    print("|---|--:|---|--:|--:|--:|---|")
    for case, report in reports.items():
        for row in rows_of(case, report):
            print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main()
