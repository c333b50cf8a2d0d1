"""The ten best of a million vectors: a gallery file against FAISS's index in memory."""

import functools
import os

import jax
import numpy as np
import threadpoolctl

import fpvit
from fpvit.matching.sketches import SKETCH_BYTES, WIDTH
from tests.benchmarks import prints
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
    faiss, (real, fingers) = _faiss(), prints.real_embeddings("fvc", "minex", "fcj2020")
    gallery = fpvit.Gallery(prints.scratch("gallery") / "g.db", "latest")
    flat, binary = faiss.IndexFlatIP(WIDTH), faiss.IndexBinaryFlat(WIDTH)
    product = faiss.METRIC_INNER_PRODUCT
    coarse = faiss.IndexScalarQuantizer(WIDTH, faiss.ScalarQuantizer.QT_8bit, product)
    coarse.train(real)
    chunks = prints.gallery_chunks(max(1000, round(1_000_000 * scale)), real, fingers)
    for vectors in prints.enrol(gallery, chunks):
        flat.add(vectors)
        coarse.add(vectors)
        binary.add(np.packbits(vectors > 0, axis=1))
    if jax.default_backend() != "cpu":
        assert faiss.get_num_gpus(), "both must have the same device: install FAISS for GPUs"
        flat = faiss.index_cpu_to_all_gpus(flat)
    probes = np.random.default_rng(0).permutation(prints.mates_and_probes(real, fingers)[1])
    return faiss, gallery, flat, coarse, binary, probes


def _contest(count, calls, scale, ceilings):
    """A turn makes some calls, each with `count` real probes."""
    faiss, gallery, flat, coarse, binary, probes = _galleries(scale)
    batches = np.resize(probes, (calls, count, WIDTH))

    def ours():
        return [r for b in batches for r in gallery.search_embeddings(b, top=TOP, threshold=0.5)]

    def peer(index, blas_from=0, coded=np.asarray):
        def search():
            faiss.cvar.distance_compute_blas_threshold = blas_from
            found = [index.search(coded(batch), TOP) for batch in batches]
            return [np.concatenate(part) for part in zip(*found, strict=True)]

        return search

    def check(ours, theirs, _):
        found = [[(int(one.id), one.score) for one in result.candidates] for result in ours]
        ids, scores = np.moveaxis(found, 2, 0)
        np.testing.assert_array_equal(ids[:, 0], theirs[1][:, 0])
        np.testing.assert_allclose(scores[:, 0], theirs[0][:, 0], atol=1e-6)

    # A lookup instruction serves 32 codes and half a byte of each. It and its sum cost as much as
    # two multiply-adds of 8 floats, so a comparison takes the time of this many operations.
    operations = 2 * SKETCH_BYTES / 32 * 2 * 16 / 2
    return Contest(
        calls * count * flat.ntotal / 1e6,
        "M comparisons",
        ours,
        {"FAISS flat": peer(flat, 2**30), "FAISS flat, BLAS": peer(flat)},
        check,
        beside={
            "FAISS 8-bit, inexact": peer(coarse),
            "FAISS binary, inexact": peer(binary, coded=lambda b: np.packbits(b > 0, axis=1)),
        },
        ceiling=min(ceilings.float32 / operations, count * ceilings.memory / SKETCH_BYTES) / 1e6,
    )


search_batch = functools.partial(_contest, 256, 1)
search_single = functools.partial(_contest, 1, 8)
