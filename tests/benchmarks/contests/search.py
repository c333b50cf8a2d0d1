"""The ten best of a million vectors: a gallery file against FAISS's index in memory."""

import functools
import os
import tempfile
from pathlib import Path

import jax
import numpy as np
import threadpoolctl

import fpvit
from tests.benchmarks.gallery import CHUNK, WIDTH, untrained_model, vectors_of
from tests.benchmarks.timing import Contest

TOP = 10


def _faiss():
    """Its old OpenBLAS takes a processor that it does not know for one of 2004. NumPy's knows."""
    for library in threadpoolctl.threadpool_info():
        if library["internal_api"] == "openblas":
            os.environ.setdefault("OPENBLAS_CORETYPE", library["architecture"])
    import faiss

    return faiss


@functools.cache
def _galleries(scale):
    faiss, folder = _faiss(), tempfile.TemporaryDirectory()
    gallery = fpvit.Gallery(Path(folder.name, "g.db"), untrained_model(Path(folder.name)))
    flat = faiss.IndexFlatIP(WIDTH)
    coarse = faiss.IndexScalarQuantizer(
        WIDTH, faiss.ScalarQuantizer.QT_8bit, faiss.METRIC_INNER_PRODUCT
    )
    coarse.train(vectors_of(0))
    for chunk in range(max(1, round(1_000_000 * scale / CHUNK))):
        vectors = vectors_of(chunk)
        gallery.add(list(map(str, range(chunk * CHUNK, (chunk + 1) * CHUNK))), vectors)
        flat.add(vectors)
        coarse.add(vectors)
    if jax.default_backend() != "cpu":
        assert faiss.get_num_gpus(), "both must have the same device: install FAISS for GPUs"
        flat = faiss.index_cpu_to_all_gpus(flat)
    return faiss, gallery, flat, coarse, folder


def _contest(count, scale, ceilings):
    faiss, gallery, flat, coarse, _ = _galleries(scale)
    probes = vectors_of(0)[:count] + vectors_of(10**6)[:count]  # Each has a mate.
    probes /= np.linalg.norm(probes, axis=1, keepdims=True)
    gallery.search_embeddings(probes[:1], threshold=0.5)  # Only a second search keeps the vectors.

    def peer(index, blas_from):
        def search():
            faiss.cvar.distance_compute_blas_threshold = blas_from
            return index.search(probes, TOP)

        return search

    def check(ours, theirs, _):
        found = [[(int(one.id), one.score) for one in result.candidates] for result in ours]
        ids, scores = np.moveaxis(found, 2, 0)
        np.testing.assert_allclose(scores, theirs[0], atol=1e-6)
        np.testing.assert_array_equal(np.sort(ids), np.sort(theirs[1]))

    return Contest(
        count * flat.ntotal / 1e6,
        "M comparisons",
        lambda: gallery.search_embeddings(probes, top=TOP, threshold=0.5),
        {"FAISS flat": peer(flat, 2**30), "FAISS flat, BLAS": peer(flat, 0)},
        check,
        beside={"FAISS 8-bit, inexact": peer(coarse, 0)},
        ceiling=min(ceilings.int8 / (2 * WIDTH), count * ceilings.memory / WIDTH) / 1e6,
    )


search_batch = functools.partial(_contest, 256)
search_single = functools.partial(_contest, 1)
