"""From image files to templates, and from templates to scores, against NIST's NBIS."""

import functools
import itertools
import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import nbis
import numpy as np
from PIL import Image

import fpvit
from fpvit.base.workers import core_count
from fpvit.matching.features import LocalFeatures
from tests.benchmarks.prints import fvc_files, named
from tests.benchmarks.timing import Contest

# The matcher multiplies 741 values for each pair of minutiae.
_OPERATIONS_PER_MINUTIA_PAIR = 2 * 741
# By their definition, front end 2's convolutions take this many operations for each pixel.
_OPERATIONS_PER_PIXEL = 2 * 7000


@functools.cache
def _mindtct():
    """All that is optional is off, though fpvit also screens and grades each print."""
    off = dict.fromkeys(("get_center", "check_fingerprint", "compute_nfiq2"), False)
    return nbis.new_nbis_extractor(nbis.NbisExtractorSettings(min_quality=0.0, ppi=None, **off))


def _template(file):
    return _mindtct().extract_minutiae_from_image_file(os.fspath(file)).to_iso_19794_2_2005()


@functools.cache
def _minutiae(file):
    return _mindtct().extract_minutiae_from_image_file(os.fspath(file))


def _scores(pairs):
    return [_minutiae(first).compare(_minutiae(second)) for first, second in pairs]


def _processes():
    """NBIS keeps its state in global variables, so it runs in a process on each core."""
    return ProcessPoolExecutor(core_count(), get_context("spawn"))


def extract(scale, ceilings):
    files, embedder, pool = fvc_files(scale), fpvit.load("latest"), _processes()

    def ours():
        made = embedder.template(named(files), ppi=500, allow_unusable=True)
        return [template.to_bytes() for template in made]

    def check(ours, theirs, _):
        assert len(ours) == len(theirs) == len(files)

    pixels = np.mean([np.prod(Image.open(file).size) for file in files])
    return Contest(
        len(files),
        "prints",
        ours,
        {"NBIS mindtct": lambda: list(pool.map(_template, files, chunksize=4))},
        check,
        ceiling=ceilings.float32 / (_OPERATIONS_PER_PIXEL * pixels),
    )


def rerank(scale, ceilings):
    """Both score every pair of a third of the prints, with the minutiae of their own extractor."""
    files, embedder, pool = fvc_files(scale / 3), fpvit.load("latest"), _processes()
    templates = embedder.template(named(files), ppi=500, allow_unusable=True)
    pairs, upper = list(itertools.combinations(files, 2)), np.triu_indices(len(files), 1)
    shares = [pairs[start :: 8 * core_count()] for start in range(8 * core_count())]

    def check(ours, theirs, _):
        assert len(ours) == sum(map(len, theirs)) == len(pairs) and np.isfinite(ours).all()

    found = LocalFeatures.of([one.local for one in templates], embedder.canvas).canvases.present
    operations = _OPERATIONS_PER_MINUTIA_PAIR * np.outer(found.sum(1), found.sum(1))[upper].mean()
    return Contest(
        len(pairs),
        "pairs",
        lambda: embedder.score(templates, minutiae_only=True).scores[upper],
        {"NBIS bozorth3": lambda: list(pool.map(_scores, shares))},
        check,
        ceiling=ceilings.float32 / operations,
    )
