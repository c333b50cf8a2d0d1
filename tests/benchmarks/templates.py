"""What storing a template costs: python -m tests.benchmarks.templates FOLDER_OF_REAL_DATA [MODEL]

It scores every pair within each of three sets of 80 prints, from images and from templates.
"""

import sys
from pathlib import Path

import numpy as np

from fpvit import Template
from fpvit.front_ends.resolver import find_sources
from fpvit.inference.extraction import extract
from fpvit.inference.model import load_model
from fpvit.inference.scoring import stacked
from tests.benchmarks.accuracy import matched

SETS = {"fvc/FVC2002_DB2_B": 569, "fvc/FVC2004_DB1_B": 500, "minex": 500}

if __name__ == "__main__":
    model = load_model([*sys.argv, "latest"][2])
    for name, ppi in SETS.items():
        sources = find_sources(Path(sys.argv[1], name), {"ppi": ppi})[:80]
        exact = [one.product for one in extract(model, sources, label=None) if one.product]
        read = [Template.from_bytes(template.to_bytes()) for template in exact]
        sizes = [len(template.to_bytes()) for template in read]
        print(f"{name}: {len(read)} prints, {np.median(sizes):.0f} bytes, at most {max(sizes)}")
        ours, theirs = (matched(model, stacked(t, model.identity, "rerank")) for t in (exact, read))
        for scoring, scores in ours.items():
            gaps = np.abs(scores - theirs[scoring])[np.triu_indices(len(read), 1)]
            usual, most = np.quantile(gaps, 0.99), gaps.max()
            print(
                f"  {scoring}: 99% of the scores move by less than {usual:.6f}, all by {most:.6f}"
            )
