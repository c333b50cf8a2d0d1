"""What a search by sketches finds and costs.

    python -m tests.benchmarks.large_gallery COUNT [FOLDER]

The gallery holds one print of each real finger, and distractors that are as alike as real prints.
Every other real print is a probe. For those whose mate scores low, the best entry is a distractor.
The gallery takes 5 kB for each entry in FOLDER, which by default is a temporary one.
"""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import fpvit
from tests.benchmarks import prints
from tests.benchmarks.pairs import peak_mib

TOP = 10


def exact_best(probes, chunks):
    """The numbers of each probe's best vectors, by brute force."""
    best, start = np.zeros((len(probes), 0), np.complex128), 0
    for vectors in chunks:
        scores = probes @ vectors.T
        near = np.argpartition(-scores, min(TOP, len(vectors) - 1), axis=1)[:, :TOP]
        entries = -np.take_along_axis(scores, near, 1) + 1j * (near + start)
        best, start = np.sort(np.hstack([best, entries]))[:, :TOP], start + len(vectors)
    return best.imag.astype(int)


def agreement(gallery, probes, best, mates):
    """How many of the exact search's best entries, and of its best ten, the gallery lists."""
    results = gallery.search_embeddings(probes, top=TOP, threshold=0.5)
    found = np.array([[int(one.id) for one in result.candidates] for result in results])
    is_same, is_distractor = found[:, 0] == best[:, 0], best[:, 0] >= mates
    return {
        "probes": len(probes),
        "same_best": int(is_same.sum()),
        "best_is_a_distractor": int(is_distractor.sum()),
        "share_of_top_ten": round(float((found[:, :, None] == best[:, None]).any(1).mean()), 4),
    }


def likeness(real, fingers):
    """Quantiles of the real prints' scores against their own set, and against distractors."""
    sets = np.array([finger.partition("/")[0] for finger in fingers])
    impostors = (real @ real.T)[(fingers[:, None] != fingers) & (sets[:, None] == sets)]
    drawn = real @ prints.Distractors(real).chunk(0).T
    shares = [0.9, 0.99, 0.999, 0.9999]
    return {
        name: np.quantile(scores, shares).astype(float).round(3).tolist()
        for name, scores in (("real_impostors", impostors), ("distractors", drawn))
    }


def first_search_s(gallery, image):
    """The median time of the whole command."""
    line, times = [sys.executable, "-m", "fpvit", "search", gallery, image, "--threshold=.5"], []
    for _ in range(5):
        started = time.perf_counter()
        subprocess.run(line, check=True, capture_output=True)
        times.append(time.perf_counter() - started)
    return round(statistics.median(times), 2)


def later_searches(path, probes_file):
    """This runs in a process of its own, whose peak memory it reports."""
    gallery, probes, result = fpvit.Gallery(path), np.load(probes_file), {"idle_mib": peak_mib()}
    for name, count in (("first", 1), ("second", 1), ("later", 1), ("later_256", 256)):
        started = time.perf_counter()
        gallery.search_embeddings(probes[:count], top=TOP, threshold=0.5)
        result[name] = {"s": round(time.perf_counter() - started, 3), "peak_mib": peak_mib()}
    print(json.dumps(result))


def measure(count, folder, time_command=False):
    real, fingers = prints.real_embeddings("fvc", "minex", "fcj2020")
    mates, probes = prints.mates_and_probes(real, fingers)
    small, large = (fpvit.Gallery(folder / name, "latest") for name in ("small.db", "large.db"))
    best = exact_best(probes, prints.enrol(large, prints.gallery_chunks(count, real, fingers)))
    result = {"file_mib": large.path.stat().st_size >> 20} | likeness(real, fingers)
    result |= agreement(large, probes, best, len(mates))
    if time_command:
        list(prints.enrol(small, prints.gallery_chunks(1000, real, fingers)))
        image = prints.fvc_files()[1]
        result["command_s"] = {len(one): first_search_s(one.path, image) for one in (small, large)}
    np.save(folder / "probes.npy", probes)
    call = f"later_searches({str(large.path)!r}, {str(folder / 'probes.npy')!r})"
    code = f"from tests.benchmarks.large_gallery import later_searches; {call}"
    line, root = [sys.executable, "-c", code], Path(__file__).parents[2]
    return result | json.loads(subprocess.check_output(line, cwd=root))


if __name__ == "__main__":
    folder = Path(sys.argv[2]).resolve() if sys.argv[2:] else prints.scratch("galleries")
    print(json.dumps(measure(int(sys.argv[1]), folder, time_command=True)))
