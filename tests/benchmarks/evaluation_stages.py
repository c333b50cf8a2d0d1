"""CPU time of each stage of an evaluation: python -m tests.benchmarks.evaluation_stages COUNT

The embeddings are random, with ten prints to a finger and ten fingers to a subject. The times
include compiling. The peak memory is that of all stages together.
"""

import json
import sys
import time

import numpy as np

from fpvit.evaluation.identification import search_estimates
from fpvit.evaluation.intervals import estimates_of
from fpvit.evaluation.protocols import Comparisons
from fpvit.evaluation.suspects import find_suspects
from fpvit.evaluation.systems import error_points, error_versus_discard, same_person, score_vectors
from tests.benchmarks.pairs import clustered, peak_mib


def main(count):
    embeddings, fingers = clustered(count)
    compared, seconds = Comparisons((), fingers, fingers // 10), {}
    owners, last = compared.owners, time.process_time()

    def done(stage):
        nonlocal last
        seconds[stage], last = round(time.process_time() - last, 2), time.process_time()

    scored = score_vectors(embeddings, compared, seed=0)
    trials, search = scored.trials, scored.search
    error_points(trials.roc)
    done("figures")
    estimates = estimates_of(trials) | search_estimates(search, owners)
    done("intervals")
    same_person(trials.within(owners.subjects), estimates)
    error_versus_discard(trials.within(owners.fingers), np.arange(count) % 101, estimates)
    done("same person and discard curve")
    find_suspects(trials, compared, are_cosines=True)
    done("wrong labels")
    print(json.dumps({"cpu_seconds": seconds, "peak_mib": peak_mib()}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
