"""Measures the extractor: python -m tests.benchmarks.minutiae [FOLDER_OF_REAL_DATA]"""

import itertools
import sys
import time
from pathlib import Path

import numpy as np
from scipy import ndimage, spatial

from fpvit.data.synthesis.generator import Generator
from fpvit.data_prep.layouts import ListingOptions, list_prints
from fpvit.front_ends.sources import load_print
from fpvit.prints.canvas import CanvasSettings
from fpvit.prints.minutiae import Minutiae
from fpvit.prints.minutiae_files import read_minutiae
from tests.support import FVC_SETS, minutiae_of, paired


def synthetic_accuracy(fingers, seed):
    """Precision and recall within 12 px and 30 degrees, up to the very edge of the contact."""
    hits = found = true = 0
    for number in range(fingers):
        (made,) = Generator(seed).prints(number, 1)
        ours, truth = minutiae_of(made.image), made.minutiae
        hits, found, true = hits + len(paired(ours, truth)[0]), found + len(ours), true + len(truth)
    return hits / found, hits / true


def moved(minutiae, turn, shear, shift):
    position = minutiae.position * turn + minutiae.position.conj() * shear + shift
    fields = position.real, position.imag, minutiae.angle_rad + np.angle(turn)
    return Minutiae.from_array(np.column_stack([*fields, minutiae.kind, minutiae.quality]))


def align(first, second):
    """`first` laid over `second`: every pair of minutiae votes for a pose, and the best poses are
    refined to an affine map."""
    angle = np.angle(np.exp(1j * (second.angle_rad - first.angle_rad[:, None])))
    middle = first.position.mean()
    lands = second.position + (middle - first.position[:, None]) * np.exp(1j * angle)
    likely = np.abs(angle) < np.radians(60)
    angle, lands = angle[likely], lands[likely]
    votes = np.column_stack([lands.real, lands.imag, 100 * angle])
    support = spatial.KDTree(votes).query_ball_point(votes, 22, return_length=True)
    candidates = [first]
    for vote in np.argsort(-support)[:8]:
        turn = np.exp(1j * angle[vote])
        guess = moved(first, turn, 0, lands[vote] - middle * turn)
        for tolerance_px in (20, 15, 12):
            ours, theirs = paired(guess, second, tolerance_px)
            if len(ours) >= 6:
                points = first.position[ours]
                basis = np.column_stack([points, points.conj(), np.ones(len(ours))])
                guess = moved(first, *np.linalg.lstsq(basis, second.position[theirs])[0])
        candidates.append(guess)
    return max(candidates, key=lambda guess: len(paired(guess, second)[0]))


def recurring(first, second, second_mask):
    """How many of `first` show in `second`, and how many fall on its print at all."""
    laid = align(first, second)
    laid = laid[ndimage.map_coordinates(second_mask, [laid.y_px / 2, laid.x_px / 2], order=0)]
    return len(paired(laid, second)[0]), len(laid)


def recurrence(real_data, name, impressions=8):
    """For fpvit and NBIS: minutiae a print, and the share that recurs in another impression of the
    finger. The same share for other fingers shows how much of that alignment finds by chance."""
    entries = list_prints(real_data / "fvc" / name, ListingOptions()).entries
    entries = [entry for entry in entries if int(entry.label.name[-1]) <= impressions]
    masks, found, started = [], {"fpvit": [], "nbis": []}, time.process_time()
    for entry in entries:
        print_, ours = load_print(entry.source, CanvasSettings(front_end=1))
        file = real_data / "peers/nbis_xyt" / name / f"{entry.label.name}.xyt"
        masks.append(print_.mask)
        found["fpvit"].append(ours)
        found["nbis"].append(read_minutiae(file, "xyt", print_.file_size).scaled(*print_.scale))
    figures = {"cpu_ms": 1000 * (time.process_time() - started) / len(entries)}
    pairs = {"genuine": [], "impostor": []}
    for a, b in itertools.combinations(range(len(entries)), 2):
        same = entries[a].label.finger == entries[b].label.finger
        pairs["genuine" if same else "impostor"].append((a, b))
    pairs["impostor"] = pairs["impostor"][::11]
    for extractor, sets in found.items():
        figures[extractor] = {"count": np.mean([len(minutiae) for minutiae in sets])}
        for kind, chosen in pairs.items():
            hits, tries = np.sum([recurring(sets[a], sets[b], masks[b]) for a, b in chosen], axis=0)
            figures[extractor][kind] = hits / tries
    return figures


if __name__ == "__main__":
    print("synthetic precision {:.3f}, recall {:.3f}".format(*synthetic_accuracy(200, seed=2026)))
    if len(sys.argv) > 1:
        print("set | recurs: fpvit, NBIS | by chance: fpvit, NBIS | a print: fpvit, NBIS | CPU ms")
        rows = {}
        for name in FVC_SETS:
            got = recurrence(Path(sys.argv[1]), name)
            keys = (("genuine", 100), ("impostor", 100), ("count", 1))
            rows[name] = [got[who][key] * unit for key, unit in keys for who in ("fpvit", "nbis")]
            rows[name].append(got["cpu_ms"])
        rows["Mean"] = np.mean(list(rows.values()), axis=0)
        for name, row in rows.items():
            print(name, *(f"{value:.1f}" for value in row), sep=" | ")
